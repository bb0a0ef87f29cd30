import io
import json

import pytest
import torch
import transformers

from tests import reference
from tests.runs import LORA, planned
from tests.tasks.rows import set_up, translations
from trainloop.config.flags import config_from_dict
from trainloop.tasks.translation import Outcome, measure

A, B, C, D = (f"<|reserved_special_token_{number}|>" for number in range(12, 16))
FRENCH = {
    "task": "translate",
    "src_segm": "Bonjour.",
    "src_lang": "French",
    "tgt_segm": "Hello.",
    "tgt_lang": "English",
}
ESTONIAN = {"task": "generate", "src_segm": "Tere.", "src_lang": "Estonian", "tgt_segm": None, "tgt_lang": None}


@pytest.fixture(autouse=True)
def translating(runs):
    set_up(runs, "translation")


def shown(runs, rows, **settings):
    """Each row's text, with its scored tokens in brackets."""
    path = rows if isinstance(rows, str) else runs.file("rows.jsonl", rows)
    task, data = planned(config_from_dict(runs.settings(train_path=path, test_path=None, **settings)))
    examples = data.train.fetch(range(len(data.train)))
    return ["".join(f"[{text}]" if scored else text for text, scored in task.show(example)) for example in examples]


@pytest.mark.parametrize("prompt_format", ["smugri_mt", "smugri_lid"])
def test_the_marker_texts_and_what_is_scored(runs, model_folder, prompt_format):
    parallel, monolingual = f"Bonjour.{B}French{C}translate to English{D}", f"{A}[Tere.{B}Estonian</s>]"
    rows, settings = [FRENCH, ESTONIAN], {"prompt_format": prompt_format}
    assert shown(runs, rows, **settings) == [f"{A}[{parallel}Hello.</s>]", monolingual]
    assert shown(runs, rows, loss_on="target", **settings) == [f"{A}{parallel}[Hello.</s>]", monolingual]
    assert shown(runs, [ESTONIAN], model_name=model_folder(adds_bos=True)) == [f"<s>[{A}Tere.{B}Estonian</s>]"]


@pytest.mark.slow
@pytest.mark.parametrize(("loss_on", "labels"), [("all", 13), ("target", 3)])
def test_the_french_row_is_14_tokens_for_smollm2(runs, loss_on, labels):
    settings = {"model_name": "HuggingFaceTB/SmolLM2-135M", "train_path": runs.file("a.jsonl", [FRENCH])}
    task, data = planned(config_from_dict(runs.settings(loss_on=loss_on, **settings)))
    assert (data.train.tokens[0], data.train.units[0], task.ctx_len) == (14, labels, 2000)


def test_the_plain_formats(runs, tmp_path):
    (file := tmp_path / "text.txt").write_text("a cat\na dog\n")
    assert shown(runs, str(file), prompt_format="rawlines") == ["a[ cat</s>]", "a[ dog</s>]"]
    assert shown(runs, str(file), prompt_format="raw") == ["a[ cat\na dog</s>]"]
    row = {"instruction": "I", "input": "N", "output": "O"}
    (text,) = shown(runs, [row], prompt_format="alpaca", loss_on="target")
    assert text.startswith("Below is an instruction that describes a task, paired with an input")
    assert text.endswith("request.\n\n### Instruction:\nI\n\n### Input:\nN\n\n### Response:\n[O</s>]")


def test_rows_are_counted_and_long_ones_dropped_whole(runs, capsys):
    rows = [
        FRENCH,
        FRENCH | {"task": "approx-translate"},
        FRENCH | {"tgt_segm": ""},
        FRENCH | {"src_segm": " cat" * 90},
    ]
    texts = shown(runs, rows, ctx_len=80)
    assert len(texts) == 3 and "approx-translate to" in texts[1] and texts[2] == f"{A}[Bonjour.{B}French</s>]"
    log = capsys.readouterr().err
    assert "2 parallel, 1 monolingual" in log and "1 rows ask for a translation but lack" in log
    assert "1 dropped because it is longer than --ctx-len 80" in log


