"""Each task learns on a real model, beside controls. Run one as `python -m benchmarks.experiments.NAME`."""
