"""The way that a model runs its rows, as the start-up check has settled it."""

from dataclasses import dataclass, replace
from typing import Literal, Self

COMPILED = ("compile", "cuda_graph", "compiled_decoding")  # the later ones build on the first


@dataclass(frozen=True)
class FastPath:
    layout: Literal["packed", "padded", "single"]
    chunked_head: bool
    extras: frozenset[str] = frozenset()  # further techniques, by their names in techniques.py

    def __str__(self) -> str:
        layout = {"packed": "packed rows", "padded": "padded rows", "single": "one row at a time"}[self.layout]
        head = "head in chunks" if self.chunked_head else "the model's own head"
        return ", ".join([layout, head, *sorted(self.extras)])

    def adding(self, *techniques: str) -> Self:
        return replace(self, extras=self.extras.union(techniques))

    def without(self, *techniques: str) -> Self:
        return replace(self, extras=self.extras.difference(techniques))
