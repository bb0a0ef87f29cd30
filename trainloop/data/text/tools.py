"""Gives a chat's tools, calls and results one form, and refuses a chat that would teach a model to misuse them."""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import groupby, takewhile, zip_longest
from typing import Any, Literal

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry
from referencing.exceptions import Unresolvable

from trainloop.data.images.in_chats import MARKDOWN_CODE
from trainloop.data.io.json_rows import json_value
from trainloop.data.rows import kind
from trainloop.data.text.conversation import Call, Conversation, Tool, Turn, function_of, make_turn
from trainloop.data.text.messages import Item, TurnBuilder, one_of, parse
from trainloop.errors import BadRow, abridge

SECONDS_PER_PATTERN = 1.0
_JSON_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")
_PYTHON_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
_PYTHON_TYPES |= {"list": "array", "tuple": "array", "dict": "object"}
_WORDS = {"true": True, "false": False, "null": None}
_CORRECT_OR_MARK = 'Correct it, or mark that message with "train": false'


class ToolItem(Item):
    type: Literal["function", "custom"] = "function"
    name: str
    description: str | None = None
    parameters: Any = one_of("parameters", "input_schema", "inputSchema", default=None)


def read_tools(items: list[Any], path: str, unused: list[str]) -> list[Tool]:
    """Those of OpenAI, Anthropic, MCP and xLAM, wrapped or bare. `unused` gets the paths of keys that are left out."""
    return [_read_tool(json_value(item, path), f"{path}[{index}]", unused) for index, item in enumerate(items)]


def _read_tool(item: Any, path: str, unused: list[str]) -> Tool:
    if not isinstance(item, dict):
        raise BadRow(f'{path} is {kind(item)}. Write a tool as {{"type": "function", "function": {{"name": "f"}}}}.')
    if isinstance(item.get("function"), dict):
        unused += [f"{path}.{key}" for key in item if key != "function" and item[key] != "function"]
        item, path = item["function"], f"{path}.function"
    elif item.get("type") not in (None, "function", "custom"):  # built in, as web_search is
        return item
    function = parse(ToolItem, item, path).model_dump(exclude_none=True, exclude={"type"})
    if function.pop("cache_control", None):
        unused.append(f"{path}.cache_control")
    if "parameters" in function:
        function["parameters"] = _as_schema(json_value(function["parameters"] or {}, f"{path}.parameters"))
    return {"type": "function", "function": function}


def _as_schema(parameters: Any) -> Any:
    """xLAM lists only the parameters, by name, with types such as "int, optional" and "List[str]"."""
    listed = parameters if isinstance(parameters, dict) else {}
    if not (listed and all(isinstance(each, dict) and isinstance(each.get("type"), str) for each in listed.values())):
        return parameters
    properties, required = {}, []
    for name, parameter in listed.items():
        parameter = dict(parameter)
        type_name = parameter["type"].removesuffix(", optional")
        if parameter.pop("required", type_name == parameter["type"] and "default" not in parameter):
            required.append(name)
        properties[name] = parameter | _json_type(type_name)
    return {"type": "object", "properties": properties, "required": required}


def _json_type(name: str) -> dict[str, Any]:
    if found := regex.fullmatch(r"[Ll]ist\[(.{1,200})\]", name):
        return {"type": "array", "items": _json_type(found[1])}
    return {"type": _PYTHON_TYPES.get(name.lower(), name)}


# Values in calls, which templates write as JSON, as Python, or as a mix of the two


def read_literal(text: str, quote: str = "") -> Any:
    """Raises ValueError. A `quote` of several characters is a token that stands around a string, as in Gemma 4."""
    if len(quote) > 1:
        text = "".join(repr(part) if index % 2 else part for index, part in enumerate(text.split(quote)))
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    try:
        with warnings.catch_warnings(action="ignore"):  # of a stray backslash
            tree = _AsPython().visit(ast.parse(text.strip(), mode="eval"))
        return json.loads(json.dumps(ast.literal_eval(tree)))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(str(error)) from None


class _AsPython(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_WORDS[node.id]) if node.id in _WORDS else node

    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        node.keys = [ast.Constant(key.id) if isinstance(key, ast.Name) else key for key in node.keys]
        return self.generic_visit(node)


# Hermes' tags, and other text that spells tools, calls or results


