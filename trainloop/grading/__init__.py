"""Generates answers to test rows, and scores them against the rows' own."""
