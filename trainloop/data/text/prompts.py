"""Reads a row's prompt, in the forms that every task takes, with its system prompt, tools and history."""

import json
from typing import Any

from trainloop.config.groups import DataSettings
from trainloop.config.prompt_template import parse_prompt_template
from trainloop.data.columns import peek
from trainloop.data.images.in_rows import has_images, place_images
from trainloop.data.io.files import Row, column_name
from trainloop.data.io.json_rows import parse_json
from trainloop.data.text.messages import Conversation, Message, json_list, kind, read_messages
from trainloop.errors import BadRow, abridge, suggest

Prompt = str | list[Message]

CONTEXT_COLUMNS = ("system", "tools", "functions", "history", "chat_template_kwargs")
PROMPT_COLUMNS = ("prompt", "messages", "conversations", "instruction", "input", *CONTEXT_COLUMNS)
BECOMES_CHAT = "are read as chats, because they have a system prompt, tools or a history; --chat reads all rows so"
_MEDIA = {"video": "<video>", "audio": "<audio>"}


def named_columns(settings: DataSettings) -> list[str]:
    """Those that flags name."""
    names = [settings.prompt_field, settings.completion_field]
    if settings.prompt_template:
        names += [column for _, column in parse_prompt_template(settings.prompt_template)]
    return [column_name(name) for name in names if name]


def text_field(row: Row, name: str, *, may_be_empty: bool = False) -> str:
    if name not in row:
        raise BadRow(f"there is no column {name!r}; found {abridge(row) or 'none'}.{suggest(name, row)}")
    value = row[name]
    if not isinstance(value, str):
        raise BadRow(f"{name!r} is {kind(value)}, not text. Write it as a string.")
    if not (may_be_empty or value.strip()):
        raise BadRow(f"{name!r} is empty. Fill it in or remove the row.")
    return value


def optional_text(row: Row, name: str) -> str:
    return "" if row.get(name) is None else text_field(row, name, may_be_empty=True)


def has_value(row: Row, name: str) -> bool:
    """Asking does not count as using the column. A table of mixed formats has empty cells for the other ones."""
    value = peek(row, name)
    return bool(value.strip()) if isinstance(value, str) else value not in (None, [], {})


def holds_messages(value: Any) -> bool:
    """As a list, or as JSON in a table's cell."""
    if isinstance(value, str):
        return "".join(value[:40].split()).startswith(('[{"role"', '[{"content"', '[{"from"'))
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def text_or_messages(row: Row, name: str) -> Prompt:
    if holds_messages(row.get(name)):
        return read_messages(json_list(row[name], name), name)
    return text_field(row, name, may_be_empty=True)


def named_prompt(row: Row, settings: DataSettings) -> Prompt | None:
    """The one that --prompt-template or --prompt-field asks for, if either is given."""
    if settings.prompt_template:
        pieces = parse_prompt_template(settings.prompt_template)
        return "".join(text + (cell_as_text(row, column_name(column)) if column else "") for text, column in pieces)
    if settings.prompt_field:
        return text_or_messages(row, column_name(settings.prompt_field))
    return None


def cell_as_text(row: Row, name: str) -> str:
    if isinstance(row.get(name), int | float):
        return json.dumps(row[name])
    if name in row and row[name] is None:
        return ""
    return text_field(row, name, may_be_empty=True)


def messages_column(row: Row) -> str | None:
    names = [name for name in ("messages", "conversations") if has_value(row, name)]
    if len(names) > 1:
        raise BadRow("the row has both messages and conversations. Keep the one to train on.")
    return names[0] if names else None


def alpaca_prompt(row: Row) -> list[Message]:
    parts = [text_field(row, "instruction"), optional_text(row, "input")]
    return [{"role": "user", "content": "\n\n".join(part for part in parts if part.strip())}]