def _blocks(tag: str, text: str) -> list[re.Match[str]]:
    """Those in Markdown's code only talk about the tag."""
    pattern = rf"{MARKDOWN_CODE.pattern}|<{tag}>((?:(?!<{tag}>).)*?)</{tag}>"
    return [found for found in re.finditer(pattern, text, re.DOTALL) if found[1] is not None]


def _value_in(text: str) -> Any:
    """None if there is none. Hermes' own data writes some as Python does, with a spelled-out \\n around them."""
    with suppress(ValueError):
        return read_literal(text.strip().removeprefix("\\n").removesuffix("\\n"))
    return None


def take_listed_tools(turn: Turn) -> tuple[Turn, list[Tool]]:
    """Those that a system prompt lists in <tools> tags, as an array or one to a line."""
    for block in _blocks("tools", turn.text):
        listed = _value_in(block[1]) or list(map(_value_in, block[1].strip().splitlines()))
        with suppress(BadRow):
            if tools := read_tools(listed if isinstance(listed, list) else [listed], turn.path, []):
                rest = (turn.text[: block.start()].rstrip() + turn.text[block.end() :]).strip()
                without_tools = turn.with_parts(rest) if rest else turn.with_parts()
                return replace(without_tools, as_written=turn), tools
    return turn, []


def read_markup(turn: Turn, tools: list[Tool]) -> list[Turn]:
    """For a chat that has tools. In any other, such text may well be the very thing to learn."""
    if turn.role == "assistant":
        return [_with_spelled_calls(turn, tools)]
    if turn.role in ("tool", "user") and turn.text.lstrip().startswith("<tool_response>") and not turn.images:
        blocks = _blocks("tool_response", turn.text)
        if "".join(turn.text.split()) == "".join("".join(block[0].split()) for block in blocks):
            return _as_results(turn, [_value_or_text(block[1]) for block in blocks])
    return [turn]


def _with_spelled_calls(turn: Turn, tools: list[Tool]) -> Turn:
    """In <tool_call> tags, or as JSON that is the whole answer and calls only the row's tools."""
    content, rest = TurnBuilder(turn.path), turn.text
    end_of_reasoning = rest.find("</think>")  # of a block that the prompt has opened
    blocks = [block for block in _blocks("tool_call", rest) if block.end() > end_of_reasoning]
    try:
        if blocks:
            content.add_calls([_value_in(block[1]) for block in blocks], f"{turn.path}.content")
            for block in reversed(blocks):
                rest = rest[: block.start()] + rest[block.end() :]
        elif rest.lstrip().startswith(("[", "{")):
            content.add_calls(rest, f"{turn.path}.content")
            declared = [function_of(tool).get("name") for tool in tools]
            if content.unused or any(call.name not in declared for call in content.calls):
                return turn
            rest = ""
    except BadRow:  # a malformed call stays text, as a rejected answer may need it
        return turn
    if not content.calls:
        return turn
    calling = turn.with_text(rest.strip())
    calls = turn.calls + tuple(call for call in content.calls if call not in turn.calls)  # a log may hold both forms
    return replace(calling, calls=calls, unused=(*turn.unused, *content.unused), as_written=turn)


def _value_or_text(text: str) -> Any:
    """Hermes wraps a result as {"name": ..., "content": ...}. Any other stays as it is written."""
    value = _value_in(text) if text.lstrip().startswith("{") else None
    is_wrapped = isinstance(value, dict) and value.keys() - {"tool_call_id"} == {"name", "content"}
    return value if is_wrapped else {"content": text.strip()}


def _as_results(turn: Turn, results: list[dict[str, Any]]) -> list[Turn]:
    """One turn for each. Only the first keeps the message as it was written, so that no template shows it twice."""
    turns = []
    for index, result in enumerate(results):
        content = result["content"]
        text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
        name, call_id = result.get("name", turn.tool_name), str(result.get("tool_call_id") or "") or turn.call_id
        as_written = turn.with_parts() if index else turn
        answer = turn.with_parts(text)
        turns.append(replace(answer, role="tool", tool_name=name, call_id=call_id, as_written=as_written))
    return turns


# One form of calls and results


