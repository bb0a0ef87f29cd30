"""A few prompts of a run's own rows, if those are at hand. On them an exported model behaves as it was trained to."""

import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice, zip_longest
from typing import Any

from trainloop.config.files import split_name
from trainloop.config.groups import DataSettings
from trainloop.config.objects import Objects
from trainloop.config.stored import run_settings
from trainloop.data.io.readers import InMemoryReader, Reader
from trainloop.data.rows import Row
from trainloop.data.text.conversation import Conversation, Turn, make_turn
from trainloop.data.text.formats import COLUMNS, read_prompt
from trainloop.data.text.prompts import as_turns, find_prompt, make_conversation, named_columns
from trainloop.errors import UsageError
from trainloop.evaluation.settings import own_test_rows
from trainloop.exports.exported import Export
from trainloop.exports.serving.verification import form_of

OWN_PROMPTS, TOOL_REQUESTS, ROWS_SEARCHED_FOR_CALLS = 4, 8, 200


def own_prompts(export: Export) -> list[Any]:
    """Of test rows, without tools."""
    settings = _settings(export)
    prompts: list[Any] = []
    with suppress(UsageError):
        for row in islice(_rows(own_test_rows([export]), "test", settings, Objects()), OWN_PROMPTS):
            prompt = read_prompt(row, settings)
            if isinstance(prompt, str):
                prompts.append([make_turn("user", prompt).as_message()] if settings.chat else prompt.removesuffix(" "))
            elif settings.chat and not (prompt.tools or prompt.variables) and _is_plain(prompt.turns):
                prompts.append(prompt.messages())
    return prompts


def tool_requests(export: Export, objects: Objects) -> list[Conversation]:
    """Chats up to their first call, or prompts that have no answer. `objects` has any rows that came from Python."""
    if not (export.record.get("uses_tools") and export.run_folder):
        return []
    requests: list[Conversation] = []
    with suppress(UsageError):
        requests += _requests_in(own_test_rows([export]), "test", export, objects)
    with suppress(UsageError):
        requests += _requests_in(run_settings(export.run_folder), "train", export, objects)
    return requests


def _requests_in(stored: dict[str, Any], split: str, export: Export, objects: Objects) -> list[Conversation]:
    """Each form of call gets its first request before any gets its second."""
    settings = _settings(export)
    by_form: dict[Any, list[Conversation]] = {}
    for row in islice(_rows(stored, split, settings, objects), ROWS_SEARCHED_FOR_CALLS):
        if not (prompt := find_prompt(row, settings)):
            continue
        chat = make_conversation(row, as_turns(prompt), settings)
        first_call = next((index for index, turn in enumerate(chat.turns) if turn.calls), None)
        turns, tools = chat.turns[:first_call], chat.tools or export.record.get("tools")
        if tools and not chat.variables and _is_plain(turns):
            form = None if first_call is None else form_of(chat.turns[first_call].calls)
            by_form.setdefault(form, []).append(Conversation(turns, tools=tools))
    in_turns = chain.from_iterable(zip_longest(*by_form.values()))
    return [request for request in in_turns if request is not None][:TOOL_REQUESTS]


def _settings(export: Export) -> DataSettings:
    columns: dict[str, Any] = {name: export.settings.get(name) for name in ("prompt_field", "prompt_template")}
    return DataSettings(train_path=[], chat=export.record.get("chat", False), **columns)


def _rows(stored: dict[str, Any], split: str, settings: DataSettings, objects: Objects) -> Iterator[Row]:
    for path in stored.get(f"{split}_path", [])[:1]:
        known = [*COLUMNS, *named_columns(settings)]
        if (rows := objects.behind(path)) is not None:
            reader: Reader = InMemoryReader(split, rows, known)
        else:
            reader = Reader(
                split_name(path)[1], known, split=split, sheet=stored.get("sheet"), encoding=stored.get("encoding")
            )
        yield from (row for _, (_, row, _) in reader if not isinstance(row, Exception))


def _is_plain(turns: list[Turn]) -> bool:
    """Questions and answers in turn, perhaps behind a system prompt."""
    roles = "".join(turn.role[0] for turn in turns)
    has_only_text = all(not turn.images and turn.as_message().keys() == {"role", "content"} for turn in turns)
    return has_only_text and re.fullmatch("s?(ua)*u", roles) is not None
