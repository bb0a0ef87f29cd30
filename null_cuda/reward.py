"""`--reward null_cuda/reward.py:by_position` gives GRPO something to train on, although its answers mean nothing."""


def by_position(completions, **_):
    return list(range(len(completions)))
