"""trainloop compare."""

import json
import re

import numpy as np
import pytest
from scipy import stats

from tests import reference, tiny
from tests.released import interface
from tests.runs import LORA, PYTHON, first_are_quick, mostly_slow
from tests.runs import command as in_a_process
from tests.tasks.rows import TASKS, set_up
from trainloop import cli
from trainloop.evaluation.bootstrap import Interval, paired_interval
from trainloop.grading.row_metrics import CountTable, RowMetric
from trainloop.tasks.classification.objectives import Number, OneClass

PAIRS = [{"q": f"the {word}", "a": f" {tiny.WORDS[index + 9]}"} for index, word in enumerate(tiny.WORDS[:8])]
COLUMNS = {"prompt_field": "q", "completion_field": "a"}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def taught(runs):
    settings = {"lr": 0.02, "max_steps": 60, "global_batch_size": 8, "test_path": None, "num_checkpoints_to_keep": 1}
    return runs.baseline(train_path=runs.file("pairs.jsonl", PAIRS), **COLUMNS, **settings)


def verdicts(table, metric):
    lines = table[table.index(f"\n{metric} ") + 1 :].splitlines()
    return [re.split(r"  +", line)[-1] for line in lines[1:] if line.startswith(" ")]


def test_the_interval_is_scipys_and_uses_the_pairing():
    generator = np.random.default_rng(1)
    before = generator.normal(size=200)
    after = before + generator.normal(0.05, 0.1, size=200)
    tables = [CountTable((score, 1) for score in scores) for scores in (before, after)]
    found = paired_interval(RowMetric("mean", None), *tables, inputs=range(200), differs=np.ones(200, dtype=bool))
    assert (found.low, found.high) == pytest.approx(stats.ttest_rel(after, before).confidence_interval(), abs=0.002)
    assert found.is_beyond_noise and found.low > 0 > stats.ttest_ind(after, before).confidence_interval().low

    copies = [CountTable((score, 1) for score in scores.repeat(9)) for scores in (before, after)]
    again = paired_interval(RowMetric("mean", None), *copies, np.arange(200).repeat(9), np.ones(1800, dtype=bool))
    assert (again.low, again.high) == pytest.approx((found.low, found.high))


def test_it_scores_the_base_and_each_run_on_the_same_rows(runs, taught, command, tmp_path):
    path = runs.file("pairs.jsonl", PAIRS)
    idle = runs.train(train_path=path, test_path=path, lora_config=LORA, lr=1e-9, max_steps=1, **COLUMNS)
    flags = ["compare", taught.path, idle.path, "--test-path", path, "--max-new-tokens", 4, "--keep-seen-test-rows"]
    found = json.loads(command(*flags, "--json"))
    assert list(found) == ["base", str(taught.path), str(idle.path)]
    plain = runs.file("plain.jsonl", [{"prompt": row["q"], "completion": row["a"]} for row in PAIRS])
    for name, folder in {"base": runs.common["model_name"], str(taught.path): taught.model}.items():
        assert np.log(found[name]["perplexity"]) == pytest.approx(reference.eval_loss(folder, plain), abs=1e-4)
    assert [values["exact_match"] for values in found.values()] == [0, 1, 0]

    table = command(*flags)
    assert verdicts(table, "exact_match")[:2] == verdicts(table, "perplexity")[:2] == ["better", "too few rows"]
    assert verdicts(command(*flags, "--max-test-rows", 5), "exact_match")[0] == "too few rows"  # a coin could do that


def test_the_page_puts_worse_rows_first_and_keeps_text_as_text(runs, taught, command, tmp_path):
    start = ["--prompt", PAIRS[5]["q"], "--format", "text", "--max-new-tokens", 3]
    base_answer = command("generate", runs.common["model_name"], *start).removesuffix("\n")
    hostile = {"q": "<script>alert(1)</script>", "a": "{{ 7 * 7 }}<img src=x>"}
    path = runs.file("rows.jsonl", [hostile, *PAIRS[:2], PAIRS[5] | {"a": base_answer}])
    command(
        "compare",
        taught.path,
        "--test-path",
        path,
        "--max-new-tokens",
        3,
        "--metrics",
        "exact_match",
        "--keep-seen-test-rows",
    )
    page = (tmp_path / "compare.html").read_text()
    assert re.findall(r">rows.jsonl:(\d)", page) == ["4", "2", "3", "1"]
    assert re.findall(r"<b>(\w+) by exact_match", page) == ["worse", "better", "better"]
    assert "<script" not in page and "<img" not in page and "{{ 7 * 7 }}&lt;img src=x&gt;" in page


