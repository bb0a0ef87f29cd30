"""`trainloop export`."""

import re
import shlex
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from trainloop.commands.folders import ResultFolder, add_folder_flags, result_folder
from trainloop.commands.merge import add_base_flags, open_export
from trainloop.config.parser import Parser
from trainloop.config.setting import flag
from trainloop.errors import UsageError
from trainloop.processes import handling

_FOR_THE_HUB, _FOR_A_RUNTIME = ("repo", "public", "merge"), ("output_dir", "quantize", "no_verify", "converter")


def main(argv: Sequence[str]) -> int:
    parser = Parser("trainloop export", "Convert a model for llama.cpp or Ollama and verify it there, or upload it.")
    parser.add_argument("model", metavar="RUN", help="A run's output folder, a checkpoint, an adapter, or any model.")
    parser.add_argument("--to", required=True, choices=["gguf", "ollama", "hub"], help="gguf is for llama.cpp.")
    add_folder_flags(parser, required=False)
    parser.add_argument("--quantize", type=str.lower, choices=["q8_0", "q4_k_m"], help="Default: 16 bits.")
    parser.add_argument("--no-verify", action="store_true", help="Do not try the result in its runtime.")
    parser.add_argument("--converter", help="llama.cpp's convert_hf_to_gguf.py, to run instead of our own converter.")
    parser.add_argument("--repo", help="The name on the hub, as owner/model.")
    parser.add_argument("--public", action="store_true", help="Let everyone see the repository.")
    parser.add_argument("--merge", action="store_true", help="Upload the whole model instead of an adapter.")
    add_base_flags(parser)
    options = parser.parse(argv)
    used, unused = (_FOR_THE_HUB, _FOR_A_RUNTIME) if options["to"] == "hub" else (_FOR_A_RUNTIME, _FOR_THE_HUB)
    if not options[used[0]]:
        raise UsageError(f"--to {options['to']} needs {flag(used[0])}.")
    if given := [name for name in unused if options[name]]:
        raise UsageError(f"{flag(given[0])} has no effect with --to {options['to']}. Drop it.")
    if options["converter"] and not Path(options["converter"]).expanduser().is_file():
        raise UsageError(f"--converter {options['converter']} is no file. Give llama.cpp's convert_hf_to_gguf.py.")
    if options["to"] == "hub":
        with handling(signal.default_int_handler):  # so that a merged copy is removed
            _upload(options)
    else:
        with result_folder(options["output_dir"], "export", options["overwrite"]) as target:
            _convert(target, options)
    return 0


def _upload(options: dict[str, Any]) -> None:
    from trainloop.exports.hub import Destination, upload

    destination = Destination(options["repo"], options["public"], options["overwrite"])
    print(*upload(open_export(options), destination, options["merge"]), sep="\n")


def _convert(target: ResultFolder, options: dict[str, Any]) -> None:
    from trainloop.commands.own_prompts import own_prompts, tool_requests
    from trainloop.exports.serving.conversion import Conversion
    from trainloop.exports.serving.runtimes import GGUF, MODELFILE

    target.refuse_to_replace([GGUF, MODELFILE] if options["to"] == "ollama" else [GGUF])
    export = open_export(options)
    export.require_language_model("export")
    script = Path(options["converter"]).expanduser().absolute() if options["converter"] else None
    conversion = Conversion(export, options["to"], options["quantize"], script)
    with target.publishing() as draft:
        prompts = None if options["no_verify"] else own_prompts(export)
        findings = conversion.write(draft, target.path.name, prompts, [] if prompts is None else tool_requests(export))

    print(f"Wrote {target.path}.", *findings, sep="\n")
    if template := export.settings.get("prompt_template"):
        print(f"It was trained on prompts of the form {template!r}. Send them in that form.")
    if options["to"] == "ollama":
        name = re.sub(r"[^a-z0-9]+", "-", target.path.name.lower()).strip("-") or "tuned"
        print(f"To use it: ollama create {name} -f {shlex.quote(str(target.path / MODELFILE))} && ollama run {name}")
    else:
        print(f"To use it: llama-server --jinja -m {shlex.quote(str(target.path / GGUF))}")
