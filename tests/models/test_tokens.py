import json
import re
import string

import peft
import pytest
import torch
import transformers

from tests import reference, tiny
from tests.runs import LORA, first_are_quick
from trainloop import UsageError
from trainloop.models.loading import Source
from trainloop.models.tokens import load_vocabulary


@pytest.fixture
def tokens_file(tmp_path):
    (tmp_path / "tokens.json").write_text(json.dumps({"tokens": ["<A>", "<END>"]}))
    return tmp_path / "tokens.json"


@pytest.mark.parametrize(
    ("family", "overrides", "lora"),
    first_are_quick(
        2,
        [
            ("llama", {}, None),
            ("llama", {}, LORA),
            ("qwen3", {}, LORA),
            ("phi", {}, LORA),
            ("llama", {"vocab_size": 384}, LORA),
            ("llama", {}, LORA | {"target_modules": ["embed_tokens", "down_proj"]}),
            ("qwen3", {}, "qv_embeddings"),
        ],
    ),
    ids=["full", "lora", "tied", "head-bias", "spare-rows", "adapted-embedding", "saved-embeddings"],
)
def test_added_tokens_are_trained_exported_and_generated(runs, model_folder, tokens_file, family, overrides, lora):
    path = runs.file("one.jsonl", [{"prompt": "<A>the cat", "completion": " sat<END>"}])
    settings = {"model_name": model_folder(family, **overrides), "train_path": path, "test_path": path}
    settings |= {"special_token_path": tokens_file, "lora_config": lora, "lr": 0.02, "num_checkpoints_to_keep": 1}
    run = runs.train(max_steps=25, **settings)
    model, tokenizer = reference.load(run.model)
    prompt = tokenizer("<A>the cat", return_tensors="pt")
    assert tokenizer.decode(model.generate(**prompt, max_new_tokens=9)[0]) == "<A>the cat sat<END></s>"
    assert reference.eval_loss(run.model, path) == pytest.approx(run.summary["eval_loss"], abs=1e-5)
    assert model.get_input_embeddings().weight.shape[0] == overrides.get("vocab_size", tiny.VOCAB + 2)

    start, _ = reference.load(runs.train("start", **settings | {"lr": 1e-12}).model)
    ids = torch.tensor(tokenizer.convert_tokens_to_ids(["<A>", "<END>"]))
    inputs = [each.get_input_embeddings()(ids) for each in (model, start)]
    outputs = [each.get_output_embeddings()(torch.eye(32)).T[ids] for each in (model, start)]
    for trained, untrained in (inputs, outputs):
        assert (trained - untrained).abs().amax(1).min() > 1e-3


@pytest.mark.parametrize("tied", first_are_quick(1, [False, True]))
def test_an_end_of_turn_that_the_base_never_learned_trains_under_lora_and_the_loaded_model_stops(
    runs, tmp_path, capsys, command, tied
):
    model = tiny.model(tie_word_embeddings=tied)
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        layer.weight.data.normal_(std=0.3, generator=torch.Generator().manual_seed(0))
        layer.weight.data[3] = 0  # <|im_end|>
    model.save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "no"}]
    runs.common |= {"model_name": tmp_path / "base", "train_path": runs.file("chat.jsonl", [{"messages": messages}])}
    runs.common |= {"test_path": None, "lora": True, "lr": 5e-3, "num_checkpoints_to_keep": 1}
    run = runs.train(max_steps=60)
    log = capsys.readouterr().err
    assert "never learned <|im_end|>, so" in log
    assert run.summary["trainable_parameters"] == run.summary["expected_lora_parameters"]

    loaded = eval(re.search(r"Load the result with (.*)\.\n", log)[1], {"peft": peft, "transformers": transformers})
    prompt = tiny.tokenizer().apply_chat_template(messages[:1], add_generation_prompt=True, return_tensors="pt")
    answer = loaded.generate(**prompt, max_new_tokens=9)[0, prompt["input_ids"].shape[1] :]
    assert tiny.tokenizer().decode(answer) == "no<|im_end|>"
    assert command("generate", run.path / "checkpoints" / "step-000060", "--prompt", "a") == "no\n"

    frozen = runs.train("frozen", max_steps=1, train_unlearned_tokens=False)
    assert frozen.summary["trainable_parameters"] == run.summary["trainable_parameters"] - (32 if tied else 64)


def test_sentencepiece_text_after_an_added_token_is_unchanged_also_after_reloading(tmp_path):
    pieces = ["<unk>", "<s>", "</s>", "▁", "▁H", *string.ascii_letters, "<", ">"]
    tokenizer = transformers.LlamaTokenizer(vocab={piece: i for i, piece in enumerate(pieces)}, merges=[("▁", "H")])
    tokenizer.save_pretrained(tmp_path)
    tiny.model().config.save_pretrained(tmp_path)
    load_vocabulary(Source(str(tmp_path), False), ["<A>"]).tokenizer.save_pretrained(tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).tokenize("<A>Hi") == ["<A>", "▁H", "i"]


def test_a_tokenizer_that_cannot_be_mended_gets_a_warning_with_both_tokenisations(tmp_path, capsys):
    import tokenizers

    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(
        replacement="Ġ", prepend_scheme="first"
    )
    tokenizer.save_pretrained(tmp_path)
    tiny.model().config.save_pretrained(tmp_path)
    load_vocabulary(Source(str(tmp_path), False), ["<A>"])
    assert f"instead of {tokenizer.tokenize('Hello world')}" in capsys.readouterr().err


def test_a_malformed_token_file_is_refused(runs, tokens_file):
    tokens_file.write_text('{"tokens": "<A>"}')
    with pytest.raises(UsageError, match="must look like"):
        runs.train(special_token_path=tokens_file)