def test_general_text_shows_what_was_forgotten(runs, taught, command, tmp_path):
    (tmp_path / "general.txt").write_text("".join(f"Hello world {row['completion']}\n" for row in tiny.rows(9)))
    flags = [
        "compare",
        taught.path,
        "--test-path",
        runs.file("pairs.jsonl", PAIRS),
        "general.txt",
        "--max-new-tokens",
        3,
    ]
    table = command(*flags)
    assert "general, 9 rows" in table and f"{taught.path} has forgotten some" in table
    assert "The rows whose loss rose most" in (tmp_path / "compare.html").read_text()
    found = json.loads(command(*flags, "--json"))[str(taught.path)]
    assert found["pairs/exact_match"] == 1 and "general/exact_match" not in found and found["general/perplexity"] > 300


def test_losses_on_other_tokens_are_not_compared(runs, command, tmp_path):
    (tmp_path / "tokens.json").write_text('{"tokens": ["<A>"]}')
    path = runs.file("rows.jsonl", [row | {"completion": "<A>" + row["completion"]} for row in tiny.rows(12)])
    run = runs.train(train_path=path, test_path=None, test_size=0.5, special_token_path="tokens.json", lora_config=LORA)
    table = command("compare", run.path, "--max-new-tokens", 2)
    assert "held_out, 6 rows" in table and verdicts(table, "perplexity")[0].startswith("not comparable")


@pytest.mark.slow
@pytest.mark.parametrize("task", sorted(TASKS.keys() - {"grpo"}))
def test_every_task_can_be_compared(runs, command, task):
    run = set_up(runs, task).baseline(max_steps=2)
    found = json.loads(command("compare", run.path, "--json", "--max-new-tokens", 2))
    evaluated = json.loads(command("evaluate", run.path, "--max-new-tokens", 2))
    name = "mrr" if task == "link-prediction" else "eval_loss"
    assert found[str(run.path)][name] == pytest.approx(evaluated[name]) and name in found["base"]


@pytest.mark.slow
@pytest.mark.no_shortcuts
def test_two_processes_compare_as_one_does(runs, taught, command, tmp_path):
    flags = ["compare", taught.path, "--test-path", runs.file("pairs.jsonl", PAIRS[:7]), "--max-new-tokens", 3]
    output = in_a_process(PYTHON, "-m", "trainloop", *flags, "-nd", 2, cwd=tmp_path)
    assert output.count("Verdict") == 1 and command(*flags) in output


def test_training_rows_and_a_remnant_get_no_verdict(runs, taught, command):
    flags = ["compare", taught.path, "--max-new-tokens", 3, "--test-path"]
    table = command(*flags, runs.file("seen.jsonl", PAIRS))
    assert "8 of the scored rows are training rows" in table and "better" not in table
    assert verdicts(table, "exact_match")[0] == "no verdict, as these are training rows"

    new = [row | {"q": f"a {row['q']}"} for row in PAIRS[:7]]
    table = command(*flags, runs.file("mixed.jsonl", [*PAIRS, *new, {"q": " cat" * 999, "a": " no"}]))
    assert "mixed, 7 rows" in table and re.search(
        "9 of 16 rows are left out: 1 because.*ctx-len.*; 8 also occur", table
    )
    assert verdicts(table, "exact_match")[0] == "no verdict, as most rows are left out"


