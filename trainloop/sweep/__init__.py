"""Trains several settings on the same rows, and finds the best."""
