"""fp16's loss scaling, with the real scalers. Only the refusal to use them on a CPU is taken away."""

import json

import pytest
import torch
from accelerate import Accelerator

from tests.faults import injected
from tests.runs import assert_same_gradients
from trainloop.parallel.engines import base


def with_a_cpu_scaler(**options):
    accelerator = Accelerator(**options)
    if options["mixed_precision"] == "fp16" and not options.get("deepspeed_plugin"):
        accelerator.native_amp, accelerator.scaler = True, torch.amp.GradScaler("cpu", init_scale=2.0**24)
    return accelerator


@pytest.fixture(params=["single", "zero2"])
def fp16(request, monkeypatch):
    monkeypatch.setattr("trainloop.training.run.check_precision", lambda *_: None)
    monkeypatch.setattr(base, "Accelerator", with_a_cpu_scaler)
    if request.param == "single":
        return {"mx": "fp16"}
    if not torch.ops.mkldnn._is_mkldnn_fp16_supported():  # DeepSpeed asks for speed, which is beside the point here
        monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_fp16_supported", lambda: True)
    return {
        "mx": "fp16",
        "ds_config": {"zero_optimization": {"stage": 2}, "fp16": {"enabled": True, "initial_scale_power": 24}},
    }


def loss_scale(run, step):
    return json.loads((run.path / "checkpoints" / f"step-{step:06d}" / "manifest.json").read_text())["loss_scale"]


def test_an_overflow_lowers_the_scale_and_loses_no_update(runs, fp16):
    run, plain = runs.train(as_test=True, **fp16), runs.baseline(as_test=True)
    assert run.summary["status"] == "completed" and run.summary["skipped_updates"] == 0
    assert 2**8 < loss_scale(run, 1)["scale"] < 2**20
    assert run.column("grad_norm") == pytest.approx(plain.column("grad_norm"), rel=0.01)
    assert_same_gradients(run, plain, tolerance=0.01)


def test_a_bad_row_and_a_resume_leave_the_scale_alone(runs, fp16):
    with injected("nan", [2]):
        run = runs.train(save_steps=1, max_steps=2, **fp16)
    assert run.column("skipped") == [False, True] and loss_scale(run, 2) == loss_scale(run, 1)
    runs.train(resume=True, max_steps=3, **fp16)
    assert run.summary["skipped_updates"] == 1 and loss_scale(run, 3)["scale"] <= loss_scale(run, 1)["scale"]
