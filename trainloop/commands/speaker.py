"""Answers prompts in the format that a model was trained on, for `trainloop generate`."""

import json
import sys
from collections.abc import Callable, Collection
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers

from trainloop.commands.rows import read_all
from trainloop.config.groups import DataSettings
from trainloop.data.cache import cache_root
from trainloop.data.images.in_rows import IMAGES, MARK
from trainloop.data.io.files import Row
from trainloop.data.io.readers import Reader
from trainloop.data.text.chat import Chat
from trainloop.data.text.formats import COLUMNS, read_prompt
from trainloop.data.text.messages import Conversation
from trainloop.data.text.prompts import as_messages, make_conversation, named_columns, named_prompt
from trainloop.data.text.spans import PlainText
from trainloop.errors import BadRow, UsageError
from trainloop.export.exported import Export
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.generation import generate, stop_tokens
from trainloop.models.towers import has_tower, tower_names
from trainloop.models.vision.generation import generate_with_images
from trainloop.models.vision.processor import ImageProcessor
from trainloop.parallel.devices import choose_device, fastest_precision
from trainloop.parallel.environment import Position

T = TypeVar("T")


class Speaker:
    def __init__(self, export: Export, options: dict[str, Any]) -> None:
        self.export, self.options = export, options
        device = choose_device(Position())
        in_bf16 = device.type == "cuda" and fastest_precision(device) == "bf16"
        in_4bit = options["load_in_4bit"]
        if in_4bit is None:  # the adapter has learned on the rounded weights, and the others may not fit
            in_4bit = export.adapter is not None and export.settings.get("load_in_4bit", False)
        self.eyes = _eyes(export, options)
        self.model, self.tokenizer = export.load(DeviceSetup(device, "bf16" if in_bf16 else "no"), in_4bit)
        if options["format"]:
            is_chat = options["format"] == "chat"
        else:
            is_chat = self.export.record.get("chat", bool(self.tokenizer.chat_template))
        if options["system"] and not is_chat:
            raise UsageError("--system needs a chat model, and this one was trained on plain text. Add --format chat.")
        self.settings = _row_settings(export.settings, options, is_chat)
        self.chat = None
        if is_chat:
            self.chat = Chat(self.tokenizer, self.settings.chat_template_kwargs, self.settings.chat_date, self.eyes)
        self.text = PlainText(self.tokenizer)
        ends_of_turn = self.chat.stop_ids if self.chat else []
        self.stop = stop_tokens(self.model.generation_config, *ends_of_turn, self.tokenizer.eos_token_id)
        self._warned: set[str] = set()
        torch.manual_seed(options["seed"])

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
        for note in [*conversation.notes, *tokens.notes]:
            self._warn(f"some prompts {note}")
        return tokens.as_prompt()

    def encode(self, prompt: str, history: list[dict[str, Any]]) -> list[int]:
        images = {"images": self.options["image"]} if self.options["image"] else {}
        if not (prompt.strip() or images):
            raise BadRow("the prompt is empty.")
        if self.chat or images:
            return self._encode_chat(make_conversation(images, history + as_messages(prompt), self.settings))
        if suffix := self.export.record.get("prompt_suffix"):
            prompt = prompt.removesuffix(" ") + suffix
        return self.text.encode_prompt(prompt)

    def answer(self, prompts: list[list[int]], limit: int | None = None) -> list[dict[str, Any]]:
        options = self.options
        beams = options["num_beams"] or self.export.settings.get("num_beams") or 1
        how: dict[str, Any] = {"stop": self.stop, "max_new_tokens": limit or options["max_new_tokens"]}
        how |= {"temperature": options["temperature"], "beams": beams}
        if self.eyes:
            answers = generate_with_images(self.model, self.eyes, prompts, **how)
        else:
            answers = generate(self.model, prompts, **how)
        return [{"answer": self.decode(ids), "stopped": stopped} for ids, stopped in answers]

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids)

    def answer_one(self, prompt: str, history: list[dict[str, Any]]) -> dict[str, Any]:
        return self.answer([self.encode(prompt, history)])[0]

    def answer_aloud(self, prompt: str, history: list[dict[str, Any]]) -> str:
        result = self.answer_one(prompt, history)
        print(result["answer"], flush=True)
        if not result["stopped"]:
            print("trainloop: the answer was cut off; --max-new-tokens allows a longer one.", file=sys.stderr)
        return result["answer"]

    def converse(self) -> None:
        print("Type a message. /reset forgets the conversation, and Ctrl-D ends it.", file=sys.stderr)
        history: list[dict[str, Any]] = []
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
                    answer = self.answer_aloud(prompt, history)
                    history += as_messages(prompt) + as_messages(answer, "assistant")
                except UsageError as error:
                    print(f"trainloop: {error} /reset starts afresh.", file=sys.stderr)

    def answer_file(self, spec: str) -> None:
        columns = named_columns(self.settings)
        are_required = self.options["prompt_field"] or self.options["prompt_template"]

        def read(row: Row) -> tuple[Any, list[int]]:
            if are_required or any(column in row for column in columns):
                prompt = read_prompt(row, self.settings)
            else:  # the file has other columns than the training rows had
                prompt = read_prompt(row, replace(self.settings, prompt_field=None, prompt_template=None))
                if isinstance(prompt, str):
                    prompt = self.fill_template(prompt)
            if isinstance(prompt, str):
                return prompt, self.encode(prompt, [])
            return list(map(_printable, prompt.messages)), self._encode_chat(prompt)

        for batch in self.read_in_batches(spec, [*COLUMNS, *columns], read):
            for (prompt, _), result in zip(batch, self.answer([ids for _, ids in batch]), strict=True):
                print(json.dumps({"prompt": prompt} | result, ensure_ascii=False), flush=True)

    def read_in_batches(self, spec: str, columns: Collection[str], read: Callable[[Row], T]) -> list[list[T]]:
        reader = Reader(spec, columns, split="test", sheet=self.options["sheet"], encoding=self.options["encoding"])
        items = read_all(reader, read)
        size = self.options["batch_size"]
        return [items[start : start + size] for start in range(0, len(items), size)]


