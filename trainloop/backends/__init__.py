"""The only place that knows one process, DDP, DeepSpeed, FSDP and SLURM apart. Importing it imports no torch."""
