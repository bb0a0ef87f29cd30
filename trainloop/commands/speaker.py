"""Answers prompts in the format that a model was trained on, for `trainloop generate`."""

import json
import sys
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import torch

from trainloop.data.io.files import Row, column_name
from trainloop.data.io.readers import Reader
from trainloop.data.text.chat import Chat
from trainloop.data.text.formats import COLUMNS, read_prompt
from trainloop.data.text.spans import PlainText
from trainloop.errors import BadRow, UsageError
from trainloop.export.exported import Export
from trainloop.models.generation import generate, stop_tokens
from trainloop.parallel.devices import fastest_precision

T = TypeVar("T")


class Speaker:
    def __init__(self, export: Export, options: dict[str, Any]) -> None:
        self.export, self.options = export, options
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        in_bf16 = device.type == "cuda" and fastest_precision(device) == "bf16"
        model, self.tokenizer = self.export.load(torch.bfloat16 if in_bf16 else torch.float32)
        self.model = model.to(device)
        if options["format"]:
            is_chat = options["format"] == "chat"
        else:
            is_chat = self.export.record.get("chat", bool(self.tokenizer.chat_template))
        self.chat = Chat(self.tokenizer) if is_chat else None
        if options["system"] and not self.chat:
            raise UsageError("--system needs a chat model, and this one was trained on plain text. Add --format chat.")
        self.text = PlainText(self.tokenizer)
        end_of_turn = self.chat.end_of_turn_id if self.chat else None
        self.stop = stop_tokens(model.generation_config, end_of_turn, self.tokenizer.eos_token_id)
        torch.manual_seed(options["seed"])

    def opening(self) -> list[dict[str, Any]]:
        return [{"role": "system", "content": self.options["system"]}] if self.options["system"] else []

    def encode(self, prompt: str, history: list[dict[str, Any]]) -> list[int]:
        if not prompt.strip():
            raise BadRow("the prompt is empty.")
        if self.chat:
            return self.chat.encode_prompt([*history, {"role": "user", "content": prompt}])
        # In training, a space at the prompt's end went with the answer's first token.
        text = prompt.removesuffix(" ") + self.export.record.get("prompt_suffix", "")
        return self.text.encode(text, "", close=False).ids

    def answer(self, prompts: list[list[int]], limit: int | None = None) -> list[dict[str, Any]]:
        options = self.options
        beams = options["num_beams"] or self.export.settings.get("num_beams", 1)
        answers = generate(
            self.model, prompts, self.stop, limit or options["max_new_tokens"], options["temperature"], beams
        )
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
        history = self.opening()
        while True:
            try:
                line = input("> " if sys.stdin.isatty() else "")
            except (EOFError, KeyboardInterrupt):
                return
            if line.strip() == "/reset":
                history = self.opening()
            elif line.strip():
                try:
                    answer = self.answer_aloud(line, history)
                    history += [{"role": "user", "content": line}, {"role": "assistant", "content": answer}]
                except UsageError as error:
                    print(f"trainloop: {error} /reset starts afresh.", file=sys.stderr)

    def answer_file(self, spec: str) -> None:
        field = self.options["prompt_field"] or self.export.settings.get("prompt_field")
        field = field and column_name(field)

        def read(row: Row) -> tuple[Any, list[int]]:
            prompt, tools = read_prompt(row, field, required=bool(self.options["prompt_field"]))
            if isinstance(prompt, str):
                return prompt, self.encode(prompt, self.opening())
            if not self.chat:
                raise BadRow("it is a chat, but the model was trained on plain text. Add --format chat.")
            return prompt, self.chat.encode_prompt(prompt, tools)

        for batch in self.read_in_batches(spec, [*COLUMNS, *filter(None, [field])], read):
            for (prompt, _), result in zip(batch, self.answer([ids for _, ids in batch]), strict=True):
                print(json.dumps({"prompt": prompt} | result, ensure_ascii=False), flush=True)

    def read_in_batches(self, spec: str, columns: Collection[str], read: Callable[[Row], T]) -> list[list[T]]:
        """All rows are checked before the first is answered."""
        reader, items, size = Reader(spec, columns, split="test"), [], self.options["batch_size"]
        for file, (line, row) in reader:
            try:
                if isinstance(row, BadRow):
                    raise row
                items.append(read(row))
            except BadRow as error:
                raise UsageError(f"{reader.files[file]}:{line}: {error}") from None
        return [items[start : start + size] for start in range(0, len(items), size)]
