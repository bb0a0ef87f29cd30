"""A language model with a tower for images. Until `use_images` is called, it trains as its text part alone."""

import base64
import io
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import transformers
from torch import Tensor, nn

from trainloop.config.config import Config
from trainloop.data.cache import cache_root
from trainloop.data.dataset import Data
from trainloop.data.example import Example, ImageRef, PromptIds, Tokens, images_of, sequences_of
from trainloop.data.images.files import read_again
from trainloop.data.images.pixels import decode
from trainloop.data.text.chat import Chat
from trainloop.errors import UsageError
from trainloop.models.check.self_check import SelfCheck
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.fast.scoring import Scorer
from trainloop.models.generation import generate
from trainloop.models.language_model import LanguageModel
from trainloop.models.loading import Source
from trainloop.models.parts import PROCESSOR_FILES
from trainloop.models.vision.processor import ImageProcessor, Pixels
from trainloop.models.vision.scoring import ImageScorer, ImageSelfCheck, blank_inputs

THUMBNAIL = (160, 160)
THREADS = 4
MOST_IMAGES_AHEAD = 32  # one that is split into tiles takes up to 100 MB


class VisionLanguageModel(LanguageModel):
    uses_images = False

    def __init__(self, config: Config, source: Source, processor_options: dict[str, Any] | None, frozen: bool) -> None:
        super().__init__(config, source, frozen=frozen)
        self.processor = ImageProcessor(source, processor_options, cache_root(config.data.cache_dir))
        self._prefetcher = _Prefetcher(self.processor.pixels)

    def use_images(self, trains_tower: bool) -> None:
        if self.config.hardware.sequence_parallel > 1:
            raise UsageError("--sequence-parallel needs packed rows, and rows with images are padded. Drop it.")
        self.uses_images, self.trains_towers = True, trains_tower
        self.source.auto_class = transformers.AutoModelForImageTextToText
        self.plan_what_trains()

    def trial_inputs(self) -> dict[str, Tensor]:
        return blank_inputs(self.processor) if self.uses_images else super().trial_inputs()

    @cached_property
    def chat(self) -> Chat:
        settings = self.config.data
        return Chat(self.tokenizer, settings.chat_template_kwargs, settings.chat_date, processor=self.processor)

    def encoding_key(self) -> dict[str, Any]:
        found = filter(None, map(self.source.find_file, PROCESSOR_FILES))
        return super().encoding_key() | {"processor": [file.read_bytes().hex() for file in found]}

    # Training

    def self_check(self, setup: DeviceSetup, data: Data | None) -> SelfCheck:
        check = super().self_check(setup, data)
        return ImageSelfCheck(**vars(check), processor=self.processor) if self.uses_images else check

    def _scorer(self, setup: DeviceSetup) -> Scorer:
        if not self.uses_images:
            return super()._scorer(setup)
        # DeepSpeed reduces gradients as they arrive, so each rank must compute the same ones.
        tower_has_gradients = self.trains_towers or bool(self.config.model.unfreeze or self.init_adapter)
        in_step = setup.sharded or (tower_has_gradients and setup.sharding.kind != "none")
        arguments = self.transformer, self.fast_path, self.config.model.router_aux_loss_coef, setup.sharded
        return ImageScorer(
            *arguments, processor=self.processor, pixels=self._prefetcher.take, always_runs_tower=in_step
        )

    def prefetch(self, examples: Sequence[Example]) -> None:
        """Start to decode their images, for `collate`."""
        self._prefetcher.expect(images_of(sequences_of(examples)))

    # Generating and saving

    def answer_ids(
        self, prompts: list[list[int]], max_new_tokens: int, stop: list[int] | None = None, **search: Any
    ) -> list[tuple[list[int], bool]]:
        if not self.uses_images:
            return super().answer_ids(prompts, max_new_tokens, stop, **search)
        images = [image for prompt in prompts if isinstance(prompt, PromptIds) for image in prompt.images]
        pixels, batch = list(map(self.processor.pixels, images)), list(prompts)
        if self.score.sharded and not pixels:  # all ranks must run the tower, so this one adds a blank image
            ids, blank = self.processor.blank_row
            pixels, batch = [blank], [*batch, ids]
        search |= {"in_step": self.score.sharded, "further_inputs": partial(self.processor.inputs, pixels=pixels)}
        answers = generate(self.transformer, batch, stop or self.stop_tokens(), max_new_tokens, **search)
        return answers[: len(prompts)]

    def continue_row(self, row: Tokens, start: int, max_new_tokens: int) -> dict[str, Any]:
        sample: dict[str, Any] = super().continue_row(row, start, max_new_tokens)
        if row.images:
            prompt = Tokens(row.ids[:start], row.scored[:start], images=row.as_prompt(start).images)
            sample["prompt"] = self.tokenizer.decode(self._without_images(prompt).ids)
            sample["thumbnails"] = list(map(_thumbnail, row.images))
        return sample

    def show(self, example: Example) -> list[tuple[str, bool]]:
        return super().show(replace(example, sequences=list(map(self._without_images, example.sequences))))

    def _without_images(self, sequence: Tokens) -> Tokens:
        """For people to read: a few words stand in for the hundreds of tokens of each image."""
        ids, scored = list(sequence.ids), list(sequence.scored)
        for image in reversed(sequence.images):
            words = f"[{Path(image.file).name}, {image.stop - image.start} tokens]"
            label = self.tokenizer.encode(words, add_special_tokens=False)
            ids[image.start : image.stop], scored[image.start : image.stop] = label, [False] * len(label)
        return Tokens(ids, scored)

    def export(self, weights: dict[nn.Parameter, Tensor], folder: Path) -> None:
        super().export(weights, folder)
        if self.uses_images:
            self.processor.save(folder)


class _Prefetcher:
    """Decodes and resizes images in threads, while the model works on earlier ones."""

    def __init__(self, load: Callable[[ImageRef], Pixels]) -> None:
        self._load = load
        self._pool = ThreadPoolExecutor(THREADS, thread_name_prefix="trainloop-images")
        self._waiting: deque[ImageRef] = deque()
        self._started: dict[str, Future[Pixels]] = {}  # by digest

    def expect(self, images: Iterable[ImageRef]) -> None:
        """In about the order in which they will be taken. Any others that have been started are forgotten."""
        self._waiting = deque({image.digest: image for image in images}.values())
        wanted = {image.digest for image in self._waiting}
        self._started = {digest: future for digest, future in self._started.items() if digest in wanted}
        self._start_more()

    def take(self, image: ImageRef) -> Pixels:
        future = self._started.pop(image.digest, None)
        self._start_more()
        return future.result() if future else self._load(image)

    def _start_more(self) -> None:
        while self._waiting and len(self._started) < MOST_IMAGES_AHEAD:
            image = self._waiting.popleft()
            if image.digest not in self._started:
                self._started[image.digest] = self._pool.submit(self._load, image)


def _thumbnail(image: ImageRef) -> str:
    """A JPEG in base64."""
    picture, file = decode(read_again(image), image.file), io.BytesIO()
    picture.thumbnail(THUMBNAIL)
    picture.save(file, "JPEG")
    return base64.b64encode(file.getvalue()).decode()