@pytest.mark.parametrize(
    ("hypothesis", "target", "chrf", "bleu"),
    [
        ("the cat sat on the mat", "the cat sat on the mat", 100, 100),
        ("the cat sat on the rug", "the cat sat on the mat", 79.02, 75.98),
        ("the cat sat on", "the cat sat on the mat", 63.35, 60.65),
        ("Hello.", "Hello.", 100, 0),
    ],
)
def test_chrf_and_bleu_by_pair_and_language_accuracy_over_all_rows(hypothesis, target, chrf, bleu):
    metrics = measure(
        [
            Outcome({"language": "a", "pair": "a-b", "reference": target}, "a", hypothesis, True),
            Outcome({"language": "c", "pair": "c-b", "reference": "xyz"}, "C", "qqq", False),
            Outcome({"language": "d"}, "d", None, False),
        ]
    )
    assert (metrics["a-b/chrf"], metrics["a-b/bleu"]) == pytest.approx((chrf, bleu), abs=0.005)
    assert (metrics["c-b/chrf"], metrics["language_accuracy"], metrics["share_stopped"]) == (0, 2 / 3, 0.5)
    assert metrics["chrf"] < chrf and "nc:6" in metrics["chrf_signature"] and "tok:13a" in metrics["bleu_signature"]


def test_the_loss_is_the_mean_over_all_tokens_of_the_update_with_eos(runs, model_folder):
    """The padding token is the EOS here, and the micro-batches are of unequal sizes."""
    path = runs.file("rows.jsonl", [FRENCH, ESTONIAN])
    base = runs.train("base", as_test=True, test_path=None).model
    run = runs.train(model_name=base, train_path=path, test_path=None, batch_size_per_device=1, no_fast_path=True)
    model, tokenizer = reference.load(base)
    texts = [f"{A}Bonjour.{B}French{C}translate to English{D}Hello.</s>", f"{A}Tere.{B}Estonian</s>"]
    rows = [torch.tensor([tokenizer.encode(text)]) for text in texts]
    total = sum(model(input_ids=ids, labels=ids).loss.item() * (ids.shape[1] - 1) for ids in rows)
    assert run.column("train_loss_batch") == pytest.approx([total / sum(ids.shape[1] - 1 for ids in rows)], abs=1e-5)


def test_under_lora_the_markers_train_and_are_saved(runs):
    run = runs.train(lora_config=LORA, save_steps=1, test_path=None)
    name = next(name for name in run.tensors(1, "weight") if "trainable_tokens" in name)
    assert (run.tensors(1, "weight")[name] != run.tensors(3, "weight")[name]).any(1).tolist() == [True] * 4
    assert len(transformers.AutoTokenizer.from_pretrained(run.model).encode(A + B + C + D)) == 4


@pytest.mark.slow
def test_it_learns_keeps_the_best_chrf_and_answers_from_the_command_line(runs, command, monkeypatch):
    rows = translations(6)
    path = runs.file("six.jsonl", rows)
    settings = {"lr": 1e-2, "max_steps": 90, "global_batch_size": 18, "max_new_tokens": 40, "eval_steps": 30}
    settings |= {"train_path": runs.file("many.jsonl", rows * 90), "batch_size_per_device": 18}
    run = runs.train(test_path=path, export_best=True, num_samples=2, **settings)
    chrf = run.column("chrf", "eval")
    assert run.summary["exported_step"] == 30 * (1 + chrf.index(max(chrf)))
    assert [run.summary[name] for name in ("one-red/chrf", "two-red/chrf", "language_accuracy")] == [100, 100, 1]
    assert all(each["generated"] == each["reference"] for each in run.events("samples")[-1]["generations"])

    def answers(*flags):
        return [json.loads(line)["answer"] for line in command("generate", run.path, *flags).splitlines()]

    parallel = [row for row in rows if row["tgt_segm"]]
    file = runs.file("parallel.jsonl", parallel)
    assert answers("--file", file) == answers("--file", file, "--batch-size", 1) == [r["tgt_segm"] for r in parallel]
    assert answers("--file", path, "--prompt-format", "smugri_lid") == [row["src_lang"] for row in rows]
    monkeypatch.setattr("sys.stdin", io.StringIO(rows[1]["src_segm"]))
    assert command("generate", run.path, "--tgt-lang", "red") == rows[1]["tgt_segm"] + "\n"  # it finds the language
    assert "six.jsonl:1: no language to translate into" in command("generate", run.path, "--file", path, status=2)
