"""Ollama's Modelfile."""

import re

from trainloop.export.serving.go_template import go_template
from trainloop.export.serving.go_tools import tools_in_go
from trainloop.export.serving.prompting import Prompting

SMALLEST_DEFAULT_CONTEXT = 4096  # Ollama raises it on a larger GPU, unless the Modelfile names one


def modelfile(prompting: Prompting, gguf_name: str, trained_length: int) -> str:
    """Ollama would otherwise sample, and penalise repetition. With these parameters it answers as it was evaluated."""
    template = go_template(prompting, tools_in_go(prompting))
    lines = [f"FROM ./{gguf_name}", f'TEMPLATE """{template}"""']
    system = prompting.system_prompt
    # A Modelfile has no escapes. The template holds the system prompt too, so one that would not survive is left out.
    if prompting.chat and system and '"""' not in system and "\r" not in system and not system.endswith('"'):
        lines.append(f'SYSTEM """{system}"""')
    stops = [prompting.tokenizer.decode(token) for token in prompting.stop_ids]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if re.fullmatch(r'[^\s"]+', stop)]
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    if trained_length > SMALLEST_DEFAULT_CONTEXT:
        lines.append(f"PARAMETER num_ctx {trained_length}")
    return "\n".join(lines) + "\n"
