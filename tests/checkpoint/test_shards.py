"""Format 2: each rank writes its share, and reads only that."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.faults import injected
from tests.runs import BACKENDS, LORA, MAIN_BACKENDS, ROOT, assert_same_run
from trainloop.checkpoint import tensors
from trainloop.checkpoint.format import Damaged, verify_checkpoint
from trainloop.errors import UsageError


def manifest(run, step):
    return json.loads((run.path / "checkpoints" / f"step-{step:06d}" / "manifest.json").read_text())


@pytest.mark.parametrize("backend", MAIN_BACKENDS)
def test_each_rank_writes_and_reads_about_half(runs, two_ranks, backend, monkeypatch):
    run, alone = two_ranks.train(runs, "run", max_steps=1, **BACKENDS[backend]), runs.baseline(max_steps=1)
    files = manifest(run, 1)["files"]
    whole = sum(file["bytes"] for file in manifest(alone, 1)["files"].values())
    for rank in (0, 1):
        assert sum(file["bytes"] for file in files.values() if file["rank"] == rank) == pytest.approx(
            whole / 2, rel=0.1
        )
    torch.testing.assert_close(run.tensors(1, "exp_avg_sq"), alone.tensors(1, "exp_avg_sq"))

    folder = run.path / "checkpoints" / "step-000001"
    (folder / "tensors-00000-00000.safetensors").unlink()
    verify_checkpoint(folder, rank=1, world_size=2)
    with pytest.raises(Damaged):
        verify_checkpoint(folder, rank=0, world_size=2)
    for key, span in files["tensors-00001-00000.safetensors"]["spans"].items():
        found = tensors.TensorReader(folder).read("weight", key, range(*span))
        torch.testing.assert_close(found, alone.tensors(1, "weight")[key].flatten()[slice(*span)], atol=1e-4, rtol=0)


def test_small_files_resume_as_one_large_file_does(runs, two_ranks, monkeypatch):
    monkeypatch.setattr(tensors, "BYTES_PER_FILE", 20_000)
    with injected("stop", [2]):
        run = runs.train(save_steps=1)
    names = list(manifest(run, 2)["files"])
    assert len(names) > 5
    (run.path / "checkpoints" / "step-000002" / names[1]).write_bytes(b"")  # one that falls to rank 1 to verify
    assert_same_run(two_ranks.train(runs, "run", resume=True, fsdp=True), runs.baseline())
    assert "step-000002 is damaged" in two_ranks.log


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.slow
def test_a_full_disk_on_one_rank_ends_both_and_publishes_nothing(runs, two_ranks):
    outcomes = two_ranks.run(runs.settings(save_steps=1), kind="full disk", rank=1, steps=[2], during="saving")
    two_ranks.close()
    assert all("disk is full" in outcome for outcome in outcomes)
    assert [path.name for path in (runs["run"].path / "checkpoints").iterdir()] == ["step-000001"]


def test_keys_name_no_class_and_no_wrapper(runs):
    saved = manifest(runs.baseline(lora_config=LORA), 3)
    assert saved["format_version"] == 2 and saved["identity"]["task"] == "lm"
    assert "model.model.layers.0.mlp.up_proj.lora_A.weight" in saved["shapes"]
    assert all(key.isidentifier() for key in [*saved["identity"], *saved["data"]])


def test_a_task_of_ones_own_may_be_renamed_or_edited_but_not_replaced(runs, tmp_path):
    source = (ROOT / "examples" / "weighted_task.py").read_text()
    edited = source.replace('"unweighted_loss"', '"plain_loss"')
    for name, code in {"a": source, "b": source.replace("Weighted", "Heavy"), "c": edited}.items():
        (tmp_path / f"{name}.py").write_text(code)
    first = runs.train(task=f"{tmp_path}/a.py:Weighted", max_steps=1)
    shutil.copytree(first.path, runs["edited"].path)
    assert runs.train("edited", task=f"{tmp_path}/c.py:Weighted", max_steps=2, resume=True).summary["steps"] == 2
    assert runs.train(task=f"{tmp_path}/b.py:Heavy", max_steps=2, resume=True).summary["steps"] == 2
    with pytest.raises(UsageError, match="the task changed"):
        runs.train(task=f"{tmp_path}/c.py:Weighted", max_steps=3, resume=True)
