"""Reads a row's prompt, in the forms that every task takes, with its system prompt, tools and history."""

from dataclasses import replace
from typing import Any

from trainloop.config.expressions import parse_prompt_template
from trainloop.config.groups import DataSettings
from trainloop.data.example import UnusedKey
from trainloop.data.images.in_chats import has_images, place_images
from trainloop.data.io.json_rows import json_list, json_value
from trainloop.data.rows import Row, cell_as_text, column_name, has_value, kind, optional_text, peek, text_field
from trainloop.data.text.conversation import Conversation, Tool, Turn, function_of, make_turn
from trainloop.data.text.messages import read_content, read_item, read_turns
from trainloop.data.text.tools import arrange_calls, read_markup, read_tools, take_listed_tools
from trainloop.errors import BadRow

Prompt = str | list[Turn]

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


def holds_messages(value: Any) -> bool:
    """As a list, or as JSON in a table's cell."""
    if isinstance(value, str):
        return "".join(value[:40].split()).startswith(('[{"role"', '[{"content"', '[{"from"'))
    return isinstance(value, list) and all(isinstance(item, dict) for item in value)


def text_or_messages(row: Row, name: str) -> Prompt:
    if isinstance(row.get(name), dict):
        return read_item(row[name], name)
    if holds_messages(row.get(name)):
        return read_turns(json_list(row[name], name), name)
    return text_field(row, name, may_be_empty=True)


def named_prompt(row: Row, settings: DataSettings) -> Prompt | None:
    """The one that --prompt-template or --prompt-field asks for, if either is given."""
    if settings.prompt_template:
        pieces = parse_prompt_template(settings.prompt_template)
        return "".join(text + (cell_as_text(row, column_name(column)) if column else "") for text, column in pieces)
    if settings.prompt_field:
        return text_or_messages(row, column_name(settings.prompt_field))
    return None


def messages_column(row: Row) -> str | None:
    names = [name for name in ("messages", "conversations") if has_value(row, name)]
    if len(names) > 1:
        raise BadRow("the row has both messages and conversations. Keep the one to train on.")
    return names[0] if names else None


def is_responses(row: Row) -> bool:
    """A request to OpenAI's Responses API, or its reply, is a list of items."""
    cells = [peek(row, name) for name in ("input", "output")]
    is_a_list = any(cell and isinstance(cell, list) and holds_messages(cell) for cell in cells)
    return is_a_list and has_value(row, "input") and not has_value(row, "instruction")


def is_xlam(row: Row) -> bool:
    return has_value(row, "query") and has_value(row, "tools")


def alpaca_prompt(row: Row) -> list[Turn]:
    parts = [text_field(row, "instruction"), optional_text(row, "input")]
    return [make_turn("user", "\n\n".join(part for part in parts if part.strip()), path="instruction")]


def find_prompt(row: Row, settings: DataSettings) -> Prompt | None:
    """For a row whose answers are elsewhere, or that has none."""
    if (named := named_prompt(row, settings)) is not None:
        return named
    if has_value(row, "prompt"):
        return text_or_messages(row, "prompt")
    if name := messages_column(row):
        return read_turns(json_list(row[name], name), name)
    if has_value(row, "instruction"):
        return alpaca_prompt(row)
    if is_responses(row):
        return as_turns(text_or_messages(row, "input"), path="input")
    return text_field(row, "query") if is_xlam(row) else None


def as_turns(prompt: Prompt, role: str = "user", path: str = "the prompt") -> list[Turn]:
    return [make_turn(role, prompt, path=path)] if isinstance(prompt, str) else prompt


def as_context(prompt: Prompt) -> list[Turn]:
    """None of its answers is learned."""
    return [replace(turn, train=False) for turn in as_turns(prompt)]


def split_off_answer(turns: list[Turn]) -> tuple[list[Turn], list[Turn]]:
    """The prompt, and what the assistant says at the end."""
    end = len(turns)
    while end > 1 and turns[end - 1].role == "assistant":
        end -= 1
    return turns[:end], turns[end:]


