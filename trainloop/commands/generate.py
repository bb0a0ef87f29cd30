"""`trainloop generate`."""

import json
import sys
from collections.abc import Sequence
from itertools import islice
from typing import Any

from trainloop.errors import BadRow, UsageError
from trainloop.flags import Parser


def main(argv: Sequence[str]) -> int:
    parser = Parser(
        "trainloop generate", "Answer a prompt, a file of them, or what you type, in the model's own format."
    )
    parser.add_argument("model", metavar="MODEL", help="A run's output folder, an adapter, or any model.")
    parser.add_argument("--prompt", help="One prompt. With neither this nor --file, an interactive session starts.")
    parser.add_argument("--file", help="Prompts, in any file that training reads. Answers are printed as JSON Lines.")
    parser.add_argument("--prompt-field", help="The file's column of prompts. Default: as in training.")
    parser.add_argument("--system", help="A system message, for a chat model.")
    parser.add_argument("--format", choices=["chat", "text"], help="Default: what the model was trained on.")
    parser.add_argument("--max-new-tokens", type=int, default=256, help="The longest answer.")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 always takes the likeliest token.")
    parser.add_argument("--batch-size", type=int, default=8, help="Prompts answered at once.")
    parser.add_argument("--seed", type=int, default=42, help="For sampling.")
    parser.add_argument("--model-name", help="An adapter's base model, if it has moved.")
    parser.add_argument("--trust-remote-code", action="store_true", help="Run code that comes with the model.")
    options = vars(parser.get_defaults()) | parser.parse(argv)
    if options["prompt"] is not None and options["file"]:
        raise UsageError("--prompt and --file exclude each other. Drop one of them.")
    if min(options["max_new_tokens"], options["batch_size"]) < 1 or not options["temperature"] >= 0:
        raise UsageError("--max-new-tokens and --batch-size must be at least 1, and --temperature at least 0.")
    speaker = Speaker(options)
    if options["file"]:
        speaker.answer_file(options["file"])
    elif options["prompt"] is not None:
        speaker.answer_aloud(options["prompt"], speaker.opening())
    else:
        speaker.converse()
    return 0


class Speaker:
    def __init__(self, options: dict[str, Any]) -> None:
        import torch

        from trainloop.backends.base import resolve_precision
        from trainloop.commands.export_files import Export
        from trainloop.data.chat import Chat
        from trainloop.data.spans import PlainText
        from trainloop.model.generation import stop_tokens

        self.options = options
        self.export = Export(options["model"], options["model_name"], options["trust_remote_code"])
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        in_bf16 = device.type == "cuda" and resolve_precision("auto", device) == "bf16"
        model, self.tokenizer = self.export.load(torch.bfloat16 if in_bf16 else torch.float32)
        self.model = model.to(device)
        is_chat = self.export.record.get("chat", bool(self.tokenizer.chat_template))
        self.chat = Chat(self.tokenizer) if options["format"] == "chat" or (is_chat and not options["format"]) else None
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
        return self.text.encode(prompt.removesuffix(" "), "", close=False).ids

    def answer(self, prompts: list[list[int]]) -> list[dict[str, Any]]:
        from trainloop.model.generation import generate

        answers = generate(self.model, prompts, self.stop, self.options["max_new_tokens"], self.options["temperature"])
        return [{"answer": self.tokenizer.decode(ids), "stopped": stopped} for ids, stopped in answers]

    def answer_aloud(self, prompt: str, history: list[dict[str, Any]]) -> str:
        (result,) = self.answer([self.encode(prompt, history)])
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
        from trainloop.data.files import column_name
        from trainloop.data.formats import COLUMNS, read_prompt
        from trainloop.data.readers import Reader

        field = self.options["prompt_field"] or self.export.record.get("settings", {}).get("prompt_field")
        field = field and column_name(field)
        reader = Reader(spec, [*COLUMNS, *filter(None, [field])], split="test")
        prompts: list[tuple[Any, list[int]]] = []
        for file, (line, row) in reader:  # all are checked before the first is answered
            try:
                if isinstance(row, BadRow):
                    raise row
                prompt, tools = read_prompt(row, field, required=bool(self.options["prompt_field"]))
                if isinstance(prompt, str):
                    prompts.append((prompt, self.encode(prompt, self.opening())))
                elif self.chat:
                    prompts.append((prompt, self.chat.encode_prompt(prompt, tools)))
                else:
                    raise BadRow("it is a chat, but the model was trained on plain text. Add --format chat.")
            except BadRow as error:
                raise UsageError(f"{reader.files[file]}:{line}: {error}") from None
        remaining = iter(prompts)
        while batch := list(islice(remaining, self.options["batch_size"])):
            for (prompt, _), result in zip(batch, self.answer([ids for _, ids in batch]), strict=True):
                print(json.dumps({"prompt": prompt} | result, ensure_ascii=False), flush=True)
