"""All that stands around a CUDA graph, on a CPU. test_cuda.py has the real one."""

from dataclasses import replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.models.test_compiling import COMPILED, adapted
from tests.models.test_fast_path import gradients, own_logprobs, rows
from tests.runs import LORA, assert_same_run, first_are_quick
from tests.tasks.rows import set_up
from trainloop.models.fast import compiling, graphs
from trainloop.models.fast.path import TECHNIQUES
from trainloop.models.fast.scoring import Scorer
from trainloop.tasks.lm import LanguageModelling

aten = torch.ops.aten


class Recording(TorchDispatchMode):
    """Keeps a graph's rules: a replay runs no Python of the model's, and uses the very tensors that were captured.

    A capture changes no tensor that existed before it, and leaves nonsense in those that it makes.
    """

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        if operator.is_view or operator is aten._unsafe_view.default or torch.Tag.inplace_view in operator.tags:
            return operator(*args, **kwargs or {})
        changes_its_input = operator._schema.is_mutable
        result = args[0] if changes_its_input else operator(*args, **kwargs or {})
        made = [] if changes_its_input else [leaf for leaf in tree_leaves(result) if leaf is not None]
        for tensor in made:
            if tensor.is_floating_point():
                tensor.fill_(torch.nan)
        self.calls.append(tree_map_only(torch.Tensor, torch.detach, (operator, args, kwargs or {}, made)))
        return result

    def replay(self):
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            for operator, args, kwargs, made in self.calls:
                result = [leaf for leaf in tree_leaves(operator(*args, **kwargs)) if leaf is not None]
                for tensor, values in zip(made, result, strict=False):
                    tensor.data.copy_(values)


@pytest.fixture
def captures(monkeypatch):
    """Has runs on the CPU capture their uncompiled blocks, whose operators a dispatch mode can see."""
    recordings = []

    class Pool:
        def warm_up(self, works):
            for work in works:
                work()

        def capture(self, works):
            self.warm_up(works)
            torch.clear_autocast_cache()
            for work in works:
                with Recording() as recording:
                    work()
                recordings.append(recording)
            return [recording.replay for recording in recordings[-len(works) :]]

        def close(self):
            pass

    monkeypatch.setattr(graphs, "Pool", Pool)
    monkeypatch.setattr(graphs, "release_memory", lambda: None)
    monkeypatch.setattr(compiling, "_compiled", lambda kind: kind.forward)
    everywhere = replace(TECHNIQUES["cuda_graph"], applies=lambda run: True)
    monkeypatch.setitem(TECHNIQUES, "cuda_graph", everywhere)
    return recordings


@pytest.mark.parametrize(
    "settings",
    first_are_quick(1, [{"lora_config": LORA}, {"token_budget": 40}, {"lora_config": LORA, "task": "dpo"}]),
    ids=["lora", "full in micro-batches", "dpo"],
)
def test_a_captured_run_is_the_same_run_with_few_captures(runs, captures, settings):
    if "task" in settings:
        set_up(runs, settings["task"])
    run = runs.train(compile=True, max_steps=12, **settings)
    assert "cuda_graph" in run.summary["route"] and min(run.column("bwd_time")) > 0
    assert_same_run(run, runs.train("plain", max_steps=12, **settings))
    assert 4 <= len(captures) <= 12  # a pair for the check, and a pair for each size


def test_a_second_forward_before_the_backward_runs_without_the_graph(captures):
    model, first, second = adapted(), rows(9, 20), rows(5, 7, seed=1)
    expected = gradients(model, own_logprobs(model, first + second).sum())
    scorer = Scorer(model, COMPILED.adding("cuda_graph"), graphs=graphs.Graphs())
    (scorer(scorer.collate(first)).total + scorer(scorer.collate(second)).total).backward()
    torch.testing.assert_close({name: model.get_parameter(name).grad for name in expected}, expected, atol=1e-4, rtol=0)
    assert len(captures) == 2


def test_gradients_that_have_moved_are_captured_anew(captures):
    model, sequences = adapted(), rows(9, 20)
    expected = gradients(model, own_logprobs(model, sequences).sum())
    scorer = Scorer(model, COMPILED.adding("cuda_graph"), graphs=graphs.Graphs())
    for _ in range(2):
        for name in expected:
            model.get_parameter(name).grad = torch.zeros_like(expected[name])  # as DDP moves them into its buckets
        scorer(scorer.collate(sequences)).total.backward()
    torch.testing.assert_close({name: model.get_parameter(name).grad for name in expected}, expected, atol=1e-4, rtol=0)


def test_the_check_catches_a_replay_that_keeps_its_first_inputs(runs, captures, monkeypatch, capsys):
    monkeypatch.setattr(graphs.CapturedPass, "load", lambda self, inputs: None)
    run = runs.train(compile=True)
    assert "going on without CUDA graphs. Mismatch" in capsys.readouterr().err
    assert "compile" in run.summary["route"] and "cuda_graph" not in run.summary["route"]
    assert_same_run(run, runs.baseline())


def test_out_of_memory_gives_up_the_graphs_before_it_cuts_smaller(runs, captures, capsys, monkeypatch):
    forward = LanguageModelling.forward

    def with_room_for_two_rows(self, batch):
        sums = forward(self, batch)
        if self.training and len(batch[0].label_counts) > 2:
            raise torch.OutOfMemoryError
        return sums

    with monkeypatch.context() as patch:
        patch.setattr(LanguageModelling, "forward", with_room_for_two_rows)
        run = runs.train(compile=True)
    log = capsys.readouterr().err
    assert log.index("without CUDA graphs, as memory has run out") < log.index("Going on with micro-batches")
    assert_same_run(run, runs.baseline())
