"""The loop, in loop.py, and what it calls on: set-up, micro-batches, evaluation, checkpoints and stopping."""
