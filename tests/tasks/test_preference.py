import json
import math
import shutil
from statistics import pstdev

import datasets
import peft
import pytest
import torch

from tests import reference, tiny
from tests.faults import injected
from tests.runs import BACKENDS, LORA, MAIN_BACKENDS, assert_same_run, first_are_quick, planned
from tests.tasks.rows import groups, pairs, said, set_up
from trainloop import UsageError
from trainloop.checkpoint.format import read_manifest, write_manifest
from trainloop.config.flags import config_from_dict
from trainloop.config.groups import DataSettings
from trainloop.data.text.formats import Completion
from trainloop.models.fast.scoring import Scores
from trainloop.tasks.preference.grouped import advantages, pair_accuracy, token_terms
from trainloop.tasks.preference.rows import read_answers


@pytest.fixture(autouse=True)
def grouped(runs):
    set_up(runs, "grouped-preference")


def prepared(runs, rows=None, **settings):
    files = {"train_path": runs.file("rows.jsonl", rows), "test_path": None} if rows else {}
    return planned(config_from_dict(runs.settings(**files | settings)))


def shown(task, example):
    return "".join(f"[{text}]" if scored else text for text, scored in task.show(example)).split("\n--\n")


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [
        ([1, 0], [0.99980, -0.99980]),
        ([0, 0, 0, 1], [-0.57722] * 3 + [1.73165]),
        ([1, 2, 3], [-1.22459, 0, 1.22459]),
    ],
)
def test_advantages(rewards, expected):
    assert advantages(rewards, pstdev) == pytest.approx(expected, abs=1e-5)
    assert advantages([1, 1], pstdev) == [0, 0] and advantages([0.1] * 3, pstdev) == [0, 0, 0]


def step_loss(runs, rewards, probabilities, beta=0.0):
    """The task's own collate and forward, on a model that gives these probabilities, and a reference that gives 1/4."""
    rows = [{"prompt": "a", "completions": ["b"] * len(each), "rewards": each} for each in rewards]
    task, data = prepared(runs, rows, kl_beta=beta)
    examples, completions = data.train.fetch(range(len(rows))), [each for group in probabilities for each in group]
    for sequence, completion in zip([s for e in examples for s in e.sequences], completions, strict=True):
        sequence.scored = [False] + [True] * len(completion)
    logprobs = torch.tensor([p for completion in completions for p in completion]).log().requires_grad_()
    counts = list(map(len, completions))
    owners = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts))
    task.collate_tokens = lambda _: None
    task.language_model.score = lambda _: Scores(logprobs, logprobs.sum(), owners, counts, None)
    if task.reference:
        task.reference.logprobs = lambda _: torch.full_like(logprobs, math.log(0.25))
    loss = task.forward(task.collate(examples))["loss"] / sum(example.units for example in examples)
    return loss.item(), torch.autograd.grad(loss, logprobs)[0].tolist()


def test_the_hand_checked_losses(runs):
    a, b = ([1, 0], [[0.5], [0.2]]), ([0, 0, 0, 1], [[0.1], [0.2], [0.3], [0.4]])
    loss, gradient = step_loss(runs, [a[0]], [a[1]])
    assert [loss, *gradient] == pytest.approx([-0.14997, -0.24995, 0.09998], abs=1e-5)
    assert step_loss(runs, [a[0]], [[[0.5, 0.3], [0.2]]])[0] == pytest.approx(-0.09998, abs=1e-5)
    assert step_loss(runs, [a[0]], [a[1]], beta=0.1)[0] == pytest.approx(-0.13897, abs=1e-5)
    assert step_loss(runs, [b[0]], [b[1]])[0] == pytest.approx(-0.08658, abs=1e-5)
    assert step_loss(runs, [a[0], b[0]], [a[1], b[1]])[0] == pytest.approx(-0.11828, abs=1e-5)
    _, terms = token_terms(torch.tensor([0.5, 0.2]).log(), torch.zeros(2), torch.tensor([0.25, 0.25]).log(), 0.1)
    assert terms["kl"].tolist() == pytest.approx([0.19315, 0.02686], abs=1e-5)