def test_the_base_model_gets_the_runs_template_and_so_its_tools(runs, command, tmp_path):
    (tmp_path / "tools.jinja").write_text(
        "{{ tools | tojson if tools }}{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}"
        "{{ m.tool_calls | tojson if m.tool_calls }}<|im_end|>{% endfor %}"
        "{{ '<|im_start|>assistant: ' if add_generation_prompt }}"
    )
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "look", "arguments": {}}}]}
    tools = [{"type": "function", "function": {"name": "look"}}]
    rows = [{"messages": [{"role": "user", "content": f"cat {n}"}, call], "tools": tools} for n in range(24)]
    settings = {"test_path": None, "test_size": 0.5, "chat_template": "tools.jinja", "lr": 0.02, "num_epochs": 3}
    run = runs.train(train_path=runs.file("calls.jsonl", rows), **settings)
    table = command("compare", run.path, "--max-new-tokens", 2)
    assert "held_out, 12 rows" in table and verdicts(table, "perplexity")[0] == "better"


@pytest.mark.slow
def test_a_run_as_the_baseline_and_rows_that_either_has_seen(runs, taught, command):
    others = [row | {"q": f"a {row['q']}"} for row in PAIRS]
    settings = {"lr": 1e-9, "max_steps": 1, "test_path": None, **COLUMNS}
    idle = runs.train(train_path=runs.file("others.jsonl", others[:2]), **settings)
    flags = ["compare", idle.path, "--baseline", taught.path, "--max-new-tokens", 3]
    flags += ["--test-path", runs.file("both.jsonl", [PAIRS[0], *others])]
    table = command(*flags)
    assert "both, 6 rows" in table and re.search(f"perplexity +{re.escape(str(taught.path))} ", table)
    alone = command("evaluate", taught.path, "--test-path", runs.file("rest.jsonl", others[2:]))
    assert json.loads(command(*flags, "--json"))["base"]["eval_loss"] == pytest.approx(json.loads(alone)["eval_loss"])


def test_a_classifier_that_learned_only_the_shares_is_no_better_than_the_majority(runs, command):
    set_up(runs, "classification")
    labels = np.random.default_rng(0).permutation(["blue"] * 20 + ["red"] * 80)
    rows = [{"text": f"cat {index}", "label": label} for index, label in enumerate(labels)]
    run = runs.train(train_path=runs.file("a.jsonl", rows), test_path=None, test_size=0.5, lr=0.01, max_steps=6)
    table = command("compare", run.path)
    assert re.search(r"accuracy +majority +0.8\n", table) and "better" not in table
    reversed_rows = [{"text": f"dog {index}", "label": "blue"} for index in range(20)]
    table = command("compare", run.path, "--test-path", runs.file("blue.jsonl", reversed_rows))
    assert verdicts(table, "eval_loss")[0] == "worse"
    base = json.loads(command("compare", run.path, "--json"))["base"]
    assert base["eval_loss"] == pytest.approx(stats.entropy([0.8, 0.2]))


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "metric"), [({}, "macro_f1"), ({"regression": True}, "mae")])
def test_a_blind_answer_that_beats_the_usual_baseline_is_within_chance(runs, command, monkeypatch, settings, metric):
    """Random labels have a higher macro F1 than the majority's, and the median a lower error than the mean."""
    set_up(runs, "classification", **settings)
    labels = [0, 0, 0, 0, 9] if settings else [0, 1, 2, 3]
    rows = [{"text": f"cat {index}", "label": labels[index % len(labels)]} for index in range(400)]
    run = runs.train(train_path=runs.file("a.jsonl", rows), test_path=None, test_size=0.9, max_steps=1)
    generator = np.random.default_rng(0)
    monkeypatch.setattr(OneClass, "decide", lambda self, logits: {"label": str(generator.integers(4))})
    monkeypatch.setattr(Number, "decide", lambda self, logits: {"label": 0.0})
    table = command("compare", run.path)
    assert verdicts(table, metric)[0] == "within chance"
    assert not settings or re.search(r"pearson +mean +0\n", table)


