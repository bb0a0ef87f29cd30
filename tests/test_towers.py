"""Language models that ship with a vision tower: the text part trains, and the whole is exported."""

import json
from pathlib import Path
from unittest.mock import patch

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from tests import tiny
from tests.data.test_chats import chat
from tests.faults import injected
from tests.runs import BACKENDS, LORA, first_are_quick, mostly_slow

IDS = torch.tensor([[5, 9, 7, 300, 9]])
PROCESSOR = '{"processor_class": "Mine", "size": 28}'


@pytest.fixture(scope="session")
def with_tower(tmp_path_factory):
    folders = {}

    def make(family):
        if family not in folders:
            folders[family] = folder = tmp_path_factory.mktemp(family)
            tiny.model_with_tower(family).save_pretrained(folder)
            tiny.tokenizer(chat_template=None).save_pretrained(folder)
            (folder / "preprocessor_config.json").write_text(PROCESSOR)
            (folder / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHATML}))
        return str(folders[family])

    return make


def whole(folder):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model.eval()


def plain_loss(model, path):
    total = count = 0
    for row in map(json.loads, Path(path).read_text().splitlines()):
        prompt, answer = (tiny.tokenizer().encode(row[name]) for name in ("prompt", "completion"))
        ids = torch.tensor(prompt + answer + [1])
        logits = model(input_ids=ids[None]).logits[0, len(prompt) - 1 : -1]
        total += torch.nn.functional.cross_entropy(logits, ids[len(prompt) :], reduction="sum").item()
        count += len(logits)
    return total / count


def assert_whole(folder, base, run, runs):
    model, before = whole(folder), whole(base).state_dict()
    changed = {name for name, weight in model.state_dict().items() if not torch.equal(weight, before[name])}
    assert changed and all("language_model" in name or "lm_head" in name for name in changed)
    assert plain_loss(model, runs.common["test_path"]) == pytest.approx(run.summary["eval_loss"], abs=1e-4)
    assert Path(folder, "preprocessor_config.json").read_text() == PROCESSOR


@pytest.mark.parametrize("family", first_are_quick(1, tiny.TOWERS))
def test_lora_adapts_the_text_part_and_merging_gives_the_whole(runs, with_tower, command, tmp_path, family):
    base = with_tower(family)
    targets = ["q_proj", "v_proj"] if family == "mistral3" else "all-linear"  # the tower has those too
    run = runs.train(model_name=base, lora_config=LORA | {"target_modules": targets}, lr=0.02)
    assert all(".layers." in name and "vis" not in name and weight.any() for name, weight in run.weights.items())
    assert run.summary["trainable_parameters"] == sum(weight.numel() for weight in run.weights.values())
    command("merge", run.path, "--output-dir", tmp_path / "merged")
    assert_whole(tmp_path / "merged", base, run, runs)

    loader = transformers.AutoModelForImageTextToText if family == "mistral3" else transformers.AutoModelForCausalLM
    adapted = peft.PeftModel.from_pretrained(loader.from_pretrained(base), run.model)
    torch.testing.assert_close(adapted(input_ids=IDS).logits, whole(tmp_path / "merged")(input_ids=IDS).logits)
    for folder in (run.path, tmp_path / "merged", run.path / "checkpoints" / "step-000003"):
        found = json.loads(command("evaluate", folder, "--test-path", runs.common["test_path"]))
        assert found["eval_loss"] == pytest.approx(run.summary["eval_loss"], abs=1e-5)


@pytest.mark.parametrize("family", first_are_quick(1, tiny.TOWERS))
def test_full_tuning_leaves_the_tower_as_it_is(runs, with_tower, family):
    run = runs.train(model_name=with_tower(family), weight_decay=0.5)
    assert_whole(run.model, with_tower(family), run, runs)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["fsdp", "zero3", "ddp"])
@pytest.mark.parametrize("family", mostly_slow(tiny.TOWERS, "qwen3_5"))
def test_sharded_ranks_export_the_whole(runs, with_tower, two_ranks, family, backend):
    run = two_ranks.train(runs, "run", model_name=with_tower(family), **BACKENDS[backend])
    assert_whole(run.model, with_tower(family), run, runs)


def test_added_tokens_and_the_processors_template_reach_the_whole(runs, with_tower, command, tmp_path):
    (tmp_path / "tokens.json").write_text('{"tokens": ["<A>"]}')
    settings = {"train_path": runs.file("a.jsonl", [chat("a", "<A>")]), "special_token_path": tmp_path / "tokens.json"}
    run = runs.train(model_name=with_tower("qwen3_5"), lora_config=LORA, test_path=None, **settings)
    command("merge", run.path, "--output-dir", tmp_path / "merged")
    assert whole(tmp_path / "merged")(input_ids=IDS).logits.shape[-1] == len(
        transformers.AutoTokenizer.from_pretrained(run.model)
    )
    assert (tmp_path / "merged" / "chat_template.jinja").read_text() == tiny.CHATML


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
def test_a_run_that_counted_the_tower_as_trained_still_resumes_and_opens(runs, with_tower, command, lora):
    settings = {"model_name": with_tower("gemma3"), "lora_config": lora}
    with patch("trainloop.models.parts.tower_names", lambda model: []):  # as in the first release
        earlier = runs.train("earlier", **settings)
        with injected("SIGTERM", [2]):
            runs.train(**settings)
    assert any("vision" in name for name in load_file(next(earlier.model.glob("*.safetensors"))))
    assert runs.train(resume=True, **settings).summary["eval_loss"] == pytest.approx(earlier.summary["eval_loss"])
    assert json.loads(command("evaluate", earlier.path))["eval_loss"] == pytest.approx(earlier.summary["eval_loss"])
