"""--task grpo. test_every_task.py has its backends and its resume."""

import json
import math
from types import SimpleNamespace

import pytest
import torch
import transformers

from tests import tiny
from tests.faults import injected
from tests.runs import BACKENDS, LORA, MAIN_BACKENDS, assert_same_run, first_are_quick
from tests.tasks.rows import said, set_up
from trainloop import Sampler, TrainingError, UsageError
from trainloop.config.groups import DataSettings
from trainloop.grading.questions import as_said
from trainloop.tasks.grpo.rewards import built_in_score
from trainloop.tasks.grpo.rows import read_row
from trainloop.tasks.grpo.task import Grpo

REWARDS = """
import asyncio, json, os

def length(completions, **_):
    return [len(text) % 7 for text in completions]

def sometimes(prompts, completions, level, **_):
    return [None if factor == 0 or len(text) % 2 else text.count("a") for text, factor in zip(completions, level)]

async def waiting(completions, **_):
    await asyncio.sleep(0)
    return length(completions)

def noting(prompts, completions, completion_ids, Level, trainer_state, **columns):
    seen = [prompts[0], completions[0], completion_ids[0], Level[0], trainer_state.global_step, columns["note"][0]]
    with open(os.environ["SEEN"], "a") as file:
        print(json.dumps(seen), file=file)
    return [0.0] * len(prompts)

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": 10 * (solution_str == ground_truth) + extra_info["index"]}

def of_messages(completions, log_metric, **_):
    log_metric("answers", len(completions))
    log_metric("step", 0.5)
    return [len(turns[0]["content"]) for turns in completions]

def ends_in_a(completions):
    return [float("a" in text) for text in completions]

def failing(kind):
    def reward(prompts, trainer_state, **_):
        if trainer_state.global_step and prompts[0] == "bad":
            return {"raises": lambda: 1 / 0, "nan": lambda: [float("nan")] * 3, "count": lambda: [1.0]}[kind]()
        return list(range(len(prompts)))
    return reward

raises, nan, count = map(failing, ["raises", "nan", "count"])
"""
ROWS = [{"prompt": row["prompt"], "level": index % 3} for index, row in enumerate(tiny.rows(4))]


@pytest.fixture
def reward(tmp_path):
    (tmp_path / "rewards.py").write_text(REWARDS)
    return lambda name: f"{tmp_path}/rewards.py:{name}"


@pytest.fixture
def grpo(runs):
    return set_up(runs, "grpo", train_path=runs.file("rows.jsonl", ROWS), test_path=None)


