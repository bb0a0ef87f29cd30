"""Several nodes, a GPU for each task, and what a job needs of the hub and of trackers."""

import json
import os
from dataclasses import replace

import pytest
import torch

from tests import tiny
from tests.faults import injected
from tests.parallel.test_launch import finish, start
from tests.runs import LORA, PYTHON, assert_same_run, command
from trainloop.config.flags import config_from_dict
from trainloop.errors import UsageError
from trainloop.parallel import devices
from trainloop.parallel.engines.base import Engine
from trainloop.parallel.environment import Position
from trainloop.parallel.world import World
from trainloop.processes import free_port


def on_two_nodes(flags, folders=(None, None)):
    """Two launchers with one process each, so that both ranks are the first on their node."""
    meeting = ["--nnodes", 2, "--nproc-per-node", 1, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    nodes = [
        start("torchrun", *meeting, "--node-rank", node, "-m", "trainloop.finetune", *flags, cwd=folder)
        for node, folder in enumerate(folders)
    ]
    (status, log), (other_status, other_log) = map(finish, nodes)
    assert status == other_status == 0, log + other_log
    return log


@pytest.mark.slow
@pytest.mark.parametrize("backend", [{"fsdp": True}, {}, {"ds_config": "zero3"}], ids=str)
def test_two_nodes_go_on_with_the_run_of_one_process(runs, backend):
    with injected("stop", [1]):
        runs.train()
    on_two_nodes(runs.flags(resume=True, **backend))
    assert_same_run(runs["run"], runs.baseline())
    assert len(list((runs["run"].path / "checkpoints" / "step-000003").glob("tensors-00001-*"))) == 1


@pytest.mark.slow
@pytest.mark.parametrize("backend", [{}, {"ds_config": "zero2"}], ids=str)
def test_nodes_without_a_shared_disk_save_through_rank_0(runs, tmp_path, backend):
    (tmp_path / "other").mkdir()
    log = on_two_nodes(runs.flags(output_dir="run", **backend), folders=[tmp_path, tmp_path / "other"])
    assert "Not all ranks see" in log and not list((tmp_path / "other").iterdir())
    assert_same_run(runs["run"], runs.baseline())


def test_the_libraries_are_told_the_gpu_that_a_slurm_task_sees(runs, monkeypatch):
    monkeypatch.setenv("SLURM_PROCID", "11")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    position = Position(rank=11, world_size=16, local_rank=3, local_world_size=8)
    for visible, index in [(1, 0), (8, 3)]:
        monkeypatch.setattr(torch.cuda, "device_count", lambda visible=visible: visible)
        world = World(replace(position, world_size=1), devices.choose_device(position), timeout=1)
        world.position, world.size = position, 16
        variables = Engine(config_from_dict(runs.settings()), world, 1, 32)._environment()
        assert (variables["LOCAL_RANK"], variables["ACCELERATE_TORCH_DEVICE"]) == (str(index), f"cuda:{index}")


def test_a_slurm_task_uses_all_the_cores_that_it_was_given(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    monkeypatch.setattr(os, "environ", os.environ | {"SLURM_STEP_NUM_TASKS": "8", "SLURM_CPUS_PER_TASK": "12"})
    monkeypatch.setattr(devices.psutil, "cpu_count", lambda logical: 96)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(12), raising=False)
    threads = []
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    devices.share_cores(Position(3, 8, 3, 8))
    assert threads == [12]


@pytest.mark.slow
def test_ray_gives_each_gpu_a_worker_with_its_share_of_the_cores():
    script = """
import os
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
import ray
from trainloop.ray_train import scaling_config
ray.init(address="local", include_dashboard=False, num_cpus=6, num_gpus=2)
found = scaling_config()
print("found", found.num_workers, found.use_gpu, found.resources_per_worker)
"""
    assert "found 2 True {'GPU': 1, 'CPU': 3}" in command(PYTHON, "-c", script, CUDA_VISIBLE_DEVICES="0,1")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The hub's cache as a download leaves it, with two versions of a model, and no network."""
    repository = tmp_path / "hub" / "models--owner--model"
    (repository / "refs").mkdir(parents=True)
    snapshots = {}
    for revision, commit, sizes in [("main", "a" * 40, {}), ("v1", "b" * 40, {"intermediate_size": 24})]:
        (repository / "refs" / revision).write_text(commit)
        snapshots[revision] = tiny.save(repository / "snapshots" / commit, **sizes)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return snapshots


@pytest.mark.slow
def test_a_revision_holds_from_training_to_every_use_of_the_adapter(runs, hub, command, tmp_path):
    run = runs.train(model_name="owner/model", revision="v1", lora_config=LORA)
    assert_same_run(run, runs.train("folder", model_name=hub["v1"], lora_config=LORA), tolerance=0)
    assert json.loads((run.model / "adapter_config.json").read_text())["revision"] == "b" * 40
    evaluation = json.loads(command("evaluate", run.path, "--test-path", runs.common["test_path"]))
    assert evaluation["eval_loss"] == pytest.approx(run.summary["eval_loss"])
    command("merge", run.path, "--output-dir", tmp_path / "merged")
    assert json.loads((tmp_path / "merged" / "config.json").read_text())["intermediate_size"] == 24
    command("generate", run.path, "--prompt", "a", "--max-new-tokens", 1, "--model-name", hub["v1"])
    with pytest.raises(UsageError, match="--revision"):
        runs.train("missing", model_name="owner/model", revision="v2")
    with pytest.raises(UsageError, match="is a folder"):
        runs.train("local", revision="v1")


@pytest.mark.slow
def test_a_run_keeps_to_its_commit_when_the_branch_moves(runs, hub, command, tmp_path):
    settings = {"model_name": "owner/model", "lora_config": LORA}
    with injected("stop", [1]):
        run = runs.train(**settings)
    (tmp_path / "hub" / "models--owner--model" / "refs" / "main").write_text("b" * 40)
    runs.train(resume=True, **settings)
    assert_same_run(run, runs.train("folder", model_name=hub["main"], lora_config=LORA), tolerance=0)
    for name, model in {"export": run.path, "checkpoint": run.path / "checkpoints" / "step-000003"}.items():
        command("merge", model, "--output-dir", tmp_path / name)
        assert json.loads((tmp_path / name / "config.json").read_text())["intermediate_size"] == 48
    command("compare", run.path, "--output", tmp_path / "page.html")
