"""These tests start processes on the null device, which `make test-null` builds first."""

import json
import subprocess
from dataclasses import dataclass

import pytest

from null_cuda import models
from tests.runs import ROOT, environment


@dataclass
class Counts:
    lines: list  # the start-up's, and then one for each update
    log: str

    def of_updates(self, name):
        return [line[name] for line in self.lines[1:]]

    def total(self, name):
        return sum(line[name] for line in self.lines)

    def peak(self, name):
        return max(line[name] for line in self.lines)


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    """A folder with models of real shapes, and rows for them."""
    folder = tmp_path_factory.mktemp("shapes")
    models.write_all(folder, lengths=[2048, 78_000, 175_000])
    return folder


@pytest.fixture
def on_null():
    """on_null(flags, NULL_GB=24) trains on the null device."""

    def train(flags, **variables):
        command = [ROOT / "null_cuda/run", "python", "-m", "null_cuda.finetune", *flags]
        done = subprocess.run(command, env=environment(**variables), capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        counts = Counts([json.loads(line) for line in done.stdout.splitlines()], done.stderr)
        assert len(counts.lines) > 1 and counts.total("stale_replays") == 0
        return counts

    return train
