import json
import pickle
import random

import peft
import pytest
import torch

from tests import reference, tiny
from tests.runs import LORA, ROOT, mostly_slow
from trainloop import TrainingError, UsageError, get_expected_lora_num_parameters, get_number_of_params
from trainloop.models.lora.guard import check_injection, plan_lora

LLAMA = ["q_proj", "v_proj", "down_proj", "embed_tokens", "lm_head", "model.layers.1.mlp.up_proj"]
NAMES = {
    "llama": LLAMA,
    "qwen2": LLAMA,  # has biases
    "qwen3": LLAMA,  # tied
    "phi": ["q_proj", "fc1", "dense", "lm_head"],
    "gpt2": ["c_attn", "mlp.c_proj", "c_fc", "wte", "wpe"],
    "mixtral": ["q_proj", "o_proj", "w2", "gate"],
    "qwen3_moe": ["q_proj", "o_proj", "down_proj", "gate"],
}


def random_options(family, generator):
    def sometimes(chance=0.3):
        return generator.random() < chance

    names, experts = NAMES[family], family in ("mixtral", "qwen3_moe")
    chosen = generator.sample(names, generator.randint(1, 3))
    regex = rf".*\.{'' if experts else '1.*'}({names[0]}|{names[1]})"
    options = {"r": generator.randint(1, 9), "target_modules": generator.choice([chosen, chosen, regex, "all-linear"])}
    if sometimes():
        options["exclude_modules"] = generator.choice([[names[1]], rf".*\.0\..*{names[0]}"])
    if sometimes() and isinstance(options["target_modules"], list):
        options["layers_to_transform"] = generator.choice([0, [1], [0, 2]])
        options["layers_pattern"] = generator.choice([None, "h" if family == "gpt2" else "layers"])
    if sometimes():
        options["rank_pattern"] = {rf"1\..*{names[0]}": 11, names[0]: 2, names[2]: 5}
    if sometimes():
        options["bias"] = generator.choice(["all", "lora_only"])
    if sometimes() and not experts:
        options[generator.choice(["use_dora", "lora_bias"])] = True
    if sometimes(0.5) and experts:
        options["target_parameters"] = generator.choice([["gate_up_proj"], ["1.mlp.experts.down_proj"]])
    embeddings_are_free = not {"embed_tokens", "wte", "lm_head"} & set(chosen)
    if sometimes():
        norm = "ln_f" if family == "gpt2" else "input_layernorm"
        saved = [["lm_head"], ["wte" if family == "gpt2" else "embed_tokens", "lm_head"]] * embeddings_are_free
        options["modules_to_save"] = generator.choice([[norm], [names[1]], *saved])
    elif sometimes() and embeddings_are_free:
        both = {"wte" if family == "gpt2" else "embed_tokens": [1, 2], "lm_head": generator.choice([[1, 2], [3]])}
        options["trainable_token_indices"] = generator.choice([[4, 5, 6], both])
    options["ensure_weight_tying"] = sometimes()
    return options


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("family", mostly_slow(NAMES, "llama", "mixtral"))
def test_generated_configs_agree_with_peft_module_by_module(family):
    generator, model, compared = random.Random(family), tiny.model(family, num_hidden_layers=3), 0
    pickled = pickle.dumps(model)  # the quickest way to a fresh copy
    for _ in range(80):
        options = random_options(family, generator)
        try:
            adapted = peft.get_peft_model(pickle.loads(pickled), peft.LoraConfig(**json.loads(json.dumps(options))))
        except (ValueError, RuntimeError):
            continue
        if not any("lora_" in name for name, _ in adapted.named_parameters()):
            continue
        trainable = sum(parameter.numel() for parameter in adapted.parameters() if parameter.requires_grad)
        assert get_expected_lora_num_parameters(model, peft.LoraConfig(**options)) == trainable, options
        assert get_number_of_params(adapted) == trainable
        check_injection(adapted.get_base_model(), plan_lora(model, options))
        compared += 1
    assert compared > 50


