"""Tasks that users write."""

import copy
import json
from dataclasses import dataclass, field, make_dataclass, replace
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import save_file

from examples.weighted_task import Weighted
from tests import reference, tiny
from tests.faults import injected
from tests.runs import BACKENDS, LORA, MAIN_BACKENDS, ROOT, assert_same_run, first_are_quick, mostly_slow
from trainloop import Budget, Example, Task, Tokens, UsageError
from trainloop.tasks.lm import LanguageModelling

WEIGHTED = f"{ROOT / 'examples' / 'weighted_task.py'}:Weighted"


def own(class_name):
    return f"{__file__}:{class_name}"


def test_a_task_from_a_notebook_cell(runs):
    class Halved(LanguageModelling):
        def forward(self, batch):
            return {"loss": super().forward(batch)["loss"] / 2}

    Halved.__qualname__, globals()["Halved"] = "Halved", Halved
    (halved,) = runs.train(task=Halved, max_steps=1).column("train_loss_batch")
    assert 2 * halved == pytest.approx(runs.baseline().column("train_loss_batch")[0])


@pytest.mark.parametrize("backend", mostly_slow(MAIN_BACKENDS, "fsdp"))
def test_the_documented_task_runs_on_every_backend(runs, two_ranks, backend):
    """A row of weight 2 gives the gradient of two copies, which count for twice the labels."""
    path = runs.file("weighted.jsonl", [row | {"weight": 2} for row in tiny.rows(11)])
    run = two_ranks.train(runs, "run", task=WEIGHTED, train_path=path, **BACKENDS[backend])
    assert_same_run(run, runs.baseline(task=WEIGHTED, train_path=path))
    losses, norms, _ = reference.train(runs.common["model_name"], runs.common["train_path"], 3)
    assert run.column("unweighted_loss") == pytest.approx(losses, abs=1e-4)
    assert run.column("grad_norm") == pytest.approx([2 * norm for norm in norms], rel=1e-4)


@pytest.mark.parametrize("task", [WEIGHTED, f"{ROOT}/tests/released/f0214ef/weighted_task.py:Weighted"])
def test_the_balancing_loss_counts_once_whether_or_not_the_task_returns_it(runs, model_folder, task):
    folder = model_folder("mixtral")
    losses, norms, _ = reference.train(folder, runs.common["train_path"], 3, output_router_logits=True)
    run = runs.train(task=task, model_name=folder)
    assert [step["train_loss_batch"] + step["aux_loss"] for step in run.events("step")] == pytest.approx(losses, 1e-4)
    assert run.column("grad_norm") == pytest.approx(norms, abs=1e-4)


def test_the_docs_show_that_task_as_it_is():
    assert (ROOT / "examples" / "weighted_task.py").read_text() in (ROOT / "docs" / "python.md").read_text()


class Regression(Task):
    """Predicts a completion's length from its prompt's."""

    def encode(self, row):
        return Example([Tokens([0], [False])], 1, {"point": [len(row["prompt"]) / 50, len(row["completion"]) / 50]})

    def load(self, placement, data):
        self.model = torch.nn.Linear(1, 1)
        return Budget(2, 2)

    def collate(self, examples):
        return torch.tensor([example.extra["point"] for example in examples])

    def forward(self, batch):
        return {"loss": (self.model(batch[:, :1]) - batch[:, 1:]).square().sum()}

    def export(self, weights, folder):
        save_file({name: weights[value] for name, value in self.named_parameters()}, folder / "line.safetensors")


def test_a_task_with_a_model_of_its_own_equals_a_plain_loop_on_one_rank_and_two(runs, two_ranks):
    settings = {"task": own("Regression"), "global_batch_size": 11, "max_steps": 3, "lr": 0.1}
    run = runs.train(lr_scheduler="constant", warmup_steps=0, max_grad_norm=0, **settings)
    x, y = torch.tensor([[len(row["prompt"]), len(row["completion"])] for row in tiny.rows(11)]).T[..., None] / 50
    torch.manual_seed(42)
    line = torch.nn.Linear(1, 1)
    optimizer = torch.optim.Adam(line.parameters(), 0.1)
    for logged in run.column("train_loss_batch"):
        loss = torch.nn.functional.mse_loss(line(x), y)
        assert logged == pytest.approx(loss.item(), rel=1e-5)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert_same_run(two_ranks.train(runs, "two", **settings), runs.train("one", **settings))


