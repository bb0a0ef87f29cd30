"""Puts prompts to a model in the format that it was trained on, for `trainloop generate`."""

import json
import sys
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch

from trainloop.config.flags import config_from_dict
from trainloop.config.migrations import with_implied_settings
from trainloop.data.example import PromptIds, UnusedKey
from trainloop.data.io.readers import Reader
from trainloop.data.rows import Row, WatchedRow
from trainloop.data.text.conversation import Conversation, Message, Turn
from trainloop.data.text.formats import COLUMNS, read_prompt
from trainloop.data.text.prompts import as_turns, make_conversation, named_columns, named_prompt
from trainloop.errors import BadRow, UsageError
from trainloop.exports.exported import Export
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.integrity import RESTORE
from trainloop.models.language_model import LanguageModel
from trainloop.models.loading import load_generation_config
from trainloop.models.vision.model import VisionLanguageModel
from trainloop.parallel.devices import choose_device, setup_to_generate
from trainloop.parallel.environment import Position
from trainloop.tasks.lm import open_language_model

T = TypeVar("T")


class Prompter:
    def __init__(self, export: Export, options: dict[str, Any]) -> None:
        self.export, self.options = export, options
        self.model = _open(export, options)
        self.tokenizer = self.model.tokenizer
        if options["format"]:
            is_chat = options["format"] == "chat"
        else:
            is_chat = self.export.record.get("chat", bool(self.tokenizer.chat_template))
        if options["system"] and not is_chat:
            raise UsageError("--system needs a chat model, and this one was trained on plain text. Add --format chat.")
        self.model.is_chat = is_chat
        self.settings = replace(self.model.config.data, chat=is_chat)
        self.chat = self.model.chat if is_chat else None
        self.text = self.model.text
        self.stop: list[int] | None = None  # the model's own
        self._warned: set[str] = set()
        self._setup: DeviceSetup | None = None

    def _load(self, prompts: list[list[int]]) -> DeviceSetup:
        """Once the first prompts are known to be in order, and whether they need the vision tower."""
        if self._setup is None:
            model = self.model
            has_images = any(isinstance(prompt, PromptIds) and prompt.images for prompt in prompts)
            if has_images and isinstance(model, VisionLanguageModel) and not model.uses_images:
                model.use_images(trains_tower=False)
            self._setup = setup_to_generate(choose_device(Position()))
            model.load(self._setup, data=None)
            model.to(self._setup.device).eval()
            if self.export.adapter:
                load_generation_config(model.transformer, self.export.folder, RESTORE)
            torch.manual_seed(self.options["seed"])
        return self._setup

    def fill_template(self, text: str) -> str:
        """A prompt that comes without columns takes the place of the template's, if that has only one."""
        if not self.settings.prompt_template:
            return text
        columns = set(named_columns(self.settings))
        if len(columns) > 1:
            self._warn(f"give the whole prompt, in the form {self.settings.prompt_template!r}, or a --file of columns")
            return text
        return str(named_prompt(dict.fromkeys(columns, text), self.settings))

    def _warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            print(f"trainloop: {text}.", file=sys.stderr)

    def _encode_chat(self, conversation: Conversation) -> list[int]:
        if not self.chat:
            raise BadRow("it is a chat, but the model was trained on plain text. Add --format chat.")
        tokens = self.chat.encode_prompt(conversation)
        for note in tokens.notes:
            self._warn(f"{note} is not used" if isinstance(note, UnusedKey) else f"some prompts {note}")
        return tokens.as_prompt()

    def encode(self, prompt: str, history: list[Turn]) -> list[int]:
        images = {"images": self.options["image"]} if self.options["image"] else {}
        if not (prompt.strip() or images):
            raise BadRow("the prompt is empty.")
        if self.chat or images:
            return self._encode_chat(make_conversation(images, history + as_turns(prompt), self.settings))
        if suffix := self.export.record.get("prompt_suffix"):
            prompt = prompt.removesuffix(" ") + suffix
        return self.text.encode_prompt(prompt)

    def answer(self, prompts: list[list[int]], limit: int | None = None) -> list[dict[str, Any]]:
        return [{"answer": self.decode(ids), "stopped": stopped} for ids, stopped in self.answer_ids(prompts, limit)]

    def answer_ids(self, prompts: list[list[int]], limit: int | None) -> list[tuple[list[int], bool]]:
        options = self.options
        beams = options["num_beams"] or self.export.settings.get("num_beams") or 1
        with self._load(prompts).autocast():
            return self.model.answer_ids(
                prompts, limit or options["max_new_tokens"], self.stop, temperature=options["temperature"], beams=beams
            )

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids)

    def answer_one(self, prompt: str, history: list[Turn]) -> dict[str, Any]:
        return self.answer([self.encode(prompt, history)])[0]

    def answer_aloud(self, prompt: str, history: list[Turn]) -> list[Turn]:
        """Returns the turns that it adds to the chat."""
        result = self.answer_one(prompt, history)
        print(result["answer"], flush=True)
        if not result["stopped"]:
            print("trainloop: the answer was cut off; --max-new-tokens allows a longer one.", file=sys.stderr)
        return as_turns(result["answer"], "assistant")

    def converse(self) -> None:
        print("Type a message. /reset forgets the conversation, and Ctrl-D ends it.", file=sys.stderr)
        history: list[Turn] = []
        while True:
            try:
                line = input("> " if sys.stdin.isatty() else "")
            except (EOFError, KeyboardInterrupt):
                return
            if line.strip() == "/reset":
                history = []
            elif line.strip():
                try:
                    prompt = self.fill_template(line)
                    history += as_turns(prompt) + self.answer_aloud(prompt, history)
                except UsageError as error:
                    print(f"trainloop: {error} /reset starts afresh.", file=sys.stderr)

    def answer_row(self, row: Row) -> dict[str, Any]:
        return self.answer([self._read_row(row)[1]])[0]

    def _read_row(self, row: Row) -> tuple[Any, list[int]]:
        """Its prompt to print, and that prompt's tokens."""
        are_required = self.options["prompt_field"] or self.options["prompt_template"]
        if are_required or any(column in row for column in named_columns(self.settings)):
            prompt = read_prompt(row, self.settings)
        else:  # it has other columns than the training rows had
            prompt = read_prompt(row, replace(self.settings, prompt_field=None, prompt_template=None))
            if isinstance(prompt, str):
                prompt = self.fill_template(prompt)
        if isinstance(prompt, str):
            return prompt, self.encode(prompt, [])
        return list(map(_printable, prompt.turns)), self._encode_chat(prompt)

    def answer_file(self, spec: str) -> None:
        batches = self.read_in_batches(spec, [*COLUMNS, *named_columns(self.settings)], self._read_row)
        self._load([ids for batch in batches for _, ids in batch])
        for batch in batches:
            for (prompt, _), result in zip(batch, self.answer([ids for _, ids in batch]), strict=True):
                print(json.dumps({"prompt": prompt} | result, ensure_ascii=False, default=Turn.as_message), flush=True)

    def read_in_batches(self, spec: str, columns: Collection[str], read: Callable[[Row], T]) -> list[list[T]]:
        """All rows are checked before the first is answered."""
        reader = Reader(spec, columns, split="test", sheet=self.options["sheet"], encoding=self.options["encoding"])
        items = []
        for file, (line, row, _) in reader:
            try:
                if isinstance(row, BadRow):
                    raise row
                items.append(read(WatchedRow(row, folder=reader.folder_of(file))))
            except BadRow as error:
                raise UsageError(f"{reader.source(file, line)}: {error}") from None
        for file, remark in reader.remarks:
            self._warn(f"in {reader.files[file]}, {remark}")
        size = self.options["batch_size"]
        return [items[start : start + size] for start in range(0, len(items), size)]


