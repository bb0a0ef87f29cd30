"""The null device reads every group as empty. So the loop launches only to zero the adapters' gradients."""

import json

import pytest

from tests.runs import ROOT, command

LAYERS, EXPERTS = 2, 128
WITH_A_FAULTY_KERNEL = """
from null_cuda import finetune
from trainloop.models.check import compare, kernels

def faulty(device):
    raise compare.Mismatch("it is off by half")

kernels.check_grouped_kernel = faulty
finetune.main()
"""


@pytest.fixture
def flags(shapes, tmp_path):
    paths = ["--model-name", shapes / "qwen3-moe-cut", "--train-path", shapes / "rows.jsonl"]
    paths += ["--output-dir", tmp_path / "run", "--cache-dir", tmp_path / "cache"]
    return [*paths, "--overwrite", "--lora", "--max-steps", "2"]


def test_a_gpu_without_the_grouped_kernel_waits_once_a_layer_and_masks_its_adapters(on_null, flags):
    hopper, ada = on_null(flags, NULL_SM=90), on_null(flags, NULL_SM=89, NULL_GB=24)
    assert "masked_lora" in ada.log and "masked_lora" not in hopper.log
    assert ada.of_updates("waits")[-1] == hopper.of_updates("waits")[-1] + LAYERS
    assert ada.of_updates("launches")[-1] < hopper.of_updates("launches")[-1] + EXPERTS
    assert ada.peak("peak_allocated_gb") < 1.1 * hopper.peak("peak_allocated_gb")


@pytest.mark.slow
def test_a_grouped_kernel_that_fails_its_check_gives_way_to_the_loop(flags):
    for _ in ("checked", "remembered"):
        output = command(ROOT / "null_cuda/run", "python", "-c", WITH_A_FAULTY_KERNEL, *flags, NULL_SM=90)
        assert output.count("grouped kernel is left out, as it is off by half") == 1 and "masked_lora" in output
        last = json.loads([line for line in output.splitlines() if line.startswith("{")][-1])
        assert last["waits"] == 2 + LAYERS  # only the loop takes its offsets from the host
