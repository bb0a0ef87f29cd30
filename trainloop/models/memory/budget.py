"""How many tokens a micro-batch holds, and for how many of them activations are kept."""

from dataclasses import dataclass

NEVER = 2**31  # more tokens than any micro-batch has


@dataclass
class Budget:
    """How an update is cut up. It never changes the result. Checkpoints store these fields by name."""

    tokens: int  # in a micro-batch
    tokens_with_prefix: int  # in one whose rows share a long prefix, which every further micro-batch would repeat
    tokens_kept: int = NEVER  # for how many tokens the activations of all layers fit in memory
    fixed_tokens: int = 0  # what layers keep whatever the batch, such as copies of weights, as so many more tokens
    lean_above: int = NEVER  # with more tokens, even recomputing needs too much, so tiles and offloading apply
    is_tight: bool = False  # whether a CPU must hand freed memory back at once
    recompute_all_above: int = NEVER  # where the plan wants those, but the run first tries without them

    def share_to_recompute(self, tokens: int) -> float:
        if tokens > min(self.lean_above, self.recompute_all_above):
            return 1.0
        return max(0.0, 1 - self.tokens_kept / max(tokens + self.fixed_tokens, 1))

    def share_in_lockstep(self, longest_row: int) -> float:
        """For engines whose ranks must all recompute the same layers, whatever each one's micro-batch."""
        return self.share_to_recompute(max(self.tokens_with_prefix, longest_row))
