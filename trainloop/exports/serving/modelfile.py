"""Ollama's Modelfile. Its Go template is built from what our chat template writes around marked messages.

Ollama before 0.30 reads no other. Later ones take the GGUF's Jinja instead, if that mentions tools or reasoning.
"""

import json
import re
from contextlib import suppress
from string import Template
from typing import Any

from trainloop.data.text.conversation import Call, Turn, function_of, make_turn, parameters_of
from trainloop.data.text.replies import JsonForm, json_at
from trainloop.errors import BadRow, UsageError
from trainloop.exports.serving.known_tools import GO_ESCAPES, as_go_json
from trainloop.exports.serving.prompting import Prompting

MARK = "trainloop_{}_mark"

_QUESTION, _CONTENT, _NAME, _RESULT = (MARK.format(part) for part in ("question", "content", "name", "result"))
_RESULT_TURN = make_turn("tool", _RESULT, tool_name=_NAME)
_ARGUMENTS = {"a": 1, "b": 2}
_PARAMETERS = {"type": "object", "properties": {}, "required": []}

_CHAT = Template("""\
{{- $$first := true }}
{{- $$newest := 0 }}
{{- range $$i, $$message := .Messages }}{{ if eq .Role "user" }}{{ $$newest = $$i }}{{ end }}{{ end }}
{{- range $$i, $$message := .Messages }}
{{- $$last := eq (len (slice $$.Messages $$i)) 1 }}
{{- if eq .Role "assistant" }}$answer
$results
{{- else if ne .Role "system" }}
{{- if $$first }}$before_first_question
{{- else }}$before_later_question
{{- end }}
{{- $$first = false }}{{ .Content }}$before_answer
{{- end }}
{{- end }}$definitions""")

# Ollama's `json` writes no spaces, and escapes HTML. This copies its text byte by byte, and spells it as training does.
_JSON = Template(r"""{{- define "json" }}
{{- $$rest := json . }}
{{- $$in_string := false }}
{{- range len $$rest }}{{ if $$rest }}
{{- $$piece := slice $$rest 0 1 }}
{{- if eq $$piece `\` }}{{ $$piece = slice $$rest 0 2 }}{{ end }}
{{- if eq $$piece `\u` }}{{ $$piece = slice $$rest 0 6 }}{{ end }}
{{- $$rest = slice $$rest (len $$piece) }}
{{- if eq $$piece "\x22" }}{{ $$in_string = not $$in_string }}{{ end }}
{{- if and (eq $$piece ",") (not $$in_string) }}$comma
{{- else if and (eq $$piece ":") (not $$in_string) }}$colon
$unescaped
{{- else }}{{ $$piece }}{{ end }}
{{- end }}{{ end }}
{{- end }}""")

_ARGUMENTS_IN_ORDER = Template("""\
{{- $$comma := `` }}
{{- range $$wanted := $count }}{{ range $$key, $$value := $$call.Function.Arguments }}
{{- $$place := $last }}
$places
{{- if eq $$place $$wanted }}{{ $$comma }}{{ template "json" $$key }}$colon{{ template "json" $$value }}
{{- $$comma = $comma }}
{{- end }}
{{- end }}{{ end }}""")

SMALLEST_DEFAULT_CONTEXT = 4096  # Ollama raises it on a larger GPU, unless the Modelfile names one


def quoted(text: str) -> str:
    """As a Go string, in which nothing can end the action or the Modelfile's quotes."""
    escaped = json.dumps(text, ensure_ascii=False)[1:-1].replace('\\"', "\\x22")
    # Ollama drops what is not printable from a Modelfile, such as a no-break space.
    escaped = "".join(each if each.isprintable() else f"\\U{ord(each):08x}" for each in escaped)
    return f'"{escaped}"' if text else "``"


def printing(text: str) -> str:
    return f"{{{{ {quoted(text)} }}}}" if text else ""


def either(condition: str, then: str, otherwise: str) -> str:
    return then if then == otherwise else f"{{{{ if {condition} }}}}{then}{{{{ else }}}}{otherwise}{{{{ end }}}}"


class Unfit(Exception):
    """Ollama's template cannot say what ours does."""


def tools_in_go(prompting: Prompting) -> "GoTools | None":
    if prompting.uses_tools and prompting.replies and isinstance(prompting.replies.form, JsonForm):
        with suppress(Unfit, BadRow):
            return GoTools(prompting, prompting.replies.form)
    return None


