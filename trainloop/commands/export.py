"""`trainloop export`."""

import re
import shlex
import signal
from collections.abc import Sequence
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Literal

from trainloop.commands.folders import ResultFolder, add_folder_flags, result_folder
from trainloop.commands.from_python import Findings, Trained
from trainloop.commands.merge import add_base_flags, open_export
from trainloop.config.objects import Objects
from trainloop.config.parser import Parser
from trainloop.config.setting import flag
from trainloop.errors import UsageError
from trainloop.monitor.progress import configure_logging
from trainloop.processes import handling

_TARGETS, _QUANTISATIONS = ("gguf", "ollama", "hub"), ("q8_0", "q4_k_m")
_FOR_THE_HUB, _FOR_A_RUNTIME = ("repo", "public", "merge"), ("output_dir", "quantize", "no_verify", "converter")


def main(argv: Sequence[str]) -> int:
    parser = Parser("trainloop export", "Convert a model for llama.cpp or Ollama and verify it there, or upload it.")
    parser.add_argument("model", metavar="RUN", help="A run's output folder, a checkpoint, an adapter, or any model.")
    parser.add_argument("--to", required=True, choices=_TARGETS, help="gguf is for llama.cpp.")
    add_folder_flags(parser, required=False)
    parser.add_argument("--quantize", type=str.lower, choices=_QUANTISATIONS, help="Default: 16 bits.")
    parser.add_argument("--no-verify", action="store_true", help="Do not try the result in its runtime.")
    parser.add_argument("--converter", help="llama.cpp's convert_hf_to_gguf.py, to run instead of our own converter.")
    parser.add_argument("--repo", help="The name on the hub, as owner/model.")
    parser.add_argument("--public", action="store_true", help="Let everyone see the repository.")
    parser.add_argument("--merge", action="store_true", help="Upload the whole model instead of an adapter.")
    add_base_flags(parser)
    print(export(**parser.parse(argv)))
    return 0


def export(
    model: str | PathLike[str],
    *,
    to: Literal["gguf", "ollama", "hub"],
    output_dir: str | PathLike[str] | None = None,
    overwrite: bool = False,
    quantize: Literal["q8_0", "q4_k_m"] | None = None,
    no_verify: bool = False,
    converter: str | PathLike[str] | None = None,
    repo: str | None = None,
    public: bool = False,
    merge: bool = False,
    model_name: str | PathLike[str] | None = None,
    allow_other_base: bool = False,
    trust_remote_code: bool = False,
) -> Findings:
    """Convert a result of `train`, or any model, for llama.cpp or Ollama, or upload it. `trainloop export` says more.

    Returns the "folder" or the "repo" that has it, and the "findings" as sentences.
    """
    options: dict[str, Any] = {
        name: fspath(each) if isinstance(each, PathLike) else each for name, each in locals().items()
    }
    if to not in _TARGETS or quantize not in (None, *_QUANTISATIONS):
        raise UsageError(f"`to` takes {', '.join(_TARGETS)}, and `quantize` takes {', '.join(_QUANTISATIONS)}.")
    used, unused = (_FOR_THE_HUB, _FOR_A_RUNTIME) if to == "hub" else (_FOR_A_RUNTIME, _FOR_THE_HUB)
    if not options[used[0]]:
        raise UsageError(f"--to {to} needs {flag(used[0])}.")
    if given := [name for name in unused if options[name]]:
        raise UsageError(f"{flag(given[0])} has no effect with --to {to}. Drop it.")
    if options["converter"] and not Path(options["converter"]).expanduser().is_file():
        raise UsageError(f"--converter {options['converter']} is no file. Give llama.cpp's convert_hf_to_gguf.py.")
    configure_logging(is_main=True)
    if to == "hub":
        with handling(signal.default_int_handler):  # so that a merged copy is removed
            place, findings = {"repo": repo}, _upload(options)
    else:
        with result_folder(options["output_dir"], "export", overwrite) as target:
            objects = model.given.objects if isinstance(model, Trained) else Objects()
            place, findings = {"folder": str(target.path)}, _convert(target, options, objects)
    return Findings(place | {"findings": findings}, "\n".join(findings))


def _upload(options: dict[str, Any]) -> list[str]:
    from trainloop.exports.hub import Destination, upload

    destination = Destination(options["repo"], options["public"], options["overwrite"])
    return upload(open_export(options), destination, options["merge"])


def _convert(target: ResultFolder, options: dict[str, Any], objects: Objects) -> list[str]:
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
        requests = [] if prompts is None else tool_requests(export, objects)
        findings = conversion.write(draft, target.path.name, prompts, requests)

    findings = [f"Wrote {target.path}.", *findings]
    if template := export.settings.get("prompt_template"):
        findings.append(f"It was trained on prompts of the form {template!r}. Send them in that form.")
    command = f"llama-server --jinja -m {shlex.quote(str(target.path / GGUF))}"
    if options["to"] == "ollama":
        name = re.sub(r"[^a-z0-9]+", "-", target.path.name.lower()).strip("-") or "tuned"
        command = f"ollama create {name} -f {shlex.quote(str(target.path / MODELFILE))} && ollama run {name}"
    return [*findings, f"To use it: {command}"]
