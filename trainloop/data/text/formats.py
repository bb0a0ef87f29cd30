"""Recognises the row formats of language modelling, and checks each row against its format."""

from dataclasses import dataclass, replace

from trainloop.config.groups import DataSettings
from trainloop.data.example import Tokens
from trainloop.data.images.in_chats import has_images, image_tags
from trainloop.data.io.json_rows import json_list
from trainloop.data.rows import Row, column_name, has_value, peek, restore_empty_cells, text_field
from trainloop.data.text import prompts
from trainloop.data.text.conversation import Conversation, Turn
from trainloop.data.text.marks import drop_if_unwanted
from trainloop.data.text.messages import TurnBuilder, read_turns
from trainloop.data.text.prompts import Prompt, as_turns
from trainloop.errors import BadRow, DropRow, abridge

COLUMNS = ("text", "completion", "output", *prompts.PROMPT_COLUMNS)
PLAIN_FORMATS = ("text", "prompt and completion", "token ids")  # all others are chats
GOES_ON = "go on after the assistant's last turn, and those messages are not used"
_ANSWERS = ("completion", "output", "response", "answer", "target")
_NAME_THEM = "name your columns with --prompt-field and --completion-field"
IGNORED = -100
_MASKS = ("completion_mask", "assistant_masks", "loss_mask")


@dataclass
class Completion:
    prompt: str
    completion: str


Recognised = tuple[str, Completion | Conversation]  # the format's name, and the row's content


def recognise(row: Row, settings: DataSettings) -> Recognised:
    restore_empty_cells(row)
    row_format, content = _recognise(row, settings)
    drop_if_unwanted(row, has_answer=row_format != "text", other_uses=prompts.named_columns(settings))
    return row_format, content


def take_first_reference(row: Row, settings: DataSettings) -> list[str]:
    """If the row's answer is a list of texts, the first takes the list's place. Returns the others."""
    names = [column_name(settings.completion_field)] if settings.completion_field else _ANSWERS
    for name in names:
        value = peek(row, name)
        if value and isinstance(value, list) and all(isinstance(item, str) for item in value):
            row[name], *others = row[name]
            return others
    return []


def is_general_text(row: Row, settings: DataSettings) -> bool:
    """Plain text although flags name other columns, as in a second set beside the task's own rows."""
    named = prompts.named_columns(settings)
    return list(row) == ["text"] and "text" not in named and bool(named or settings.prompt_template)


def _recognise(row: Row, settings: DataSettings) -> Recognised:
    if (prompts.named_columns(settings) or settings.prompt_template) and not is_general_text(row, settings):
        return _from_named_columns(row, settings)
    if name := prompts.messages_column(row):
        items = json_list(row[name], name)
        is_sharegpt = any(isinstance(item, dict) and "from" in item for item in items)
        return "ShareGPT" if is_sharegpt else "OpenAI messages", _chat(row, read_turns(items, name), settings)
    if prompts.is_responses(row):
        turns = as_turns(prompts.text_or_messages(row, "input"), path="input")
        if has_value(row, "output"):
            turns += as_turns(prompts.text_or_messages(row, "output"), "assistant", "output")
        return "OpenAI Responses", _chat(row, turns, settings)
    if prompts.is_xlam(row) and "answers" in row:
        return _prompt_and_completion(row, text_field(row, "query"), "answers", settings)

    # A format with only one of its cells filled is a bad row. It must not pass as another format.
    if "instruction" in row and "output" in row and (has_value(row, "instruction") or has_value(row, "output")):
        answer = as_turns(text_field(row, "output"), "assistant", "output")
        return "Alpaca", _chat(row, prompts.alpaca_prompt(row) + answer, settings)
    has_pair = "prompt" in row and "completion" in row
    if has_pair and (has_value(row, "prompt") or has_value(row, "completion") or not has_value(row, "text")):
        return _prompt_and_completion(row, prompts.text_or_messages(row, "prompt"), "completion", settings)
    return _text_alone(row, _text_column(row), settings)


def _text_alone(row: Row, column: str, settings: DataSettings) -> Recognised:
    """Beside an image it is a caption, which the assistant gives when it is shown the image."""
    if not has_images(row):
        return "text", Completion("", text_field(row, column))
    return "captions", _chat(row, as_turns("") + as_turns(text_field(row, column), "assistant", column), settings)


def _text_column(row: Row) -> str:
    filled = [name for name in ("text", "input", "instruction", *_ANSWERS) if has_value(row, name)]
    texts = [name for name in ("text", "input") if name in row]
    if texts and len(filled) > 1:
        raise BadRow(f"it is unclear what to train on among the columns {abridge(filled)}; {_NAME_THEM}.")
    if filled == ["input"] and (empty := [name for name in _ANSWERS if name in row]):
        raise BadRow(f"the row has an input, but {empty[0]!r} is empty. Fill it in or remove the row.")
    if texts:
        return next((name for name in texts if name in filled), texts[0])
    if empty := [name for name in ("messages", "conversations") if name in row]:
        raise BadRow(f"{empty[0]!r} must be a list of messages, but it is empty. Fill it in or remove the row.")
    raise BadRow(
        f"no known format has the columns found: {abridge(row) or 'none'}. Use text (or input), prompt and completion, "
        f"messages, conversations, or instruction and output; or {_NAME_THEM}."
    )


