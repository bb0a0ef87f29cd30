"""check, evaluate, generate and merge."""

import io
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from tests import reference, tiny
from tests.data.test_chats import chat
from tests.runs import LORA, ROOT, as_flags, first_are_quick
from trainloop import cli
from trainloop.models.language_model import LanguageModel


def test_check_needs_no_weights_and_writes_nothing(runs, command, tmp_path):
    base = shutil.copytree(runs.common["model_name"], tmp_path / "base", ignore=lambda *_: ["model.safetensors"])
    rows = [{"prompt": "a cat", "completion": " sat"}] * 2 + [
        {"text": "a" + " cat" * 40},
        {"prompt": " dog" * 40, "completion": "no"},
    ]
    flags = runs.flags(model_name=base, train_path=runs.file("a.jsonl", rows), lora_config=LORA, ctx_len=20)
    output = command("check", *flags, "--long-rows", "cut", "--num-epochs", 5, "-nd", 2)
    for expected in [
        *("a cat[[ sat</s>]]", "longest 20", "1 rows are cut at --ctx-len 20", "1 dropped because no scored token"),
        *(
            "1 repeat an earlier row; the first is",
            "a.jsonl:2",
            "5 of 4 rows",
            "model.layers.X.mlp.up_proj",
            "3,712 trainable",
        ),
        *("ddp", "zero3", "fsdp"),
    ]:
        assert expected in output
    assert not runs["run"].path.exists()


def test_check_warns_once_of_a_long_warm_up(runs, capsys):
    assert cli.main(["check", *map(str, runs.flags(warmup_steps=99))]) == 0
    assert capsys.readouterr().err.count("The warm-up of 99 updates") == 1


def test_of_two_warm_ups_the_one_that_counts_is_named(runs, capsys):
    run = runs.train(max_steps=4, warmup_steps=3, warmup_ratio=0.5, lr=0.01)
    assert "--warmup-ratio overrules" in capsys.readouterr().err and run.column("learning_rate")[:2] == [0.005, 0.01]


@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
def test_evaluate_repeats_the_runs_figure_with_the_runs_columns(runs, command, lora):
    path = runs.file("qa.jsonl", [{"q": row["prompt"], "a": row["completion"]} for row in tiny.rows(5)])
    run = runs.train(train_path=path, test_path=path, prompt_field="q", completion_field="a", lora_config=lora, lr=0.02)
    assert json.loads(command("evaluate", run.path, "--test-path", path))["eval_loss"] == pytest.approx(
        run.summary["eval_loss"]
    )
    test = runs.common["test_path"]
    base = json.loads(command("evaluate", runs.common["model_name"], "--test-path", test, "--mx", "no"))
    assert base["eval_loss"] == pytest.approx(reference.eval_loss(runs.common["model_name"], test), abs=1e-5)


@pytest.mark.parametrize(
    ("template", "lora"),
    first_are_quick(1, [(None, None), (tiny.CHATML, None), (tiny.CHATML, LORA)]),
    ids=["default", "given", "lora"],
)
def test_a_base_model_taught_to_chat_stops_by_itself(
    runs, command, model_folder, tmp_path, monkeypatch, template, lora
):
    (tmp_path / "own.jinja").write_text(template or "")
    rows = [chat("the cat", "sat on the mat", "yes", "no"), chat("a dog", "ran")]
    settings = {"model_name": model_folder(chat_template=None, adds_bos=True), "train_path": runs.file("a.jsonl", rows)}
    settings |= {"chat_template": template and tmp_path / "own.jinja", "lora_config": lora, "test_path": None}
    run = runs.train(max_steps=50, lr=0.02, num_checkpoints_to_keep=1, **settings)
    folder = run.model
    if lora:
        command("merge", run.path, "--output-dir", folder := tmp_path / "merged")
    model, tokenizer = reference.load(folder)
    prompt = tokenizer.apply_chat_template(chat("a dog")["messages"], add_generation_prompt=True, return_tensors="pt")
    answer = model.generate(**prompt, max_new_tokens=20)[0, prompt["input_ids"].shape[1] :]
    assert tokenizer.decode(answer) == "ran" + ("<|im_end|>" if template else "</s>")

    assert command("generate", run.path, "--prompt", "a dog") == "ran\n"
    (tmp_path / "prompts.txt").write_text("a dog\nthe cat\n")
    for file, expected in {
        tmp_path / "prompts.txt": ["ran", "sat on the mat"],
        settings["train_path"]: ["no", "ran"],
    }.items():
        results = list(map(json.loads, command("generate", folder, "--file", file).splitlines()))
        assert [(result["answer"], result["stopped"]) for result in results] == [(text, True) for text in expected]
    monkeypatch.setattr("sys.stdin", io.StringIO("the cat\nyes\n/reset\na dog\n"))
    assert command("generate", run.path) == "sat on the mat\nno\nran\n"


