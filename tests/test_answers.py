"""--metrics, --best-metric and the held-out rows."""

import json
from fractions import Fraction

import pytest
import sacrebleu
import torch
from rouge_score.rouge_scorer import RougeScorer

from tests import reference, tiny
from tests.data.test_chats import chat
from tests.faults import injected
from tests.runs import BACKENDS, LORA, MAIN_BACKENDS, mostly_slow
from trainloop import UsageError
from trainloop.grading.mathematics import equal_in_math, final_number
from trainloop.grading.metrics import exact_match, f1, json_equal, json_valid, number, rouge_l
from trainloop.grading.questions import final_answer

FACTS = [
    {"prompt": "the cat", "completion": " sat on the mat"},
    {"prompt": "a dog", "completion": " ran 12"},
    {"prompt": "red", "completion": ' {"a": 1}'},
]
LEARNS_FACTS = {"lr": 0.02, "max_steps": 40, "test_path": None, "num_checkpoints_to_keep": 1}


@pytest.fixture
def taught(runs):
    return runs.baseline(train_path=runs.file("facts.jsonl", FACTS), **LEARNS_FACTS)


@pytest.mark.parametrize(
    ("score", "answer", "expected", "value"),
    [
        (exact_match, " Paris\n", "Paris", 1),
        (exact_match, "paris", "Paris", 0),
        (f1, "The Cat, sat!", "a cat sat down", 0.8),
        (f1, "", "cat", 0),
        (rouge_l, "кот сидел дома", "кот дома", 0.8),
        (f1, "-5", "5", 0),
        (f1, "1.5 mg", "15 mg", 0.5),
        (f1, "It's $1,000, in mid-May.", "its 1000 in midmay", 1),
        (f1, "?", "!", 0),
        (rouge_l, "दिल मिला", "दाल मेला", 0),
        (rouge_l, "\N{THUMBS UP SIGN}", "\N{THUMBS UP SIGN}", 1),
        (rouge_l, "fell to -1.5", "fell to 1.5", 2 / 3),
        (number, "3 boxes, so $1,200.50.", "#### 1200.5", 1),
        (number, "none", "7", 0),
        (number, "7", "none", None),
        (number, "2", r"5\sqrt{2}", None),
        (equal_in_math, r"So it is $\boxed{\sqrt{50}}$.", r"5\sqrt{2}", 1),
        (equal_in_math, "5", r"5\sqrt{2}", 0),
        (equal_in_math, "The answer is 0.375", r"\frac{3}{8}", 1),
        (equal_in_math, "0.00001", "1e-05", 1),
        (equal_in_math, "(4, 3)", "(3, 4)", 0),
        (equal_in_math, "7", "no idea at all", None),
        (json_equal, '{"b": [1.0], "a": null}', '{"a":null,"b":[1]}', 1),
        (json_equal, '{"a": true}', '{"a": 1}', 0),
        (json_equal, "null", "plain text", None),
        (json_valid, '{"a": 2}', '{"a": 1}', 1),
        (json_valid, '{"a": NaN}', "{}", 0),
        (json_valid, "[" * 100_000, "{}", 0),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)[:20]),
)
def test_scores(score, answer, expected, value):
    assert score(answer, expected) == (value if value is None else pytest.approx(value))


NUMBERS = {
    Fraction(3, 2): ["3/2", "1.5", "1,5", "1 1/2", "1½", r"\frac{3}{2}", r"$\dfrac32$", r"1\frac{1}{2}", "15e-1"],
    Fraction(-1, 4): [r"-\frac{1}{4}", r"\frac{-1}{4}", "\N{MINUS SIGN}.25", "\N{EN DASH}0.25", "x = -$0.25."],
    Fraction(1, 1000): ["1e-3", "10^-3", r"1 \times 10^{-3}", "10⁻³", r"\boxed{0.001}, as in step 2"],
    1200000: ["1,200,000", "1 200 000", "1.200.000", "12,00,000", r"1{,}200{,}000", "$1.2 million", "1.200.000,00 €"],
    25: [
        "**25**",
        "25 cm²",
        r"25\text{ m}^2",
        r"25^\circ",
        "5*5 = 25%.",
        "<a>25</a>",
        "a 25-day trip",
        "是25个",
        "25g",
    ],
    0: ["0", "It is 0.0!", "- 0"],
    9007199254740993: ["9007199254740993"],
    "10:30": ["at 10:30 today"],
    "10-4": ["10-4"],
    None: [r"5\sqrt{2}", r"2\pi", "x^2", "x + 2", "2x", "(3, 4)", "18 or 19", "3+4i", "1/0", "9" * 999],
}


