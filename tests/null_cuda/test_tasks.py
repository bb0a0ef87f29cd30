"""Every task on torch's real CUDA path. It refuses a tensor that was left on the CPU, and counts each wait."""

import pytest

from tests import tiny_vision
from tests.runs import LORA, ROOT, first_are_quick, mostly_slow
from tests.tasks import rows, test_images

# A plain update waits twice: for its sums, and for the events that time its phases.
WAITS = 2
# These read the device during an update, and so wait more often.
READ_THE_DEVICE = {
    "kto",  # it sums its baseline first
    "grpo",  # every few sampled tokens
    "link-prediction",  # transformers looks at a mask for padding
    "private",
    "embedding",
    "context-to-lora",  # the cache of contexts is on the host
    "images",  # transformers counts the image tokens
}
COMPILATIONS = {"lm": 1, "grpo": 3}  # GRPO also decodes, with one answer to a prompt and with several
GENERATING = {"lm": {"metrics": ["exact_match"], "max_new_tokens": 12}, "grpo": {}}


def set_up(runs, case, **settings):
    if case == "images":
        test_images.use(runs, tiny_vision.save(runs.folder / "vision", "llava"))
    elif case == "private":
        (corpus := runs.folder / "corpus.tsv").write_text("0\tthe red tree\n")
        rows.set_up(runs, "link-prediction", model_name="bert", private=True, corpus_path=corpus, noise_multiplier=1.0)
    elif case in ("link-prediction", "encoder"):
        rows.set_up(runs, "classification" if case == "encoder" else case, model_name="bert")
    elif case == "grpo":
        rows.set_up(
            runs, case, model_name=runs.common["model_name"], reward=[f"{ROOT}/null_cuda/reward.py:by_position"]
        )
    elif case == "lm":
        (runs.folder / "tokens.json").write_text('{"tokens": ["<A>"]}')
        runs.common["special_token_path"] = str(runs.folder / "tokens.json")
    else:
        rows.set_up(runs, case)
    if case not in ("context-to-lora", "encoder"):
        runs.common["lora_config"] = LORA
    return runs.flags(**{"mx": "auto", "max_steps": 3, "num_epochs": None} | settings)


@pytest.mark.parametrize("case", mostly_slow(["lm", *rows.TASKS, "encoder", "private", "images"], "lm"))
def test_a_task_trains_and_evaluates(runs, on_null, case):
    counts = on_null(set_up(runs, case))
    assert "Self-check: falling back" not in counts.log
    assert min(counts.of_updates("launches")) > 0 and counts.total("captures") == counts.total("compilations") == 0
    if case not in READ_THE_DEVICE:
        assert counts.of_updates("waits") == [WAITS] * 3


@pytest.mark.parametrize(
    ("task", "ranks"),
    first_are_quick(2, [("grpo", 1), ("lm", 1), ("lm", 2), ("grpo", 2)]),
)
def test_a_compiled_run_whose_evaluation_generates_goes_on_replaying(runs, on_null, task, ranks):
    flags = set_up(runs, task, compile=True, max_steps=15, global_batch_size=11, **GENERATING[task])
    counts = on_null(flags, NULL_SM=89, NULL_GB=24, NULL_RANKS=ranks)
    assert "oing on without" not in counts.log and counts.log.count("Evaluation at") == 15
    assert counts.lines[0]["compilations"] == COMPILATIONS[task]
    assert not any(counts.of_updates("compilations"))
    assert min(counts.of_updates("graph_nodes")) > 0 and not any(counts.of_updates("captures")[3:])
    if task == "lm":
        assert counts.of_updates("waits")[-1] == WAITS  # DDP times itself in its first ten updates, which waits


@pytest.mark.slow
@pytest.mark.parametrize("task", ["lm", "grpo"])
@pytest.mark.parametrize("mx", ["auto", "fp16"])
def test_a_card_without_flash_attention_runs_uncompiled(runs, on_null, task, mx):
    counts = on_null(set_up(runs, task, compile=True, mx=mx, **GENERATING[task]), NULL_SM=75, NULL_GB=15)
    assert "is not compiled" in counts.log and "grouped_attention" in counts.log and "varlen" not in counts.log
    assert counts.total("compilations") == 0 and "Evaluation at" in counts.log


@pytest.mark.slow
@pytest.mark.parametrize("task", ["lm", "grpo"])
def test_a_rank_of_fsdp_is_compiled_and_not_captured(runs, on_null, task):
    counts = on_null(set_up(runs, task, compile=True, fsdp=True, **GENERATING[task]), NULL_RANKS=2)
    assert "oing on without" not in counts.log and "Evaluation at" in counts.log
    # FSDP gives the blocks a class of its own, so what the start-up check has compiled does not serve them.
    assert counts.lines[0]["compilations"] + counts.lines[1]["compilations"] == {"lm": 2, "grpo": 5}[task]
    assert counts.lines[2]["compilations"] == counts.total("captures") == 0
    if task == "lm":
        assert counts.of_updates("waits")[1:] == [WAITS] * 2


def test_a_rank_of_ddp_waits_as_one_process_does_and_warns_of_few_tokens(runs, on_null):
    counts = on_null(set_up(runs, "lm", max_steps=12, test_path=None), NULL_RANKS=2)
    assert counts.of_updates("waits")[10:] == [WAITS] * 2  # DDP times itself in its first ten updates, which waits
    assert "more GPUs add memory but no speed" in counts.log
