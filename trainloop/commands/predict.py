"""`trainloop predict`."""

import json
import logging
import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from trainloop.config.parser import Parser
from trainloop.data.missing import refuse_missing_model, refuse_missing_rows
from trainloop.errors import BadRow, DropRow, UsageError, abridge

if TYPE_CHECKING:
    from trainloop.data.example import Example
    from trainloop.data.io.readers import Reader
    from trainloop.data.rows import Row
    from trainloop.models.device_setup import DeviceSetup
    from trainloop.tasks.classification.task import Classification

logger = logging.getLogger(__name__)

ROWS_AT_A_TIME = 1024  # those of like length among them are run together
TOKENS_AT_A_TIME = 4096


class Input(NamedTuple):
    columns: "Row"
    place: dict[str, Any]  # its line and, among several files, its file
    example: "Example"


def main(argv: Sequence[str]) -> int:
    parser = Parser("trainloop predict", "Label each row of a file with a classifier, and print JSON Lines.")
    parser.add_argument("model", metavar="RUN", help="A run's output folder, a checkpoint, or any classifier.")
    parser.add_argument("--file", required=True, help="Texts, in any file that training reads. They need no labels.")
    parser.add_argument("--text-field", nargs="+", type=str, help="One column, or two. Default: as in training.")
    parser.add_argument("--sheet", help="The sheet of an .xlsx file.")
    parser.add_argument("--encoding", help="The encoding of a CSV, TSV or plain text file, such as cp1252.")
    parser.add_argument("--trust-remote-code", action="store_true", help="Run code that comes with the model.")
    given = {name: value for name, value in parser.parse(argv).items() if value is not None}
    refuse_missing_model(given["model"])
    refuse_missing_rows(given["file"])
    from trainloop.data.io.readers import Reader
    from trainloop.evaluation.settings import Candidate, config_to_score
    from trainloop.models.device_setup import DeviceSetup
    from trainloop.parallel.devices import choose_device
    from trainloop.parallel.environment import Position
    from trainloop.tasks.classification.task import Classification
    from trainloop.tasks.snapshots import open_model

    name, file = given.pop("model"), given.pop("file")
    export = open_model(name, None, given.get("trust_remote_code", False))
    if (trained := export.settings.get("task", "classification")) != "classification":
        raise UsageError(f"`trainloop predict` needs a classifier, and {name} is from --task {trained}.")
    given |= {"task": "classification", "mx": "no"}
    if "regression" not in export.settings:  # only its config can say that its one output is no logit
        given["regression"] = export.source.config.problem_type == "regression"
    task = Classification(config_to_score(Candidate.alone(export), export, given))
    task.settings_for(None, {})  # it takes its labels from the model

    reader = Reader(file, task.columns, split="test", sheet=given.get("sheet"), encoding=given.get("encoding"))
    rows = _read(task, reader)
    setup = DeviceSetup(choose_device(Position()))
    task.classifier.frozen = True
    task.classifier.load(setup, data=None)
    task.to(setup.device).eval()
    for start in range(0, len(rows), ROWS_AT_A_TIME):
        chunk = rows[start : start + ROWS_AT_A_TIME]
        for row, result in zip(chunk, _decide(task, setup, [row.example for row in chunk]), strict=True):
            line = json.dumps(_output(row, result, task.text_columns), ensure_ascii=False, default=str)
            print(line.encode(errors="backslashreplace").decode())  # an unused column may hold half an emoji
    if cut := [row.place["line"] for row in rows if row.example.notes]:
        logger.warning(
            "%d of %d rows are cut at %d tokens, and labelled by their start (line %s).",
            len(cut),
            len(rows),
            task.classifier.ctx_len,
            abridge(cut),
        )
    return 0


def _read(task: "Classification", reader: "Reader") -> list[Input]:
    """All rows are checked before the first is labelled."""
    from trainloop.data.rows import WatchedRow

    inputs = []
    for file, (line, row, empty_columns) in reader:
        try:
            if isinstance(row, BadRow):
                raise row
            example = task.encode_text(WatchedRow(row))
        except BadRow as error:
            raise UsageError("\n".join([f"{reader.source(file, line)}: {error}", *reader.describe_remarks()])) from None
        place = {"file": str(reader.files[file]), "line": line} if len(reader.files) > 1 else {"line": line}
        inputs.append(Input(row | dict.fromkeys(empty_columns), place, example))
    for remark in reader.describe_remarks():
        logger.warning("%s", remark)
    return inputs


def _output(row: Input, result: dict[str, Any], text_columns: list[str]) -> dict[str, Any]:
    """A column that has the name of something added, as the true `label` does, is kept as `input_label`."""
    from trainloop.data.rows import spelling_of

    about_row = row.place | {"cut": bool(row.example.notes)}
    # The text keeps its name, also if that is `line`.
    added = result | {f"row_{name}" if name in text_columns else name: value for name, value in about_row.items()}
    kept = {}
    for column, value in row.columns.items():
        name = str(column) if column in text_columns else spelling_of(column)
        if name in added:
            while name in added or name in row.columns:
                name = f"input_{name}"
        kept[name] = _as_json(value)
    return kept | added


def _as_json(value: Any) -> Any:
    """Null for what JSON cannot hold: a cell with a fault, an image's bytes, or NaN."""
    if isinstance(value, dict):
        return {name: _as_json(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_as_json(item) for item in value]
    if isinstance(value, BadRow | DropRow | bytes) or (isinstance(value, float) and not math.isfinite(value)):
        return None
    return value


def _decide(task: "Classification", setup: "DeviceSetup", examples: list["Example"]) -> list[dict[str, Any]]:
    import torch
    from accelerate.utils import send_to_device

    from trainloop.models.memory.budget import Budget

    results: dict[int, dict[str, Any]] = {}
    for batch in task.split(examples, Budget(TOKENS_AT_A_TIME, TOKENS_AT_A_TIME), len(examples)):
        with torch.no_grad():
            logits = task.classifier.logits(send_to_device(task.collate_texts(batch), setup.device)).cpu()
        results |= {id(example): task.objective.decide(row) for example, row in zip(batch, logits, strict=True)}
    return [results[id(example)] for example in examples]
