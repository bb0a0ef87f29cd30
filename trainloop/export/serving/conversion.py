"""From an export to a folder that llama.cpp or Ollama runs: merge, convert, verify, quantise, and verify again."""

import logging
import shlex
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from trainloop.checkpoint.atomic import publishing
from trainloop.errors import BadRow, TrainingError, UsageError, abridge
from trainloop.export.exported import Export
from trainloop.export.merging import merge
from trainloop.export.serving import gguf_model, gguf_vocabulary
from trainloop.export.serving.modelfile import modelfile
from trainloop.export.serving.prompting import Prompt, Prompting
from trainloop.export.serving.runtimes import CONTEXT, GGUF, MODELFILE, LlamaCpp, Ollama, Server, running
from trainloop.export.serving.verification import ANSWER_TOKENS, Verifier, standard_prompts

logger = logging.getLogger(__name__)

RUNTIMES: dict[str, type[Server]] = {"gguf": LlamaCpp, "ollama": Ollama}
QUANTISER = "llama-quantize"
OLLAMAS_CONTEXT = 4096  # its default


def convert(
    export: Export, to: str, target: Path, quantisation: str | None, own_prompts: list[Prompt] | None
) -> list[str]:
    """Returns what the runtime has shown, in sentences. If `own_prompts` is None, nothing is verified."""
    runtime = RUNTIMES[to]
    _refuse_unsupported(export, target)
    if quantisation and not shutil.which(QUANTISER) and not (runtime is Ollama and Ollama.is_installed()):
        raise UsageError(f"--quantize needs {QUANTISER}. Install llama.cpp, or drop the flag.")

    merged = merge(export)
    prompting, config = Prompting(merged), merged.model.config
    context = gguf_model.context_length(config)
    if context < config.max_position_embeddings:
        logger.warning("The runtimes have no sliding window for this family, so its context is %d tokens.", context)
    verifier = None
    if own_prompts is not None and runtime.is_installed():
        prompts = _that_fit([*own_prompts, *standard_prompts(prompting)], prompting, min(context, CONTEXT))
        verifier = Verifier(merged.model, prompting, prompts) if prompts else None

    findings = []
    with publishing(target, then="export again") as draft:
        gguf_model.write_gguf(merged.model, prompting, target.name, draft / GGUF)
        if runtime is Ollama:
            wanted = max(OLLAMAS_CONTEXT, export.settings.get("ctx_len") or 0)
            (draft / MODELFILE).write_text(modelfile(prompting, GGUF, min(context, wanted)), encoding="utf-8")
        if verifier:
            with running(runtime, draft, prompting) as server:
                agreement = verifier.check(server)
            if agreement.faults:
                raise TrainingError(
                    f"{runtime.name} does not run the converted model as it was trained, so nothing was written. "
                    f"{agreement}\n  {abridge(agreement.faults, 3, chr(10) + '  ')}\n"
                    "Update the runtime, or add --no-verify to keep the files anyway."
                )
            findings.append(f"Verified with {runtime.name}: {agreement}")
        elif own_prompts is not None:
            reason = "no prompt fits its context" if runtime.is_installed() else f"{runtime.program} is not installed"
            findings.append(f"It is not verified, because {reason}.")

        if quantisation:
            _quantise(draft, quantisation, prompting)
        if quantisation and verifier:
            with running(runtime, draft, prompting) as server:
                findings.append(f"After quantising to {quantisation}: {verifier.check(server)}")
    return findings


def _refuse_unsupported(export: Export, target: Path) -> None:
    tokenizer = export.source.tokenizer(export.adapter.tokenizer_folder if export.adapter else None)
    if what := gguf_model.unsupported(export.source.config) or gguf_vocabulary.unsupported(tokenizer):
        folder, commands = shlex.quote(export.base_name), []
        if export.adapter or export.checkpoint:
            folder = shlex.quote(f"{target}-merged")
            commands.append(f"trainloop merge {shlex.quote(export.name)} --output-dir {folder}")
        commands.append(f"python convert_hf_to_gguf.py {folder} --outfile {GGUF}")
        raise UsageError(
            f"trainloop converts Llama, Mistral, Qwen 2 and 3 and SmolLM, but not {what}. "
            "Use the converter in llama.cpp's repository:" + "".join(f"\n  {command}" for command in commands)
        )


def _that_fit(prompts: list[Prompt], prompting: Prompting, context: int) -> list[Prompt]:
    kept = []
    for prompt in prompts:
        with suppress(BadRow):  # the template may take no system prompt
            if len(prompting.encode(prompt)) + ANSWER_TOKENS < context:
                kept.append(prompt)
    return kept


def _quantise(folder: Path, kind: str, prompting: Prompting) -> None:
    result = folder / "quantised.gguf"
    if shutil.which(QUANTISER):
        words = [QUANTISER, str(folder / GGUF), str(result), kind]
        done = subprocess.run(words, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise TrainingError(f"{QUANTISER} has failed, so nothing was written:\n{done.stderr[-500:]}")
    else:
        with running(Ollama, folder, prompting) as server:
            server.quantise(kind, result)
    result.replace(folder / GGUF)
