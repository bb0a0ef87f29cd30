"""How much fits in memory: the memory model, its rehearsals, the budget, and the allocator."""
