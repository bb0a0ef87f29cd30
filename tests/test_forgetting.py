"""The loss on general text, before and after a run, and --replay."""

import json
import math

import peft
import pytest
import torch
import transformers

from tests import tiny
from tests.runs import BACKENDS, LORA, MAIN_BACKENDS, assert_same_run, first_are_quick, mostly_slow
from tests.tasks.rows import TASKS, set_up
from trainloop.training import forgetting
from trainloop.training.batches import BatchSource

GENERATIVE = {"translation", "grouped-preference", "dpo", "kto", "grpo", "distill"}


def plain_general_loss(base, export=None, ctx_len=None):
    """With transformers alone. The tiny tokenizer's template is ChatML."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    if export and (export / "adapter_config.json").exists():
        model = peft.PeftModel.from_pretrained(model, export)
    elif export:
        model = transformers.AutoModelForCausalLM.from_pretrained(export)
    losses = []
    for row in map(json.loads, forgetting.ROWS.read_text().splitlines()):
        text, spans = row.get("text"), [(0, len(row.get("text", "")))]
        if text is None:
            text = tokenizer.apply_chat_template(row["messages"], tokenize=False)
            answers = [message["content"] for message in row["messages"][1::2]]
            spans = [(text.index(answer), text.index(answer) + len(answer)) for answer in answers]
        encoded = tokenizer(text, return_offsets_mapping=True)
        ids = torch.tensor(encoded.input_ids[: ctx_len or model.config.max_position_embeddings])
        with torch.no_grad():
            by_token = torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
        for loss, (start, _) in zip(by_token.tolist(), encoded.offset_mapping[1:], strict=False):
            if any(first <= start < stop for first, stop in spans):
                losses.append(loss)
    return sum(losses) / len(losses)


@pytest.mark.no_shortcuts
@pytest.mark.parametrize("settings", [{}, {"lora_config": LORA, "ctx_len": 64, "token_budget": 70}], ids=str)
def test_a_run_scores_general_text_before_and_after_as_transformers_does(runs, settings):
    run, base, ctx_len = runs.train(lr=5e-2, **settings), runs.common["model_name"], settings.get("ctx_len")
    before, after = plain_general_loss(base, None, ctx_len), plain_general_loss(base, run.model, ctx_len)
    assert abs(after - before) > 1e-2
    expected = {"loss_before": before, "loss_after": after, "rise": after - before}
    assert run.summary["general_text"] == pytest.approx(expected, abs=1e-4)


def test_it_changes_nothing_else_and_has_a_switch(runs):
    measured, unmeasured = runs.train(), runs.train("off", measure_forgetting=False)
    assert_same_run(measured, unmeasured, tolerance=0)
    assert measured.summary.keys() - unmeasured.summary.keys() <= {"general_text", "warning"}
    assert "general_text" in measured.summary and "general_text" not in unmeasured.summary
    assert measured.events("eval")[-1].keys() == unmeasured.events("eval")[-1].keys()
    assert "general_text" not in runs.train("smoke", as_test=True).summary


@pytest.mark.parametrize("task", mostly_slow(TASKS, "grpo", "classification"))
def test_every_task_that_trains_a_language_model_measures_it_at_temperature_1(runs, task):
    set_up(runs, task, **({"temperature": 0.5} if task == "grpo" else {}))
    general = runs.train(max_steps=1).summary.get("general_text")
    assert (general is not None) == (task in GENERATIVE)
    if general and task != "translation":  # which adds tokens to the softmax
        assert general["loss_before"] == pytest.approx(plain_general_loss(runs.common["model_name"]), abs=1e-4)


@pytest.mark.no_shortcuts
def test_a_large_rise_is_a_warning_wherever_the_run_is_shown(runs, command, capsys):
    runs.common["train_path"] = runs.file("same.jsonl", [{"text": "cat " * 20}] * 16)
    harmless = runs.train("harmless", lr=1e-7, test_path=None)
    assert "forgotten" not in capsys.readouterr().err and "warning" not in harmless.summary
    run = runs.train(lr=3e-2, num_epochs=3, test_path=None)
    rise = run.summary["general_text"]["rise"]
    assert rise > 0.1 and "--replay" in run.summary["warning"] and run.summary["warning"] in capsys.readouterr().err
    report = (run.path / "report.html").read_text()
    assert f"{rise:+.3f}" in report and "--replay" in report
    assert f"rise: {rise}" in (run.model / "README.md").read_text()

    flags = ["--test-path", runs.common["test_path"], "--output", runs.folder / "page.html", "--max-new-tokens", 2]
    lines = command("compare", harmless.path, run.path, *flags).splitlines()[-2:]
    assert "general text" in lines[0] and "--replay" not in lines[0]
    assert f"{rise:+.3f} from base" in lines[1] and "--replay" in lines[1]
    assert f"{rise:+.3f} from base" in (runs.folder / "page.html").read_text()
    assert "general text" not in command("compare", run.path, *flags, "--measure-forgetting", "false")


def test_the_figure_is_that_of_the_export_and_of_the_first_weights_across_a_resume(runs):
    runs.common["train_path"] = runs.file("same.jsonl", [{"text": "cat " * 20}] * 16)
    settings = {"lr": 5e-2, "max_steps": 12, "eval_steps": 1, "export_best": True, "lr_scheduler": "constant"}
    runs.train(**settings | {"max_steps": 11})
    run, base = runs.train(resume=True, **settings), runs.common["model_name"]
    assert run.summary["exported_step"] < 11
    found = run.summary["general_text"]
    assert found["loss_before"] == pytest.approx(plain_general_loss(base), abs=1e-4)
    assert found["loss_after"] == pytest.approx(plain_general_loss(base, run.model), abs=1e-4)


def test_a_template_that_refuses_ordinary_chats_leaves_the_prose(runs, model_folder):
    picky = "{{ raise_exception('Only for translations.') }}"
    assert runs.train(model_name=model_folder(chat_template=picky)).summary["general_text"]["loss_before"] > 0


@pytest.mark.parametrize("backend", first_are_quick(2, [*MAIN_BACKENDS, "sequence_parallel"]))
def test_every_backend_replays_the_same_rows_and_measures_the_same_loss(runs, two_ranks, backend):
    settings = {"replay": True, "train_path": runs.file("long.jsonl", long_rows()), "lora_config": LORA}
    reference = runs.baseline(**settings)
    run = two_ranks.train(runs, "run", **settings, **BACKENDS.get(backend, {"sequence_parallel": 2}))
    assert_same_run(run, reference)
    assert run.summary["general_text"] == pytest.approx(reference.summary["general_text"], abs=1e-4)


def long_rows():
    return [{"text": f"{number} " + "cat dog " * 50} for number in range(24)]


@pytest.fixture
def updates(monkeypatch):
    found, get = [], BatchSource.get
    monkeypatch.setattr(BatchSource, "get", lambda source, step: found.append(get(source, step)) or found[-1])
    return found


def test_replay_adds_a_twentieth_of_the_tokens_and_drops_no_row(runs, updates):
    runs.common |= {"train_path": runs.file("long.jsonl", long_rows()), "num_epochs": 4}
    plain, run = runs.train("plain"), runs.train(replay=True)
    rows = [[example for example in update.local_examples if example.source != "--replay"] for update in updates]
    assert rows[:24] == rows[24:]
    added = [each for update in updates for each in update.local_examples if each.source == "--replay"]
    assert 48 * len(added) == pytest.approx(0.05 * plain.summary["tokens"], abs=48)
    assert len({tuple(each.sequences[0].ids) for each in added}) == len(added)
    assert run.summary["tokens"] - plain.summary["tokens"] == sum(each.tokens for each in added)
    for update in updates:
        assert update.global_num_targets == sum(each.units for each in update.local_examples)
    openings = [tiny.tokenizer().decode(each.sequences[0].ids) for each in added]
    assert ["Tell me about" in text for text in openings[:4]] == [False, True, False, True]


def test_a_resumed_run_replays_what_the_first_weights_wrote(runs):
    runs.common |= {"train_path": runs.file("long.jsonl", long_rows()), "replay": True, "lr": 1e-2}
    runs.common |= {"lr_scheduler": "constant"}
    runs.train(max_steps=2)
    resumed, unbroken = runs.train(max_steps=6, resume=True), runs.train("unbroken", max_steps=6)
    torch.testing.assert_close(resumed.weights, unbroken.weights, atol=0, rtol=0)


def test_a_run_with_replay_that_was_told_to_stop_resumes(runs):
    def stop(event):
        (runs["run"].path / "STOP").touch()

    assert runs.train(replay=True, callbacks=[stop]).summary["status"] == "interrupted"
    assert runs.train(replay=True, resume=True).summary["status"] == "completed"


def test_replay_does_not_drown_out_short_answers(runs, updates):
    rows = [{"prompt": row["text"], "completion": " cat"} for row in long_rows()]
    runs.train(replay=True, train_path=runs.file("long.jsonl", rows), num_epochs=8)
    examples = [example for update in updates for example in update.local_examples]
    own = sum(example.units for example in examples if example.source != "--replay")
    assert sum(example.source == "--replay" for example in examples) == math.ceil(0.25 * own / 48)


def test_a_model_that_has_not_changed_has_forgotten_nothing_although_a_resume_cuts_the_text(runs):
    runs.common |= {"lr": 1e-30, "export_best": True, "eval_steps": 1}
    runs.train(max_steps=1)
    run = runs.train(max_steps=2, ctx_len=6, long_rows="cut", resume=True, allow_changes=True)
    assert run.summary["exported_step"] == 1 and run.summary["general_text"]["rise"] == pytest.approx(0, abs=1e-6)
