"""Loads, adapts, scores and saves pretrained models. It knows no objective."""
