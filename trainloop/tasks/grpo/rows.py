"""Reads a row as a prompt, with the other columns for the rewards."""

import json
from dataclasses import replace
from typing import Any

from trainloop.config.groups import DataSettings
from trainloop.data.io.files import Row, column_name
from trainloop.data.text import prompts
from trainloop.data.text.messages import SCORED_PARTS, Conversation
from trainloop.data.text.tool_use import function_of
from trainloop.errors import BadRow, abridge
from trainloop.grading.texts import final_answer
from trainloop.tasks.tools.toolbox import Toolbox

REFERENCE_COLUMNS = ("answer", "solution", "completion", "output", "response", "target", "reference")
VERLS_REFERENCE = "reward_model.ground_truth"


def read_row(
    row: Row,
    settings: DataSettings,
    needs_reference: bool,
    needs_columns: bool,
    needs_context: bool,
    may_be_empty: bool = False,
) -> tuple[str | Conversation, dict[str, Any]]:
    """What to generate from, and what the rewards get. An assistant's turn at the end of a chat is the reference."""
    prompt = prompts.find_prompt(row, settings)
    if may_be_empty and not prompt:  # an environment's reset gives it
        prompt = [{"role": "user", "content": ""}]
    if prompt is None and "prompt" not in row:
        raise BadRow(f"there is no column 'prompt'; found {abridge(row) or 'none'}. Name another with --prompt-field.")
    if not prompt or (isinstance(prompt, str) and not prompt.strip()):
        raise BadRow("the prompt is empty. Fill it in or remove the row.")
    own_answer = None
    if not isinstance(prompt, str) and len(prompt) > 1 and prompt[-1]["role"] == "assistant":
        prompt, own_answer = prompt[:-1], prompt[-1]["content"]

    columns = {name: value for name, value in row.items() if name != "prompt"} if needs_columns else {}
    extra: dict[str, Any] = {"prompt": prompt, "columns": _as_json(columns)}
    if not isinstance(prompt, str):
        extra["prompt"] = [{key: turn[key] for key in turn if key not in ("train", SCORED_PARTS)} for turn in prompt]
    reference = _reference(row, settings, own_answer)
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
        return prompt, extra
    if needs_context:  # dict.items, so that the other columns still count as unused
        extra["context"] = _as_json({name: value for name, value in dict.items(row) if name in prompts.CONTEXT_COLUMNS})
    return replace(prompts.make_conversation(row, prompts.as_messages(prompt), settings), turns=[]), extra


def with_tools(prompt: Conversation, extra: dict[str, Any], row: Row, toolbox: Toolbox) -> Conversation:
    """Adds to `extra` what a Player needs. A row may describe the tools itself, as it did in supervised training."""
    environment = toolbox.environment_for(extra["columns"])
    declared = [function_of(tool)["name"] for tool in toolbox.schemas[environment]]
    for tool in prompt.tools or []:
        if (name := function_of(tool).get("name")) not in declared:
            raise BadRow(f"it shows the tool {name}, and only {abridge(declared)} can be run. Add it to --tools.")
    prompt = replace(prompt, tools=prompt.tools or toolbox.schemas[environment])
    chat = {"messages": prompt.messages, "tools": prompt.tools, "variables": prompt.variables}
    extra |= {"chat": chat, "environment": environment, "has_prompt": prompts.has_value(row, "prompt")}
    return prompt


def _as_json(columns: dict[str, Any]) -> dict[str, Any]:
    return json.loads(json.dumps(columns, default=str))


def _reference(row: Row, settings: DataSettings, own_answer: str | None) -> Any:
    names = [*REFERENCE_COLUMNS, VERLS_REFERENCE]
    if settings.completion_field:
        names = [column_name(settings.completion_field)]
    value = next((row[name] for name in names if prompts.has_value(row, name)), own_answer)
    if value and isinstance(value, list) and prompts.holds_messages(value) and "content" in value[-1]:
        return value[-1]["content"]
    return value


def _as_text(reference: Any) -> str:
    return final_answer(reference) if isinstance(reference, str) else json.dumps(reference, default=str)


def references_for(reward: str, extra: dict[str, Any]) -> list[str]:
    """An answer is right if it matches any. To `json` a list is one value."""
    value = extra.get("structured_reference")
    if reward == "json" or value is None:
        return [extra["reference"]]
    if isinstance(value, dict) or any(isinstance(item, list | dict) for item in value):
        raise BadRow(
            f"the reference is {extra['reference'][:80]}, and --reward {reward} needs a text, a number or a list of "
            "those. Name the part that holds it, as in --completion-field column.key."
        )
    return list(map(_as_text, value))