def test_a_model_trained_on_plain_text_gets_plain_prompts_although_it_has_a_template(runs, command):
    path = runs.file("a.jsonl", [{"prompt": "Answer: ", "completion": "yes"}])
    run = runs.train(train_path=path, test_path=None, max_steps=20, lr=0.02, num_checkpoints_to_keep=1)
    assert command("generate", run.path, "--prompt", "Answer: ") == " yes\n"
    assert "no room" in command("generate", run.path, "--prompt", "cat " * 300, status=2)


@pytest.mark.parametrize(
    ("family", "lora"),
    first_are_quick(
        2,
        [
            ("llama", LORA | {"use_dora": True}),
            ("qwen3", LORA),
            ("qwen3", LORA | {"target_modules": ["embed_tokens", "q_proj"]}),
            ("qwen3", "qv_embeddings"),
            ("mixtral", LORA),
        ],
    ),
    ids=["dora", "tied", "tied and adapted", "saved embeddings", "experts"],
)
def test_merging_keeps_the_logits_and_casts_once(runs, command, model_folder, tmp_path, family, lora):
    (tmp_path / "tokens.json").write_text('{"tokens": ["<A>"]}')
    run = runs.train(
        model_name=model_folder(family), lora_config=lora, lr=0.05, special_token_path=tmp_path / "tokens.json"
    )
    for dtype in ("float32", "bfloat16"):
        assert f"in {dtype}" in command("merge", run.path, "--output-dir", tmp_path / dtype, "--dtype", dtype)
    ids = torch.tensor([[5, tiny.VOCAB, 7, 300, 9]])
    merged, adapted = (reference.load(folder)[0](input_ids=ids).logits for folder in (tmp_path / "float32", run.model))
    torch.testing.assert_close(merged, adapted, atol=1e-4, rtol=0)
    full, half = (load_file(tmp_path / dtype / "model.safetensors") for dtype in ("float32", "bfloat16"))
    torch.testing.assert_close(half, {name: weight.bfloat16() for name, weight in full.items()}, atol=0, rtol=0)
    assert "not empty" in command("merge", run.path, "--output-dir", tmp_path / "float32", status=2)


@pytest.mark.slow
def test_evaluate_weighs_the_balancing_loss_as_the_run_did(runs, command, model_folder):
    run = runs.train(model_name=model_folder("qwen3_moe"), router_aux_loss_coef=0.1, max_steps=1)
    assert json.loads(command("evaluate", run.path))["eval_aux_loss"] == pytest.approx(run.summary["eval_aux_loss"])


def test_the_model_card_has_the_facts_and_no_local_path(runs, tmp_path):
    run = runs.train(lora=True)
    card = (run.model / "README.md").read_text()
    for expected in ("name: llama", "name: train", "rows: 11", "lr: 0.001", f"perplexity: {run.summary['perplexity']}"):
        assert expected in card
    assert str(tmp_path.parent) not in card + (run.model / "trainloop.json").read_text()


