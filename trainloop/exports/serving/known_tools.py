"""Recognises a tool of the run in a request, so that a template can write it as in training.

A runtime drops some keys of a tool and reorders others before a template sees it. All that is left must be equal.
"""

import json
from typing import Any

from trainloop.data.text.conversation import Tool, function_of
from trainloop.data.text.template import jinja_literal

GO_ESCAPES = {character: f"\\u{ord(character):04x}" for character in "<>&\u2028\u2029"}  # which Python leaves alone

# llama.cpp's Jinja cannot compare nested objects. So they are compared as text, with their keys sorted.
_IN_JINJA = """\
{%- macro trainloop_text(value) -%}
{%- if value is mapping -%}
({%- for key, item in value | dictsort -%}{{ key | tojson }}:{{ trainloop_text(item) }},{%- endfor -%})
{%- elif value is iterable and value is not string -%}
[{%- for item in value -%}{{ trainloop_text(item) }},{%- endfor -%}]
{%- else -%}{{ value | tojson }}{%- endif -%}
{%- endmacro -%}
{%- if tools -%}
{%- set trainloop = namespace(tools=[], tool=none) -%}
{%- for tool in tools -%}
{%- set trainloop.tool = tool -%}
{%- set theirs = tool.function or tool -%}
{%- for known in KNOWN -%}
{%- if theirs.name == known.name and (theirs.description or '') == known.description
    and trainloop_text(theirs.parameters or {}) == trainloop_text(known.parameters) -%}
{%- set trainloop.tool = known.tool -%}
{%- endif -%}
{%- endfor -%}
{%- set trainloop.tools = trainloop.tools + [trainloop.tool] -%}
{%- endfor -%}
{%- set tools = trainloop.tools -%}
{%- endif -%}
"""


def known_tools_in_jinja(tools: list[Tool]) -> str:
    """To stand before a chat template. llama.cpp hands that the whole schema, and Ollama from 0.30 on what it keeps."""
    if not tools:
        return ""
    known = []
    for tool in tools:
        kept = _kept_by_ollama(tool)
        for schema in (function_of(tool).get("parameters") or {}, kept["parameters"]):
            known.append(kept | {"parameters": schema, "tool": tool})
    return _IN_JINJA.replace("KNOWN", jinja_literal(known))


def as_go_json(tool: Tool) -> str:
    """What `json $tool.Function` gives in Ollama's template, if a client sends this tool."""
    text = json.dumps(_kept_by_ollama(tool), ensure_ascii=False, separators=(",", ":"))
    return text.translate(str.maketrans(GO_ESCAPES))


def _kept_by_ollama(tool: Tool) -> dict[str, Any]:
    """The keys of ToolFunction in Ollama's api/types.go, in their order."""
    function = function_of(tool)
    schema = _as_dict(function.get("parameters"))
    parameters = {"type": schema.get("type") or ""}
    for key in ("$defs", "items"):
        if schema.get(key) is not None:
            parameters[key] = _untyped(schema[key])
    if schema.get("required"):
        parameters["required"] = schema["required"]
    parameters["properties"] = None
    if isinstance(schema.get("properties"), dict):
        parameters["properties"] = {name: _property(each) for name, each in sorted(schema["properties"].items())}
    description = function.get("description") or ""
    return {"name": function.get("name", ""), "description": description, "parameters": parameters}


def _property(value: Any) -> dict[str, Any]:
    """The keys of ToolProperty, in their order."""
    schema = _as_dict(value)
    kept: dict[str, Any] = {}
    if schema.get("anyOf"):
        kept["anyOf"] = [_property(each) for each in schema["anyOf"]]
    if types := schema.get("type"):
        kept["type"] = types[0] if isinstance(types, list) and len(types) == 1 else types
    if schema.get("items") is not None:
        kept["items"] = _untyped(schema["items"])
    for key in ("description", "enum"):
        if schema.get(key):
            kept[key] = _untyped(schema[key])
    if isinstance(schema.get("properties"), dict):
        kept["properties"] = {name: _property(each) for name, each in schema["properties"].items()}
    if schema.get("required"):
        kept["required"] = schema["required"]
    return kept


def _untyped(value: Any) -> Any:
    """Go sorts the keys of JSON that it has no type for, and writes 1.0 as 1."""
    if isinstance(value, dict):
        return {key: _untyped(item) for key, item in sorted(value.items())}
    if isinstance(value, list):
        return [_untyped(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def _as_dict(schema: Any) -> dict[str, Any]:
    """Training takes any value for a schema."""
    return schema if isinstance(schema, dict) else {}
