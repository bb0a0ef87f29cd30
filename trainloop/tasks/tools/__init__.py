"""Tools that a model may call, and episodes in which it does."""
