"""A CUDA device that computes nothing, and counts launches, waits and memory. See docs/null-device.md."""
