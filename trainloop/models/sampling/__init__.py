"""Generates many answers at once, each with randomness of its own."""