def test_a_tie_counts_half_whatever_its_slot():
    assert pair_accuracy(torch.tensor([0.3, 0.3, 0.1, 0.9]), torch.tensor([1.0, -1, -1, -1])) == 0.5
    assert pair_accuracy(torch.ones(3), torch.tensor([-1.0, 0, 1])) == 0.5


def plain_logprobs(model, tokenizer, row):
    prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
    for completion in row["completions"]:
        ids = torch.tensor(prompt + tokenizer.encode(completion[0]["content"] + "<|im_end|>"))
        yield model(input_ids=ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[len(prompt) - 1 :, 0]


def plain_loss(model, frozen, tokenizer, rows, beta):
    total = 0
    for row in rows:
        rewards = torch.tensor(row["rewards"], dtype=torch.float64)
        scaled = (rewards - rewards.mean()) / (rewards.std(correction=0) + 1e-4)
        both = plain_logprobs(model, tokenizer, row), plain_logprobs(frozen, tokenizer, row)
        for advantage, lp, lq in zip(scaled.tolist(), *both, strict=True):
            k3 = (lq.detach() - lp).exp() - (lq.detach() - lp) - 1
            total = total + (-advantage * lp.exp() + beta * k3).mean() / len(rewards) / len(rows)
    return total


@pytest.mark.parametrize(
    ("beta", "lora"), first_are_quick(1, [(0, None), (0.5, None), (0.5, LORA), (0.5, LORA | {"bias": "all"})])
)
def test_the_run_equals_a_plain_loop(runs, model_folder, beta, lora):
    folder = model_folder(attention_dropout=0.5, attention_bias=True)  # the task switches dropout off
    settings = {"global_batch_size": 11, "max_steps": 3, "lr_scheduler": "constant", "warmup_steps": 0, "lr": 3e-3}
    run = runs.train(model_name=folder, kl_beta=beta, lora_config=lora, token_budget=45, **settings)
    (model, tokenizer), (frozen, _) = reference.load(folder), reference.load(folder)
    torch.manual_seed(42)
    model = peft.get_peft_model(model, peft.LoraConfig(**lora)).eval() if lora else model
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 3e-3, weight_decay=0)
    for event in run.events("step"):
        loss = plain_loss(model, frozen, tokenizer, groups(11), beta)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        assert (event["train_loss_batch"], event["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=2e-3)
        optimizer.step()
        optimizer.zero_grad()


def test_the_metrics_equal_plain_ones(runs, command):
    found = json.loads(
        command(
            "evaluate",
            runs.common["model_name"],
            "--task",
            "grouped-preference",
            "--num-samples",
            0,
            "--mx",
            "no",
            "--test-path",
            runs.common["test_path"],
        )
    )
    model, tokenizer = reference.load(runs.common["model_name"])
    accuracies, best, probabilities = [], [], []
    for row in groups(9, seed=1):
        scored = list(zip(row["rewards"], plain_logprobs(model, tokenizer, row), strict=True))
        right = [a.exp().mean() > b.exp().mean() for r, a in scored for s, b in scored if r > s]
        accuracies += [float(sum(right)) / len(right)] if right else []
        best += [logprobs for reward, logprobs in scored if reward == max(row["rewards"])]
        probabilities += [logprobs.exp() for _, logprobs in scored]
    expected = [
        sum(accuracies) / len(accuracies),
        -torch.cat(best).mean().item(),
        torch.cat(probabilities).mean().item(),
    ]
    assert [found[name] for name in ("pair_accuracy", "best_nll", "mean_prob")] == pytest.approx(expected, rel=1e-4)


def test_order_a_constant_and_padding_change_nothing(runs):
    rows = [
        row | {"completions": row["completions"][::-1], "rewards": [reward + 5 for reward in row["rewards"][::-1]]}
        for row in groups(11)
    ]
    assert_same_run(runs.train(train_path=runs.file("changed.jsonl", rows), no_fast_path=True), runs.train("plain"))


def test_prompts_run_once_and_flat_groups_not_at_all_but_still_count(runs, capsys):
    settings = {"global_batch_size": 11, "test_path": None, "token_budget": 2000}
    (kept,) = runs.train(**settings).events("step")
    assert "4 of 11 training groups have equal rewards" in capsys.readouterr().err
    (dropped,) = runs.train("dropped", drop_flat_groups=True, **settings).events("step")
    (repeated,) = runs.train("repeated", without=["shared_prefixes"], **settings).events("step")
    assert kept["model_flops"] == dropped["model_flops"] < 0.7 * repeated["model_flops"]
    assert kept["train_loss_batch"] == pytest.approx(dropped["train_loss_batch"] * 7 / 11)


def test_an_update_of_flat_groups_alone_still_steps(runs):
    run = runs.train(global_batch_size=1, test_path=None)
    assert run.column("grad_norm").count(0) == 4 and run.summary["steps"] == 11


def test_only_the_answer_is_scored_and_cuts_keep_the_header_and_add_no_end(runs, model_folder):
    system = "<|im_start|>system\nHello<|im_end|>\n"
    folder = model_folder(chat_template="<s>" + system + tiny.CHATML, adds_bos=True)
    answers = [said("assistant", " yes"), said("assistant", " no" * 9)]
    rows = [{"prompt": said("user", " dog" * 20 + " cat"), "completions": answers, "rewards": [1, 0]}]
    task, data = prepared(runs, rows, model_name=folder)
    opening = f"<s>{system}<|im_start|>user\n{' dog' * 20} cat<|im_end|>\n<|im_start|>assistant\n"
    assert shown(task, data.train.shortest()) == [f"{opening}[ yes<|im_end|>]", f"{opening}[{' no' * 9}<|im_end|>]"]
    ending = " dog cat<|im_end|>\n<|im_start|>assistant\n"
    limit = len(task.tokenizer.encode(ending))
    task, data = prepared(runs, rows, model_name=folder, max_prompt_length=limit, max_completion_length=3)
    assert shown(task, data.train.shortest()) == [f"<s>{ending}[ yes<|im_end|>]", f"<s>{ending}[ no no no]"]
    assert list(data.train.parts[0].statistics.notes.values()) == [1, 1]


@pytest.mark.parametrize("task", ["dpo", "grouped-preference", "reward"])
def test_a_prompt_stays_whole_or_its_row_is_left_out(runs, model_folder, task):
    answers = [" yes" * 200, " no"]
    columns = {"chosen": answers[0], "rejected": answers[1], "completions": answers, "rewards": [1, 0]}
    rows = [{"prompt": " no" + " cat" * length} | columns for length in (599, 699)]
    folder = model_folder(max_position_embeddings=700)
    _, data = prepared(runs, rows, task=task, model_name=folder, num_samples=None)
    (example,) = data.train.fetch(range(len(data.train)))
    assert example.sequences[0].ids == tiny.tokenizer().encode(rows[0]["prompt"] + " yes" * 100)
    assert list(data.train.parts[0].statistics.dropped.values()) == [1]


def test_ratios_shrink_only_training_and_the_held_out_groups_are_fixed(runs):
    paths = [runs.file(f"{name}.jsonl", groups(count, count)) for name, count in [("a", 20), ("b", 10)]]
    settings = {"train_path": paths, "test_path": None, "test_size": 0.2}
    _, whole = prepared(runs, **settings)
    _, data = prepared(runs, train_ratios=[0.3, 1], seed=7, **settings)
    assert data.train.sizes == [4, 8]
    for name, part in zip("ab", data.train.parts, strict=True):
        held_out = set(data.tests[name].parts[0].positions)
        assert held_out == set(whole.tests[name].parts[0].positions) and not held_out & set(part.positions)


def test_samples_unfreezing_and_parameter_statistics(runs, capsys):
    run = runs.train(num_samples=2, max_new_tokens=3, unfreeze=["*.mlp.up_proj"])
    samples = run.events("samples")[-1]["generations"]
    assert len({sample["prompt"] for sample in samples}) == 2 and samples[0]["prompt"].endswith("assistant\n")
    assert (
        "parameter\n          3,072           3,072  100.0%  model.layers.X.mlp.up_proj.weight"
        in capsys.readouterr().err
    )
    with pytest.raises(UsageError, match="matches nothing"):
        runs.train("other", unfreeze=["*.mlp.upproj"])


@pytest.mark.parametrize(("chat", "lora"), [(True, None), (False, LORA)], ids=["chat-full", "text-lora"])
def test_dpo_matches_trl(runs, tmp_path, chat, lora):
    import trl

    rows = pairs(6, chat=chat)
    settings = {
        "global_batch_size": 6,
        "max_steps": 4,
        "lr_scheduler": "constant",
        "warmup_steps": 0,
        "test_path": None,
    }
    run = runs.train(task="dpo", train_path=runs.file("pairs.jsonl", rows), lora_config=lora, **settings)
    model, tokenizer = reference.load(runs.common["model_name"])
    torch.manual_seed(42)
    model = peft.get_peft_model(model, peft.LoraConfig(**lora)) if lora else model
    options = {"per_device_train_batch_size": 6, "max_steps": 4, "learning_rate": 1e-3, "lr_scheduler_type": "constant"}
    options |= {"bf16": False, "use_cpu": True, "logging_steps": 1, "save_strategy": "no", "report_to": "none"}
    trainer = trl.DPOTrainer(
        model,
        args=trl.DPOConfig(str(tmp_path / "trl"), **options),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=tokenizer,
    )
    trainer.train()
    logs = trainer.state.log_history[:4]
    assert logs[-1]["loss"] < 0.68
    for ours, theirs in [("train_loss_batch", "loss"), ("grad_norm", "grad_norm"), ("chosen_reward", "rewards/chosen")]:
        assert run.column(ours) == pytest.approx([entry[theirs] for entry in logs], abs=1e-4, rel=1e-3)


@pytest.mark.parametrize("prompt", ["a cat", said("user", "a cat"), None])
def test_answers_that_repeat_their_prompt_give_the_same_row(runs, prompt):
    answers = {"chosen": said("assistant", "yes"), "rejected": said("assistant", "no")}
    repeating = {name: said("user", "a cat") + answer for name, answer in answers.items()}
    _, data = prepared(runs, [answers | {"prompt": said("user", "a cat")}, repeating | {"prompt": prompt}], task="dpo")
    first, second = data.train.fetch([0, 1])
    assert first.sequences == second.sequences


def test_without_a_prompt_column_the_common_start_is_the_prompt_as_in_trl():
    from trl import extract_prompt

    start, plain = "\n\nHuman: a\n\nAssistant: b\n\nHuman: c\n\nAssistant:", DataSettings(train_path=[])
    for chosen, rejected in [(" yes", " no"), (" It is red", " It isn't"), (" yes", " yes sir"), (" yes", " ")]:
        row = {"chosen": start + chosen, "rejected": start + rejected}
        expected = extract_prompt(row)
        assert read_answers(row, row, plain) == [Completion(expected["prompt"], expected[name]) for name in row]

    row = {"chosen": start + " yes", "rejected": start + " no"}
    chosen, _ = read_answers(row, row, DataSettings(train_path=[], chat=True))
    expected = [("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "yes")]
    assert [(turn.role, turn.text) for turn in chosen.turns] == expected
    assert chosen.scored == [3]

    alike = {"chosen": "It is red", "rejected": "It is blue"}
    for answers, columns in [({"chosen": "yes", "rejected": "no"}, {}), (alike, {"question": "Which colour?"})]:
        with pytest.raises(UsageError, match="--prompt-field"):
            read_answers(answers | columns, answers, plain)


@pytest.fixture
def tuned_adapter(runs, data_files):
    return runs.baseline(task="lm", num_samples=None, lora_config=LORA, lr=0.05, **data_files).model


@pytest.mark.slow
def test_the_reference_includes_the_init_adapter(runs, tuned_adapter, command, tmp_path):
    set_up(runs, "dpo", num_samples=None)
    command("merge", tuned_adapter, "--output-dir", tmp_path / "start")
    run = runs.train(init_adapter=tuned_adapter)
    assert run.column("train_loss_batch")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert_same_run(run, runs.train("named", init_adapter=tuned_adapter, reference_model=tmp_path / "start"))

    assert json.loads(command("evaluate", run.path))["eval_loss"] == pytest.approx(run.summary["eval_loss"], abs=1e-5)
    flags = ["evaluate", run.model.rename(tmp_path / "moved"), "--test-path", runs.common["test_path"]]
    assert "--reference-model" in command(*flags, status=2)
    loss = json.loads(command(*flags, "--reference-model", tuned_adapter))["eval_loss"]
    assert loss == pytest.approx(run.summary["eval_loss"], abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("backend", MAIN_BACKENDS)
@pytest.mark.parametrize("mx", ["no", "bf16"])
def test_that_reference_is_the_same_on_every_backend(runs, tuned_adapter, two_ranks, backend, mx):
    set_up(runs, "dpo", num_samples=None, init_adapter=str(tuned_adapter))
    run = two_ranks.train(runs, "run", mx=mx, **BACKENDS[backend])
    assert run.column("train_loss_batch")[0] == pytest.approx(math.log(2), abs=1e-5 if mx == "no" else 0.02)
    if mx == "no":
        assert_same_run(run, runs.baseline())


@pytest.mark.slow
def test_that_reference_is_quantised_as_the_model_is(runs, tuned_adapter):
    run = set_up(runs, "dpo", num_samples=None).train(init_adapter=tuned_adapter, load_in_4bit=True)
    assert run.column("train_loss_batch")[0] == pytest.approx(math.log(2), abs=1e-4)


def test_a_run_that_began_with_the_bare_base_as_its_reference_keeps_it(runs, tuned_adapter):
    set_up(runs, "dpo", num_samples=None, init_adapter=tuned_adapter)
    bare = {"reference_model": runs.common["model_name"]}
    with injected("stop", [1]):
        folder = runs.train(**bare).path / "checkpoints" / "step-000001"
    manifest = read_manifest(folder)
    manifest["identity"]["reference_model"] = None
    del manifest["settings"]["reference_has_adapter"]
    write_manifest(folder, manifest | {"task": {}})  # as the first release wrote it
    with injected("stop", [2]):
        runs.train(resume=True)
    assert_same_run(runs.train(resume=True), runs.train("unbroken", **bare))


def test_a_merged_model_is_not_evaluated_against_itself(runs, command, tmp_path):
    run = set_up(runs, "dpo", num_samples=None).train(lora_config=LORA, lr=0.02)
    command("merge", run.path, "--output-dir", tmp_path / "merged")
    flags = ["evaluate", tmp_path / "merged", "--test-path", runs.common["test_path"]]
    assert json.loads(command(*flags))["eval_loss"] == pytest.approx(run.summary["eval_loss"], abs=1e-5)
    shutil.rmtree(tmp_path / "merged" / ".cache")  # as in a copy from the hub
    assert "--reference-model" in command(*flags, status=2)
    loss = json.loads(command(*flags, "--reference-model", runs.common["model_name"]))["eval_loss"]
    assert loss == pytest.approx(run.summary["eval_loss"], abs=1e-5) and abs(loss - math.log(2)) > 1e-4