def _open(export: Export, options: dict[str, Any]) -> LanguageModel:
    """With the settings that built its prompts in training, unless a flag says otherwise. No weights are read."""
    trained = export.settings
    columns = options if options["prompt_field"] or options["prompt_template"] else trained
    in_4bit = options["load_in_4bit"]
    if in_4bit is None:  # the adapter has learned on the rounded weights, and the others may not fit
        in_4bit = export.adapter is not None and trained.get("load_in_4bit", False)
    system_prompt = trained.get("system_prompt") if options["system"] is None else options["system"]
    settings = {
        **export.settings_to_load(),
        **{name: trained.get(name) for name in ("chat_date", "processor_kwargs", "with_images")},
        "trust_remote_code": export.trust_remote_code,
        "load_in_4bit": in_4bit,
        "quantize_experts": with_implied_settings(trained).get("quantize_experts", True),
        "ctx_len": 0,
        "prompt_field": columns.get("prompt_field"),
        "prompt_template": columns.get("prompt_template"),
        "system_prompt": system_prompt or None,
        "chat_template_kwargs": (trained.get("chat_template_kwargs") or {}) | (options["chat_template_kwargs"] or {}),
    }
    model = open_language_model(config_from_dict(settings, required=()), frozen=export.adapter is None)
    if options["image"] and not isinstance(model, VisionLanguageModel):
        raise UsageError(f"--image needs a vision-language model, and {export.name} reads only text.")
    return model


def _printable(turn: Turn) -> Message:
    names = [str(image) if isinstance(image, Path) else "(in the row)" for image in turn.images]
    return turn.as_message(image="<image>") | ({"images": names} if names else {})
