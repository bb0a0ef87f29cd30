"""Converts a model for llama.cpp and Ollama, and checks through them that it answers as it did."""
