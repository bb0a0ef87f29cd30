"""Images in --task lm, against each model's own processor and forward."""

import json
import os
import random
import shutil
import threading

import pytest
import torch
import transformers

from tests import tiny_vision
from tests.faults import injected
from tests.runs import BACKENDS, LORA, MAIN_BACKENDS, assert_same_run, mostly_slow
from tests.tasks.rows import said, text
from tests.tiny_vision import FAMILIES, picture
from trainloop import UsageError
from trainloop.errors import TrainingError
from trainloop.models.vision.processor import ImageProcessor

SIZES = [(40, 30), (30, 120), (60, 60)]


@pytest.fixture(scope="session")
def vision_folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("vision")
    return lambda family: str(root / family) if (root / family).exists() else tiny_vision.save(root / family, family)


def chats(folder, counts, seed=0):
    """A row for each of `counts`, with that many images."""
    generator, rows = random.Random(seed), []
    for index, count in enumerate(counts):
        parts = [{"type": "text", "text": text(generator)}]
        for number in range(count):
            name = f"{seed}-{index}-{number}.png"
            picture(generator.randrange(10**6), SIZES[(index + number) % 3]).save(folder / name)
            parts.insert(2 * number, {"type": "image", "path": name})
        rows.append({"messages": said("user", parts) + said("assistant", text(generator))})
    return rows


def use(runs, model, counts=(1, 0, 2, 0, 0, 0, 1, 0, 0, 1, 0), **settings):
    rows = chats(runs.folder, counts)
    test = runs.file("test.jsonl", chats(runs.folder, [1, 0, 0, 2, 0], seed=1))
    runs.common |= {"model_name": model, "train_path": runs.file("train.jsonl", rows), "test_path": test} | settings
    return rows


def own_inputs(processor, messages, folder, is_prompt):
    def parts(content):
        listed = [{"type": "text", "text": content}] if isinstance(content, str) else content
        return [part | {"path": str(folder / part["path"])} if "path" in part else part for part in listed]

    messages = [message | {"content": parts(message["content"])} for message in messages]
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "add_generation_prompt": is_prompt}
    return processor.apply_chat_template(messages, **options)


@pytest.mark.parametrize(
    ("family", "train_tower"),
    [
        ("gemma3", False),
        ("qwen2_vl", True),
        *(pytest.param(family, family != "qwen2_vl", marks=pytest.mark.slow) for family in FAMILIES),
    ],
)
def test_loss_and_gradient_are_the_models_own_row_by_row(runs, vision_folder, family, train_tower, capsys):
    rows = use(runs, vision_folder(family), [1, 0, 2, 1], max_grad_norm=0, train_tower=train_tower)
    run = runs.train(test_path=None)
    assert run.summary["route"].startswith("padded rows, head in chunks")
    assert "falling back" not in capsys.readouterr().err

    model = transformers.AutoModelForImageTextToText.from_pretrained(vision_folder(family))
    processor = tiny_vision.load_processor(vision_folder(family))
    total, count, tokens = 0, 0, 0
    for row in rows:
        inputs = own_inputs(processor, row["messages"], runs.folder, is_prompt=False)
        start = own_inputs(processor, row["messages"][:1], runs.folder, is_prompt=True)["input_ids"].shape[1]
        labels = inputs["input_ids"][0, start:-1]  # a newline follows the end of the turn
        logits = model(**inputs).logits[0, start - 1 : -2]
        total += torch.nn.functional.cross_entropy(logits, labels, reduction="sum")
        count, tokens = count + len(labels), tokens + start + len(labels)
    (total / count).backward()
    assert run.column("train_loss_batch") == pytest.approx([total.item() / count], rel=1e-5)
    assert run.column("tokens") == [tokens]

    found = run.tensors(1, "exp_avg")
    in_tower = [name for name in found if "vis" in name]
    assert bool(in_tower) == train_tower == any(found[name].any() for name in in_tower)
    gradients = {f"model.{name}": p.grad / 10 for name, p in model.named_parameters() if p.grad is not None}
    expected = {name: gradients.get(name, torch.zeros_like(found[name])) for name in found}
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.no_shortcuts
def test_an_adapter_from_training_to_plain_transformers(runs, vision_folder, command, tmp_path, family):
    options = {"do_image_splitting": False} if family == "idefics3" else None
    use(runs, vision_folder(family), lora_config=LORA, processor_kwargs=options, max_new_tokens=4, lr=1e-2)
    assert "[0-0-0.png, " in command("check", *runs.flags())
    run = runs.train(num_samples=1, metrics=["f1"])
    assert not [name for name in run.weights if "vis" in name or "connector" in name or "projector" in name]
    assert 'src="data:image/jpeg;base64,/9j/' in (run.path / "report.html").read_text()
    assert json.loads(command("evaluate", run.path))["eval_loss"] == pytest.approx(run.summary["eval_loss"], rel=1e-5)
    assert (
        "[image]" in command("compare", run.path, "--output", tmp_path / "p.html") + (tmp_path / "p.html").read_text()
    )

    command("merge", run.path, "--output-dir", tmp_path / "merged")
    model = transformers.AutoModelForImageTextToText.from_pretrained(tmp_path / "merged")
    processor = tiny_vision.load_processor(tmp_path / "merged")
    rows = chats(tmp_path, [1, 0, 0, 2, 0], seed=1)
    answers = []
    for row in rows:
        inputs = own_inputs(processor, row["messages"][:1], tmp_path, is_prompt=True)
        new = model.generate(**inputs, max_new_tokens=4, do_sample=False)[0, inputs["input_ids"].shape[1] :]
        answers.append(processor.tokenizer.decode(new).partition("<|im_end|>")[0].partition("</s>")[0])
    assert run.events("samples")[-1]["generations"][0]["generated"] == answers[0]
    printed = command("generate", run.path, "--file", runs.common["test_path"], "--max-new-tokens", 4)
    assert [json.loads(line)["answer"] for line in printed.split("\n") if line] == answers
    asked = ["--prompt", rows[0]["messages"][0]["content"][1]["text"], "--image", tmp_path / "1-0-0.png"]
    for name in (run.path, run.path / "checkpoints" / "step-000003", tmp_path / "merged"):
        assert command("generate", name, *asked, "--max-new-tokens", 4) == answers[0] + "\n"


