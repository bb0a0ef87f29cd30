"""A reward model: one score for a prompt with an answer, learned from pairs."""
