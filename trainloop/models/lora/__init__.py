"""LoRA: the adapter, the arithmetic that predicts its size, and the guard that compares the two."""
