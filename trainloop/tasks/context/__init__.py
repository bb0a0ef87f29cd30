"""Context to LoRA: a hypernetwork reads a document, and writes an adapter that knows it."""
