"""Encodes a prompt with each of its answers, so that only the answers are scored."""

from typing import Any

from trainloop.data.example import Tokens
from trainloop.data.text.formats import text_field
from trainloop.data.text.messages import Message, json_list, read_messages
from trainloop.errors import BadRow
from trainloop.tasks.preference.settings import PreferenceSettings


def is_chat(prompt: Any, answers: dict[str, Any]) -> bool:
    return any(map(_holds_messages, [prompt, *answers.values()]))


def read_chat(prompt: Any, answers: dict[str, Any]) -> tuple[list[Message], list[list[Message]]]:
    """`answers` are by name. Messages with which they all begin, before the last, are the prompt."""
    replies = [_as_messages(answer, name, "assistant") for name, answer in answers.items()]
    opening: list[Message] = []
    if replies[0][0]["role"] != "assistant":
        while all(len(reply) > 1 and reply[0] == replies[0][0] for reply in replies):
            opening.append(replies[0][0])
            replies = [reply[1:] for reply in replies]
    for name, reply in zip(answers, replies, strict=True):
        if reply[0]["role"] != "assistant" or reply[-1]["role"] != "assistant":
            raise BadRow(
                f"{name!r} must begin and end with the assistant's turn, after a prompt that all answers share."
            )
    if opening and not _holds_messages(prompt):  # the prompt's column, if there is one, only repeats it
        return opening, replies
    context = _as_messages(prompt, "prompt", "user")
    if opening[: len(context)] == context:
        return opening, replies
    return context + opening, replies


def _holds_messages(value: Any) -> bool:
    """As a list, or as JSON in a table's cell."""
    if isinstance(value, str):
        return "".join(value[:40].split()).startswith(('[{"role"', '[{"content"', '[{"from"'))
    return isinstance(value, list)


def _as_messages(value: Any, name: str, role: str) -> list[Message]:
    if not _holds_messages(value):
        return [{"role": role, "content": text_field({name: value}, name)}]
    messages = read_messages(json_list(value, name), name)
    if not any(message["content"].strip() or "tool_calls" in message for message in messages):
        raise BadRow(f"{name!r} is empty. Fill it in or remove the row.")
    return [{key: item for key, item in message.items() if key != "train"} for message in messages]


def cut_to_limits(
    sequences: list[Tokens], settings: PreferenceSettings, ctx_len: int, opening_ids: list[int]
) -> tuple[list[Tokens], list[str]]:
    """Cut the prompt at its start, behind any BOS, and each answer at its end, with no end token. Returns notes too."""
    prompt_length = min(sequence.scored.index(True) for sequence in sequences)
    longest = max(map(len, sequences))
    longest_answer = min(longest - prompt_length, settings.max_completion_length)
    room_for_prompt = min(settings.max_prompt_length, max(ctx_len - longest_answer, ctx_len // 2))
    surplus = max(0, prompt_length - room_for_prompt)
    end = min(prompt_length + settings.max_completion_length, surplus + ctx_len)

    notes = []
    if surplus:
        notes.append("have their prompt cut at its start, by --max-prompt-length or --ctx-len")
    if longest > end:
        notes.append("have an answer cut, by --max-completion-length or --ctx-len")

    has_opening = sequences[0].ids[: len(opening_ids)] == opening_ids
    opening = slice(len(opening_ids) if has_opening else 0)
    rest = slice(opening.stop + surplus, end)
    cut = [
        Tokens(sequence.ids[opening] + sequence.ids[rest], sequence.scored[opening] + sequence.scored[rest])
        for sequence in sequences
    ]
    if not all(sequence.labels for sequence in cut):
        raise BadRow("nothing of an answer is left. Raise --max-completion-length.")
    return cut, notes
