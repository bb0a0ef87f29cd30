"""Measurements. Run each from the repository's root, as `python -m benchmarks.NAME`, on an idle machine."""