def test_a_count_by_hand_that_never_asks_peft(monkeypatch):
    monkeypatch.delattr(peft, "get_peft_model")
    path = ROOT / "lora_configs" / "qv_embeddings.json"
    assert get_expected_lora_num_parameters(tiny.model(), path) == 2 * 8 * (64 + 48) + 2 * tiny.VOCAB * 32


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_modules": ["q_proj", "v_prj"]}, "'v_prj' matches nothing. Did you mean v_proj.* has: down_proj"),
        ({"target_modules": "q_proj"}, r'write \["q_proj"\]'),
        ({"target_modules": "("}, "regular expression"),
        ({"target_modules": ["mlp"]}, "LlamaMLP"),
        ({"modules_to_save": ["lm_hed"]}, "lm_head"),
        ({"target_parameters": ["experts.w"]}, "matches nothing"),
        ({"target_modules": ["q_proj"], "layers_to_transform": [7]}, "adapts nothing"),
        ({"layer_replication": [[0, 2]]}, "cannot count the option 'layer_replication'"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"r": 0}, "rank"),
    ],
)
def test_what_cannot_be_counted_is_named(options, message):
    with pytest.raises(UsageError, match=message):
        get_expected_lora_num_parameters(tiny.model(), LORA | options)


def test_a_sabotaged_injection_stops_the_run_although_the_total_is_right(runs, monkeypatch):
    inject = peft.get_peft_model

    def swapped(model, config, **options):
        config.target_modules = {"k_proj"}  # as large as v_proj
        return inject(model, config, **options)

    monkeypatch.setattr(peft, "get_peft_model", swapped)
    with pytest.raises(TrainingError) as caught:
        runs.train(lora_config={"r": 4, "target_modules": ["v_proj"]})
    assert "model.layers.1.self_attn.v_proj: expected 192, found 0" in str(caught.value)
    assert "model.layers.0.self_attn.k_proj: expected 0, found 192" in str(caught.value)


@pytest.mark.slow
def test_bare_lora_says_which_file_it_read_and_what_it_left_out(runs, model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run = runs.train("default", lora=True, as_test=True)
    log = capsys.readouterr().err
    assert "the packaged lora.json" in log and "LoRA dropout" not in log and "kB on disk" in log
    assert json.loads((run.model / "adapter_config.json").read_text())["lora_dropout"] == 0
    (tmp_path / "lora_configs").mkdir()
    (tmp_path / "lora_configs" / "lora.json").write_text(json.dumps(LORA | {"r": 3, "lora_dropout": 0.1}))
    runs.train("moe", model_name=model_folder("mixtral"), lora=True, as_test=True)
    assert "dropout is left out" in capsys.readouterr().err
    run = runs.train("mamba", model_name=model_folder("mamba"), lora=True, as_test=True)
    log = capsys.readouterr().err
    assert "LoRA config: lora_configs/lora.json" in log and "leaves out out_proj" in log
    assert "LoRA dropout of 0.1 slows training" in log
    assert json.loads((run.model / "adapter_config.json").read_text())["r"] == 3


@pytest.mark.parametrize(
    ("family", "config"),
    [("qwen3", "qv_embeddings"), ("gpt2", {"target_modules": ["c_attn"], "modules_to_save": ["wte"]})],
)
def test_saved_embeddings_stay_tied_through_a_merge(runs, model_folder, tmp_path, family, config):
    run = runs.train(model_name=model_folder(family), lora_config=config, lr=0.02)
    adapted, tokenizer = reference.load(run.model)
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    tokenizer.save_pretrained(tmp_path / "merged")
    merged, _ = reference.load(tmp_path / "merged")
    assert not torch.equal(merged.lm_head.weight, tiny.model(family).lm_head.weight)
    assert torch.equal(merged.lm_head.weight, merged.get_input_embeddings().weight)
    merged_loss = reference.eval_loss(tmp_path / "merged", runs.common["test_path"])
    assert merged_loss == pytest.approx(run.summary["eval_loss"], abs=1e-5)


@pytest.mark.parametrize(
    "lora", ["lora", "qv_embeddings", {"r": 2, "target_modules": ["embed_tokens", "lm_head"]}], ids=str
)
def test_the_size_in_the_log_is_that_of_the_file(runs, model_folder, tmp_path, capsys, lora):
    (tmp_path / "tokens.json").write_text('{"tokens": ["<A>"]}')
    settings = {"model_name": model_folder("qwen3"), "special_token_path": tmp_path / "tokens.json"}
    run = runs.train(lora_config=lora, as_test=True, **settings)
    size = sum(weight.nbytes for weight in run.weights.values())
    assert f"; {size / 1000:.1f} kB on disk" in capsys.readouterr().err
    assert run.summary["export_bytes"] == (run.model / "adapter_model.safetensors").stat().st_size
