"""Counts what happens to a data set's rows, and says what a user must know of that, for the log and for `check`."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from trainloop.data.example import Example
from trainloop.data.io.label_columns import NO_LABEL, describe_unlabelled
from trainloop.data.io.readers import Reader
from trainloop.data.rows import FEW_VALUES
from trainloop.errors import abridge

MAX_LISTED_FAULTS, LINES_PER_FAULT = 20, 4
LONGEST_VALUE = 60  # characters; a column with a longer one holds texts, and no categories
TOOL_SETS_KEPT = 3  # enough to tell whether any row has tools, and whether all have the same
MOST_LOST_LABELS = 0.05  # the share that --ctx-len may cost without a warning of its own
MAX_LISTED = 20

_ADVICE_BY_NAMES = {
    ("context", "passage", "document", "documents", "input", "question", "instruction", "prompt"): (
        'To show it to the model, build the prompt with --prompt-template, as in "{NAME}\\n\\n{OTHER_COLUMN}".'
    ),
    ("label", "labels", "target", "answer", "response", "output", "completion"): (
        "To learn to write it, name the columns, as in --prompt-field text --completion-field NAME."
    ),
    ("video", "videos", "audio", "audios"): "No model is shown it. Remove the rows whose answers depend on it.",
    ("image", "images"): (
        "Only --task lm shows it to a model, and only if it names image files. Remove the rows that depend on it."
    ),
    ("system", "system_prompt", "tools", "functions", "history", "chat_template_kwargs"): (
        "Only chats can show it, from a column of just that name: system as text, and the others as lists."
    ),
    ("chosen", "rejected"): "To learn from preferences, use --task dpo.",
    ("reasoning", "reasoning_content", "thinking"): "To learn it, put it into the assistant's message.",
}
_ADVICE = {name: advice for names, advice in _ADVICE_BY_NAMES.items() for name in names}


@dataclass
class Statistics:
    rows: int = 0  # examples; a long row that is split counts once for each piece
    labels: int = 0
    lost_labels: int = 0  # to --ctx-len
    longest: int = 0  # tokens in the longest sequence
    largest_id: int = 0
    images: int = 0
    folders: list[str] = field(default_factory=list)  # of the data files, if their rows name further files
    files_named: dict[str, str] = field(default_factory=dict)  # by the rows, each with its `stamp`
    formats: dict[str, int] = field(default_factory=Counter)
    notes: dict[str, int] = field(default_factory=Counter)
    dropped: dict[str, int] = field(default_factory=Counter)  # by reason
    unused: dict[str, int] = field(default_factory=Counter)  # for each column, the rows in which nothing read it
    values: dict[str, Any] = field(default_factory=dict)  # of those columns, with their counts; None for too many
    unused_keys: dict[str, int] = field(default_factory=Counter)  # inside the columns that are read, by their paths
    not_filtered_by: list[str] = field(default_factory=list)  # columns of --where that no row has
    remarks: list[Any] = field(default_factory=list)  # the reader's: file index and text
    tool_sets: list[str] = field(default_factory=list)  # the first few different `Tokens.tools`
    bad: int = 0
    bad_rows: list[Any] = field(default_factory=list)  # the first few with each fault: file index, line and fault
    faults: dict[str, int] = field(default_factory=Counter)  # the first few different ones, with their counts
    fingerprint: str = ""  # of the encoded rows, so it ignores how and where they were saved

    def describe_formats(self) -> str:
        if len(self.formats) == 1:
            return next(iter(self.formats))
        return ", ".join(f"{count} {name}" for name, count in self.formats.items() if name)

    def count(self, example: Example) -> None:
        self.rows += 1
        self.formats[example.format] += 1
        self.lost_labels += example.lost_labels
        for sequence in example.sequences:
            self.labels += sequence.labels
            self.images += len(sequence.images)
            self._note_tool_sets([sequence.tools])
            self.longest = max(self.longest, len(sequence))
            self.largest_id = max(self.largest_id, max(sequence.ids))

    def add(self, other: "Statistics") -> None:
        self.rows += other.rows
        self.labels += other.labels
        self.lost_labels += other.lost_labels
        self.images += other.images
        self._note_tool_sets(other.tool_sets)
        self.bad += other.bad
        for file, line, fault in other.bad_rows:
            self._list_bad_row(file, line, fault)
        for column, values in other.values.items():
            self._count_values(column, values)
        self.longest = max(self.longest, other.longest)
        self.largest_id = max(self.largest_id, other.largest_id)
        for name in ("formats", "notes", "dropped", "unused", "unused_keys", "files_named"):
            getattr(self, name).update(getattr(other, name))

    def count_unused(self, cells: dict[str, Any]) -> None:
        for column, value in cells.items():
            self.unused[column] += 1
            is_short = isinstance(value, str | int | float) and len(str(value)) <= LONGEST_VALUE
            self._count_values(column, {str(value): 1} if is_short else None)

    def _count_values(self, column: str, further: dict[str, int] | None) -> None:
        values = self.values.setdefault(column, Counter())
        if values is not None:
            values.update(further or {})
            self.values[column] = values if further and len(values) <= FEW_VALUES else None

    def _list_bad_row(self, file: int, line: int, fault: str) -> None:
        if fault in self.faults or len(self.faults) < MAX_LISTED_FAULTS:
            self.faults[fault] += 1
            if self.faults[fault] <= LINES_PER_FAULT:
                self.bad_rows.append([file, line, fault])

    def _note_tool_sets(self, tool_sets: list[str]) -> None:
        self.tool_sets = list(dict.fromkeys(self.tool_sets + tool_sets))[:TOOL_SETS_KEPT]


@dataclass
class Findings:
    facts: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def collect_findings(reader: Reader, statistics: Statistics) -> Findings:
    listing = reader.listing
    findings = Findings(warnings=list(listing.warnings))
    if len(listing.files) > 1 or listing.passed_over:
        findings.facts.append(f"files read: {abridge((file.name for file in listing.files), MAX_LISTED)}")
    if listing.passed_over:
        findings.facts.append(f"passed over: {abridge(listing.passed_over, MAX_LISTED)}")
    findings.warnings += [f"in {listing.files[file].name}, {remark}" for file, remark in statistics.remarks]

    if statistics.images:
        findings.facts.append(f"images: {statistics.images:,}")
    _add_unused(findings, statistics, reader.where.by_column)
    keeps_all = not any(reason.startswith("--where") for reason in statistics.dropped)
    if keeps_all and reader.split == "train" and reader.where.by_column.keys() - statistics.not_filtered_by:
        findings.warnings.append("--where leaves out none of the rows that were read. Check how it spells its values")
    for column in statistics.not_filtered_by:
        findings.warnings.append(f"it has no column {column!r}, so --where keeps its rows whatever it says of that")

    findings.warnings += [f"{count} rows {note}" for note, count in statistics.notes.items()]
    findings.warnings += [f"{count} dropped because {reason}" for reason, count in statistics.dropped.items()]
    lost_share = statistics.lost_labels / max(1, statistics.labels + statistics.lost_labels)
    if lost_share > MOST_LOST_LABELS:
        findings.warnings.append(
            f"{lost_share:.0%} of the labels lie beyond --ctx-len and are lost. Raise it or, for chats of "
            "many turns, use --long-rows split"
        )
    return findings


def _add_unused(findings: Findings, statistics: Statistics, filtered_columns: Collection[str]) -> None:
    unused = {column: count for column, count in statistics.unused.items() if column not in filtered_columns}
    if harmless := [repr(column) for column in unused if not _advice_for(column)]:
        findings.facts.append(f"columns not used: {abridge(harmless, 10 * MAX_LISTED)}")
    if statistics.unused_keys:
        findings.facts.append(f"keys not used: {abridge(map(repr, statistics.unused_keys), 10 * MAX_LISTED)}")
    for column, count in statistics.unused.items():
        if column in unused and (advice := _advice_for(column)):
            findings.warnings.append(f"the column {column!r} is not used in {count} rows. {advice.rstrip('.')}")
        if values := Counter(statistics.values[column]).most_common():
            counts = ", ".join(f"{value!r} in {rows:,}" for value, rows in values)
            example = repr(f"{column}={values[0][0]}")
            findings.facts.append(f"{column!r} is {counts} rows; to keep only some, add --where, as in {example}")


def _advice_for(column: str) -> str | None:
    """None for a column that usually does not matter, such as an id."""
    advice = _ADVICE.get(column.rpartition(".")[2])
    return advice.replace("NAME", column) if advice else None


def list_bad_rows(reader: Reader, statistics: Statistics) -> str:
    """Each fault once, with the count of its rows."""
    lines = []
    for fault, count in statistics.faults.items():
        first, *others = [reader.source(file, line) for file, line, each in statistics.bad_rows if each == fault]
        lines.append(f"{first}: {fault}" + (f" ({count:,} rows, such as {', '.join(others)})" if others else ""))
    return "\n".join(lines)


def why_unusable(reader: Reader, statistics: Statistics, skip_bad_rows: bool) -> str | None:
    if statistics.bad and not (skip_bad_rows and statistics.rows):
        listing = list_bad_rows(reader, statistics)
        if not statistics.rows and len(statistics.faults) == 1:
            return listing  # the file as a whole is wrong
        return f"{listing}\nCorrect such rows, or add --skip-bad-rows to leave them out."
    if statistics.rows:
        return None
    if list(statistics.dropped) == [NO_LABEL]:
        return describe_unlabelled(reader.spec)
    dropped = abridge(f"{count} dropped because {reason}" for reason, count in statistics.dropped.items())
    return f"{reader.spec} has no usable rows: {dropped or 'it is empty'}."