def arrange_calls(turns: list[Turn]) -> list[Turn]:
    """What the assistant says at once is one turn, and results stand in the order of their calls."""
    messages: list[Turn] = []
    for turn, following in zip_longest(turns, turns[1:]):
        if messages and _is_same_message(messages[-1], turn, following is not None and following.role == "tool"):
            turn = _joined(messages.pop(), turn)
        messages.append(turn)

    arranged: list[Turn] = []
    for is_results, group in groupby(messages, lambda turn: turn.role == "tool"):
        if is_results:
            calling = list(takewhile(lambda turn: turn.calls, reversed(arranged)))
            arranged += _in_order_of([call for turn in reversed(calling) for call in turn.calls], list(group))
        else:
            arranged += group
    return arranged


def _is_same_message(first: Turn, second: Turn, awaits_results: bool) -> bool:
    """Some formats have an item for the reasoning, one for the text, and one for each call."""
    if not first.role == second.role == "assistant":
        return False
    if not (first.text.strip() or first.calls):
        return first.train or not second.train  # reasoning is learned only with its answer
    has_one_text = not (first.text.strip() and second.text.strip())
    return first.train == second.train and has_one_text and (bool(second.calls) or awaits_results)


def _joined(first: Turn, second: Turn) -> Turn:
    as_written = None
    written = [turn.as_written or turn for turn in (first, second)]
    if (first.calls or second.calls) and not any(turn.calls for turn in written):
        as_written = make_turn("assistant", "\n".join(turn.content() for turn in written))
    return replace(
        first.with_parts(*first.parts, *second.parts),
        calls=first.calls + second.calls,
        train=second.train,
        scored_spans=first.scored_spans if first.text else second.scored_spans,
        unused=(*first.unused, *second.unused, *(f"{second.path}.{key}" for key in second.extras)),
        as_written=as_written,
    )


def _in_order_of(calls: list[Call], results: list[Turn]) -> list[Turn]:
    """Each gets the name of its call. If one answers none, they stay as they are, for `check_results` to name."""
    if len(calls) > len(results) == 1 and not results[0].call_id:  # LLaMA-Factory lists them in one message
        listed = _value_in(results[0].text)
        if isinstance(listed, list) and len(listed) == len(calls):
            results = _as_results(results[0], [{"content": value} for value in listed])
    if len(calls) > 1:
        results = [_with_its_own_name(result, calls) for result in results]
    unanswered, ordered = dict(enumerate(calls)), {}
    for result in sorted(results, key=lambda result: (not result.call_id, not result.tool_name)):  # the surest first
        place = next((place for place, call in unanswered.items() if _answers(result, call)), None)
        if place is None:
            return results
        ordered[place] = replace(result, tool_name=unanswered.pop(place).name)
    return [ordered[place] for place in sorted(ordered)]


def _with_its_own_name(result: Turn, calls: list[Call]) -> Turn:
    """As in {"name": "depth", "results": ...}, which ToolACE writes."""
    value = None if result.call_id or result.tool_name else _value_in(result.text)
    name = value.get("name") if isinstance(value, dict) else None
    return replace(result, tool_name=name) if name in [call.name for call in calls] else result


def _answers(result: Turn, call: Call) -> bool:
    if result.call_id and call.id:
        return result.call_id == call.id
    return result.tool_name in (None, call.name)


# Checks


def check_answers(conversation: Conversation) -> None:
    """A call that is not learned may be wrong, as in a chat that shows how to recover from a mistake."""
    for turn in conversation.answers():
        for call in turn.calls:
            _check_call(call, turn.path, conversation)
        outside_code = MARKDOWN_CODE.sub("", turn.text.rpartition("</think>")[2])
        if conversation.tools and re.search(r"<tool_call>\s*\{", outside_code):
            raise BadRow(f"{turn.path} has <tool_call> tags, but no name and arguments in JSON. {_CORRECT_OR_MARK}.")
    check_results(conversation, conversation.scored[-1])


def _check_call(call: Call, path: str, conversation: Conversation) -> None:
    if not conversation.tools:  # they may be described in words, or be built into the model
        return
    declared = {str(function.get("name")): function for function in map(function_of, conversation.tools)}
    if call.name in declared:
        if fault := fault_in_arguments(call.arguments, declared[call.name].get("parameters")):
            raise BadRow(f"{path} calls {call.name} against its schema: {fault}. {_CORRECT_OR_MARK}.")
    elif not _is_offered_otherwise(call.name, conversation):
        raise BadRow(f"{path} calls {call.name}, and the row's tools are {abridge(declared)}. {_CORRECT_OR_MARK}.")


