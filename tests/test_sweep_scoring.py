"""No --vary moves the score of a model that has not changed."""

import json

import pytest

from tests.runs import LORA, mostly_slow
from tests.tasks import rows
from trainloop import UsageError
from trainloop.commands.sweep import check_can_vary
from trainloop.config.groups import SHARED_GROUPS
from trainloop.config.setting import names_in
from trainloop.config.tasks import TASKS, settings_with
from trainloop.sweep.scoring import score_of

# Two values of each setting that may vary. MODEL and OTHER stand for two models.
VALUES = {
    "task_options": '{"a":1},{"a":2}',
    "lora_r": "2,4",
    "lora_alpha": "2,4",
    "lora_dropout": "0,0.5",
    "router_aux_loss_coef": "0,1",
    "train_weights": "1,2",
    "batch_size_per_device": "2,4",
    "grad_accum": "1,2",
    "global_batch_size": "2,4",
    "eval_batch_size_per_device": "2,4",
    "token_budget": "100,200",
    "num_epochs": "1,2",
    "max_steps": "1,2",
    "optimizer": "adamw,muon",
    "lr": "1e-12,2e-12",
    "mx": "no,bf16",
    "no_fast_path": "true,false",
    "stop_perplexity": "0,1e9",
    "max_completion_length": "2,10",
    "max_prompt_length": "4,100",
    "temperature": "0.5,1",
    "top_p": "0.5,1",
    "kl_beta": "0.1,1",
    "reference_model": "OTHER,MODEL",
    "disable_dropout": "true,false",
    "drop_flat_groups": "true,false",
    "desirable_weight": "1,2",
    "undesirable_weight": "1,2",
    "reward": "pattern:a,pattern:.",
    "reward_weights": "1,2",
    "reward_format": "auto,messages",
    "num_generations": "2,3",
    "scale_rewards": "true,false",
    "mask_truncated_completions": "true,false",
    "max_turns": "1,2",
    "tool_timeout": "1,2",
    "parallel_tools": "true,false",
    "teacher": "OTHER,MODEL",
    "distill_temperature": "1,4",
    "reverse_kl": "true,false",
    "label_weight": "0,0.5",
    "on_policy": "true,false",
    "loss_on": "all,target",
    "loss": "tests.test_own_loss:focal,tests.test_own_loss:doubled",
    "replay": "true,false",
    "num_beams": "1,2",
    "class_weights": 'balanced,{"red":9}',
    "negative_field": "negatives,positive",
    "pool_size": "2,4",
    "use_kl_loss": "true,false",
    "l1_coef": "0,9",
    "per_context_loss": "true,false",
    "repeat_prob": "0,1",
    "add_negative_prompt": "true,false",
}
LOSS_TYPES = {"dpo": "sigmoid,ipo", "grpo": "dapo,dr_grpo"}
# They make another model of the same weights, or other weights.
ANOTHER_MODEL = {
    *("pooling", "similarity", "query_prompt", "document_prompt", "text_field", "prompt_format", "processor_kwargs"),
    *("baseline", "init_hypernetwork", "encoder_model", "encoder_layers", "latent_size", "n_latent_queries"),
    *("num_blocks", "attention_heads", "key_value_heads", "head_size", "train_tower", "with_images"),
    "output_per_class",
}
# The rows of the table have no tools, and sweeps refuse --private with all of its settings.
NOT_TRIED = {
    "tools",
    "environment",
    "private",
    "corpus_path",
    "epsilon",
    "noise_multiplier",
    "delta",
    "negatives",
    "clip",
}


def may_vary(name):
    try:
        check_can_vary(name)
    except UsageError:
        return False
    return name in settings_with("is_flag")


def cases():
    """Each setting of a task with that task, and the shared ones with one that generates and one that does not."""
    for task, spec in TASKS.items():
        names = [name for name in names_in(*spec.groups) if name not in (*spec.refuses, *ANOTHER_MODEL, *NOT_TRIED)]
        names += ["lr", "global_batch_size", "mx"]
        if task in ("dpo", "grpo"):
            names += [name for name in names_in(*SHARED_GROUPS.values()) if name in VALUES]
        yield from (f"{task} {name}" for name in dict.fromkeys(filter(may_vary, names)))