@pytest.mark.parametrize(
    ("task", "metric", "baseline"),
    first_are_quick(
        1,
        [
            ("reward", "pair_accuracy", "chance +0.5\n"),
            ("dpo", "pair_accuracy", "base +0.5\n"),
            ("grouped-preference", "pair_accuracy", "base "),
            ("distill", "kl", "base "),
            ("link-prediction", "mrr", "base "),
        ],
    ),
)
def test_each_tasks_own_metric_has_an_interval(runs, command, task, metric, baseline):
    run = set_up(runs, task).baseline(max_steps=2)
    table = command("compare", run.path, "--max-new-tokens", 2, "--keep-seen-test-rows")
    value = json.loads(command("evaluate", run.path, "--max-new-tokens", 2, "--keep-seen-test-rows"))[metric]
    assert re.search(rf"\n{metric} +{baseline}.*\n? +\S+ +{value:.4g} +\S+ +\S+ to \S+ ", table)


@pytest.mark.slow
def test_runs_are_scored_with_the_baselines_beta(runs, command):
    weak, strong = (set_up(runs, "dpo", kl_beta=beta).baseline().path for beta in (0.1, 0.5))
    flags = ["compare", strong, "--baseline", weak, "--json"]
    loss = json.loads(command(*flags))[str(strong)]["eval_loss"]
    assert loss == json.loads(command(*flags, "--kl-beta", 0.1))[str(strong)]["eval_loss"]
    assert loss != json.loads(command(*flags, "--kl-beta", 0.5))[str(strong)]["eval_loss"]


def test_the_baseline_is_the_model_as_the_run_started(runs, taught, command):
    rows = runs.file("new.jsonl", [row | {"q": f"a {row['q']}"} for row in PAIRS])
    settings = {"model_name": str(taught.model), "train_path": runs.file("one.jsonl", PAIRS[:1]), **COLUMNS}
    run = runs.train(test_path=rows, lr=1e-12, **settings)
    models = {"start": taught.path, "bare": runs.common["model_name"]}
    flags = ["--test-path", rows, "--prompt-field", "q", "--completion-field", "a", "--mx", "no"]
    losses = {name: json.loads(command("evaluate", model, *flags))["eval_loss"] for name, model in models.items()}

    def compared(*words):
        found = json.loads(command("compare", *words, "--json", "--max-new-tokens", 1))
        return {name: values["eval_loss"] for name, values in found.items()}

    assert compared(run.path)["base"] == pytest.approx(losses["start"])
    assert compared(run.path, "--baseline", "base")["base"] == pytest.approx(losses["bare"])
    both = compared(taught.path, run.path)
    assert (both["base"], both[f"start of {run.path}"]) == pytest.approx((losses["bare"], losses["start"]))


def test_each_run_is_set_against_its_start_under_its_own_prompts(runs, command):
    plain = runs.train("plain", lr=1e-12, max_steps=1)
    prompted = runs.train("prompted", lr=1e-12, max_steps=1, prompt_template="Hello {prompt}")
    found = json.loads(command("compare", plain.path, prompted.path, "--json", "--max-new-tokens", 1))
    base, first, start, second = (values["eval_loss"] for values in found.values())
    assert (first, second) == pytest.approx((base, start)) and base != pytest.approx(start)


@pytest.mark.parametrize("task", mostly_slow(["grpo", "kto", "dpo", "grouped-preference"], "grpo"))
def test_models_that_generate_are_compared_whatever_trained_them(runs, command, task):
    sft = runs.train("sft", lora_config=LORA, lr=0.02)
    command("merge", sft.path, "--output-dir", "merged")
    texts = runs.file("texts.jsonl", [{"text": row["completion"]} for row in tiny.rows(9, seed=5)])
    set_up(runs, task, model_name="merged", lora_config=LORA, lr=1e-12, max_steps=1)
    if task == "grpo":
        rows = [{"prompt": f"a {row['q']}", "answer": row["a"]} for row in PAIRS]
        runs.common |= {"reward": ["pattern:a"], "test_path": runs.file("test.jsonl", rows)}
    run = runs.train()
    flags = ["--baseline", sft.path, "--json", "--test-path", runs.common["test_path"], texts]
    base, found = json.loads(command("compare", run.path, *flags)).values()
    assert {f"test/{run.summary['headline']}", "test/f1", "texts/perplexity"} <= base.keys()
    assert found["texts/perplexity"] == pytest.approx(
        json.loads(command("evaluate", sft.path, "--test-path", texts))["perplexity"]
    )
    unchanged = [name for name in base if "accuracy" not in name]  # rounding decides a tie
    assert [found[name] for name in unchanged] == pytest.approx([base[name] for name in unchanged], abs=1e-4, rel=1e-4)