@pytest.fixture
def sampled(monkeypatch):
    """Each prompt's ids, with its samples."""
    calls, play = [], Sampler.play

    def noting(self, groups, *options):
        calls.extend((group[0].prompt_ids, group) for group in groups)
        return play(self, groups, *options)

    monkeypatch.setattr(Sampler, "play", noting)
    return calls


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("ours", "theirs"),
    first_are_quick(
        1,
        [
            ({}, {}),
            ({"temperature": 0.7, "kl_beta": 0.3}, {"temperature": 0.7, "beta": 0.3, "use_bias_correction_kl": False}),
            (
                {"scale_rewards": False, "mask_truncated_completions": True},
                {"scale_rewards": "none", "mask_truncated_completions": True},
            ),
        ],
    ),
    ids=["defaults", "kl", "unscaled and masked"],
)
def test_loss_and_gradient_are_trls_on_the_same_samples(
    grpo, model_folder, reward, sampled, tmp_path, monkeypatch, ours, theirs
):
    import datasets
    import trl

    # It ends answers early, with the one token that TRL takes for the end.
    model = tiny.model("phi")
    model.lm_head.bias.data[1] = 3.2
    model.save_pretrained(tmp_path / "policy")
    tiny.tokenizer().save_pretrained(tmp_path / "policy")
    other = model_folder("phi", pad_token_id=5)
    settings = {"model_name": tmp_path / "policy", "reference_model": other if "kl_beta" in ours else None}
    settings |= {"reward": [reward("length"), reward("sometimes")], "reward_weights": [1, 0.5], "max_grad_norm": 0}
    run = grpo.train(max_steps=1, **settings, **ours)
    assert 0 < run.column("cut_off")[0] < 1

    functions = {}
    exec(REWARDS, functions)
    options = {"per_device_train_batch_size": 12, "num_generations": 3, "max_completion_length": 10, "use_cpu": True}
    options |= {"bf16": False, "report_to": "none", "reward_weights": [1, 0.5], "gradient_checkpointing": False}
    trainer = trl.GRPOTrainer(
        str(tmp_path / "policy"),
        [functions["length"], functions["sometimes"]],
        trl.GRPOConfig(str(tmp_path / "trl"), **options, **theirs),
        datasets.Dataset.from_list(ROWS),
        processing_class=tiny.tokenizer(),
    )
    if "kl_beta" in ours:
        trainer.ref_model.load_state_dict(transformers.AutoModelForCausalLM.from_pretrained(other).state_dict())
    answers = {tuple(ids): iter(group) for ids, group in sampled}
    monkeypatch.setattr(
        trainer,
        "_generate_single_turn",
        lambda prompts, *_, **__: ([next(answers[tuple(ids)]).ids for ids in prompts], None, None),
    )
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    loss = trainer.compute_loss(
        trainer.model, trainer._generate_and_score_completions([row for row in ROWS for _ in range(3)])
    )
    loss.backward()

    assert run.column("train_loss_batch") == pytest.approx([loss.item()], abs=1e-5) and abs(loss.item()) > 1e-3
    found = {name.removeprefix("model."): 10 * moment for name, moment in run.tensors(1, "exp_avg").items()}
    torch.testing.assert_close(
        found, {name: weight.grad for name, weight in trainer.model.named_parameters()}, atol=1e-5, rtol=1e-3
    )
    logged = trainer._metrics["train"]
    assert run.column("reward") == pytest.approx(logged["reward"])
    assert run.column("reward_sometimes") == pytest.approx(logged["rewards/sometimes/mean"])
    assert run.column("answer_length") == pytest.approx(logged["completions/mean_length"])
    if not ours.get("mask_truncated_completions"):
        assert run.column("entropy") == pytest.approx(logged["entropy"], rel=1e-4)


@pytest.mark.slow
def test_it_learns_and_reports(grpo, reward, command):
    settings = {"reward": [reward("ends_in_a")], "num_generations": 8, "max_completion_length": 2, "lr": 0.02}
    run = grpo.train(max_steps=30, num_checkpoints_to_keep=1, **settings)
    rewards = run.column("reward")
    assert sum(rewards[:3]) / 3 < 0.4 and sum(rewards[-3:]) / 3 > 0.8
    assert run.column("step", "training_samples") == [10, 20, 30] and run.summary["sampling_time"] > 0
    command("report", run.path)
    page = (run.path / "report.html").read_text()
    for title in ("Reward ends in a", "Share of groups with equal", "Tokens per answer", "Entropy", "Episodes of"):
        assert title in page
    flags = ["--test-path", grpo.common["train_path"], "--reward", reward("ends_in_a"), "--output", run.path / "a.html"]
    assert json.loads(command("compare", run.path, *flags, "--json"))[str(run.path)]["reward"] == 1


def test_a_reward_gets_what_trl_would_give_it(grpo, reward, sampled, tmp_path, monkeypatch):
    monkeypatch.setenv("SEEN", str(tmp_path / "seen"))
    rows = [{"prompt": said("user", "a cat"), "Level": 2, "note": {"a": [1]}}, {"prompt": "the dog", "Level": 1}]
    grpo.train(train_path=grpo.file("two.jsonl", rows), reward=[reward("noting")], max_steps=1)
    chat, text = map(json.loads, (tmp_path / "seen").read_text().splitlines())
    ids = [group[0].ids for _, group in sampled]
    assert [chat[0], *chat[2:]] == [said("user", "a cat"), ids[0], 2, 0, {"a": [1]}]
    assert [text[0], *text[2:]] == ["the dog", ids[1], 1, 0, None]
    assert chat[1][0]["role"] == "assistant" and tiny.tokenizer().decode(ids[1], skip_special_tokens=True).startswith(
        text[1]
    )