@pytest.mark.parametrize("settings", [{"train_tower": True}, {"lora_config": LORA}], ids=["tower", "lora"])
@pytest.mark.parametrize("family", mostly_slow(["idefics3", "gemma3", "llava", "qwen2_vl"]))
@pytest.mark.parametrize("backend", MAIN_BACKENDS)
def test_two_ranks_give_the_run_of_one_although_one_has_no_image(
    runs, two_ranks, vision_folder, backend, family, settings
):
    use(runs, vision_folder(family), lr=1e-4, metrics=["f1"], max_new_tokens=2, **settings)
    run, alone = two_ranks.train(runs, "run", token_budget=60, **BACKENDS[backend]), runs.baseline()
    assert_same_run(run, alone)
    assert run.summary["f1"] == alone.summary["f1"]


def test_a_resume_is_exact_and_notices_another_image(runs, vision_folder, tmp_path, monkeypatch):
    use(runs, vision_folder("llava"), max_steps=4)
    threads, pixels = set(), ImageProcessor.pixels
    monkeypatch.setattr(ImageProcessor, "pixels", lambda *given: threads.add(threading.get_ident()) or pixels(*given))
    whole = runs.train("whole", test_path=None)
    assert threads and threading.get_ident() not in threads  # all were decoded ahead
    runs.common["test_path"] = None
    with injected("stop", [2]):
        runs.train()

    file = tmp_path / "0-0-0.png"
    original, status = file.read_bytes(), file.stat()
    picture(7).save(file)
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(UsageError, match="training data changed: its rows or their images"):
        runs.train(resume=True)

    moved = tmp_path / "moved"  # the same rows, whose paths now lead to the first images again
    moved.mkdir()
    for each in [*tmp_path.glob("*.png"), tmp_path / "train.jsonl"]:
        shutil.copy(each, moved)
    (moved / file.name).write_bytes(original)
    assert_same_run(runs.train(resume=True, train_path=moved / "train.jsonl"), whole, tolerance=0)

    with pytest.raises(TrainingError, match=r"\.png has changed since the run began"):
        runs.train("changed", callbacks=[lambda _: [picture(8).save(each) for each in tmp_path.glob("*.png")] and None])


@pytest.mark.no_shortcuts
def test_the_start_up_check_sees_a_fault_in_an_images_inputs(runs, vision_folder, monkeypatch):
    monkeypatch.setattr(ImageProcessor, "_type_names", [])  # then Gemma's image tokens would not see each other
    use(runs, vision_folder("gemma3"), cache_dir=runs.folder / "cache")
    with pytest.raises(UsageError, match="a token's loss is off"):
        runs.train()


@pytest.mark.slow
def test_the_real_smolvlm_gives_its_own_loss(runs):
    name, options = "HuggingFaceTB/SmolVLM-256M-Instruct", {"size": {"longest_edge": 1024}}
    (row,) = chats(runs.folder, [2])
    run = runs.train(
        model_name=name, train_path=runs.file("one.jsonl", [row]), test_path=None, lora=True, processor_kwargs=options
    )
    processor = transformers.AutoProcessor.from_pretrained(run.model)
    inputs = own_inputs(processor, row["messages"], runs.folder, is_prompt=False)
    start = own_inputs(processor, row["messages"][:1], runs.folder, is_prompt=True)["input_ids"].shape[1]
    with torch.no_grad():
        model = transformers.AutoModelForImageTextToText.from_pretrained(name, dtype=torch.float32)
        logits = model(**inputs).logits[0, start - 1 : -2]
    loss = torch.nn.functional.cross_entropy(logits, inputs["input_ids"][0, start:-1])
    assert run.column("train_loss_batch") == pytest.approx([loss.item()], rel=1e-4)
