"""`trainloop predict`."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from trainloop.config.parser import Parser
from trainloop.errors import UsageError

if TYPE_CHECKING:
    from trainloop.data.example import Example
    from trainloop.data.io.files import Row
    from trainloop.models.device_setup import DeviceSetup
    from trainloop.tasks.classification.task import Classification

ROWS_AT_A_TIME = 1024  # those of like length among them are run together
TOKENS_AT_A_TIME = 4096


def main(argv: Sequence[str]) -> int:
    parser = Parser("trainloop predict", "Label each row of a file with a classifier, and print JSON Lines.")
    parser.add_argument("model", metavar="RUN", help="A run's output folder, a checkpoint, or any classifier.")
    parser.add_argument("--file", required=True, help="Texts, in any file that training reads. They need no labels.")
    parser.add_argument("--text-field", nargs="+", type=str, help="One column, or two. Default: as in training.")
    parser.add_argument("--sheet", help="The sheet of an .xlsx file.")
    parser.add_argument("--encoding", help="The encoding of a CSV, TSV or plain text file, such as cp1252.")
    parser.add_argument("--trust-remote-code", action="store_true", help="Run code that comes with the model.")
    given = parser.parse(argv)
    from trainloop.commands.rows import read_all
    from trainloop.data.io.readers import Reader
    from trainloop.monitor.progress import configure_logging

    configure_logging(is_main=True)
    file = given.pop("file")
    task, setup, _export = _open(given.pop("model"), given | {"test_path": [file]})

    def read(row: "Row") -> tuple[dict[str, str], "Example"]:
        example = task.encode_text(row)
        return {name: row[name] for name in task.text_columns}, example

    reader = Reader(file, task.columns, split="test", sheet=given.get("sheet"), encoding=given.get("encoding"))
    rows = read_all(reader, read)
    task.classifier.frozen = True
    task.classifier.load(setup, data=None)
    task.to(setup.device).eval()
    for start in range(0, len(rows), ROWS_AT_A_TIME):
        chunk = rows[start : start + ROWS_AT_A_TIME]
        for (texts, _), result in zip(chunk, _decide(task, setup, [example for _, example in chunk]), strict=True):
            print(json.dumps(texts | result, ensure_ascii=False))
    return 0


def _open(name: str, given: dict[str, Any]) -> tuple["Classification", "DeviceSetup", object]:
    """The export comes last. A checkpoint's files last only as long as it does."""
    from trainloop.commands.scoring import config_to_score
    from trainloop.models.device_setup import DeviceSetup
    from trainloop.parallel.devices import choose_device
    from trainloop.parallel.environment import Position
    from trainloop.tasks.classification.task import Classification
    from trainloop.tasks.snapshots import open_model

    export = open_model(name, None, given.get("trust_remote_code", False))
    if (trained := export.settings.get("task", "classification")) != "classification":
        raise UsageError(f"`trainloop predict` needs a classifier, and {name} is from --task {trained}.")
    task = Classification(config_to_score(export, given | {"task": "classification", "mx": "no"}))
    task.prepare_tests({})
    return task, DeviceSetup(choose_device(Position())), export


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
