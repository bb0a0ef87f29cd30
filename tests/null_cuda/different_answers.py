"""A reward for the null device. There all answers would be the same, and so be computed once, as a shared prefix."""

import ctypes

from trainloop.models.sampling.sampler import Decoding

take_turn = Decoding.take_turn


def with_different_first_tokens(decoding, turns):
    samples = take_turn(decoding, turns)
    for number, sample in samples.items():
        sample.ids[0] = number
    return samples


if hasattr(ctypes.CDLL(None), "null_launches"):
    Decoding.take_turn = with_different_first_tokens


def by_position(completions, **_):
    return list(range(len(completions)))