def find_prompt(row: Row, settings: DataSettings) -> Prompt | None:
    """For a row whose answers are elsewhere, or that has none."""
    if (named := named_prompt(row, settings)) is not None:
        return named
    if has_value(row, "prompt"):
        return text_or_messages(row, "prompt")
    if name := messages_column(row):
        return read_messages(json_list(row[name], name), name)
    if has_value(row, "instruction"):
        return alpaca_prompt(row)
    return None


def as_messages(prompt: Prompt, role: str = "user") -> list[Message]:
    return [{"role": role, "content": prompt}] if isinstance(prompt, str) else prompt


def has_chat_context(row: Row) -> bool:
    """Whether it has a part that only a chat can show."""
    if isinstance(dict.get(row, "system"), str) and has_value(row, "system"):
        return True
    return has_images(row) or any(_holds_list(row, name) for name in ("tools", "functions", "history"))


def _holds_list(row: Row, name: str) -> bool:
    """Of objects or pairs. A column of the same name with other content is something else."""
    value = dict.get(row, name)
    if isinstance(value, str):
        return "".join(value[:40].split()).startswith(("[{", "[["))
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict | list)


def make_conversation(row: Row, messages: list[Message], settings: DataSettings) -> Conversation:
    """Adds what the row's other columns and the flags say. Its turns are the answers that are to be learned."""
    _refuse_media(row, messages)
    messages = place_images(row, messages)
    notes = []
    has_own_system = messages[0]["role"] in ("system", "developer")
    if _holds_list(row, "history"):
        first = 1 if has_own_system else 0
        messages = [*messages[:first], *_history(row), *messages[first:]]
        has_own_system = messages[0]["role"] in ("system", "developer")

    system = optional_text(row, "system")
    if not has_own_system:
        system = system if system.strip() else settings.system_prompt or ""
        if system:
            messages = [{"role": "system", "content": system}, *messages]
    elif system.strip() not in messages[0]["content"]:
        notes.append("have a system message and another text in the column 'system', which is not used")

    turns = [
        index
        for index, message in enumerate(messages)
        if index and message["role"] == "assistant" and message.get("train", True)
    ]
    messages = [{key: value for key, value in message.items() if key != "train"} for message in messages]
    return Conversation(messages, turns, _tools(row), _variables(row), notes)


def _history(row: Row) -> list[Message]:
    items = json_list(row["history"], "history")
    if holds_messages(items):
        return read_messages(items, "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in items):
        raise BadRow('\'history\' must be a list of pairs, such as [["Hi", "Hello"]].')
    roles = ("user", "assistant")
    messages = [{"role": role, "content": text} for pair in items for role, text in zip(roles, pair, strict=True)]
    return read_messages(messages, "history")


def _tools(row: Row) -> list[Any] | None:
    tools = json_list(row["tools"], "tools") if has_value(row, "tools") else []
    if _holds_list(row, "functions"):  # OpenAI's older name
        functions = json_list(row["functions"], "functions")
        tools = tools + [{"type": "function", "function": function} for function in functions]
    if not all(isinstance(tool, dict) for tool in tools):
        raise BadRow('each tool must be an object, such as {"type": "function", "function": {"name": "f"}}.')
    return tools or None


def _variables(row: Row) -> dict[str, Any]:
    if not has_value(row, "chat_template_kwargs"):
        return {}
    value = row["chat_template_kwargs"]
    variables = parse_json(value) if isinstance(value, str) else value
    if not isinstance(variables, dict):
        raise BadRow(f"'chat_template_kwargs' is {kind(variables)}. Write it as a JSON object.")
    return variables


def _refuse_media(row: Row, messages: list[Message]) -> None:
    for medium, placeholder in _MEDIA.items():
        for name in (medium, f"{medium}s"):
            if has_value(row, name) and any(placeholder in message["content"] for message in messages):
                raise BadRow(
                    f"the row refers to its {name!r}, which the model cannot be shown, so it would learn to guess. "
                    "Only text and images can be trained on; remove such rows."
                )
