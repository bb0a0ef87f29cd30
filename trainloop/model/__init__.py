"""Loading a model, LoRA and its guard, and the fast path that scores tokens."""
