"""QLoRA on the shape of Llama 3.1 8B, on cards that are nearly too small."""

import pytest

from tests.runs import as_flags

pytestmark = pytest.mark.slow


def flags(shapes, tmp_path, tokens):
    settings = {"model_name": shapes / "llama-3.1-8b", "train_path": shapes / f"rows-{tokens}.jsonl", "ctx_len": tokens}
    settings |= {"load_in_4bit": True, "lora_r": 16, "global_batch_size": 1, "max_steps": 2, "output_dir": tmp_path}
    return as_flags(settings)


def test_a_row_that_fits_with_gradient_checkpointing_is_not_tiled(on_null, shapes, tmp_path):
    counts = on_null(flags(shapes, tmp_path, 2048), NULL_GB=8, NULL_SM=89)
    assert "Out of memory" not in counts.log and counts.peak("pinned_host_gb") == 0


@pytest.mark.parametrize("tokens", [78_000, 175_000])
def test_one_that_does_not_is_tiled_and_pins_little_more_than_it_offloads(on_null, shapes, tmp_path, tokens):
    counts = on_null(flags(shapes, tmp_path, tokens), NULL_GB=24, NULL_SM=89)
    assert counts.log.count("Going on with tiles and offloading") == 1
    inputs_of_layers_and_last_norm = 33 * tokens * 4096 * 2 / 1e9
    assert counts.peak("pinned_host_gb") == pytest.approx(inputs_of_layers_and_last_norm, rel=0.03)
