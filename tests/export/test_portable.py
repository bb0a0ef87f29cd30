"""transformers 4.57 and 5 read an export alike."""

import json
from pathlib import Path

import pytest
import transformers
from safetensors.torch import load_file, save_file

from tests import tiny
from tests.export import read_with_transformers, vocabularies
from tests.runs import LORA, PYTHON
from tests.runs import command as in_a_process

EARLIER = ["transformers==4.57.6", "huggingface-hub==0.36.2", "tokenizers==0.22.2"]
THETA = {"rope_type": "default", "rope_theta": 50.0}
LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
CASES = {
    "llama": {"rope_parameters": THETA | LLAMA_3 | {"original_max_position_embeddings": 32}},
    "mistral": {"rope_parameters": THETA},
    "qwen2": {"rope_parameters": THETA | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
    "qwen3": {"rope_parameters": THETA},
    "qwen3_moe": {"rope_parameters": THETA},
    "mixtral": {"rope_parameters": THETA},
    "phi": {"rope_parameters": THETA | {"partial_rotary_factor": 0.25}},
    "gpt_neox": {"rope_parameters": THETA | {"partial_rotary_factor": 0.5}},
    "gemma2": {"rope_parameters": THETA},
    "gemma3_text": {
        "layer_types": ["sliding_attention", "full_attention"],
        "rope_parameters": {
            "sliding_attention": THETA,
            "full_attention": {"rope_type": "linear", "rope_theta": 900.0, "factor": 8.0},
        },
    },
    "gpt2": {},
}


def tokenizer_for(family):
    if family in ("llama", "mistral"):
        return vocabularies.sentencepiece(adds_bos=family == "llama")
    if family == "qwen2":
        rules = json.loads(vocabularies.byte_level("qwen").backend_tokenizer.to_str())["model"]
        special = {"eos_token": "</s>", "pad_token": "</s>", "unk_token": None, "extra_special_tokens": ["<|im_end|>"]}
        merges = list(map(tuple, rules["merges"]))
        return transformers.Qwen2Tokenizer(rules["vocab"], merges, chat_template=tiny.CHATML, **special)
    return tiny.tokenizer(adds_bos=family == "qwen3")


def test_the_earlier_names_change_nothing_for_version_5(runs, model_folder):
    base = model_folder("llama", **CASES["llama"])
    run = runs.train(model_name=base, max_steps=1)
    config = json.loads((run.model / "config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]["factor"]) == (50, 8)
    assert transformers.AutoConfig.from_pretrained(run.model).rope_parameters == CASES["llama"]["rope_parameters"]
    tokenizers = [transformers.AutoTokenizer.from_pretrained(folder) for folder in (run.model, base)]
    assert tokenizers[0](read_with_transformers.TEXT) == tokenizers[1](read_with_transformers.TEXT)


@pytest.mark.slow
def test_both_versions_give_the_same_tokens_and_logits(runs, command, tmp_path):
    in_a_process(PYTHON, "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "earlier", *EARLIER)
    (tmp_path / "tokens.json").write_text('{"tokens": ["<A>"]}')
    settings = {"max_steps": 1, "test_path": None, "special_token_path": tmp_path / "tokens.json"}
    folders = []
    for family in [*CASES, "gemma3", "mistral3"]:
        base = tmp_path / family
        if family in CASES:
            tiny.model(family, **CASES[family] | {"vocab_size": vocabularies.SIZE}).save_pretrained(base)
            tokenizer = tokenizer_for(family)
        else:
            tiny.model_with_tower(family).save_pretrained(base)
            if family == "gemma3":  # as its published checkpoints name the tower's weights
                weights = load_file(base / "model.safetensors")
                renamed = {key.replace("vision_tower.", "vision_tower.vision_model."): w for key, w in weights.items()}
                save_file(renamed, base / "model.safetensors", {"format": "pt"})
            tokenizer = tiny.tokenizer()
            tokenizer = type(tokenizer)(
                tokenizer_object=tokenizer.backend_tokenizer,
                **tokenizer.special_tokens_map,
                chat_template=tiny.CHATML,
                extra_special_tokens={"image_token": "<|im_start|>"},
            )
        tokenizer.save_pretrained(base)
        folders.append(runs.train(f"{family}-run", model_name=base, **settings).model)
        if family in ("llama", "gemma3"):
            adapter = runs.train(f"{family}-lora", model_name=base, lora_config=LORA, **settings)
            folders.append(tmp_path / f"{family}-merged")
            command("merge", adapter.path, "--output-dir", folders[-1])
        loaded = transformers.AutoTokenizer.from_pretrained
        assert loaded(folders[-1])(" Hello wörld") == loaded(base)(" Hello wörld")

    script = Path(read_with_transformers.__file__)
    output = in_a_process(PYTHON, script, *folders, PYTHONPATH=tmp_path / "earlier")
    version, results = json.loads(next(line for line in output.splitlines() if line.startswith('["')))
    assert version == "4.57.6"
    for folder, earlier in zip(folders, results, strict=True):
        today = read_with_transformers.read(folder)
        assert earlier.pop("logits") == pytest.approx(today.pop("logits"), abs=1e-4), folder
        assert earlier == today and not today["missing"], folder
