"""The finished model: its record and card, and opening one again."""
