"""Scores padded rows that may hold images, and checks that at start-up."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainloop.data.example import ImageRef, Tokens, images_of
from trainloop.models.causality import refuse_if_it_sees_ahead
from trainloop.models.check.self_check import Forwards, SelfCheck, own_logprobs, scored_by
from trainloop.models.fast.batch import TokenBatch, padded_batch
from trainloop.models.fast.head import pick_logprobs
from trainloop.models.fast.path import FastPath
from trainloop.models.fast.scoring import Scorer
from trainloop.models.miniature import probe_rows
from trainloop.models.vision.processor import ImageProcessor, Pixels

SIZES_BY_ROW = [[(90, 60)], [(64, 64), (60, 150)]]
ANSWER, LABELS = " That is a cat on a mat.", 4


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


@dataclass
class ImageSelfCheck(SelfCheck):
    """The reference is the model's own forward on what its processor makes of each row."""

    processor: ImageProcessor

    def _techniques(self) -> frozenset[str]:
        """An image may change its row's positions and mask, which only the model's own code knows how to do."""
        return super()._techniques() - {"packing"}

    def _forwards(self, model: Any) -> tuple[Forwards, Callable[[FastPath], Forwards]]:
        from PIL import Image

        processor = self.processor
        refuse_if_it_sees_ahead(model, self.real.source.name)
        text_rows = probe_rows(model, self.longest)
        for row in text_rows:
            row.ids = [0 if token == processor.token_id else token for token in row.ids]

        generator = np.random.default_rng(0)
        pictures: dict[str, Pixels] = {}
        image_rows, own_inputs = [], []
        for sizes in SIZES_BY_ROW:
            shown = {str(size): Image.fromarray(generator.integers(256, size=(*size, 3), dtype="u1")) for size in sizes}
            text = f"Look {processor.placeholder}" * len(shown) + ANSWER
            own_inputs.append(processor.encode(text, list(shown.values()), return_tensors="pt"))
            ids = own_inputs[-1]["input_ids"][0].tolist()
            scored = [index >= len(ids) - LABELS for index in range(len(ids))]
            image_rows.append(Tokens(ids, scored, images=tuple(ImageRef("", name) for name in shown)))
            pictures |= {name: processor.pixels_of(picture) for name, picture in shown.items()}

        def own() -> Forwards:
            yield from own_logprobs(model, text_rows)
            for inputs in own_inputs:
                logits = model(**inputs.to(model.device), use_cache=False, logits_to_keep=LABELS + 1).logits
                logprobs = pick_logprobs(logits[0, -LABELS - 1 : -1], inputs["input_ids"][0, -LABELS:])
                yield logprobs, logprobs.sum()

        def by_path(fast_path: FastPath) -> Forwards:
            weight = self.real.config.model.router_aux_loss_coef
            scorer = ImageScorer(model, fast_path, weight, processor=processor, pixels=lambda ref: pictures[ref.digest])
            return scored_by(scorer, text_rows + image_rows)

        return own(), by_path


def blank_inputs(processor: ImageProcessor) -> dict[str, Tensor]:
    """A miniature is too narrow if it cannot run these."""
    ids, pixels = processor.blank_row
    return {"input_ids": torch.tensor([ids])} | processor.inputs(torch.tensor([ids]), [pixels])
