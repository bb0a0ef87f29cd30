"""Refuses a chat that would teach a model to misuse its tools, or to make up their results."""

import json
import re
from contextlib import suppress
from typing import Any

from trainloop.data.text.messages import Conversation, Message
from trainloop.data.text.tool_schemas import fault_in_arguments
from trainloop.errors import BadRow, abridge

_MAY_SPELL_A_CALL = re.compile(r"[{<\[]|\w\(|```|Action:")  # as JSON, markup, code or ReAct
_SPELLS_RESULTS = re.compile(r"(tool|function)[_ ](response|result|output)", re.IGNORECASE)
_CORRECT_OR_MARK = 'Correct it, or mark that message with "train": false'


def check_tool_use(conversation: Conversation) -> None:
    """A call that is not learned may be wrong, as in a chat that shows how to recover from a mistake."""
    for turn in conversation.turns:
        for call in conversation.messages[turn].get("tool_calls", []):
            _check_call(call["function"], turn, conversation)
    check_results(conversation.messages[: conversation.turns[-1] + 1])


def function_of(tool: dict[str, Any]) -> dict[str, Any]:
    return tool["function"] if isinstance(tool.get("function"), dict) else tool


def _check_call(call: dict[str, Any], turn: int, conversation: Conversation) -> None:
    if not conversation.tools:  # they may be described in words, or be built into the model
        return
    name = call["name"]
    declared = {str(function.get("name")): function for function in map(function_of, conversation.tools)}
    if name in declared:
        schema = declared[name].get("parameters") or declared[name].get("input_schema")
        if fault := fault_in_arguments(call["arguments"], schema):
            raise BadRow(f"message {turn + 1} calls {name} against its schema: {fault}. {_CORRECT_OR_MARK}.")
    elif not _is_offered_otherwise(name, conversation):
        raise BadRow(
            f"message {turn + 1} calls {name}, and the row's tools are {abridge(declared)}. {_CORRECT_OR_MARK}."
        )


def _is_offered_otherwise(name: str, conversation: Conversation) -> bool:
    """As a built-in tool, or by a schema in the system prompt."""
    built_in = [tool.get("type") for tool in conversation.tools or []]
    system = [message["content"] for message in conversation.messages[: conversation.opening]]
    return name in built_in or any(f'"{name}"' in text for text in [*system, json.dumps(conversation.variables)])


def check_results(messages: list[Message]) -> None:
    """Each call has its result before the chat goes on, and each result has its call."""
    waiting: list[dict[str, Any]] = []
    has_calls_in_text = False  # those cannot be counted
    for number, message in enumerate(messages, 1):
        if message["role"] == "tool":
            if not has_calls_in_text:
                waiting = _still_waiting(waiting, message, number)
            continue
        if message["role"] == "user" and _SPELLS_RESULTS.search(message["content"]):
            waiting = []
        if waiting and "tool_calls" not in message:
            raise BadRow(
                f"the call of {waiting[0]['function']['name']} has no result before message {number}. "
                "Add a message with the role tool, or remove the call."
            )
        waiting = waiting + message.get("tool_calls", [])
        is_text_answer = message["role"] == "assistant" and not waiting
        has_calls_in_text = is_text_answer and bool(_MAY_SPELL_A_CALL.search(message["content"]))


def _still_waiting(calls: list[dict[str, Any]], result: Message, number: int) -> list[dict[str, Any]]:
    if not result.get("tool_call_id") and len(calls) > 1 and _count_results(result["content"]) == len(calls):
        return []
    for index, call in enumerate(calls):
        if _answers(result, call):
            return calls[:index] + calls[index + 1 :]
    raise BadRow(
        f"message {number} is a tool's result, but no call with its name and id is waiting for one. "
        "Add the call before it, or remove the result."
    )


def _answers(result: Message, call: dict[str, Any]) -> bool:
    if result.get("tool_call_id") and call.get("id"):
        return str(result["tool_call_id"]) == str(call["id"])
    return not result.get("name") or result["name"] == call["function"]["name"]


def _count_results(content: str) -> int:
    """Some data sets put the results of parallel calls into one message, as a list or in tags."""
    with suppress(ValueError, RecursionError):
        results = json.loads(content)
        if isinstance(results, list):
            return len(results)
    return content.count("<tool_response>")
