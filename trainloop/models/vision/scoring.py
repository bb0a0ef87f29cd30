"""Scores padded rows that may hold images."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from trainloop.data.example import ImageRef, Tokens, images_of
from trainloop.models.fast.batch import TokenBatch, padded_batch
from trainloop.models.fast.scoring import Scorer
from trainloop.models.vision.processor import ImageProcessor, Pixels


class ImageScorer(Scorer):
    def __init__(
        self,
        *arguments: Any,
        processor: ImageProcessor,
        pixels: Callable[[ImageRef], Pixels],
        always_runs_tower: bool = False,
    ) -> None:
        """`always_runs_tower` is for engines under which all ranks must call the same modules."""
        super().__init__(*arguments)
        self.processor = processor
        self.pixels = pixels
        self.always_runs_tower = always_runs_tower

    def collate(self, sequences: Sequence[Tokens]) -> list[TokenBatch]:
        if self.fast_path.layout == "single":
            return [self._with_pixels([sequence]) for sequence in sequences]
        return [self._with_pixels(sequences)]

    def _with_pixels(self, sequences: Sequence[Tokens]) -> TokenBatch:
        pixels = list(map(self.pixels, images_of(sequences)))
        if pixels or not self.always_runs_tower:
            batch = padded_batch(sequences)
        else:  # one more row, with a blank image and no label
            ids, blank = self.processor.blank_row
            batch, pixels = padded_batch([*sequences, Tokens(ids, [False] * len(ids))]), [blank]
            batch = replace(batch, places=batch.places[:-1], label_counts=batch.label_counts[:-1])
        # Padding repeats a row's last token, and must not pass for a place of an image.
        ids = batch.inputs["input_ids"]
        ids.masked_fill_((batch.inputs["attention_mask"] == 0) & (ids == self.processor.token_id), 0)
        return replace(batch, inputs=batch.inputs | self.processor.inputs(ids, pixels))