def _is_offered_otherwise(name: str, conversation: Conversation) -> bool:
    """As a built-in tool, or by a schema in the system prompt."""
    built_in = [tool.get("type") for tool in conversation.tools or []]
    system = [turn.text for turn in conversation.turns[: conversation.opening]]
    return name in built_in or any(f'"{name}"' in text for text in [*system, json.dumps(conversation.variables)])


def check_results(conversation: Conversation, last: int) -> None:
    """Up to that turn, each call has its result before the chat goes on, and each result has its call."""
    waiting: list[Call] = []
    may_call_in_words = False  # if the row has no tools, its prompt may describe some, and a way to call them
    for turn in conversation.turns[: last + 1]:
        if turn.role != "tool":
            if waiting and not turn.calls:
                raise BadRow(
                    f"the call of {waiting[0].name} has no result before {turn.path}. "
                    "Add a message with the role tool, or remove the call."
                )
            waiting += turn.calls
            may_call_in_words = turn.role == "assistant" and not (waiting or conversation.tools)
        elif answered := [place for place, call in enumerate(waiting) if _answers(turn, call)]:
            del waiting[answered[0]]
        elif turn.call_id or not may_call_in_words:
            raise BadRow(
                f"{turn.path} is a tool's result, but no call with its name and id is waiting for one. "
                "Add the call before it, as tool_calls, or remove the result."
            )


# Arguments against their JSON schema, in the dialects that data sets write


def fault_in_arguments(arguments: dict[str, Any], schema: Any) -> str | None:
    """None if they fit, or if the schema is none that could say."""
    if not isinstance(schema, dict):
        return None
    try:
        fault = next(_validator_for(json.dumps(schema)).iter_errors(arguments), None)
    except Unresolvable as error:
        raise BadRow(
            f"a tool's schema refers to {error.ref:.200}, which it does not hold, and nothing is fetched. "
            "Put that definition into the schema."
        ) from None
    except TimeoutError:
        raise BadRow("a pattern in a tool's schema takes too long to match. Simplify it.") from None
    except Exception:  # a malformed schema fails in any way, and says nothing against the call
        return None
    if fault is None:
        return None
    place = ".".join(map(str, fault.absolute_path))
    return f"in {place}, {fault.message:.200}" if place else f"{fault.message:.200}"


@lru_cache(maxsize=1024)  # rows repeat their tools
def _validator_for(schema: str) -> Any:
    return _Validator(_tidy(json.loads(schema)), registry=Registry())  # jsonschema's own registry would fetch a $ref


def _tidy(schema: Any) -> Any:
    """Without the nulls that a column store fills in, and without a $schema, which would choose another validator."""
    if isinstance(schema, list):
        return list(map(_tidy, schema))
    if not isinstance(schema, dict):
        return schema
    return {key: _tidy(value) for key, value in schema.items() if value is not None and key != "$schema"}


def _type(validator: Any, names: Any, value: Any, schema: dict[str, Any]) -> Iterator[ValidationError]:
    """A name that is not known, such as `any`, allows everything."""
    if value is None and schema.get("nullable"):
        return
    listed = [str(name).lower() for name in (names if isinstance(names, list) else [names])]
    listed = [_PYTHON_TYPES.get(name, name) for name in listed]
    if all(name in _JSON_TYPES for name in listed):
        yield from Draft202012Validator.VALIDATORS["type"](validator, listed, value, schema)


def _required(validator: Any, names: Any, value: Any, schema: dict[str, Any]) -> Iterator[ValidationError]:
    """Some write `"required": true` beside a parameter instead."""
    if isinstance(names, list):
        yield from Draft202012Validator.VALIDATORS["required"](validator, names, value, schema)


def _properties(validator: Any, properties: Any, value: Any, schema: dict[str, Any]) -> Iterator[ValidationError]:
    """A null for an optional parameter leaves it out."""
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    if isinstance(value, dict):
        value = {name: item for name, item in value.items() if item is not None or name in required}
    yield from Draft202012Validator.VALIDATORS["properties"](validator, properties, value, schema)


def _pattern(validator: Any, pattern: Any, value: Any, schema: dict[str, Any]) -> Iterator[ValidationError]:
    """With a time limit, which `re` does not have."""
    if isinstance(value, str) and not regex.search(pattern, value, timeout=SECONDS_PER_PATTERN):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


_Validator = validators.extend(
    Draft202012Validator, {"type": _type, "required": _required, "properties": _properties, "pattern": _pattern}
)