class GoTools:
    """The parts of the template that show tools, calls and results. Ollama reads only calls that are JSON."""

    def __init__(self, prompting: Prompting, form: JsonForm) -> None:
        self.prompting, self.form = prompting, form
        function = {"name": MARK.format("tool"), "description": "a", "parameters": _PARAMETERS}
        self.marked = [{"type": "function", "function": function}]
        self._marked_text, self._listing = self._list_of_tools()
        with_newline = self._render([_calling(""), _RESULT_TURN.with_parts(_RESULT + "\nx")])
        self._quote = '"' if _RESULT + "\\n" in with_newline else ""  # Llama 3 writes a result as a JSON string
        self.answer, self.definitions = self._answer()
        self.results = self._results()

    def printing(self, text: str) -> str:
        """With the request's tools in the place of the marked one."""
        return self._listing.join(map(printing, text.split(self._marked_text)))

    def _list_of_tools(self) -> tuple[str, str]:
        """Those of the run are written as in training, and any other as Ollama has kept it."""
        (tool,) = self.marked
        twice = self._render([], [tool, tool])
        spans = _spans_of(twice, tool)
        if len(spans) != 2:
            raise Unfit
        (start, end), (second_start, second_end) = spans
        each = '{{ template "json" $tool }}'
        for known in self.prompting.tools:
            text = self._render([], [known]).removeprefix(twice[:start]).removesuffix(twice[second_end:])
            each = either(f"eq (json $tool.Function) {quoted(as_go_json(known))}", printing(text), each)
        separator = either("$n", printing(twice[end:second_start]), "")
        return twice[start:end], f"{{{{ range $n, $tool := $.Tools }}}}{separator}{each}{{{{ end }}}}"

    def _answer(self) -> tuple[str, str]:
        """With the definition of "json", which is spaced as a call is.

        Ollama takes the plain text right after the first `if .ToolCalls` for what opens a call.
        """
        form, as_text = self.form, self._between_question_and_result(make_turn("assistant", _CONTENT), None)
        with_content = self._between_question_and_result(_calling(_CONTENT), _RESULT_TURN)
        without = self._between_question_and_result(_calling(""), _RESULT_TURN)
        start = without.rfind("{", 0, without.find(f'"{form.name_key}"'))
        members, end = json_at(without, start)
        header = as_text.partition(_CONTENT)[0]
        if not (isinstance(members, dict) and without.startswith(header)):
            raise Unfit
        opening, call = without[len(header) : start], without[start:end]
        if re.search(r'\{\{|"""', opening + call):
            raise Unfit

        ((first, last),) = _spans_of(call, _ARGUMENTS)
        _, colon, comma = re.split(r'\{"a"|1|"b"', call[first:last])[:3]
        call = call[:first] + printing("{") + self._arguments(colon, comma) + printing("}") + call[last:]
        call = call.replace(f'"{_NAME}"', "{{ json .Function.Name }}")
        separator = either("$n", printing(form.separator or ""), "")
        calls = f"{{{{ range $n, $call := .ToolCalls }}}}{separator}{call}{{{{ end }}}}"

        content = ""
        if _CONTENT in with_content:
            after_content = with_content.partition(_CONTENT)[2].removesuffix(without[len(header) :])
            content = either(".Content", "{{ .Content }}" + printing(after_content), "")
        content = "{{ $calls := .ToolCalls }}" + either("$calls", content, "{{ .Content }}")
        before_result = printing(without[end:].removesuffix(self._quote))
        return content + either(".ToolCalls", opening + calls + before_result, ""), _json_in_go(colon, comma)

    def _arguments(self, colon: str, comma: str) -> str:
        """Ollama sorts them by name. Those that a tool of the run declares go back into its order, before the rest."""
        tools = self.prompting.tools
        names = [function_of(tool).get("name", "") for tool in tools]
        declared = {name: parameters_of(name, tools) for name in names}
        last_place = max(map(len, declared.values()), default=0)
        places = []
        for name, parameters in declared.items():
            for place, key in enumerate(parameters):
                is_this = f"and (eq $call.Function.Name {quoted(name)}) (eq $key {quoted(key)})"
                places.append(f"{{{{- if {is_this} }}}}{{{{ $place = {place} }}}}{{{{ end }}}}")
        layout = {"colon": printing(colon), "comma": quoted(comma)}
        return _ARGUMENTS_IN_ORDER.substitute(layout, count=last_place + 1, last=last_place, places="\n".join(places))

    def _results(self) -> str:
        """Each is followed by what leads to the next message."""
        result = _RESULT_TURN
        once = self._render([_calling(""), result]).partition(_RESULT)[2]
        answered = self._render([_calling(""), result, make_turn("assistant", _CONTENT), make_turn("user", "a")])
        between = once
        if self.form.separator is not None:
            between = self._render([_calling("", 2), result, result]).split(_RESULT)[1]
        before_old_answer = answered.partition(_RESULT)[2].partition(_CONTENT)[0]
        content = '{{ template "json" .Content }}' if self._quote else "{{ .Content }}"
        gaps = [once, between.removesuffix(self._quote), before_old_answer]
        gaps = [printing(gap.removeprefix(self._quote)) for gap in gaps]
        before_a_result = 'eq (index (slice $.Messages $i) 1).Role "tool"'
        return '{{- else if eq .Role "tool" }}' + content + either("$last", gaps[0], either(before_a_result, *gaps[1:]))

    def _between_question_and_result(self, answer: Turn, result: Turn | None) -> str:
        return (
            self._render([answer, result or make_turn("user", _RESULT)]).partition(_QUESTION)[2].partition(_RESULT)[0]
        )

    def _render(self, turns: list[Turn], tools: list[Any] | None = None) -> str:
        return self.prompting.render([make_turn("user", _QUESTION), *turns], tools or self.marked)


