"""Ollama's Modelfile, with a Go template that is built from what ours writes around messages.

Ollama before 0.30 reads no other. Later ones take the GGUF's Jinja instead, if that mentions tools or reasoning.
"""

import json
import re
from string import Template

from trainloop.errors import BadRow, UsageError
from trainloop.export.serving.prompting import Prompting

SMALLEST_DEFAULT_CONTEXT = 4096  # Ollama raises it on a larger GPU, unless the Modelfile names one
_MARK = "trainloop_{}_mark"
_CHAT = Template("""\
{{- $$first := true }}
{{- range $$i, $$message := .Messages }}
{{- $$last := eq (len (slice $$.Messages $$i)) 1 }}
{{- if eq .Role "assistant" }}{{ .Content }}
{{- else if ne .Role "system" }}
{{- if $$first }}$before_first_question
{{- else }}$before_later_question
{{- end }}
{{- $$first = false }}{{ .Content }}$before_answer
{{- end }}
{{- end }}""")


def modelfile(prompting: Prompting, gguf_name: str, trained_length: int) -> str:
    """Ollama would otherwise sample, and penalise repetition. With these parameters it answers as it was evaluated."""
    template = _chat_template(prompting) if prompting.chat else "{{ .Prompt }}" + _printing(prompting.suffix)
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


def _chat_template(prompting: Prompting) -> str:
    """Whether a question is the last can matter, as some templates put the system prompt before that one."""
    only, before_new_answer = _gaps_in_go(prompting, ["question"])
    first, before_old_answer, middle, _, last, _ = _gaps_in_go(prompting, ["first", "a", "middle", "b", "last"])
    return _CHAT.substitute(
        before_first_question=_either("$last", only, first),
        before_later_question=_either("$last", last, middle),
        before_answer=_either("$last", before_new_answer, before_old_answer),
    )


def _either(condition: str, then: str, otherwise: str) -> str:
    return then if then == otherwise else f"{{{{ if {condition} }}}}{then}{{{{ else }}}}{otherwise}{{{{ end }}}}"


def _gaps_in_go(prompting: Prompting, turns: list[str]) -> list[str]:
    gaps = []
    for given, default in zip(_gaps(prompting, turns, True), _gaps(prompting, turns, False), strict=True):
        around_system = "{{ $.System }}".join(map(_printing, given.split(_MARK.format("system"))))
        gaps.append(_either("$.System", around_system, _printing(default)))
    return gaps


def _gaps(prompting: Prompting, turns: list[str], with_system: bool) -> list[str]:
    """What our template writes before each of these turns, and after the last."""
    marks = [_MARK.format(turn) for turn in turns]
    messages = [{"role": ("user", "assistant")[index % 2], "content": mark} for index, mark in enumerate(marks)]
    opening = [{"role": "system", "content": _MARK.format("system")}] if with_system else []
    try:
        text = prompting.render(opening + messages)
    except BadRow:
        if with_system:  # it takes none
            return _gaps(prompting, turns, with_system=False)
        raise
    if re.findall("|".join(marks), text) != marks:
        raise UsageError(
            "The chat template does not write each message once and in order, so Ollama cannot follow it. "
            "Use --to gguf with llama.cpp, which reads the template itself."
        )
    return re.split("|".join(marks), text)


def _printing(text: str) -> str:
    """As a Go string, in which nothing can end the action or the Modelfile's quotes."""
    escaped = json.dumps(text, ensure_ascii=False)[1:-1].replace('\\"', "\\x22")
    return f'{{{{ "{escaped}" }}}}' if text else ""