class Scaled(Weighted):
    """Keeps a module of its own under the name that otherwise gives the language model."""

    def load(self, placement, data):
        budget = super().load(placement, data)
        self.model = torch.nn.Linear(1, 1)
        return budget

    def forward(self, batch):
        sums = super().forward(batch)
        return sums | {"loss": sums["loss"] * self.model(torch.ones(1)).square().sum()}


class Aliased(Weighted):
    def load(self, placement, data):
        budget = super().load(placement, data)
        self.model = self.model.train()
        return budget


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Scaled", "Aliased"])
def test_a_causal_task_that_sets_self_model_trains_resumes_and_exports(runs, name):
    settings = {"task": own(name), "lora_config": LORA}
    with injected("stop", [1]):
        runs.train(**settings)
    run = runs.train(resume=True, **settings)
    assert_same_run(run, runs.train("unbroken", **settings), tolerance=0)
    exported = reference.eval_loss(run.model, runs.common["test_path"])
    assert run.summary["eval_unweighted_loss"] == pytest.approx(exported, abs=1e-5)
    assert ("model.weight" in run.tensors(3, "weight")) == (name == "Scaled")


class Hooked(Weighted):
    calls = []  # noqa: RUF012

    def prepare_step(self, update, inference):
        sums = [inference.forward(micro_batch) for micro_batch in inference.micro_batches(update)]
        self.calls.append(("before", float(sum(each["loss"] for each in sums)) / update.global_num_targets))
        return update

    def after_backward(self):
        self.calls.append("backward")

    def after_micro_batches(self):
        self.calls.append("after")
        for parameter in self.parameters():
            parameter.grad *= 3


def test_the_hooks_run_in_order_around_the_micro_batches(runs):
    run, plain = runs.train(task=Hooked, max_steps=1, batch_size_per_device=2), runs.baseline()
    assert Hooked.calls == [("before", pytest.approx(plain.column("train_loss_batch")[0])), *["backward"] * 2, "after"]
    assert run.column("grad_norm") == pytest.approx([3 * plain.column("grad_norm")[0]])


class Secretive(Weighted):
    def records_measurements(self):
        return False

    def corpus_metrics(self, tests, inference):
        rows = [example.sequences[0].ids for example in tests["test"].fetch(range(5))]
        return {"test_tokens": sum(inference.map_over_ranks(lambda batch: list(map(len, batch)), rows))}


def test_a_task_adds_metrics_and_withholds_its_losses(runs):
    run = runs.train(task=Secretive, max_steps=1)
    tokens = sum(ids.numel() for ids, *_ in reference.encode(tiny.tokenizer(), runs.common["test_path"]))
    assert run.summary["test_tokens"] == tokens and "train_loss_batch" not in run.events("step")[0]


@dataclass
class Factor:
    factor: int = 1


class TimesItsRows(Weighted):
    own_settings = Factor

    def __init__(self, config):
        super().__init__(config)
        self.factor = config.factor

    def settings_for(self, train, tests):
        return {"factor": len(train)}

    def shape(self, loss):
        return self.factor * loss

    def forward(self, batch):
        return {"loss": self.shape(super().forward(batch)["loss"])}


def test_a_task_may_have_a_helper_called_shape_and_gets_settings_from_its_rows_in_its_constructor(runs):
    plain, scaled = (runs.train(task.__name__, task=task, max_steps=1) for task in (Weighted, TimesItsRows))
    assert scaled.column("train_loss_batch") == pytest.approx([11 * plain.column("train_loss_batch")[0]])


class Arranging(Weighted):
    def arrange_data(self, data):
        return replace(data, train=copy.copy(data.train))


def test_a_task_that_arranges_its_rows_cannot_stream_them(runs):
    with pytest.raises(UsageError, match="Drop --streaming"):
        runs.train(task=Arranging, streaming=True, max_steps=1)


@dataclass
class Scaling:
    clip: int  # another task's flag, of another type
    beta: float = 1.0  # one of TRL's names
    tags: list[str] = field(default_factory=list)


class WithFlags(Weighted):
    own_settings = Scaling

    def forward(self, batch):
        return {"loss": self.config.clip * self.config.beta * super().forward(batch)["loss"]}


