"""Scores finished models on the same rows, and says which differences are more than noise."""