def has_chat_context(row: Row) -> bool:
    """Whether it has a part that only a chat can show."""
    if isinstance(dict.get(row, "system"), str | list) and has_value(row, "system"):
        return True
    return has_images(row) or any(_holds_list(row, name) for name in ("tools", "functions", "history"))


def _holds_list(row: Row, name: str) -> bool:
    """Of objects or pairs. A column of the same name with other content is something else."""
    value = dict.get(row, name)
    if isinstance(value, str):
        return "".join(value[:40].split()).startswith(("[{", "[["))
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict | list)


def make_conversation(row: Row, turns: list[Turn], settings: DataSettings) -> Conversation:
    """Adds what the row's other columns and the flags say, and gives calls, results and tools their one form."""
    _refuse_media(row, turns)
    turns = place_images(row, turns)
    notes: list[str] = []
    if _holds_list(row, "history"):
        opening = Conversation(turns).opening
        turns = [*turns[:opening], *_history(row), *turns[opening:]]
    turns = _with_system_prompt(row, turns, settings, notes)

    tools, unused = _tools(row)
    for index in range(Conversation(turns).opening):
        turns[index], listed = take_listed_tools(turns[index])
        names = [function_of(tool).get("name") for tool in tools]
        tools += [tool for tool in listed if function_of(tool).get("name") not in names]
    if tools or any(turn.calls for turn in turns):
        turns = [each for turn in turns for each in read_markup(turn, tools)]
    turns = arrange_calls(turns)

    notes += map(UnusedKey, [*unused, *(path for turn in turns for path in turn.unused)])
    scored = [index for index, turn in enumerate(turns) if index and turn.role == "assistant" and turn.train]
    return Conversation(turns, scored, tools or None, _variables(row), notes, row)


def _with_system_prompt(row: Row, turns: list[Turn], settings: DataSettings, notes: list[str]) -> list[Turn]:
    column = "instructions" if has_value(row, "instructions") and is_responses(row) else "system"
    system = []
    if has_value(row, column):  # as a text, or as Anthropic's blocks
        system = read_content("system", row[column], column)
    if not Conversation(turns).opening:
        return (system or as_turns(settings.system_prompt or [], "system", "--system-prompt")) + turns
    if system and column == "instructions":  # they precede a developer's message
        return system + turns
    if system and system[0].text.strip() not in turns[0].text:
        notes.append("have a system message and another text in the column 'system', which is not used")
    return list(turns)


def _history(row: Row) -> list[Turn]:
    items = json_list(row["history"], "history")
    if holds_messages(items):
        return read_turns(items, "history")
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in items):
        raise BadRow('\'history\' must be a list of pairs, such as [["Hi", "Hello"]].')
    turns = []
    for index, (question, answer) in enumerate(items):
        turns += read_content("user", question, f"history[{index}][0]")
        turns += read_content("assistant", answer, f"history[{index}][1]")
    return turns


def _tools(row: Row) -> tuple[list[Tool], list[str]]:
    """With the paths of their unused keys."""
    unused: list[str] = []
    tools = read_tools(json_list(row["tools"], "tools"), "tools", unused) if has_value(row, "tools") else []
    if _holds_list(row, "functions"):  # OpenAI's older name
        tools += read_tools(json_list(row["functions"], "functions"), "functions", unused)
    return tools, unused


def _variables(row: Row) -> dict[str, Any]:
    if not has_value(row, "chat_template_kwargs"):
        return {}
    variables = json_value(row["chat_template_kwargs"], "chat_template_kwargs")
    if not isinstance(variables, dict):
        raise BadRow(f"'chat_template_kwargs' is {kind(variables)}. Write it as a JSON object.")
    return variables


def _refuse_media(row: Row, turns: list[Turn]) -> None:
    for medium, placeholder in _MEDIA.items():
        for name in (medium, f"{medium}s"):
            if has_value(row, name) and any(placeholder in turn.text for turn in turns):
                raise BadRow(
                    f"the row refers to its {name!r}, which the model cannot be shown, so it would learn to guess. "
                    "Only text and images can be trained on; remove such rows."
                )
