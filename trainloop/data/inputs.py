"""What a model is given in a row, as hashes that ignore case, spacing and closing punctuation."""

import json
import unicodedata

import regex
import xxhash

from trainloop.config.expressions import parse_prompt_template, value_as_text
from trainloop.config.groups import DataSettings
from trainloop.data.example import Example, images_of, sequences_of
from trainloop.data.rows import Row, cell_as_text, column_name
from trainloop.data.text.conversation import Conversation
from trainloop.data.text.prompts import named_prompt

NO_GROUP = "have no value for --group-by"
_IMAGE = "\U0010fffd"  # a character without a meaning, which holds an image's place
# Only where it closes a clause, so that 1.5 stays apart from 15, a != b from a = b, and x[1:] from x[1].
_CLOSING_PUNCTUATION = regex.compile(r"""\p{Terminal_Punctuation}++(*SKIP)(?=[\s<"'」』\p{Pf}]|$)""")
_ON_THE_LINE = regex.compile(r"[^\p{dt=Sup}\p{dt=Sub}\p{dt=Fra}]+")  # 2³ is not 23
_SPACING = regex.compile(r"(?<=\d)([\s\p{Cf}])[\s\p{Cf}]*+(?=\d)|[\s\p{Cf}]++")


class BeforeUnscored(str):
    """In `Example.given`, what precedes an answer that is only shown to the model."""


def in_plain_form(text: str) -> str:
    text = _ON_THE_LINE.sub(lambda found: unicodedata.normalize("NFKC", found[0]), text).casefold()
    unclosed = _CLOSING_PUNCTUATION.sub("", text)
    if unclosed.strip():
        text = unclosed
    return _SPACING.sub(lambda found: " " if found[1] else "", text)  # "1 2" is not "12"


def joined(*texts: str) -> str:
    """Several texts as one input, in which each keeps its place."""
    return "\n\0\n".join(texts)


def either_way_round(*texts: str) -> str:
    return joined(*sorted(texts, key=in_plain_form))


def turns_given(prompt: str | Conversation, system_prompt: str | None) -> list[str]:
    """For each answer of a chat, what has been said since the one before began. A prompt alone has one answer.

    The run's --system-prompt is left out, so that rows are known again under another one.
    """
    if isinstance(prompt, str):
        return [prompt]
    stop = prompt.scored[-1] if prompt.scored else len(prompt.turns)
    said = [json.dumps(prompt.tools, sort_keys=True, default=str)] if prompt.tools else []
    turns, scored = [], set(prompt.scored)
    for index, turn in enumerate(prompt.turns[:stop]):
        if turn.role == "assistant" and said:
            turns.append(joined(*said) if index in scored else BeforeUnscored(joined(*said)))
            said = []
        if turn.role != "system" or turn.text != system_prompt:
            said.append(turn.content(_IMAGE))
        if turn.calls:
            said.append(json.dumps([call.as_tool_call() for call in turn.calls], sort_keys=True, default=str))
    return [*turns, joined(*said)]


def take_out_template(example: Example, row: Row, settings: DataSettings) -> None:
    """Takes the words of --prompt-template out of the input, so that a row is known again under another one."""
    columns = [column_name(column) for _, column in parse_prompt_template(settings.prompt_template or "") if column]
    if not all(column in row for column in columns):  # plain text, beside the task's own rows
        return
    prompt = str(named_prompt(row, settings)).strip()
    cells = " ".join(cell_as_text(row, column) for column in columns)
    example.given = [type(text)(text.replace(prompt, cells, 1)) for text in example.given]


def add_group(example: Example, row: Row, column: str) -> None:
    """For --group-by."""
    name = column_name(column)
    if value := value_as_text(row.get(name)):
        exactly = value.encode(errors="surrogatepass").hex()  # ids may differ in case alone
        example.aliases = [*example.aliases, joined(name, exactly)]
    else:
        example.notes = [*example.notes, NO_GROUP]


def hash_inputs(pieces: list[Example]) -> dict[str, list[int]]:
    """Of one row, by their columns in the table."""
    first = pieces[0]
    images = sorted({image.digest for image in images_of(sequences_of(pieces))})
    inputs, earlier_inputs, with_system_prompt = _hash_turns(first.given, images), [], []
    if first.given and first.system_prompt:
        turns = [joined(first.system_prompt, first.given[0]), *first.given[1:]]
        with_system_prompt = _hash_turns(turns, images)[-1:]
    for text, of_text in zip(first.given[:-1], inputs, strict=False):
        if not isinstance(text, BeforeUnscored):
            earlier_inputs.append(of_text)
    return {
        "inputs": inputs,
        "earlier_scored_inputs": earlier_inputs,
        "input_with_system_prompt": with_system_prompt,
        "subjects": [xxhash.xxh3_64_intdigest(_as_bytes(subject)) for subject in [*first.subjects, *images]],
        "aliases": [_hash_turns([alias], images=[])[0] for alias in first.aliases],
    }


def _hash_turns(turns: list[str], images: list[str]) -> list[int]:
    """Each with all those before it."""
    digest, hashes = xxhash.xxh3_64("".join(images).encode()), []
    for text in turns:
        digest.update(_as_bytes(text) + b"\1")
        hashes.append(digest.intdigest())
    return hashes


def _as_bytes(text: str) -> bytes:
    return in_plain_form(text).encode(errors="surrogatepass")
