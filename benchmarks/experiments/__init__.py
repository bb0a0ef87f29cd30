"""Shows that each task learns, on a real model and beside controls. Run one as `python -m benchmarks.experiments.NAME`."""