@pytest.mark.parametrize("name", cli.COMMANDS)
def test_every_command_explains_a_mistake(command, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # or cases that run at once would make and remove the same folder
    assert "Unknown flag" in command(name, "--nonsense", status=2)
    words = {"report": ["nowhere"], "generate": ["./nowhere"], "merge": ["./nowhere", "--output-dir", "none"]}
    words["evaluate"] = ["./nowhere", "--test-path", "a.jsonl"]
    words["compare"] = words["evaluate"]
    words["predict"] = ["./nowhere", "--file", ROOT / "LICENSE"]
    words["export"] = ["./nowhere", "--to", "gguf", "--output-dir", "none"]
    words["adapt"] = ["./nowhere", "--document", ROOT / "LICENSE", "--output-dir", "none"]
    words["sweep"] = as_flags({"model_name": "./nowhere", "train_path": "a", "test_size": 0.1, "output_dir": "none"})
    words["sweep"] += ["--vary", "lr=1,2"]
    if name != "finetune":
        assert "nowhere" in command(
            name, *words.get(name, as_flags({"model_name": "./nowhere", "train_path": "a"})), status=2
        )
    assert not list(tmp_path.iterdir())


def test_evaluate_runs_a_task_of_the_users_own_only_when_it_is_named(runs, command):
    task, flags = f"{ROOT}/examples/weighted_task.py:Weighted", ["--test-path", runs.common["test_path"]]
    run = runs.train(task=task)
    assert "Name it with --task" in command("evaluate", run.path, *flags, status=2)
    metrics = json.loads(command("evaluate", run.path, *flags, "--task", task))
    assert metrics["eval_unweighted_loss"] == pytest.approx(run.summary["eval_unweighted_loss"])


def test_evaluate_and_generate_repeat_how_prompts_were_built(runs, command, tmp_path, monkeypatch):
    (tmp_path / "own.jinja").write_text("{{ mood }}" + tiny.CHATML)
    path = runs.file("rows.jsonl", [{"question": row["prompt"], "answer": row["completion"]} for row in tiny.rows(3)])
    chat = {"chat_template": tmp_path / "own.jinja", "chat_template_kwargs": {"mood": "calm"}, "system_prompt": "Rule"}
    run = runs.train(train_path=path, test_path=path, prompt_template="Q: {question}", **chat)
    (tmp_path / "own.jinja").unlink()
    loss = json.loads(command("evaluate", run.path, "--test-path", path))["eval_loss"]
    assert loss == pytest.approx(run.summary["eval_loss"], rel=1e-5)

    prompts, answer = [], LanguageModel.answer_ids
    monkeypatch.setattr(
        LanguageModel,
        "answer_ids",
        lambda self, ids, *rest, **how: prompts.extend(ids) or answer(self, ids, *rest, **how),
    )
    flags = ["generate", run.path, "--max-new-tokens", 1]
    command(*flags, "--prompt", "a cat")
    command(*flags, "--file", runs.file("ask.jsonl", [{"question": "a cat"}, {"prompt": "a cat"}]))
    command(*flags, "--prompt", "a cat", "--system", "Other", "--chat-template-kwargs", '{"mood": "glad"}')
    expected = "calm<|im_start|>system\nRule<|im_end|>\n<|im_start|>user\nQ: a cat<|im_end|>\n<|im_start|>assistant\n"
    other = expected.replace("calm", "glad").replace("Rule", "Other")
    assert list(map(tiny.tokenizer().decode, prompts)) == [expected] * 3 + [other]


@pytest.mark.slow
def test_an_adapter_that_only_answers_on_another_base_gets_a_warning(runs, model_folder, capsys):
    run, other = runs.baseline(lora_config=LORA), model_folder(pad_token_id=5)
    for base in (runs.common["model_name"], other):
        assert cli.main(["generate", str(run.path), "--model-name", base, "--prompt", "a"]) == 0
        assert ("has other weights than the base model" in capsys.readouterr().err) == (base == other)


def test_greedy_generation_ignores_the_models_own_penalties(runs, command, tmp_path):
    flags = ["--prompt", "a cat", "--max-new-tokens", 30]
    folder = shutil.copytree(runs.common["model_name"], tmp_path / "strict")
    (folder / "generation_config.json").write_text(
        '{"eos_token_id": 1, "repetition_penalty": 9.0, "no_repeat_ngram_size": 1, "num_beams": 3, "do_sample": true}'
    )
    assert command("generate", folder, *flags) == command("generate", runs.common["model_name"], *flags)