def scores(runs, command, vary, **settings):
    result = json.loads(command("sweep", *runs.flags("sweep", **settings), "--vary", vary, "--json"))
    return [trial["score"] for trial in result["trials"]]


@pytest.mark.parametrize("case", mostly_slow(cases(), "distill teacher", "grpo max_completion_length"))
def test_no_varied_value_moves_the_score_of_an_unchanged_model(runs, command, model_folder, case):
    task, name = case.split()
    if task in rows.TASKS:
        rows.set_up(runs, task)
    runs.common |= {"lr": 1e-12, "min_lr": 0, "max_steps": 1, "num_epochs": None, "warmup_steps": 0}
    other = model_folder(initializer_range=0.5)
    if task in ("dpo", "kto", "grouped-preference"):  # against itself, a model scores alike under any setting
        runs.common |= {"reference_model": other, "kl_beta": 0.1}
    if task == "distill" and name in ("temperature", "top_p", "max_completion_length"):
        runs.common |= {"on_policy": True, "max_completion_length": 4}
    values = LOSS_TYPES[task] if name == "loss_type" else VALUES[name]
    values = values.replace("OTHER", other).replace("MODEL", model_folder())

    first, second = scores(runs, command, f"{name}={values}")
    plain = runs.train("plain", max_steps=1).summary  # which scores itself under the sweep's own flags
    assert [first, second] == pytest.approx([plain[plain["headline"]]] * 2, rel=1e-5)


def test_a_trial_is_run_as_it_was_trained(runs, command):
    rows.set_up(runs, "embedding", lr=1e-12, max_steps=1, best_metric="eval_loss")
    expected = [runs.train(pooling, pooling=pooling).summary["eval_loss"] for pooling in ("last", "mean")]
    assert scores(runs, command, "pooling=last,mean") == pytest.approx(expected) and expected[0] != expected[1]


def test_trials_from_other_adapters_have_one_reference(runs, command):
    rows.set_up(runs, "dpo", max_steps=2, lr=0.02)
    starts = [runs.train(f"start-{rate}", lora_config=LORA, lr=rate) for rate in (0.01, 0.05)]
    found = scores(runs, command, f"init_adapter={starts[0].path},{starts[1].path}", lr=1e-12)
    assert found == pytest.approx([start.summary["eval_loss"] for start in starts], rel=1e-4)


@pytest.mark.slow
def test_no_trial_trains_on_a_row_that_is_scored(runs, command, monkeypatch):
    pairs = rows.pairs(40, chat=False)
    pairs[0]["prompt"] = " cat" * 80  # only --max-prompt-length keeps it, and that changes the split
    rows.set_up(runs, "dpo", train_path=runs.file("pairs.jsonl", pairs), test_path=None, test_size=0.5, ctx_len=64)
    scored = []

    def noting(steps, ranking, evaluator, *others, **options):
        scored.append({pairs[row]["prompt"] for row in evaluator.tests["pairs"].column("row")})
        return score_of(steps, ranking, evaluator, *others, **options)

    monkeypatch.setattr("trainloop.sweep.workers.score_of", noting)
    scores(runs, command, "max_prompt_length=8,16", max_steps=1)
    assert scored[0] == scored[1] and 0 < len(scored[0]) < 20
    for file in runs.folder.glob("sweep/trials/*/held_out.jsonl"):
        assert scored.pop() <= {json.loads(line)["prompt"] for line in file.read_text().splitlines()}
    assert not scored


def test_what_has_no_shared_value_is_refused(runs, command, model_folder):
    rows.set_up(runs, "distill", teacher=None)
    vary = f"teacher={model_folder()},{model_folder(initializer_range=0.5)}"
    assert "without --vary. There, --task distill needs a --teacher" in command(
        "sweep", *runs.flags(), "--vary", vary, status=2
    )

    both = [{"instruction": f"say {n}", "output": " the cat", "text": f"say {n} the cat"} for n in range(12)]
    rows.set_up(runs, "translation", train_path=runs.file("both.jsonl", both), test_path=None, test_size=0.5)
    assert "other tokens" in command("sweep", *runs.flags(), "--vary", "prompt_format=alpaca,rawlines", status=2)
