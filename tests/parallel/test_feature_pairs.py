"""Each way of spreading a run over ranks, with each feature that runs a model outside the update's own forward."""

import pytest

from tests import tiny_vision
from tests.runs import BACKENDS, LORA, assert_same_run
from tests.tasks.rows import set_up
from tests.tasks.test_every_task import assert_same_metrics
from tests.tasks.test_images import use

ENGINES = {name: BACKENDS[name] for name in ("ddp", "fsdp", "zero2", "zero3")}
LAYOUTS = ENGINES | {f"{name}, split rows": flags | {"sequence_parallel": 2} for name, flags in ENGINES.items()}
ANSWERS = {"metrics": ["f1", "chrf"], "num_samples": 2, "max_new_tokens": 3}
FEATURES = {
    "metrics and samples": ("lm", ANSWERS),
    "metrics and a reference": ("dpo", ANSWERS | {"lora_config": LORA}),
    "samples and groups": ("grouped-preference", {"num_samples": 2, "max_new_tokens": 3, "kl_beta": 0.1}),
    "translation": ("translation", {"max_test_rows": 3}),
    "metrics and a teacher": ("distill", ANSWERS),
    "sampling and a teacher": ("distill", ANSWERS | {"on_policy": True, "max_completion_length": 4}),
    "sampling and a reward model": ("grpo", {"max_completion_length": 4, "num_samples": 2, "kl_beta": 0.1}),
    "metrics and images": ("images", ANSWERS),
}
CANNOT_SPLIT_ROWS = ("distill", "grpo", "images")
QUICK = [("ddp, split rows", "metrics and samples")]
PAIRS = [
    pytest.param(layout, feature, marks=() if (layout, feature) in QUICK else pytest.mark.slow)
    for layout in LAYOUTS
    for feature in FEATURES
]


@pytest.mark.parametrize(("layout", "feature"), PAIRS)
def test_a_pair_gives_the_run_of_one_process_or_is_refused_at_the_start(runs, two_ranks, tmp_path, layout, feature):
    task, settings = FEATURES[feature]
    settings = settings | {"lr": 1e-4, "max_steps": 2}
    if task == "grpo":
        settings["reward"] = [str(set_up(runs, "reward").baseline().path)]
    if task == "images":
        use(runs, tiny_vision.save(tmp_path / "llava", "llava"), **settings)
    elif task == "lm":
        runs.common |= settings
    else:
        set_up(runs, task, **settings)

    if "split" in layout and task in CANNOT_SPLIT_ROWS:
        with pytest.raises(AssertionError, match=r"UsageError: --sequence-parallel"):
            two_ranks.train(runs, "run", **LAYOUTS[layout])
        assert not (runs["run"].path / "metrics.jsonl").exists()
        return
    run, alone = two_ranks.train(runs, "run", **LAYOUTS[layout]), runs.baseline()
    assert_same_run(run, alone)
    assert_same_metrics(run.events("eval")[-1], alone.events("eval")[-1], 1e-4)
    assert run.events("samples")[-1]["generations"] == alone.events("samples")[-1]["generations"]
