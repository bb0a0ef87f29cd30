"""Example data, configs and scripts. The proofs in benchmarks/ import the row makers."""