def _from_named_columns(row: Row, settings: DataSettings) -> Recognised:
    if settings.completion_field:
        completion = column_name(settings.completion_field)
    else:
        answers = [name for name in _ANSWERS if name in row and name not in prompts.named_columns(settings)]
        completion = answers[0] if len(answers) == 1 else "completion"
    prompt = prompts.named_prompt(row, settings)
    if prompt is None and "prompt" in row:
        prompt = prompts.text_or_messages(row, "prompt")
    if prompt is None:
        return _text_alone(row, completion, settings)
    return _prompt_and_completion(row, prompt, completion, settings)


def _prompt_and_completion(row: Row, prompt: Prompt, column: str, settings: DataSettings) -> Recognised:
    if column == "answers" and prompts.is_xlam(row):
        calls = TurnBuilder(column)
        calls.add_calls(row[column], column)
        return "xLAM", _chat(row, prompts.as_context(prompt) + calls.turns("assistant"), settings)
    # An answer that only looks like messages may be the very text to learn.
    has_messages = not isinstance(prompt, str) or isinstance(row.get(column), list | dict)
    answer = prompts.text_or_messages(row, column) if has_messages else ""
    if isinstance(answer, str):
        answer = text_field(row, column)
    is_asked_for = has_messages or settings.chat or has_images(row)
    if isinstance(prompt, str) and isinstance(answer, str) and not (is_asked_for or prompts.has_chat_context(row)):
        return "prompt and completion", Completion(prompt, answer)

    conversation = _chat(row, prompts.as_context(prompt) + as_turns(answer, "assistant", column), settings)
    if not is_asked_for:
        conversation.notes.append(prompts.BECOMES_CHAT)
    if isinstance(prompt, str) and not prompt.strip() and not has_images(row):
        conversation.notes.append("have an empty prompt")
    return "OpenAI messages" if has_messages else "prompt and completion, as a chat", conversation


def _chat(row: Row, turns: list[Turn], settings: DataSettings) -> Conversation:
    conversation = prompts.make_conversation(row, turns, settings)
    if not any(turn.role == "assistant" for turn in conversation.turns[1:]):
        raise BadRow("no assistant message follows another message, so there is nothing to learn. Add one.")
    if conversation.turns[-1].role != "assistant":
        conversation.notes.append(GOES_ON)
    check_filled(conversation)
    return conversation


def check_filled(conversation: Conversation) -> None:
    """For a chat whose answers are to be learned."""
    for turn in conversation.answers():
        if not (turn.text.strip() or turn.calls or turn.reasoning):
            raise BadRow(f"{turn.path} is the assistant's, and is empty. Fill it in, or remove it.")


def read_prompt(row: Row, settings: DataSettings) -> str | Conversation:
    """What to generate from. The row's own answer, if it has one, is left out."""
    prompt = prompts.find_prompt(row, settings)
    if prompt is None:
        prompt = text_field(row, next((name for name in ("text", "input") if name in row), "prompt"))
    if isinstance(prompt, str) and not has_images(row):
        needs_its_row = prompts.has_chat_context(row) or image_tags(prompt, row)
        if not (settings.chat and needs_its_row):
            return prompt
    turns, _ = prompts.split_off_answer(as_turns(prompt))
    return replace(prompts.make_conversation(row, turns, settings), scored=[])


# Rows that are tokenised already: `input_ids`, with optional `labels` or a mask of the tokens to learn


def has_token_ids(row: Row, text_columns: tuple[str, ...]) -> bool:
    """Beside their text they may be another tokenizer's, so they count only if they say what to learn."""
    says_what_to_learn = any(isinstance(dict.get(row, name), list) for name in ("labels", *_MASKS))
    return "input_ids" in row and (says_what_to_learn or not any(has_value(row, name) for name in text_columns))


def read_token_ids(row: Row, vocabulary: int) -> Tokens:
    ids = json_list(row["input_ids"], "input_ids")
    if not all(type(token) is int and 0 <= token < vocabulary for token in ids):
        raise BadRow(f"input_ids must be whole numbers from 0 to {vocabulary - 1}. Use this model's tokenizer.")

    def column(name: str, default: list[int]) -> list[int]:
        values = json_list(row[name], name) if has_value(row, name) else default
        if len(values) != len(ids):
            raise BadRow(f"it has {len(ids)} input_ids and {len(values)} {name}. Give one for each token.")
        return values

    ones = [1] * len(ids)
    labels, is_real = column("labels", ids), column("attention_mask", ones)
    masks = [column(name, ones) for name in _MASKS]
    kept = [index for index in range(len(ids)) if is_real[index]]
    if any(labels[index] not in (ids[index], IGNORED) for index in kept):
        raise BadRow(f"each of its labels must be the token in the same place, or {IGNORED}. Do not shift them.")
    scored = [labels[index] != IGNORED and all(mask[index] for mask in masks) for index in kept]
    tokens = Tokens([ids[index] for index in kept], scored)
    if not tokens.labels:
        raise DropRow("it has no token to learn")
    return tokens
