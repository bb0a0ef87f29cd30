import hashlib
import json
import math

import numpy as np
import pytest
import scipy.stats
import torch
from opacus.accountants import PRVAccountant

from tests.faults import injected
from tests.runs import BACKENDS
from tests.tasks.rows import edges, set_up
from tests.tasks.test_links import plain_embedder
from trainloop import UsageError
from trainloop.tasks.links.dp_sgd import PoissonSchedule, PrivateGradient, SecureRandom, epsilon_of
from trainloop.tasks.links.private import Corpus
from trainloop.training.loop import Trainer

NODES = ['"a" cat', "the dog ran", "red tree", "one two"]


@pytest.fixture(autouse=True)
def private(runs, model_folder, tmp_path):
    (tmp_path / "corpus.tsv").write_text("".join(f"{number}\t{text}\n" for number, text in enumerate(NODES)))
    settings = {"private": True, "noise_multiplier": 1.5, "corpus_path": tmp_path / "corpus.tsv", "negatives": 3}
    set_up(runs, "link-prediction", model_name=model_folder("bert"), **settings)


def received(gradients, sigma=0.0, clip=1.0, size=2):
    weight = torch.nn.Parameter(torch.zeros(size))
    private_gradient = PrivateGradient([weight], clip)
    for gradient in gradients:
        (weight @ torch.tensor(gradient)).backward()
        private_gradient.take_row()
    private_gradient.release(sigma, 4, SecureRandom())
    return weight.grad


def test_clipping_and_noise():
    assert received([[3.0, 4.0], [0.3, 0.4]]).tolist() == pytest.approx([0.225, 0.3])
    assert received([[math.nan, 1.0], [0.3, 0.4]]).tolist() == pytest.approx([0.075, 0.1])
    for tuples in (0, 5):  # once per step, however many were drawn
        noise = received([[0.0] * 20000] * tuples, sigma=2.0, clip=3.0, size=20000)
        assert noise.std() == pytest.approx(2 * 3 / 4, rel=0.02)


def test_all_randomness_is_made_of_the_systems_bytes(monkeypatch):
    random = SecureRandom()
    assert scipy.stats.kstest(random.standard_normal((300, 100)).flatten(), "norm").pvalue > 1e-9
    assert scipy.stats.kstest(random.random(30000), "uniform").pvalue > 1e-9
    assert set(random.integers(3, size=200)) == {0, 1, 2}
    for byte, sign in [(b"\x00", -1), (b"\xff", 1)]:  # the two ends, which must not be infinite
        monkeypatch.setattr("os.urandom", lambda size, byte=byte: byte * size)
        assert random.standard_normal((2,)).tolist() == pytest.approx([sign * 2 * scipy.stats.norm.isf(2**-53)] * 2)


def test_epsilon_comes_from_the_accountant_for_any_sigma():
    rate, delta = 64 / 11164, 1 / 11164
    assert (rate, delta) == pytest.approx((0.005733, 8.957e-5), rel=1e-4)
    assert 0 < epsilon_of(((1.0, rate, 175),), delta) < 0.766
    assert 100 < epsilon_of(((0.05, rate, 175),), delta) < epsilon_of(((0.0, rate, 175),), delta) == math.inf


