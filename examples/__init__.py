"""Example data, configs and scripts. The experiments in benchmarks/ import the row makers."""
