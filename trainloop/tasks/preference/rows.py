"""Encodes a prompt with each of its answers, so that only the answers are scored."""

from typing import Any

from trainloop.config import Config
from trainloop.data.example import Tokens
from trainloop.data.formats import text_field
from trainloop.data.messages import Message, json_list, read_messages
from trainloop.errors import BadRow


def is_chat(prompt: Any, answers: dict[str, Any]) -> bool:
    return any(map(_holds_messages, [prompt, *answers.values()]))


def read_chat(prompt: Any, answers: dict[str, Any]) -> tuple[list[Message], list[list[Message]]]:
    """`answers` are by name. Messages with which they all begin, before the last, are the prompt."""
    replies = [_as_messages(answer, name, "assistant") for name, answer in answers.items()]
    opening: list[Message] = []
    if replies[0][0]["role"] != "assistant":
        while all(len(reply) > 1 and reply[0] == replies[0][0] for reply in replies):
            opening, replies = [*opening, replies[0][0]], [reply[1:] for reply in replies]
    for name, reply in zip(answers, replies, strict=True):
        if reply[0]["role"] != "assistant" or reply[-1]["role"] != "assistant":
            raise BadRow(
                f"{name!r} must begin and end with the assistant's turn, after a prompt that all answers share."
            )
    if opening and not _holds_messages(prompt):  # the prompt's column, if there is one, only repeats it
        return opening, replies
    context = _as_messages(prompt, "prompt", "user")
    return (opening if opening[: len(context)] == context else context + opening), replies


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


def fit(sequences: list[Tokens], config: Config, opening_ids: list[int]) -> tuple[list[Tokens], list[str]]:
    """Cut the prompt at its start, behind any BOS, and each answer at its end, with no end token. Returns notes too."""
    assert config.ctx_len is not None
    prompt = min(sequence.scored.index(True) for sequence in sequences)
    longest_answer = min(max(map(len, sequences)) - prompt, config.max_completion_length)
    room = min(config.max_prompt_length, max(config.ctx_len - longest_answer, config.ctx_len // 2))
    kept = len(opening_ids) if sequences[0].ids[: len(opening_ids)] == opening_ids else 0
    surplus = max(0, prompt - room)
    end = min(prompt + config.max_completion_length, surplus + config.ctx_len)
    notes = ["have their prompt cut at its start, by --max-prompt-length or --ctx-len"] * bool(surplus)
    notes += ["have an answer cut, by --max-completion-length or --ctx-len"] * (max(map(len, sequences)) > end)
    rest = slice(kept + surplus, end)
    cut = [Tokens(each.ids[:kept] + each.ids[rest], each.scored[:kept] + each.scored[rest]) for each in sequences]
    if not all(sequence.labels for sequence in cut):
        raise BadRow("nothing of an answer is left. Raise --max-completion-length.")
    return cut, notes
