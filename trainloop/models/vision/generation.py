"""Generates from prompts that may hold images."""

from functools import partial
from typing import Any

from trainloop.data.example import PromptIds
from trainloop.models.generation import generate
from trainloop.models.vision.processor import ImageProcessor


def generate_with_images(
    model: Any, processor: ImageProcessor, prompts: list[list[int]], in_step: bool = False, **options: Any
) -> list[tuple[list[int], bool]]:
    """As `generate`. Ranks that are `in_step` must all run the tower, so one without an image adds a blank one."""
    images = [image for prompt in prompts if isinstance(prompt, PromptIds) for image in prompt.images]
    pixels, batch = list(map(processor.pixels, images)), list(prompts)
    if in_step and not pixels:
        ids, blank = processor.blank_row
        pixels, batch = [blank], [*batch, ids]
    further_inputs = partial(processor.inputs, pixels=pixels)
    answers = generate(model, batch, in_step=in_step, further_inputs=further_inputs, **options)
    return answers[: len(prompts)]