def test_async_rewards_the_generation_config_and_small_batches_change_nothing(grpo, reward, tmp_path):
    plain = grpo.train("plain", reward=[reward("length")], max_steps=2, lora_config=LORA, no_fast_path=True)
    folder = tiny.save(tmp_path / "strict", eos_token_id=list(range(4, 68)))
    config = json.loads((tmp_path / "strict" / "generation_config.json").read_text())
    (tmp_path / "strict" / "generation_config.json").write_text(json.dumps(config | {"do_sample": True, "top_k": 2}))
    run = grpo.train(model_name=folder, reward=[reward("waiting")], max_steps=2, lora_config=LORA, token_budget=2)
    assert_same_run(run, plain)
    assert run.column("reward_waiting") == plain.column("reward_length")


def test_running_out_of_memory_samples_nothing_again(grpo, reward, sampled, monkeypatch):
    plain = grpo.train("plain", reward=[reward("length")], max_steps=1)
    forward = Grpo.forward

    def tight(self, batch):
        if len(batch["advantages"]) > 4:
            raise torch.OutOfMemoryError("out of memory")
        return forward(self, batch)

    monkeypatch.setattr(Grpo, "forward", tight)
    assert_same_run(grpo.train(reward=[reward("length")], max_steps=1), plain)
    assert len(sampled) == 2 * len(ROWS)


def test_flat_groups_are_not_run_and_get_a_warning(grpo, monkeypatch, capsys):
    forward, sizes = Grpo.forward, []
    monkeypatch.setattr(
        Grpo, "forward", lambda self, batch: sizes.append(len(batch["advantages"])) or forward(self, batch)
    )
    run = grpo.train(reward=["pattern:never, ever"], max_steps=2)
    assert run.column("flat_groups") == [1, 1] and run.column("grad_norm") == [0, 0] and sizes == [1, 1]  # a dummy
    assert capsys.readouterr().err.count("In 100% of recent groups") == 1
    grpo.train("with kl", reward=["pattern:never, ever"], max_steps=1, kl_beta=0.1)
    assert sizes[2:] == [12]


@pytest.mark.parametrize(
    ("name", "message"), [("raises", "ZeroDivisionError"), ("nan", "returns nan"), ("count", "1 values for 3 answers")]
)
def test_a_faulty_reward_is_named_with_its_row_and_the_checkpoint_stays(grpo, reward, name, message):
    path = grpo.file("rows.jsonl", [ROWS[0], {"prompt": "bad"}])
    with pytest.raises(TrainingError, match=f"reward {name}, on the answers to .*rows.jsonl:2, .*{message}"):
        grpo.train(train_path=path, reward=[reward(name)], max_steps=3)
    assert grpo["run"].checkpoints == [1] and grpo["run"].summary["status"] == "failed"


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["ddp", "fsdp"])
def test_a_faulty_reward_on_one_rank_ends_all(grpo, reward, backend):
    from tests.runs import PYTHON, command

    settings = {"train_path": grpo.file("rows.jsonl", [ROWS[0], {"prompt": "bad"}]), "reward": [reward("raises")]}
    flags = grpo.flags(max_steps=3, num_devices=2, **settings, **BACKENDS[backend])
    assert "rows.jsonl:2, fails with ZeroDivisionError" in command(PYTHON, "-m", "trainloop.finetune", *flags, status=1)
    assert grpo["run"].checkpoints == [1]


@pytest.mark.slow
@pytest.mark.parametrize("backend", MAIN_BACKENDS)
def test_ranks_with_one_prompt_or_none_sample_what_one_process_does_across_a_resume(grpo, two_ranks, backend):
    grpo.common |= {
        "train_path": grpo.file("three.jsonl", [row | {"prompt": said("user", row["prompt"])} for row in ROWS[1:]])
    }
    grpo.common |= {"global_batch_size": 2, "max_steps": 4, "lora_config": LORA}
    with injected("stop", [1]):
        grpo.train()
    run, alone = two_ranks.train(grpo, "run", resume=True, token_budget=2, **BACKENDS[backend]), grpo.baseline()
    assert_same_run(run, alone)
    for name in ("reward", "answer_length", "flat_groups", "entropy"):
        assert run.column(name) == pytest.approx(alone.column(name), rel=1e-4)


def tried(grpo, command, rows, status=0, **settings):
    """What `check` says of these rows."""
    return command("check", *grpo.flags(train_path=grpo.file("tried.jsonl", rows), **settings), status=status)


