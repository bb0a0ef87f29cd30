"""Each engine wraps a task for one way to train: a single process, DDP, DeepSpeed or FSDP."""