def test_the_gradient_is_the_sum_of_each_tuples_own_clipped_one(runs, monkeypatch):
    class Known(SecureRandom):
        """Draws the first `count` edges, and for the nth tuple the negatives n, n + 1, n + 1."""

        def __init__(self, count):
            self.count, self.tuples = count, 0

        def random(self, size):
            return np.where(np.arange(size) < self.count, 0.001, 0.999)

        def integers(self, below, size):
            self.tuples += size > 1
            return [(self.tuples - 1 + shift) % below for shift in (0, 1, 1)[:size]]

    rows = [{"q_text": "a cat" + " ran" * (5 - n), "k_text": "a dog" + " sat" * (5 - n)} for n in range(5)]
    settings = {"train_path": runs.file("five.jsonl", rows), "noise_multiplier": 0, "clip": 0.1, "as_test": True}
    sums = []
    for count in (3, 2):
        monkeypatch.setattr("trainloop.tasks.links.private.SecureRandom", lambda count=count: Known(count))
        run = runs.train(f"{count}", **settings)
        sums.append({name: 10 * 4 * moment for name, moment in run.tensors(1, "exp_avg").items()})
    assert run.summary["privacy"]["epsilon"] == math.inf
    assert math.hypot(*((sums[0][name] - sums[1][name]).norm() for name in sums[0])) == pytest.approx(0.1, rel=1e-3)

    model, embed = plain_embedder(runs.common["model_name"], "cls")
    model.pooler, expected = None, 0
    for n, row in enumerate(rows[:3]):
        keys = torch.stack([embed(text) for text in (row["k_text"], NODES[n], NODES[n + 1], NODES[n + 1])])
        loss = -(keys @ embed(row["q_text"])).log_softmax(0)[0]
        gradient = torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])
        expected += gradient * min(1, 0.1 / gradient.norm())
    found = torch.cat([sums[0][f"model.{name}"].flatten() for name, _ in model.named_parameters()])
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-3)


def test_sampling_is_poisson_and_randomness_is_fresh(runs, monkeypatch):
    sizes, rows = [], PoissonSchedule.rows
    monkeypatch.setattr(PoissonSchedule, "rows", lambda *given: sizes.append(len(drawn := rows(*given))) or drawn)
    settings = {"global_batch_size": 1, "lora": True, "test_path": None, "negatives": 1}
    run = runs.train(max_steps=60, **settings)
    assert 0 in sizes and max(sizes) > 1 and 20 < sum(sizes) < 110
    assert run.summary["privacy"]["noisy_steps"] == 60 and run.column("step", "epoch")[0] == 11
    first, second = (runs.train(name, as_test=True, **settings).tensors(1, "exp_avg") for name in "ab")
    assert not any(torch.equal(first[name], second[name]) for name in first)


def opacus_epsilon(history):
    accountant = PRVAccountant()
    accountant.history = list(map(tuple, history))
    return accountant.get_epsilon(1 / 11)


def crash(runs, monkeypatch, step, **settings):
    def crashing(self, now, train_step=Trainer.train_step):
        train_step(self, now)
        assert now != step, "a crash on purpose"

    with monkeypatch.context() as patch, pytest.raises(AssertionError, match="on purpose"):
        patch.setattr(Trainer, "train_step", crashing)
        runs.train(resume=True, **settings)


@pytest.mark.slow
def test_steps_lost_to_crashes_stay_counted(runs, monkeypatch):
    crash(runs, monkeypatch, 2, max_steps=6)  # before any checkpoint
    crash(runs, monkeypatch, 5, max_steps=6)  # two after the checkpoint of step 3
    run = runs.train(resume=True, max_steps=6)
    for step, spent in [(3, 2 + 3), (6, 2 + 5 + 3)]:
        saved = json.loads((run.path / f"checkpoints/step-{step:06d}/manifest.json").read_text())["task"]
        assert saved["epsilon"] == pytest.approx(opacus_epsilon([(1.5, 4 / 11, spent)]))
    assert json.loads((run.model / "trainloop.json").read_text())["privacy"]["epsilon"] == saved["epsilon"]
    assert runs.train(overwrite=True, max_steps=1).summary["privacy"]["noisy_steps"] == 1


@pytest.mark.slow
def test_a_target_epsilon_holds_even_after_a_crash(runs, monkeypatch):
    settings = {"noise_multiplier": None, "epsilon": 1.0, "max_steps": 6}
    unbroken = runs.train("unbroken", **settings).summary["privacy"]
    assert 0.97 < opacus_epsilon([(unbroken["noise_multiplier"], 4 / 11, 6)]) == unbroken["epsilon"] <= 1
    crash(runs, monkeypatch, 4, **settings)
    resumed = runs.train(resume=True, **settings).summary["privacy"]
    assert resumed["noise_multiplier"] > unbroken["noise_multiplier"] and resumed["noisy_steps"] == 7
    assert 0.97 < opacus_epsilon(json.loads((runs["run"].path / "privacy.json").read_text())["history"]) <= 1


