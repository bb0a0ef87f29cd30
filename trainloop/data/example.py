"""What a task makes of one row."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any


class UnusedKey(str):
    """Among a row's notes, the path of a key that nothing reads. Such keys are listed, and no cause for a warning."""

    def __new__(cls, path: str) -> "UnusedKey":
        return super().__new__(cls, re.sub(r"\[\d+\]", "[]", path))  # the same in each message of each row


@dataclass(frozen=True)
class ImageRef:
    """An image in a sequence. Its pixels stay in the file."""

    file: str = field(compare=False)
    digest: str  # of the file's bytes
    start: int = 0  # the first and, below, one past the last of the tokens that stand for it
    stop: int = 0


class PromptIds(list[int]):
    """What to generate from, with the images that it shows."""

    images: tuple[ImageRef, ...] = ()


@dataclass
class Tokens:
    """One sequence. `scored[i]` says whether `ids[i]` is a label; the first token never is."""

    ids: list[int]
    scored: list[bool]
    notes: tuple[str, ...] = field(default=(), compare=False, repr=False)  # passed on to the Example that holds it
    images: tuple[ImageRef, ...] = field(default=(), repr=False)
    # Those that its chat shows, as JSON: [] if it has only calls. They are counted, and not stored.
    tools: str = field(default="", compare=False, repr=False)

    def __post_init__(self) -> None:
        if len(self.ids) != len(self.scored):
            raise ValueError(f"Tokens got {len(self.ids)} ids and {len(self.scored)} scored flags.")
        if self.scored and self.scored[0]:
            self.scored = [False, *self.scored[1:]]  # nothing precedes it to predict it from

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def labels(self) -> int:
        return sum(self.scored)

    def as_prompt(self, stop: int | None = None) -> PromptIds:
        prompt = PromptIds(self.ids[:stop])
        prompt.images = tuple(image for image in self.images if image.stop <= len(prompt))
        return prompt

    def answer_starts(self) -> Iterator[int]:
        """Where each stretch of labels starts that has a prompt before it, from the last to the first."""
        return (index for index in range(len(self) - 1, 1, -1) if self.scored[index] and not self.scored[index - 1])

    def last_answer_start(self) -> int | None:
        return next(self.answer_starts(), None)


@dataclass
class Example:
    """An encoded row. It stays whole: all its sequences go into one micro-batch."""

    sequences: list[Tokens]
    units: int  # what it counts for in the mean loss: its labels, or 1 for a group or a pair
    extra: dict[str, Any] = field(default_factory=dict)  # anything else the task needs, as JSON values
    format: str = ""  # what the row was recognised as, for the log
    notes: list[str] = field(default_factory=list)  # counted and logged as warnings: "12 rows " + the note
    source: str = ""  # file and line; filled in by the reader
    lost_labels: int = 0  # those of its row that were cut off
    row: int = 0  # the number of its row in its data set; filled in by the reader
    # Test rows are told from training rows by the rest. Of a row with several examples, the first one's count.
    given: list[str] = field(default_factory=list, compare=False)  # the model's input; of a chat, turn by turn
    subjects: list[str] = field(default_factory=list, compare=False)  # rows that share one are held out together
    aliases: list[str] = field(default_factory=list, compare=False)  # rows that share one count as the same row
    system_prompt: str | None = field(default=None, compare=False)  # the run's, which `given` leaves out

    def __post_init__(self) -> None:
        self.notes = list(dict.fromkeys([*self.notes, *(note for each in self.sequences for note in each.notes)]))

    @property
    def tokens(self) -> int:
        return sum(map(len, self.sequences))


def sequences_of(examples: Iterable[Example]) -> list[Tokens]:
    return [sequence for example in examples for sequence in example.sequences]


def images_of(sequences: Iterable[Tokens]) -> list[ImageRef]:
    return [image for sequence in sequences for image in sequence.images]