def _eyes(export: Export, options: dict[str, Any]) -> ImageProcessor | None:
    """It has the export load its tower too. An adapter for the text part alone does not fit the whole model."""
    source, with_images = export.source, export.settings.get("with_images")
    is_for_text_part = export.adapter and not (with_images or tower_names(source.skeleton()))
    if not has_tower(source.config) or is_for_text_part:
        if options["image"]:
            raise UsageError(f"--image needs a model that sees, and {export.name} reads only text.")
        return None
    source.auto_class = transformers.AutoModelForImageTextToText
    return ImageProcessor(source, export.settings.get("processor_kwargs"), cache_root(None))


def _printable(message: dict[str, Any]) -> dict[str, Any]:
    if IMAGES not in message:
        return message
    names = [str(image) if isinstance(image, Path) else "(in the row)" for image in message[IMAGES]]
    return message | {"content": message["content"].replace(MARK, "<image>"), IMAGES: names}


def _row_settings(trained: dict[str, Any], options: dict[str, Any], is_chat: bool) -> DataSettings:
    """How prompts were built in training, unless a flag says otherwise."""
    columns = options if options["prompt_field"] or options["prompt_template"] else trained
    return DataSettings(
        train_path=[],
        prompt_field=columns.get("prompt_field"),
        prompt_template=columns.get("prompt_template"),
        chat=is_chat,
        system_prompt=trained.get("system_prompt") if options["system"] is None else options["system"],
        chat_template_kwargs=(trained.get("chat_template_kwargs") or {}) | (options["chat_template_kwargs"] or {}),
        chat_date=trained.get("chat_date"),
    )