@pytest.mark.parametrize("value", NUMBERS, ids=str)
def test_a_final_number_is_read_whole_or_not_at_all(value):
    assert {text: final_number(text) for text in NUMBERS[value]} == dict.fromkeys(NUMBERS[value], value)


def test_the_answer_follows_reasoning_that_has_closed_and_is_composed():
    texts = ["<think>4</think> 5", "<think>It may be 19", "[THINK]4[/THINK]5", "4</think>5", "cafe\u0301"]
    assert list(map(final_answer, texts)) == ["5", "", "5", "5", "caf\u00e9"]


def plain_answers(folder, prompts, limit):
    model, tokenizer = reference.load(folder)
    answers = []
    for prompt in prompts:
        ids = torch.tensor([tokenizer.encode(prompt)])
        new = model.generate(input_ids=ids, max_new_tokens=limit, do_sample=False, eos_token_id=1)[0, ids.shape[1] :]
        answers.append(tokenizer.decode(new).removesuffix("</s>").strip())
    return answers


def test_the_metrics_are_those_of_plain_generation_at_any_batch_size(runs, taught, command):
    rows = [*FACTS, {"prompt": "the cat", "completion": " sat under a mat"}, {"prompt": "a dog", "completion": " 13"}]
    rows += [{"prompt": "red", "completion": " [2]"}, {"prompt": "blue tree", "completion": " no"}]
    flags = ["--test-path", runs.file("test.jsonl", rows), "--max-new-tokens", 12, "--keep-seen-test-rows", "--metrics"]
    flags += ["exact_match", "f1", "rouge_l", "chrf", "json", "number"]
    answers = plain_answers(taught.model, [row["prompt"] for row in rows], 12)
    wanted = [row["completion"].strip() for row in rows]
    rouge = [RougeScorer(["rougeL"]).score(*pair)["rougeL"].fmeasure for pair in zip(wanted, answers, strict=True)]
    for size in (1, 64):
        found = json.loads(command("evaluate", taught.path, *flags, "--eval-batch-size-per-device", size))
        assert found["exact_match"] == pytest.approx(3 / 7) and 3 / 7 < found["f1"] < 1
        assert (found["json"], found["json_valid"], found["number"]) == pytest.approx((1 / 3, 2 / 3, 2 / 4))
        assert found["chrf"] == pytest.approx(sacrebleu.corpus_chrf(answers, [wanted]).score)
        assert found["rouge_l"] == pytest.approx(sum(rouge) / 7)


def test_a_list_of_references_means_any_of_them(runs, taught, command):
    rows = [{"prompt": row["prompt"], "answers": {"text": [" wrong", row["completion"]]}} for row in FACTS]
    flags = [
        "evaluate",
        taught.path,
        "--test-path",
        runs.file("lists.jsonl", rows),
        "--completion-field",
        "answers.text",
    ]
    found = json.loads(command(*flags, "--metrics", "exact_match", "chrf"))
    assert (found["exact_match"], found["chrf"]) == (1, 100)
    assert "lists.jsonl:1: 'answers.text' is a list" in command(*flags, status=2)


def test_a_users_function_gets_the_texts_and_its_faults_name_the_row(runs, taught, command, tmp_path):
    (tmp_path / "mine.py").write_text(
        "def letters(answer, reference, prompt): return None if prompt == 'red' else len(answer)\n"
        "def listed(predictions, references): return sum(map(str.__eq__, predictions, references)) / len(references)\n"
        "def broken(answer, reference): return 1 / ('ran' not in answer)\n"
        "def wordy(answer, reference): return {'score': 1}\n"
    )
    flags = ["evaluate", taught.path, "--test-path", runs.file("facts.jsonl", FACTS), "--metrics"]
    found = json.loads(command(*flags, f"{tmp_path}/mine.py:letters", f"{tmp_path}/mine.py:listed"))
    assert (found["letters"], found["listed"]) == (10, 1)
    for name, message in {
        "broken": "facts.jsonl:2 with the answer 'ran 12', fails with ZeroDivision",
        "wordy": "one finite",
        "x": "no function",
    }.items():
        assert message in command(*flags, f"{tmp_path}/mine.py:{name}", status=2)
    assert "Did you mean rouge_l" in command(*flags, "rougeL", status=2)


