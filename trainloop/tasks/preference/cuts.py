"""Fits a prompt with its answers into the limits on their length."""

from dataclasses import replace

from trainloop.data.example import Tokens
from trainloop.errors import BadRow, DropRow


def cut_to_limits(
    sequences: list[Tokens],
    max_prompt_length: int | None,
    max_completion_length: int,
    ctx_len: int,
    opening_ids: list[int],
) -> tuple[list[Tokens], list[str]]:
    """Cut each answer at its end, with no end token. Returns notes too.

    The prompt stays whole, unless `max_prompt_length` asks for it to be cut at its start, behind any BOS.
    """
    prompt_length = min(sequence.scored.index(True) for sequence in sequences)
    longest = max(map(len, sequences))
    surplus = 0
    if max_prompt_length is None:
        _require_room(sequences, ctx_len)
    else:
        longest_answer = min(longest - prompt_length, max_completion_length)
        room_for_prompt = min(max_prompt_length, max(ctx_len - longest_answer, ctx_len // 2))
        surplus = max(0, prompt_length - room_for_prompt)
    end = min(prompt_length + max_completion_length, surplus + ctx_len)

    notes = []
    if surplus:
        notes.append("have their prompt cut at its start, as --max-prompt-length asks")
    if longest > end:
        notes.append("have an answer cut, by --max-completion-length or --ctx-len")

    has_opening = sequences[0].ids[: len(opening_ids)] == opening_ids
    opening = slice(len(opening_ids) if has_opening else 0)
    rest = slice(opening.stop + surplus, end)
    cut = [
        replace(whole, ids=whole.ids[opening] + whole.ids[rest], scored=whole.scored[opening] + whole.scored[rest])
        for whole in sequences
    ]
    if not all(sequence.labels for sequence in cut):
        raise BadRow("nothing of an answer is left. Raise --max-completion-length.")
    return cut, notes


def _require_room(sequences: list[Tokens], ctx_len: int) -> None:
    """For the start of each answer, and for something that tells them apart."""
    first = sequences[0].ids
    all_start = all(any(sequence.scored[:ctx_len]) for sequence in sequences)
    differ = any(sequence.ids != first for sequence in sequences)
    differ_within = any(sequence.ids[:ctx_len] != first[:ctx_len] for sequence in sequences)
    if not all_start or (differ and not differ_within):
        raise DropRow(
            f"its prompt leaves no room for the answers within --ctx-len {ctx_len}; raise it to keep such rows"
        )
