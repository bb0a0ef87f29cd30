"""Reads a row as a prompt, with the other columns for the rewards."""

import json
from dataclasses import replace
from typing import Any

from trainloop.config.groups import DataSettings
from trainloop.data.rows import Row, column_name, has_value, spelling_of
from trainloop.data.text import prompts
from trainloop.data.text.conversation import Call, Conversation, Turn, function_of, make_turn
from trainloop.data.text.messages import read_turns
from trainloop.data.text.tools import arrange_calls, read_markup
from trainloop.errors import BadRow, abridge
from trainloop.grading.questions import final_answer
from trainloop.grading.tool_calls import CallTurn
from trainloop.tasks.tools import Toolbox

REFERENCE_COLUMNS = ("answer", "solution", "completion", "output", "response", "target", "reference")
VERLS_REFERENCE = "reward_model.ground_truth"


def read_row(
    row: Row,
    settings: DataSettings,
    needs_reference: bool,
    needs_columns: bool,
    needs_context: bool,
    may_be_empty: bool = False,
) -> tuple[str | Conversation, dict[str, Any], list[Turn]]:
    """What to generate from, what the rewards get, and the reference as turns.

    An assistant's turn at the end of a chat is the reference.
    """
    prompt = prompts.find_prompt(row, settings)
    if may_be_empty and not prompt:  # an environment's reset gives it
        prompt = [make_turn("user", "")]
    if prompt is None and "prompt" not in row:
        raise BadRow(f"there is no column 'prompt'; found {abridge(row) or 'none'}. Name another with --prompt-field.")
    if not prompt or (isinstance(prompt, str) and not prompt.strip()):
        raise BadRow("the prompt is empty. Fill it in or remove the row.")
    own_answer: list[Turn] = []
    if not isinstance(prompt, str):
        prompt, own_answer = prompts.split_off_answer(prompt)

    columns = {spelling_of(name): value for name, value in row.items() if name != "prompt"} if needs_columns else {}
    as_given = prompt if isinstance(prompt, str) else [turn.as_message() for turn in prompt]
    extra: dict[str, Any] = {"prompt": as_given, "columns": _as_json(columns)}
    reference, reply = _reference(row, settings, own_answer)
    if reference is not None:
        extra["reference"] = _as_text(reference)
        if isinstance(reference, list | dict):
            extra["structured_reference"] = _as_json({"value": reference})["value"]
    elif needs_reference:
        raise BadRow(
            f"the reward needs the right answer, and the row has none among {abridge(row)}. "
            "Name its column with --completion-field."
        )

    if isinstance(prompt, str) and not (settings.chat or prompts.has_chat_context(row)):
        return prompt, extra, reply
    if needs_context:  # dict.items, so that the other columns still count as unused
        extra["context"] = _as_json({name: value for name, value in dict.items(row) if name in prompts.CONTEXT_COLUMNS})
    return replace(prompts.make_conversation(row, prompts.as_turns(prompt), settings), scored=[]), extra, reply


def with_tools(prompt: Conversation, extra: dict[str, Any], row: Row, toolbox: Toolbox) -> Conversation:
    """Adds to `extra` what an episode needs. A row may describe the tools itself, as it did in supervised training."""
    environment = toolbox.environment_for(extra["columns"])
    declared = [function_of(tool)["name"] for tool in toolbox.schemas[environment]]
    for tool in prompt.tools or []:
        if (name := function_of(tool).get("name")) not in declared:
            raise BadRow(f"it shows the tool {name}, and only {abridge(declared)} can be run. Add it to --tools.")
    prompt = replace(prompt, tools=prompt.tools or toolbox.schemas[environment])
    chat = {"messages": prompt.messages(), "tools": prompt.tools, "variables": prompt.variables}
    extra |= {"chat": chat, "environment": environment, "has_prompt": has_value(row, "prompt")}
    return prompt


def _as_json(columns: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(columns, default=str))


def _reference(row: Row, settings: DataSettings, own_answer: list[Turn]) -> tuple[Any, list[Turn]]:
    """Its value, and the same as turns. Of messages, the value is the last one's content."""
    names = [*REFERENCE_COLUMNS, VERLS_REFERENCE]
    if settings.completion_field:
        names = [column_name(settings.completion_field)]
    name = next((name for name in names if has_value(row, name)), None)
    if name is None:
        return own_answer[-1].content() if own_answer else None, own_answer
    value = row[name]
    if isinstance(value, list) and prompts.holds_messages(value) and value[-1].keys() & {"role", "content"}:
        reply = read_turns([{"role": "assistant"} | message for message in value], name)
        return reply[-1].content(), reply
    return value, [make_turn("assistant", _as_text(value), path=name)]


def with_reply(prompt: str | Conversation, reply: list[Turn]) -> Conversation:
    """The chat as the reference goes on, with its calls in their one form. The reference's own answers are scored."""
    chat = prompt if isinstance(prompt, Conversation) else Conversation(prompts.as_turns(prompt))
    if chat.tools_as_json():
        reply = [each for turn in reply for each in read_markup(turn, chat.tools or [])]
    turns = [*chat.turns, *arrange_calls(reply)]
    last_question = max((index for index, turn in enumerate(turns) if turn.role == "user"), default=0)
    start = max(len(chat.turns), last_question)  # a column of messages may repeat the prompt
    scored = [index for index in range(start, len(turns)) if turns[index].role == "assistant"]
    return replace(chat, turns=turns, scored=scored)


def ends_in_a_call(chat: Conversation) -> bool:
    return bool(chat.scored and chat.answers()[-1].calls)


def wanted_turn(chat: Conversation, runs_tools: bool) -> dict[str, Any] | None:
    """The reference's first turn, as `extra` holds it. None if the row does not say whether to call a tool."""
    if not (chat.scored and chat.tools_as_json()):
        return None
    first = chat.answers()[0]
    if runs_tools and not first.calls:  # the text is what an episode should end with, after any calls
        return None
    return {"text": first.text, "calls": [call.as_function() for call in first.calls], "tools": chat.tools}


def call_turn_for(extra: dict[str, Any], generated: Turn, stopped: bool) -> CallTurn:
    """The model's first turn beside the reference's."""
    wanted, prompt = extra["wanted"], extra["prompt"]
    turn = make_turn("assistant", wanted["text"], calls=tuple(Call(**call) for call in wanted["calls"]))
    after = prompt if isinstance(prompt, str) else prompt[-1]["content"]
    return CallTurn([], wanted["tools"], after, turn, "", generated, stopped)


def _as_text(reference: Any) -> str:
    return final_answer(reference) if isinstance(reference, str) else json.dumps(reference, default=str)


def references_for(score: str, extra: dict[str, Any]) -> list[str]:
    """An answer is right if it matches any. To `json` a list is one value. A call has no text to match."""
    if "reference" not in extra or extra.get("ends_in_a_call"):
        return []
    value = extra.get("structured_reference")
    if score in ("json", "json_valid") or value is None or _is_nested(value):
        return [extra["reference"]]
    return list(map(_as_text, value))


def check_reference(reward: str, extra: dict[str, Any]) -> None:
    if reward != "json" and _is_nested(extra.get("structured_reference", [])) and not extra.get("ends_in_a_call"):
        raise BadRow(
            f"the reference is {extra['reference'][:80]}, and --reward {reward} needs a text, a number or a list of "
            "those. Name the part that holds it, as in --completion-field column.key."
        )


def _is_nested(value: list[Any] | dict[str, Any]) -> bool:
    return isinstance(value, dict) or any(isinstance(item, list | dict) for item in value)