def test_references_come_from_the_rows_text(runs, tmp_path, command):
    (tmp_path / "seen.py").write_text(
        "import json\ndef seen(answer, reference, prompt):\n    print(json.dumps([prompt, reference]))\n    return 0\n"
    )
    long_answer = " ".join(["cat"] * 80)
    rows = [chat("a", "b", "c", "<think>hm</think>d"), {"prompt": "no", "completion": long_answer}, {"text": "a cat"}]
    flags = ["--test-path", runs.file("rows.jsonl", rows), "--ctx-len", 50, "--metrics", f"{tmp_path}/seen.py:seen"]
    lines = command("evaluate", runs.common["model_name"], *flags).splitlines()
    assert list(map(json.loads, lines[:2])) == [["user: a\nassistant: b\nuser: c", "d"], ["no", long_answer]]
    assert lines[2] == "{"


def test_a_metric_with_nothing_to_score_is_refused_before_training(runs):
    with pytest.raises(UsageError, match="--metrics f1 has no test row"):
        runs.train(metrics=["f1"], test_path=runs.file("text.jsonl", [{"text": "a cat"}]))
    with pytest.raises(UsageError, match="--metrics number has no test row"):
        runs.train(metrics=["number"])
    assert not runs["run"].checkpoints


def test_the_best_metric_drives_patience_retention_and_the_export(runs, tmp_path):
    (tmp_path / "scripted.py").write_text(
        "values = iter([5, 2, 4, 3, 1, 1])\n"
        "def errors(answer, reference): return next(values)\n"
        "errors.higher_is_better = False\n"
    )
    settings = {"metrics": [f"{tmp_path}/scripted.py:errors"], "best_metric": "errors", "max_test_rows": 1}
    settings |= {"eval_steps": 1, "save_steps": 1, "patience": 2, "export_best": True, "num_checkpoints_to_keep": 1}
    run = runs.train(max_steps=9, max_new_tokens=2, **settings)
    assert run.column("errors", "eval") == [5, 2, 4, 3] and run.checkpoints == [2, 4]
    assert (run.summary["exported_step"], run.summary["headline"], run.summary["errors"]) == (2, "errors", 2)
    assert str(tmp_path) not in (run.model / "trainloop.json").read_text()


@pytest.mark.slow
def test_the_best_metric_implies_its_metric_and_answers_get_room(runs, command):
    path = runs.file("facts.jsonl", FACTS)
    settings = LEARNS_FACTS | {"train_path": path, "test_path": path, "eval_steps": 5, "export_best": True}
    run = runs.train(best_metric="exact_match", **settings)
    first_perfect = next(event["step"] for event in run.events("eval") if event["exact_match"] == 1)
    assert run.summary["exported_step"] == first_perfect < 40
    assert json.loads(command("evaluate", run.path))["exact_match"] == 1  # the run's rows and metrics

    runs.train("long", metrics=["f1"], as_test=True, test_path=runs.file("a.jsonl", tiny.rows(4)[3:]))
    assert "max_new_tokens: 64" not in (runs["long"].path / "config.yaml").read_text()
    with pytest.raises(UsageError, match=r"'perplexty' is the --best-metric.*Did you mean perplexity"):
        runs.train("typo", best_metric="min:perplexty")
    assert not (runs["typo"].path / "metrics.jsonl").exists()  # before any training
    by_set = runs.train(
        "sets",
        test_path=[f"a={path}", runs.common["test_path"]],
        best_metric="a/eval_loss",
        eval_steps=1,
        export_best=True,
    )
    losses = by_set.column("a/eval_loss", "eval")
    assert by_set.summary["exported_step"] == 1 + losses.index(min(losses))


def test_scoring_answers_leaves_the_run_alone_and_may_begin_at_a_resume(runs):
    with injected("SIGTERM", [1]):
        runs.train(lora_config=LORA)
    run = runs.train(lora_config=LORA, resume=True, metrics=["f1"], max_new_tokens=3, eval_steps=1)
    assert run.column("train_loss_batch") == runs.baseline(lora_config=LORA).column("train_loss_batch")
    assert "f1" in run.summary


@pytest.mark.parametrize("backend", mostly_slow(MAIN_BACKENDS, "fsdp"))
def test_two_ranks_score_as_one_does(runs, two_ranks, backend):
    settings = {"metrics": ["chrf", "f1"], "max_new_tokens": 6, "max_steps": 2, "eval_batch_size_per_device": 2}
    run, alone = two_ranks.train(runs, "run", **settings, **BACKENDS[backend]), runs.baseline(**settings)
    assert alone.summary["chrf"] > 0
    for name in ("chrf", "f1", "share_stopped"):
        assert run.summary[name] == pytest.approx(alone.summary[name])


def as_pair(prompt, right):
    return [{"prompt": prompt, "chosen": right, "rejected": " yes"}]


def as_verdicts(prompt, right):
    return [{"prompt": prompt, "completion": text, "label": text == right} for text in (right, " yes")]


