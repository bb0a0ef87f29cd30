"""Labelling a text, or a pair of texts: with one class, with several, or with a number."""
