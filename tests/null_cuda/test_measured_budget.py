"""Before its first update, a GPU measures its heaviest micro-batch, and lowers the budget if that takes too much."""

import json
import re
from pathlib import Path

import pytest

LIMIT = 14
LARGE_LOSS = ["--task", f"{Path(__file__).with_name('large_loss.py')}:LargeLoss", "--memory-limit", str(LIMIT)]
LARGE_LOSS += ["--global-batch-size", "64", "-bs", "64"]


@pytest.fixture
def flags(shapes, tmp_path):
    files = ["--model-name", shapes / "qwen3-0.6b", "--train-path", shapes / "rows.jsonl", "--output-dir", tmp_path]
    return [*map(str, files), "--lora", "--max-steps", "2", "--overwrite"]


def test_the_measurement_takes_no_more_than_training_and_hands_its_memory_back(on_null, flags):
    counts = on_null(flags)
    start_up, in_training = counts.lines[0]["peak_allocated_gb"], max(counts.of_updates("peak_allocated_gb"))
    assert 0.95 * in_training < start_up <= in_training
    lightest = min(counts.lines[1:], key=lambda line: line["peak_allocated_gb"])
    assert lightest is counts.lines[1] and lightest["peak_reserved_gb"] < counts.lines[0]["peak_reserved_gb"]


@pytest.mark.slow
@pytest.mark.parametrize(("token_budget", "width"), [(None, 600_000), (8192, 150_000)])
def test_what_a_tasks_own_loss_takes_lowers_the_budget_as_the_plan_says(on_null, command, flags, token_budget, width):
    flags += [*LARGE_LOSS, "--task-options", json.dumps({"width": width})]
    if token_budget:
        flags += ["--token-budget", str(token_budget)]
    counts = on_null(flags)
    assert 0.5 * LIMIT < max(counts.of_updates("peak_allocated_gb")) <= 0.92 * LIMIT

    tokens = int(re.search(r"(\d+) tokens at a time", counts.log)[1])
    if token_budget:
        assert tokens == token_budget and "recomputing activations" in counts.log
    plan = json.loads(command("check", *flags, "--plan-for", "gpu", "--json"))["plan"]["single"]
    assert plan["fits"] and plan["token_budget"] == pytest.approx(tokens, rel=0.05)
