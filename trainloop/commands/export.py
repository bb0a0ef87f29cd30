"""`trainloop export`."""

import re
import shlex
from collections.abc import Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainloop.commands.folders import unused_folder
from trainloop.config.parser import Parser
from trainloop.config.setting import flag
from trainloop.errors import UsageError

if TYPE_CHECKING:
    from trainloop.export.exported import Export

OWN_PROMPTS = 4
_FOR_THE_HUB, _FOR_A_RUNTIME = ("repo", "public", "merge"), ("output_dir", "quantize", "no_verify")


def main(argv: Sequence[str]) -> int:
    parser = Parser("trainloop export", "Convert a model for llama.cpp or Ollama and verify it there, or upload it.")
    parser.add_argument("model", metavar="RUN", help="A run's output folder, a checkpoint, an adapter, or any model.")
    parser.add_argument("--to", required=True, choices=["gguf", "ollama", "hub"], help="gguf is for llama.cpp.")
    parser.add_argument("--output-dir", help="A new or empty folder, for gguf and ollama.")
    parser.add_argument("--quantize", type=str.lower, choices=["q8_0", "q4_k_m"], help="Default: 16 bits.")
    parser.add_argument("--no-verify", action="store_true", help="Do not try the result in its runtime.")
    parser.add_argument("--repo", help="The name on the hub, as owner/model.")
    parser.add_argument("--public", action="store_true", help="Let everyone see the repository.")
    parser.add_argument("--merge", action="store_true", help="Upload the whole model instead of an adapter.")
    parser.add_argument("--model-name", help="An adapter's base model, if it has moved.")
    parser.add_argument("--trust-remote-code", action="store_true", help="Run code that comes with the model.")
    options = vars(parser.get_defaults()) | parser.parse(argv)
    used, unused = (_FOR_THE_HUB, _FOR_A_RUNTIME) if options["to"] == "hub" else (_FOR_A_RUNTIME, _FOR_THE_HUB)
    if not options[used[0]]:
        raise UsageError(f"--to {options['to']} needs {flag(used[0])}.")
    if given := [name for name in unused if options[name]]:
        raise UsageError(f"{flag(given[0])} has no effect with --to {options['to']}. Drop it.")
    target = unused_folder(options["output_dir"]) if options["output_dir"] else None
    from trainloop.export.hub import upload
    from trainloop.monitor.progress import configure_logging
    from trainloop.tasks.snapshots import open_model

    configure_logging(is_main=True)
    export = open_model(options["model"], options["model_name"], options["trust_remote_code"])
    if target is None:
        print(f"Uploaded to {upload(export, options['repo'], options['public'], options['merge'])}.")
    else:
        _convert(export, target, options)
    return 0


def _convert(export: "Export", target: Path, options: dict[str, Any]) -> None:
    from trainloop.export.serving.conversion import convert
    from trainloop.export.serving.runtimes import GGUF, MODELFILE

    export.require_language_model("export")
    prompts = None if options["no_verify"] else _own_prompts(export)
    findings = convert(export, options["to"], target, options["quantize"], prompts)
    print(f"Wrote {target}.", *findings, sep="\n")
    if template := export.settings.get("prompt_template"):
        print(f"It was trained on prompts of the form {template!r}. Send them in that form.")
    if options["to"] == "ollama":
        name = re.sub(r"[^a-z0-9]+", "-", target.name.lower()).strip("-") or "tuned"
        print(f"To use it: ollama create {name} -f {shlex.quote(str(target / MODELFILE))} && ollama run {name}")
    else:
        print(f"To use it: llama-server --jinja -m {shlex.quote(str(target / GGUF))}")


def _own_prompts(export: "Export") -> list[Any]:
    """A few of its run's test rows, if those are at hand. On them the model answers briefly, and stops."""
    from trainloop.commands.scoring import own_test_rows
    from trainloop.config.files import split_name
    from trainloop.config.groups import DataSettings
    from trainloop.data.io.readers import Reader
    from trainloop.data.text.formats import COLUMNS, read_prompt
    from trainloop.data.text.prompts import as_messages, named_columns

    is_chat = export.record.get("chat", False)
    columns = {name: export.settings.get(name) for name in ("prompt_field", "prompt_template")}
    settings = DataSettings(train_path=[], chat=is_chat, **columns)  # type: ignore[arg-type]
    prompts: list[Any] = []
    with suppress(UsageError):
        found = own_test_rows(export)
        _, location = split_name(found["test_path"][0])
        known = [*COLUMNS, *named_columns(settings)]
        reader = Reader(location, known, split="test", sheet=found.get("sheet"), encoding=found.get("encoding"))
        for _, (_, row, _) in islice(reader, OWN_PROMPTS):
            if isinstance(row, Exception):
                continue
            prompt = read_prompt(row, settings)
            if isinstance(prompt, str):
                prompts.append(as_messages(prompt) if is_chat else prompt.removesuffix(" "))
            elif is_chat and not (prompt.tools or prompt.variables) and _is_plain(prompt.messages):
                prompts.append(prompt.messages)
    return prompts


def _is_plain(messages: list[dict[str, Any]]) -> bool:
    """Questions and answers in turn, perhaps behind a system prompt."""
    roles = "".join(message["role"][0] for message in messages)
    has_only_text = all(message.keys() == {"role", "content"} for message in messages)
    return has_only_text and re.fullmatch("s?(ua)*u", roles) is not None
