"""How much fits in memory: the memory model, its dry runs on fake tensors, the budget, and the allocator."""
