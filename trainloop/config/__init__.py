"""Flags, files and dicts in; frozen groups of settings out. Nothing here imports torch."""
