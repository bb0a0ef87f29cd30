"""Starts runs, in this process or as commands, and reads what they wrote."""

import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from trainloop.checkpoint.format import write_manifest
from trainloop.exports.history import History, Stage
from trainloop.finetune import training_function
from trainloop.training.plan import make_plan

ROOT = Path(__file__).parent.parent
PYTHON = sys.executable
LORA = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear"}
BACKENDS = {
    "ddp": {},
    "fsdp": {"fsdp": True},
    **{preset.stem: {"ds_config": preset.stem} for preset in sorted((ROOT / "ds_configs").glob("*.json"))},
}
MAIN_BACKENDS = ["ddp", "fsdp", "zero2", "zero3"]
DEFAULTS = {"mx": "no", "lr": 1e-3, "warmup_steps": 2, "global_batch_size": 4}


def mostly_slow(values, *quick):
    """Parameters of which `make test` takes only the `quick` ones."""
    return [value if value in quick else pytest.param(value, marks=pytest.mark.slow) for value in values]


def first_are_quick(count, cases):
    """Parameters, or tuples of them, of which `make test` takes only the first ones."""
    later = [
        pytest.param(*case if type(case) is tuple else [case], marks=pytest.mark.slow) for case in list(cases)[count:]
    ]
    return [*list(cases)[:count], *later]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def environment(**variables):
    """As in an activated virtual environment."""
    path = os.pathsep.join([str(Path(PYTHON).parent), os.environ["PATH"]])
    inherited = os.environ.get("PYTHONPATH")
    python_path = os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "tests" / "children"), inherited]))
    return os.environ | {"PATH": path, "PYTHONPATH": python_path} | {name: str(v) for name, v in variables.items()}


def command(*words, status=0, timeout=300, cwd=None, **variables):
    """Run a command to its end and return all that it printed."""
    done = subprocess.run(
        list(map(str, words)), env=environment(**variables), cwd=cwd, timeout=timeout, capture_output=True, text=True
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def as_flags(settings):
    def words(value):
        if isinstance(value, list):
            return map(str, value)
        return [json.dumps(value) if isinstance(value, dict | bool) else str(value)]

    return [word for name, value in settings.items() if value is not None for word in (f"--{name}", *words(value))]


class Output:
    def __init__(self, path):
        self.path = Path(path)
        self.model = self.path / "model"

    def events(self, kind):
        lines = (self.path / "metrics.jsonl").read_text().splitlines()
        return [event for event in map(json.loads, lines) if event["event"] == kind]

    def column(self, name, kind="step"):
        return [event[name] for event in self.events(kind)]

    @property
    def summary(self):
        return json.loads((self.path / "summary.json").read_text())

    @property
    def weights(self):
        (file,) = self.model.glob("*.safetensors")
        return load_file(file)

    @property
    def checkpoints(self):
        return sorted(int(path.name.removeprefix("step-")) for path in (self.path / "checkpoints").glob("step-*"))

    def remove_from_manifests(self, part, name):
        """As a release would have written them that did not know the entry."""
        for file in self.path.glob("checkpoints/step-*/manifest.json"):
            manifest = json.loads(file.read_text())
            del manifest[part][name], manifest["sha256"]
            write_manifest(file.parent, manifest)

    def tensors(self, step, kind):
        """`kind` is weight, exp_avg or exp_avg_sq. After one update, exp_avg is a tenth of the gradient."""
        folder = self.path / "checkpoints" / f"step-{step:06d}"
        manifest = json.loads((folder / "manifest.json").read_text())  # read as docs/checkpoints.md describes it
        tensors = {key: torch.full(shape, torch.nan) for key, shape in manifest["shapes"].items()}
        for name, file in manifest["files"].items():
            stored = load_file(folder / name)
            for key, (start, stop) in file["spans"].items():
                tensors[key].view(-1)[start:stop] = stored[f"{kind}/{key}"].flatten()
        return tensors


def _content(value):
    """Tests write equal files into folders of their own."""
    if isinstance(value, str | Path) and Path(value).is_file():
        return [Path(value).name, Path(value).read_text()]
    return str(value)


class Runs:
    def __init__(self, folder, settings, baselines=None):
        self.folder, self.common, self.baselines = folder, DEFAULTS | settings, baselines

    def settings(self, name="run", **settings):
        return self.common | {"output_dir": str(self.folder / name)} | settings

    def flags(self, name="run", **settings):
        return as_flags(self.settings(name, **settings))

    def train(self, name="run", **settings):
        training_function(self.settings(name, **settings))
        return self[name]

    def baseline(self, **settings):
        """An unbroken run on one process, trained once for all tests. Change no file in it, and patch nothing."""
        settings = self.common | settings
        key = {name: _content(value) for name, value in settings.items() if value is not None}
        folder = self.baselines / hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:16]
        if not (folder / "model").exists():
            training_function(settings | {"output_dir": folder, "overwrite": True, "resume": None})
        return Output(folder)

    def file(self, name, rows):
        return write_rows(self.folder / name, rows)

    def __getitem__(self, name):
        return Output(self.folder / name)


def assert_same_run(run, reference, tolerance=1e-4):
    """With tolerance 0, bit for bit."""
    assert run.path != reference.path and reference.events("step")
    for name, kind in [("step", "step"), ("tokens", "step"), ("skipped", "step"), ("step", "eval"), ("step", "epoch")]:
        assert run.column(name, kind) == reference.column(name, kind), (name, kind)
    assert run.column("learning_rate") == pytest.approx(reference.column("learning_rate"), rel=1e-9)
    curves = [
        ("train_loss_batch", "step"),
        ("grad_norm", "step"),
        ("reward" if "reward" in reference.summary else "eval_loss", "eval"),
        ("avg_train_loss_epoch", "epoch"),
    ]
    for name, kind in curves:
        found, expected = _curve(run, name, kind), _curve(reference, name, kind)
        assert None not in expected, f"{name} is not a number"
        assert found == pytest.approx(expected, abs=tolerance, rel=tolerance), name
    weights = [_without_key_biases(each.weights) if tolerance else each.weights for each in (run, reference)]
    torch.testing.assert_close(*weights, atol=tolerance, rtol=0)
    # A short run at a low rate moves no weight by much more than the tolerance, so that alone would prove little.
    assert_same_gradients(run, reference, 10 * tolerance)


def _without_key_biases(weights):
    """Softmax cancels an encoder's, so their gradient is rounding error, which Adam scales up to whole steps."""
    return {name: weight for name, weight in weights.items() if not name.endswith("self.key.bias")}


def _curve(run, name, kind):
    return [event[name] for event in run.events(kind) if not event.get("skipped")]


def assert_same_gradients(run, reference, tolerance):
    """Their moving average at the last step, relative to its norm. Adam hides their scale in the weights."""
    step = reference.summary["steps"]
    found, expected = run.tensors(step, "exp_avg"), reference.tensors(step, "exp_avg")
    assert found.keys() == expected.keys()
    error = torch.nn.utils.get_total_norm([found[name] - expected[name] for name in expected])
    norm = torch.nn.utils.get_total_norm(expected.values())
    assert norm > 0 and error <= tolerance * norm


def planned(config, earlier_inputs=None):
    """The task and its data, as a run would have them before it loads."""
    plan = make_plan(config, history=None if earlier_inputs is None else History([Stage()], earlier_inputs))
    return plan.task, plan.data
