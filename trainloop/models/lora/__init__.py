"""LoRA: a new adapter, a saved one, and the guard that predicts what should train."""
