"""Real ranks that each take part in many runs, since starting a process costs more than a tiny run.

As a program it is one rank: `python -m tests.ranks` reads a run per line, and `python -m tests.ranks FAULT FLAGS...`
is the ordinary command with a fault injected.
"""

import gc
import json
import os
import random
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import transformers

from tests import tiny
from tests.faults import injected
from tests.runs import PYTHON, environment
from tests.shortcuts import shortcuts
from trainloop import finetune
from trainloop.parallel.environment import Position
from trainloop.processes import free_port

ANSWER = "outcome: "


def positions(count=2):
    port = free_port()
    return [Position(rank, count, rank, count, "127.0.0.1", port).variables() for rank in range(count)]


class Ranks:
    def __init__(self, count):
        self.count, self.processes = count, []

    def run(self, settings, **fault):
        """Returns each rank's summary, or its error as text. `self.log` is what rank 0 logged."""
        if not self.processes:
            self.logs = tempfile.TemporaryDirectory()
            for rank, variables in enumerate(positions(self.count)):
                with Path(self.logs.name, str(rank)).open("a") as log:
                    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log, "text": True}
                    self.processes.append(
                        subprocess.Popen([PYTHON, "-m", "tests.ranks"], env=environment(**variables), **pipes)
                    )
        logs = sorted(Path(self.logs.name).iterdir())
        for process, log in zip(self.processes, logs, strict=True):
            log.write_text("")
            print(json.dumps([settings, fault], default=str), file=process.stdin, flush=True)
        try:
            answers = [next((line for line in p.stdout if line.startswith(ANSWER)), None) for p in self.processes]
            self.log = logs[0].read_text()
            assert None not in answers, "\n".join(log.read_text() for log in logs)
        except BaseException:
            self.close()
            raise
        return [json.loads(answer.removeprefix(ANSWER)) for answer in answers]

    def train(self, runs, name, fault=None, **settings):
        outcomes = self.run(runs.settings(name, **settings), **fault or {})
        if not all(isinstance(outcome, dict) for outcome in outcomes):
            self.close()
            raise AssertionError(f"{outcomes}\n{self.log[-2500:]}")
        return runs[name]

    def close(self):
        for process in self.processes:
            process.kill()
            process.communicate()
        self.processes = []


def with_objects(settings):
    """Objects cannot be sent to a rank, so the setting `objects` asks it to build them. Rank 0 stops at update 2."""
    kind, rank = settings.pop("objects", None), int(os.environ["RANK"])
    if kind is None:
        return settings
    if kind == "classifier":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(settings["model_name"])
        return settings | {"model": model, "model_name": None}
    rows = tiny.rows(11)
    if kind == "shuffled by rank":
        random.Random(rank).shuffle(rows)
    return settings | {
        "model": transformers.AutoModelForCausalLM.from_pretrained(settings["model_name"]),
        "model_name": None,
        "train_data": rows,
        "train_path": None,
        "callbacks": [lambda event: "stop" if event["step"] == 2 else None],
    }


def serve():
    gc.freeze()
    for line in sys.stdin:
        settings, fault = json.loads(line)
        try:
            with injected(**fault), shortcuts():
                outcome = finetune.training_function(with_objects(settings))
        except Exception as error:
            traceback.print_exc()
            outcome = f"{type(error).__name__}: {error}"
        print(f"\n{ANSWER}{json.dumps(outcome)}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) == 1:
        serve()
    else:
        with injected(**json.loads(sys.argv[1])):
            finetune.exit_with(finetune.main(sys.argv[2:]))