def as_groups(prompt, right):
    """The right answer ties for the best. The second group has no best one."""
    tied = {"prompt": prompt, "completions": [" yes", " one", right], "rewards": [0, 1, 1]}
    return [tied, {"prompt": prompt, "completions": [" yes", " one"], "rewards": [0, 0]}]


def as_problems(prompt, right):
    return [{"prompt": prompt, "answer": [" one", right]}, {"prompt": prompt}]


@pytest.mark.parametrize(
    ("task", "rows_of"),
    [
        ("dpo", as_pair),
        ("kto", as_pair),
        ("kto", as_verdicts),
        ("grouped-preference", as_groups),
        ("grpo", as_problems),
    ],
)
def test_each_task_scores_against_its_good_answers(runs, taught, task, rows_of):
    """The model knows the facts by heart, and the last row's good answer is another."""
    facts = [*FACTS, FACTS[0] | {"completion": " no"}]
    path = runs.file("rows.jsonl", [row for fact in facts for row in rows_of(*fact.values())])
    settings = {"task": task, "model_name": str(taught.model), "train_path": path, "test_path": path, "num_samples": 0}
    if task == "grpo":
        settings |= {"reward": ["pattern:a"], "num_generations": 2, "max_completion_length": 16}
    run = runs.train(best_metric="exact_match", lr=1e-12, max_steps=1, **settings)
    assert run.summary["exact_match"] == 3 / 4


def test_in_grpo_metrics_share_the_rewards_answers_and_drop_out_without_references(runs, taught, command, tmp_path):
    settings = {"task": "grpo", "model_name": str(taught.model), "num_generations": 2, "max_completion_length": 16}
    path = runs.file("rows.jsonl", [*FACTS, {"prompt": "a dog", "completion": " ran 13"}])
    settings |= {"train_path": path, "test_path": path, "reward": ["exact_match"], "lr": 1e-12, "max_steps": 1}
    run = runs.train(metrics=["exact_match", "f1"], **settings)
    assert run.summary["exact_match"] == run.summary["reward_exact_match"] == 3 / 4
    assert run.summary["f1"] == pytest.approx(3.5 / 4)

    flags = ["--test-path", runs.file("prompts.jsonl", [{"prompt": "one"}]), "--reward", "pattern:a"]
    found = json.loads(command("compare", run.path, *flags, "--json", "--output", tmp_path / "page.html"))
    assert found["base"].keys() == {"reward", "reward_pattern", "share_stopped", "general_text_loss"}
    assert "f1 has no test row" in command("evaluate", run.path, *flags, "--metrics", "f1", status=2)
    (tmp_path / "mine.py").write_text("def reward(answer, reference): return 0\n")
    assert "Rename" in command("evaluate", run.path, "--metrics", f"{tmp_path}/mine.py:reward", status=2)


@pytest.mark.parametrize("kind", ["one line of JSON", "csv", "split"])
def test_the_held_out_rows_are_saved_and_are_the_default_of_evaluate(runs, command, tmp_path, kind):
    rows, settings = tiny.rows(12), {}
    path = tmp_path / "rows.json"
    path.write_text(json.dumps(rows))
    if kind == "csv":
        path = tmp_path / "rows.csv"
        lines = [f"{row['prompt']} é;{row['completion'].strip()}" for row in rows]
        path.write_text("\n".join(["Question;Answer", *lines]), encoding="cp1252")
        settings = {"encoding": "cp1252", "prompt_field": "Question", "completion_field": "Answer"}
    if kind == "split":
        settings = {"long_rows": "split", "ctx_len": 24}
    run = runs.train(train_path=path, test_path=None, test_size=0.25, max_steps=1, **settings)
    held_out = list(map(json.loads, (run.path / "held_out.jsonl").read_text().splitlines()))
    assert len(held_out) == 3 and (kind == "csv" or all(row in rows for row in held_out))
    path.unlink()
    found = json.loads(command("evaluate", run.path))
    assert (found["eval_tokens"], found["eval_loss"]) == pytest.approx(
        (run.summary["eval_tokens"], run.summary["eval_loss"])
    )


def test_held_out_rows_are_replaced_only_if_they_are_ours_and_unused(runs, command):
    file = runs.train(test_path=None, test_size=0.3, max_steps=1).path / "held_out.jsonl"
    assert runs.train(test_path=file, max_steps=1, overwrite=True) and file.exists()
    assert runs.train(test_path=None, max_steps=1, overwrite=True) and not file.exists()
    assert "has no test rows of its own" in command("evaluate", file.parent, status=2)
    file.write_text("mine")
    with pytest.raises(UsageError, match="trainloop did not write"):
        runs.train(test_path=None, test_size=0.3, overwrite=True)