def test_a_resume_without_the_ledger_is_refused(runs):
    with injected("stop", [1]):
        (runs.train().path / "privacy.json").unlink()
    with pytest.raises(UsageError, match=r"privacy\.json is missing"):
        runs.train(resume=True)
    assert runs.train(resume=True, allow_changes=True).summary["privacy"]["noisy_steps"] == 3


@pytest.mark.no_shortcuts
def test_apart_from_the_weights_nothing_recorded_depends_on_the_edges(runs):
    def recorded(rows):
        run = runs.train(train_path=runs.file("edges.jsonl", rows), test_path=None, overwrite=True, save_minutes=1e-9)
        files = [*run.path.glob("*.*"), *run.model.rglob("*.*")]
        checksum = hashlib.sha256((run.model / "model.safetensors").read_bytes()).hexdigest().encode()
        return {file: file.read_bytes().replace(checksum, b"") for file in files if file.suffix != ".safetensors"}

    first = recorded(edges(11))
    assert first == recorded(edges(11, seed=5))
    assert {"metrics.jsonl", "summary.json", "report.html", "README.md"} <= {file.name for file in first}
    run = runs.train("evaluated")
    assert {"mrr", "epsilon"} <= run.events("eval")[0].keys() and "mrr" not in (run.model / "README.md").read_text()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"epsilon": 1}, "exactly one of"),
        ({"noise_multiplier": None}, "exactly one of"),
        ({"corpus_path": None}, "needs --corpus-path"),
        ({"corpus_path": "nowhere.tsv"}, "Cannot read --corpus-path"),
        ({"test_path": None, "test_size": 0.5}, "excludes --test-size"),
        ({"train_pools": 1}, "excludes --train-pools"),
        ({"report_to": "tensorboard"}, "excludes --report-to"),
        ({"global_batch_size": 12}, "above the 11 edges"),
        (BACKENDS["zero2"], "excludes --ds-config"),
    ],
)
def test_what_the_guarantee_cannot_cover_is_refused(runs, settings, message):
    with pytest.raises(UsageError, match=message):
        runs.train(**settings)


@pytest.mark.slow
def test_several_processes_are_refused(runs, two_ranks):
    outcomes = two_ranks.run(runs.settings())
    two_ranks.close()
    assert all("runs on one process" in outcome for outcome in outcomes)


def test_a_repeated_edge_is_refused(runs):
    rows = edges(5)
    path = runs.file(
        "twice.jsonl", [*rows, {"q_text": rows[1]["k_text"].replace(" ", "\xa0"), "k_text": rows[1]["q_text"]}]
    )
    with pytest.raises(UsageError, match=r"twice.jsonl:6: this edge repeats .*twice.jsonl:2"):
        runs.train("other", train_path=path)


def test_the_corpus_keeps_its_quotes_however_it_was_saved(tmp_path):
    (file := tmp_path / "saved.tsv").write_bytes('0\t"a" cat\r\n\r\n1\t"open\r\n'.encode("utf-16"))
    assert list(Corpus(str(file), tmp_path)) == ['"a" cat', '"open']
    file.write_text("0\ta\n1,b\n")
    with pytest.raises(UsageError, match=r"saved.tsv:2: a line must be id<TAB>text"):
        Corpus(str(file), tmp_path)


def test_an_ordinary_run_cannot_go_on_as_a_private_one(runs):
    ordinary = dict.fromkeys(["private", "noise_multiplier", "corpus_path", "negatives"])
    runs.train(max_steps=1, **ordinary)
    with pytest.raises(UsageError, match="trained without --private"):
        runs.train(max_steps=2, resume=True, allow_changes=True)