def test_a_task_declares_flags(runs, command, tmp_path):
    plain, flags = runs.baseline().column("train_loss_batch")[0], runs.flags(task=own("WithFlags"), max_steps=1)
    command("finetune", *flags, "--clip", 3, "--beta", 0.5, "--tags", "a", "b")
    run = runs["run"]
    assert run.column("train_loss_batch") == pytest.approx([1.5 * plain])
    assert yaml.safe_load((run.path / "config.yaml").read_text())["task_options"]["tags"] == ["a", "b"]

    again = ["finetune", "--config", run.path / "config.yaml", "--beta", 2]
    command(*again, "--output-dir", tmp_path / "again")
    assert runs["again"].column("train_loss_batch") == pytest.approx([6 * plain])
    assert "--beta was 0.5 and is now 2.0" in command(*again, "--resume", "--max-steps", 2, status=2)
    evaluation = json.loads(command("evaluate", run.path, "--task", own("WithFlags")))
    assert evaluation["eval_loss"] == pytest.approx(run.summary["eval_loss"])

    flags.append("--overwrite")
    assert "Missing --clip" in command("finetune", *flags, status=2)
    assert "--clip is '0.5'. Give a whole number" in command("finetune", *flags, "--clip", 0.5, status=2)
    assert "Did you mean --tags" in command("finetune", *flags, "--clip", 1, "--tagss", "a", status=2)
    assert runs.train("keywords", task=WithFlags, clip=2, max_steps=1).summary["steps"] == 1


@pytest.mark.parametrize(
    ("name", "kind", "message"), [("batch", int, "self.config.batch is taken"), ("folder", Path, "cannot hold")]
)
def test_a_flag_that_would_not_arrive_is_refused(runs, monkeypatch, name, kind, message):
    monkeypatch.setattr(WithFlags, "own_settings", make_dataclass("Settings", [(name, kind, None)]))
    with pytest.raises(UsageError, match=message):
        runs.train(task=WithFlags)


class ScoresTwice(Weighted):
    def forward(self, batch):
        with torch.no_grad():
            super().forward(batch)
        return super().forward(batch)


def test_the_balancing_loss_counts_once_however_often_a_batch_is_scored(runs, model_folder):
    settings = {"model_name": model_folder("qwen3_moe"), "router_aux_loss_coef": 0.1, "max_steps": 1}
    once, twice = (runs.train(task.__name__, task=task, **settings) for task in (Weighted, ScoresTwice))
    assert twice.column("aux_loss") == pytest.approx(once.column("aux_loss"))
    assert once.column("aux_loss")[0] > 0


class Counting(Weighted):
    def restore_state(self, saved, steps_left):
        self.passes = saved["passes"] if saved else 0

    def checkpoint_state(self):
        return {"passes": self.passes}

    def after_backward(self):
        self.passes += 1

    def forward(self, batch):
        return {"loss": (1 + self.passes) * super().forward(batch)["loss"]}


def test_a_task_whose_hooks_keep_state_resumes_exactly(runs):
    with injected("stop", [1]):
        runs.train(task=Counting)
    resumed, unbroken = runs.train(task=Counting, resume=True), runs.train("unbroken", task=Counting)
    assert resumed.column("train_loss_batch") == unbroken.column("train_loss_batch")


SAMPLING = {"task": f"{ROOT}/examples/rejection_task.py:Shortest", "test_path": None, "max_completion_length": 6}
SAMPLING |= {"candidates": 3, "kl_beta": 0.5, "temperature": 0.7, "lr": 0.01}


def curve(run):
    return [step[name] for step in run.events("step") for name in ("train_loss_batch", "drift", "grad_norm")]


@pytest.mark.parametrize("lora", first_are_quick(1, [None, LORA]), ids=["a copy", "the adapter off"])
def test_a_task_samples_near_a_reference_and_resumes_exactly(runs, lora):
    with injected("stop", [1]):
        runs.train(lora_config=lora, **SAMPLING)
    run = runs.train(resume=True, lora_config=lora, **SAMPLING)
    assert curve(run) == curve(runs.baseline(lora_config=lora, **SAMPLING))
    first, *later = run.column("drift")
    assert first == pytest.approx(0, abs=1e-9) and min(later) > 1e-6  # the reference is the start, and stays there


@pytest.mark.slow
@pytest.mark.parametrize("backend", MAIN_BACKENDS)
def test_it_does_so_on_every_backend(runs, two_ranks, backend):
    settings = SAMPLING | {"lr": 1e-3, "global_batch_size": 5}  # the last update leaves a rank without a prompt
    run = two_ranks.train(runs, "run", **settings, **BACKENDS[backend])
    assert curve(run) == pytest.approx(curve(runs.baseline(**settings)), abs=1e-4, rel=1e-4)


def test_the_docs_show_that_one_too():
    assert (ROOT / "examples" / "rejection_task.py").read_text() in (ROOT / "docs" / "python.md").read_text()