def _json_in_go(colon: str, comma: str) -> str:
    unescaped = [f"{{{{- else if eq $piece `{escape}` }}}}{printing(text)}" for text, escape in GO_ESCAPES.items()]
    return _JSON.substitute(colon=printing(colon), comma=printing(comma), unescaped="\n".join(unescaped))


def _calling(content: str, count: int = 1) -> Turn:
    return make_turn("assistant", content, calls=(Call(_NAME, _ARGUMENTS),) * count)


def _spans_of(text: str, value: Any) -> list[tuple[int, int]]:
    """Where the text holds it as JSON."""
    found = ((brace.start(), *json_at(text, brace.start())) for brace in re.finditer(r"\{", text))
    return [(start, end) for start, members, end in found if members == value]


def go_template(prompting: Prompting, tools: GoTools | None) -> str:
    """Whether a question is the newest can matter, as some templates put the system prompt before that one."""
    if prompting.chat is None:
        return "{{ .Prompt }}" + printing(prompting.suffix)
    only, before_new_answer = _gaps_in_go(prompting, ["question"], tools)
    first, before_old_answer, middle, _, last, _ = _gaps_in_go(prompting, ["first", "a", "middle", "b", "last"], tools)
    return _CHAT.substitute(
        definitions=tools.definitions if tools else "",
        before_first_question=either("eq $i $newest", only, first),
        before_later_question=either("eq $i $newest", last, middle),
        before_answer=either("$last", before_new_answer, before_old_answer),
        answer=tools.answer if tools else "{{ .Content }}",
        results=tools.results if tools else "",
    )


def _gaps_in_go(prompting: Prompting, turns: list[str], tools: GoTools | None) -> list[str]:
    plain = _by_system_prompt(prompting, turns, None)
    if tools is None:
        return plain
    return [either("$.Tools", *pair) for pair in zip(_by_system_prompt(prompting, turns, tools), plain, strict=True)]


def _by_system_prompt(prompting: Prompting, turns: list[str], tools: GoTools | None) -> list[str]:
    def in_go(gap: str) -> str:
        in_parts = tools.printing if tools else printing
        return "{{ $.System }}".join(map(in_parts, gap.split(MARK.format("system"))))

    pairs = zip(_gaps(prompting, turns, True, tools), _gaps(prompting, turns, False, tools), strict=True)
    return [either("$.System", in_go(given), in_go(default)) for given, default in pairs]


def _gaps(prompting: Prompting, turns: list[str], with_system: bool, tools: GoTools | None) -> list[str]:
    """What our template writes before each of these turns, and after the last."""
    marks = [MARK.format(turn) for turn in turns]
    messages = [make_turn(("user", "assistant")[index % 2], mark) for index, mark in enumerate(marks)]
    opening = [make_turn("system", MARK.format("system"))] if with_system else []
    try:
        text = prompting.render(opening + messages, tools.marked if tools else None)
    except BadRow:
        if with_system:  # it takes none
            return _gaps(prompting, turns, False, tools)
        raise
    if re.findall("|".join(marks), text) != marks:
        raise UsageError(
            "The chat template does not write each message once and in order, so Ollama cannot follow it. "
            "Use --to gguf with llama.cpp, which reads the template itself."
        )
    return re.split("|".join(marks), text)


def modelfile(prompting: Prompting, gguf_name: str, trained_length: int) -> str:
    """Ollama would otherwise sample, and penalise repetition. With these parameters it answers as it was evaluated."""
    template = go_template(prompting, tools_in_go(prompting))
    lines = [f"FROM ./{gguf_name}", f'TEMPLATE """{template}"""']
    system = prompting.system_prompt or ""
    # A Modelfile has no escapes. The template holds the system prompt too, so one that would not survive is left out.
    survives = re.sub("[\n\t]", "", system).isprintable() and '"""' not in system and not system.endswith('"')
    if prompting.chat and system and survives:
        lines.append(f'SYSTEM """{system}"""')
    stops = [prompting.tokenizer.decode(token) for token in prompting.stop_ids]
    lines += [f'PARAMETER stop "{stop}"' for stop in stops if re.fullmatch(r'[^\s"]+', stop)]
    lines += ["PARAMETER temperature 0", "PARAMETER repeat_penalty 1"]
    if trained_length > SMALLEST_DEFAULT_CONTEXT:
        lines.append(f"PARAMETER num_ctx {trained_length}")
    return "\n".join(lines) + "\n"