def test_references_are_read_whole_and_any_of_a_list_is_right(grpo, command):
    def value(reward, text, reference):
        _, extra, _ = read_row({"prompt": "a", "answer": reference}, DataSettings(train_path=[]), True, False, False)
        return built_in_score(reward, text, extra)

    assert (value("number", "0.00001", 1e-05), value("number", "5", 1e-05), value("number", "1/2", "3/2")) == (1, 0, 0)
    assert (value("exact_match", "b", ["a", "b"]), value("number", "2.0", ["x", 2]), value("json", "1", [1])) == (
        1,
        1,
        0,
    )
    assert (value("number", "<think>19", "19"), value("exact_match", "caf\u00e9", "cafe\u0301")) == (0, 1)
    assert value("number", "2", r"5\sqrt{2}") is None
    error = tried(grpo, command, [{"prompt": "a", "answer": {"value": 3}}], status=2, reward=["number"])
    assert "tried.jsonl:1" in error and "column.key" in error


@pytest.mark.slow
def test_a_function_in_verls_form_gets_a_nested_reference(grpo, command, reward):
    row = {"prompt": "a", "data_source": "s", "Reward Model": {"ground_truth": "13"}, "extra_info": {"index": 2}}
    for field in (None, "reward_model.ground_truth"):
        output = tried(grpo, command, [row], reward=[reward("compute_score"), "number"], completion_field=field)
        assert "'13': compute_score 12.0, number 1.0" in output and "'': compute_score 2.0" in output


def test_a_function_for_messages_names_the_flag_and_what_it_logs_is_kept(grpo, reward):
    with pytest.raises(TrainingError, match="--reward-format messages"):
        grpo.train(reward=[reward("of_messages")], max_steps=1)
    (step,) = grpo.train("told", reward=[reward("of_messages")], reward_format="messages", max_steps=1).events("step")
    assert (step["answers"], step["logged_step"], step["step"]) == (3, 0.5, 1)


def test_a_pattern_has_a_time_limit(grpo, command, monkeypatch):
    monkeypatch.setattr("trainloop.tasks.grpo.rewards.SECONDS_FOR_A_PATTERN", 0.05)
    rows = [{"prompt": "a", "answer": "a" * 80 + "!"}]
    assert "pattern:^(a|aa)+$ takes over" in tried(grpo, command, rows, status=1, reward=["pattern:^(a|aa)+$"])


def test_rewards_get_the_tag_that_the_prompt_opened_and_added_tokens():
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["<ans>"], special_tokens=True)

    def text(prompt, answer):
        return as_said(SimpleNamespace(tokenizer=tokenizer), tokenizer.encode(prompt), tokenizer.encode(answer))

    assert text("assistant\n<think>\n", "a</think><|im_start|><ans>1</s>") == "<think>\na</think><ans>1"
    assert text("<think></think>\n", "a") == text("Use <think> tags.", "a") == "a"


def test_check_tries_the_built_in_rewards(grpo, command):
    path = grpo.file("sums.jsonl", [{"question": "2+2?", "answer": 4}, {"question": "3+3?", "answer": "So #### 6"}])
    rewards = ["number", "exact_match", "json_valid", r"pattern:^\d$", "pattern:know"]
    output = command("check", *grpo.flags(train_path=path, prompt_field="question", reward=rewards))
    assert "2+2?" in output and "'4': number 1.0, exact_match 1.0, json_valid 1.0, pattern 1.0, pattern_2 0.0" in output
    assert "'I do not know.': number 0.0, exact_match 0.0, json_valid 0.0, pattern 0.0, pattern_2 1.0" in output


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"reward": None}, "needs a --reward"),
        ({"reward": ["numbr"]}, "Did you mean number"),
        ({"reward": ["pattern:("]}, "no regular expression"),
        ({"reward": ["number"]}, "rows.jsonl:1: the reward needs the right answer"),
        ({"reward_weights": [1, math.inf]}, "one finite number for each of the 1"),
        ({"num_generations": 1}, "at least 2"),
    ],
)
def test_mistakes_are_refused(grpo, settings, message):
    with pytest.raises(UsageError, match=message):
        grpo.train(**settings)


def test_a_resume_notices_another_reward(grpo, reward):
    grpo.train(reward=[reward("length")], max_steps=1)
    with pytest.raises(UsageError, match="list of rewards changed"):
        grpo.train(reward=[reward("ends_in_a")], max_steps=2, resume=True)
