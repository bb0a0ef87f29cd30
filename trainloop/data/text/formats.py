"""Recognises the row formats of language modelling, and checks each row against its format."""

from dataclasses import dataclass
from typing import Any

from trainloop.data.io.files import Row, column_name
from trainloop.data.text.messages import Message, json_list, kind, read_messages
from trainloop.errors import BadRow, abridge, suggest

COLUMNS = (
    "text",
    "input",
    "prompt",
    "completion",
    "messages",
    "conversations",
    "instruction",
    "output",
    "system",
    "tools",
)
CHAT_FORMATS = ("OpenAI messages", "ShareGPT", "Alpaca")
_ANSWERS = ("output", "completion", "response", "answer", "target")
_NAME_THEM = "name your columns with --prompt-field and --completion-field"


@dataclass
class Completion:
    format: str
    prompt: str
    completion: str


@dataclass
class Conversation:
    format: str
    messages: list[Message]
    turns: list[int]  # the messages that may be scored
    tools: list[Any] | None = None


def recognise(row: Row, prompt_field: str | None, completion_field: str | None) -> Completion | Conversation:
    if prompt_field or completion_field:
        prompt = column_name(prompt_field or "prompt") if prompt_field or "prompt" in row else None
        return _prompt_and_completion(row, prompt, column_name(completion_field or "completion"))
    if "messages" in row and "conversations" in row:
        raise BadRow("the row has both messages and conversations. Keep the one to train on.")
    for name in ("messages", "conversations"):
        if name in row:
            items = json_list(row[name], name)
            is_sharegpt = any(isinstance(item, dict) and "from" in item for item in items)
            return _conversation("ShareGPT" if is_sharegpt else "OpenAI messages", row, read_messages(items, name))
    if "instruction" in row and "output" in row:
        parts = [text_field(row, "instruction"), _optional_text(row, "input")]
        question = {"role": "user", "content": "\n\n".join(part for part in parts if part.strip())}
        return _conversation("Alpaca", row, [question, {"role": "assistant", "content": text_field(row, "output")}])
    if "prompt" in row and "completion" in row:
        return _prompt_and_completion(row, "prompt", "completion")
    texts = [name for name in ("text", "input") if name in row]
    answers = [name for name in _ANSWERS if name in row]
    if texts and len(texts + answers) > 1:
        raise BadRow(f"it is unclear what to train on among the columns {abridge(texts + answers)}; {_NAME_THEM}.")
    if texts:
        return Completion("text", "", text_field(row, texts[0]))
    raise BadRow(
        f"no known format has the columns found: {abridge(row) or 'none'}. Use text (or input), prompt and completion, "
        f"messages, conversations, or instruction and output; or {_NAME_THEM}."
    )


def read_prompt(row: Row, prompt_field: str | None, required: bool) -> tuple[str | list[Message], list[Any] | None]:
    """What to generate from, and any tools. The row's own answer, if it has one, is left out."""
    if prompt_field and (required or prompt_field in row):
        return text_field(row, prompt_field), None
    for name in ("messages", "conversations", "prompt"):
        if name in row and not (name == "prompt" and isinstance(row[name], str)):
            messages = read_messages(json_list(row[name], name), name)
            if messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": "-"})
            parsed = _conversation(name, row, messages)
            return parsed.messages[:-1], parsed.tools
    if "instruction" in row and isinstance(alpaca := recognise(row | {"output": "-"}, None, None), Conversation):
        return alpaca.messages[:-1], alpaca.tools
    column = next((name for name in ("prompt", "text", "input") if name in row), "prompt")
    return text_field(row, column), None


def text_field(row: Row, name: str, *, may_be_empty: bool = False) -> str:
    if name not in row:
        raise BadRow(f"there is no column {name!r}; found {abridge(row) or 'none'}.{suggest(name, row)}")
    value = row[name]
    if not isinstance(value, str):
        raise BadRow(f"{name!r} is {kind(value)}, not text. Write it as a string.")
    if not (may_be_empty or value.strip()):
        raise BadRow(f"{name!r} is empty. Fill it in or remove the row.")
    return value


def _optional_text(row: Row, name: str) -> str:
    return "" if row.get(name) is None else text_field(row, name, may_be_empty=True)


def _prompt_and_completion(row: Row, prompt: str | None, completion: str) -> Completion | Conversation:
    if prompt is None:
        return Completion("text", "", text_field(row, completion))
    if isinstance(row.get(prompt), list) and isinstance(row.get(completion), list):
        context, answer = (read_messages(row[name], name) for name in (prompt, completion))
        return _conversation("OpenAI messages", row, [message | {"train": False} for message in context] + answer)
    return Completion("prompt and completion", text_field(row, prompt, may_be_empty=True), text_field(row, completion))


def _conversation(name: str, row: Row, messages: list[Message]) -> Conversation:
    if (system := _optional_text(row, "system")).strip() and messages[0]["role"] != "system":
        messages = [{"role": "system", "content": system}, *messages]
    wanted = [message.pop("train", True) for message in messages]
    turns = [index for index, message in enumerate(messages) if index and message["role"] == "assistant"]
    if not turns:
        raise BadRow("no assistant message follows another message, so there is nothing to learn. Add one.")
    tools = json_list(row["tools"], "tools") if row.get("tools") else None
    return Conversation(name, messages, [turn for turn in turns if wanted[turn]], tools or None)
