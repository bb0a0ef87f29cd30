"""From an export to a folder that llama.cpp or Ollama runs: merge, convert, verify, quantise, and verify again."""

import logging
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

from trainloop.data.text.conversation import Conversation
from trainloop.errors import BadRow, TrainingError, UsageError, abridge
from trainloop.exports.exported import Export
from trainloop.exports.merging import Standalone, merge
from trainloop.exports.serving import gguf_file
from trainloop.exports.serving.modelfile import modelfile, tools_in_go
from trainloop.exports.serving.prompting import Prompt, Prompting
from trainloop.exports.serving.runtimes import CONTEXT, GGUF, MODELFILE, LlamaCpp, Ollama, Server, running
from trainloop.exports.serving.verification import ANSWER_TOKENS, ToolCheck, Verifier, standard_prompts

logger = logging.getLogger(__name__)

RUNTIMES: dict[str, type[Server]] = {"gguf": LlamaCpp, "ollama": Ollama}
QUANTISER = "llama-quantize"


class Conversion:
    """Building one refuses what cannot work, before any weights are read."""

    def __init__(self, export: Export, to: str, quantisation: str | None, script: Path | None) -> None:
        """`script` is llama.cpp's converter, to run instead of ours."""
        self.export, self.runtime, self.quantisation, self.script = export, RUNTIMES[to], quantisation, script
        if script is None:
            _refuse_unsupported(export)
        if quantisation and not shutil.which(QUANTISER):
            raise UsageError(f"--quantize needs {QUANTISER}. Install llama.cpp, or drop the flag.")

    def write(
        self, folder: Path, name: str, own_prompts: list[Prompt] | None, tool_requests: list[Conversation]
    ) -> list[str]:
        """Returns what the runtime has shown, in sentences. If `own_prompts` is None, nothing is verified."""
        merged, runtime = merge(self.export), self.runtime
        prompting = Prompting(merged)
        context = min(self._write_files(merged, prompting, folder, name), CONTEXT)

        findings, verifier, tool_check = [], None, None
        keeps_tools = prompting.uses_tools and (runtime is not Ollama or tools_in_go(prompting) is not None)
        if prompting.uses_tools and not keeps_tools:
            findings.append("Ollama cannot read this chat template's calls, so it takes no tools. Use --to gguf.")
        if own_prompts is not None and not shutil.which(runtime.program):
            findings.append(f"It is not verified, because {runtime.program} is not installed.")
        elif own_prompts is not None:
            prompts = _that_fit([*own_prompts, *standard_prompts(prompting)], prompting, context)
            verifier = Verifier(merged.model, prompting, prompts) if prompts else None
            if keeps_tools:
                tool_check = ToolCheck(merged.model, prompting, tool_requests, context)
            findings.append(self._verify(verifier, tool_check, folder, prompting))

        if self.quantisation:
            _quantise(folder, self.quantisation)
        if self.quantisation and verifier:
            with running(runtime, folder, prompting) as server:
                findings.append(f"After quantising to {self.quantisation}: {verifier.check(server)}")
                if tool_check and tool_check.expected:
                    findings.append(tool_check.fault(server) or "It still returns our call.")
        if self.export.settings.get("with_images"):
            findings.append("The file holds the language model alone, and reads no images.")
        return findings

    def _write_files(self, merged: Standalone, prompting: Prompting, folder: Path, name: str) -> int:
        """Returns the context length."""
        context = self.export.source.context_length(None, default=2**31)
        if window := gguf_file.unsupported_window(merged.model.config):
            logger.warning("The runtimes have no sliding window for this family, so its context is %d tokens.", window)
            context = window
        if self.script:
            gguf_file.write_with_script(self.script, merged, prompting, name, folder / GGUF)
        else:
            gguf_file.write_gguf(merged.model, prompting, name, folder / GGUF)
        if self.runtime is Ollama:
            trained_length = min(context, self.export.settings.get("ctx_len") or 0)
            (folder / MODELFILE).write_text(modelfile(prompting, GGUF, trained_length), encoding="utf-8")
        return context

    def _verify(
        self, verifier: Verifier | None, tool_check: ToolCheck | None, folder: Path, prompting: Prompting
    ) -> str:
        if verifier is None:
            return "It is not verified, because no prompt fits its context."
        with running(self.runtime, folder, prompting) as server:
            agreement, doubt, of_tools = verifier.check(server), None, ""
            if tool_check and tool_check.expected:
                doubt, of_tools = tool_check.other_prompt(server), f" {tool_check.describe()}"
                if fault := tool_check.fault(server):
                    agreement.faults.insert(0, f"{fault} Also, {doubt}." if doubt else fault)
            elif prompting.uses_tools:
                doubt = tool_check.doubt() if tool_check else "it has no tools"
        if agreement.faults:
            faults = abridge(agreement.faults, 3, "\n  ")
            raise TrainingError(
                f"{self.runtime.name} does not run the converted model as it was trained, so nothing was written. "
                f"{agreement}\n  {faults}\nUpdate the runtime, or add --no-verify to keep the files anyway."
            )
        if doubt:
            return f"It is not verified, because {doubt}. Without tools, in {self.runtime.name}: {agreement}"
        return f"Verified with {self.runtime.name}: {agreement}{of_tools}"


def _refuse_unsupported(export: Export) -> None:
    config = export.source.config
    tokenizer = export.tokenizer()
    if what := gguf_file.unsupported_model(config) or gguf_file.unsupported_tokenizer(tokenizer):
        raise UsageError(
            f"trainloop converts Llama, Mistral, Qwen 2 and 3 and SmolLM, but not {what}. Clone llama.cpp's "
            "repository, and add --converter llama.cpp/convert_hf_to_gguf.py."
        )
    if keys := gguf_file.dropped_keys(config):
        raise UsageError(
            f"The config of {export.base_name} sets {abridge(keys)}, which the runtimes would not follow, so they "
            "would run another model. Serve it with vLLM or transformers, after `trainloop merge`."
        )


def _that_fit(prompts: list[Prompt], prompting: Prompting, context: int) -> list[Prompt]:
    kept = []
    for prompt in prompts:
        with suppress(BadRow):  # the template may take no system prompt
            if len(prompting.encode(prompt)) + ANSWER_TOKENS < context:
                kept.append(prompt)
    return kept


def _quantise(folder: Path, kind: str) -> None:
    result = folder / "quantised.gguf"
    words = [QUANTISER, str(folder / GGUF), str(result), kind]
    done = subprocess.run(words, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise TrainingError(f"{QUANTISER} has failed, so nothing was written:\n{done.stderr[-500:]}")
    result.replace(folder / GGUF)
