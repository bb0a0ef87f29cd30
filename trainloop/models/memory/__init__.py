"""How much fits in memory: the micro-batch budget, the estimate, and the allocator."""