def test_sets_that_the_run_scored_apart_stay_apart(runs, command):
    paths = [runs.file(f"{word}.jsonl", [{"text": f"{word} {n}"} for n in range(20)]) for word in ("cat", "dog")]
    run = runs.train(train_path=paths, test_path=None, test_size=0.5, max_test_rows=7, max_steps=1)
    found = json.loads(command("compare", run.path, "--json"))[str(run.path)]
    for name in ("cat/perplexity", "dog/perplexity"):
        assert found[name] == pytest.approx(run.summary[name])


def test_one_document_is_one_input_and_a_run_without_groups_says_so(runs, command):
    run = runs.train(lr=0.02)
    path = runs.file("chunks.jsonl", [row | {"doc": 1} for row in tiny.rows(20, seed=5)])
    table = command("compare", run.path, "--test-path", path, "--group-by", "doc", "--max-new-tokens", 1)
    assert (
        verdicts(table, "perplexity")[0] == "too few rows" and f"The values of doc in {run.path} are unknown" in table
    )


def test_a_slice_that_got_worse_is_named_beside_the_verdict(runs, command):
    def rows(kind, answer, numbers):
        return [{"prompt": f"{kind} {number}", "completion": answer, "kind": kind} for number in numbers]

    tests = rows("cat", " yes", range(30)) + rows("dog", " no", range(10)) + rows("tree", " yes", range(3))
    train = runs.file("train.jsonl", rows("cat", " yes", range(100, 108)))
    run = runs.train(train_path=train, test_path=runs.file("test.jsonl", tests), lr=0.02, max_steps=40)
    flags = ["compare", run.path, "--max-new-tokens", 1, "--slice-by"]
    found = verdicts(command(*flags, "kind"), "perplexity")
    assert found == ["better; worse on kind=dog", "better", "worse", "too few rows"]
    dogs = json.loads(command("evaluate", run.path, "--where", "kind=dog"))["perplexity"]
    assert json.loads(command(*flags, "kind", "--json"))[str(run.path)]["kind=dog/perplexity"] == pytest.approx(dogs)
    assert "which no test row has" in command(*flags, "knid", status=2)


def test_noise_is_rarely_called_a_difference_in_any_of_many_small_slices():
    generator, slices, size, alarms = np.random.default_rng(0), 10, 10, {"plain": 0, "widened": 0}
    for _ in range(300):
        found = {"plain": [], "widened": []}
        for gains in generator.normal(size=(slices, size)):
            interval = Interval.of(generator.choice(gains, (500, size)).mean(1), size)
            found["plain"].append(interval.is_beyond_noise)
            found["widened"].append(interval.among_slices(slices, gains.mean(), size, size).is_beyond_noise)
        alarms = {name: count + any(found[name]) for name, count in alarms.items()}
    assert alarms["plain"] > 150 and 5 < alarms["widened"] < 30  # of 300, where 15 are due


@pytest.mark.parametrize("name", ["evaluate", "compare"])
def test_flags_for_training_are_refused(command, name):
    assert "--lr only matters in training" in command(name, "run", "--lr", 1, status=2)
    flags = interface.flags_of(lambda words: cli.main([name, *words]))
    assert {"--test-path", "--kl-beta", "--max-length"} <= flags.keys()
    assert not {"--output-dir", "--learning-rate", "--num-generations", "--gradient-checkpointing"} & flags.keys()


def test_a_mistyped_run_is_named_as_missing(runs, command):
    assert "no folder mistyped" in command("compare", "mistyped", "--test-path", runs.common["test_path"], status=2)
