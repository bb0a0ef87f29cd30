"""A model object after a run, and given again. Runs on folders are the reference."""

import copy
import json
import signal

import peft
import pytest
import torch
import transformers

import trainloop
from tests import reference, tiny
from tests.runs import LORA, assert_same_run, first_are_quick, mostly_slow
from tests.tasks.rows import said, set_up
from tests.test_objects import load
from trainloop import UsageError
from trainloop.models.memory.allocator import release_memory
from trainloop.models.origin import check_follows_its_config, is_as_named

IDS = torch.tensor([[5, 9, 17, 30, 8]])
METHODS = {
    "lora": {"lora_config": LORA},
    "full": {},
    "tokens": {"lora_config": LORA, "special_token_path": "TOKENS"},
    "saved modules": {"lora_config": LORA | {"modules_to_save": ["norm"], "use_dora": True}},
    "embeddings": {
        "lora_config": LORA | {"target_modules": ["embed_tokens", "q_proj"]},
        "special_token_path": "TOKENS",
    },
}


@pytest.fixture
def method(request, tmp_path):
    (tmp_path / "tokens.json").write_text('{"tokens": ["a cat"]}')
    return {
        name: tmp_path / "tokens.json" if value == "TOKENS" else value for name, value in METHODS[request.param].items()
    }


@torch.no_grad()
def assert_same_logits(model, other):
    torch.testing.assert_close(model(input_ids=IDS).logits, other(input_ids=IDS).logits)


def ctrl_c_at(step):
    return lambda event: (
        signal.raise_signal(signal.SIGINT) if (event["event"], event["step"]) == ("step", step) else None
    )


@pytest.mark.parametrize("method", mostly_slow(METHODS, "lora"), indirect=True)
def test_what_it_saves_loads_with_the_same_logits(runs, tmp_path, method):
    model = load(runs)
    run = runs.train(model=model, model_name=None, **method)
    for name, each in {"itself": model, "copy": copy.deepcopy(model)}.items():
        each.save_pretrained(tmp_path / name)
        saved, info = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name, output_loading_info=True)
        assert not info["missing_keys"] and not info["unexpected_keys"]
        assert_same_logits(saved, model)
    assert_same_logits(model, reference.load(run.model)[0])


@pytest.mark.parametrize("method", mostly_slow(METHODS, "lora", "full"), indirect=True)
def test_ctrl_c_saves_and_raises_and_the_same_object_resumes(runs, method):
    settings = method | {"max_steps": 4, "replay": True}  # whose rows the starting weights write
    model = load(runs)
    with pytest.raises(KeyboardInterrupt):
        runs.train(model=model, model_name=None, callbacks=[ctrl_c_at(2)], **settings)
    assert runs["run"].summary["status"] == "interrupted" and runs["run"].checkpoints[-1] < 4
    run, unbroken = runs.train(model=model, model_name=None, resume=True, **settings), runs.baseline(**settings)
    assert_same_run(run, unbroken, tolerance=0)
    assert_same_logits(model, reference.load(unbroken.model)[0])


@pytest.mark.parametrize("method", mostly_slow(METHODS, "lora"), indirect=True)
def test_a_cell_that_is_run_again_gives_the_same_run(runs, method):
    model = load(runs)
    for _ in range(2):
        run = runs.train(model=model, model_name=None, overwrite=True, **method)
    assert_same_run(run, runs.baseline(**method), tolerance=0)


@pytest.mark.parametrize("export_is_gone", mostly_slow([False, True], False))
@pytest.mark.parametrize("method", mostly_slow([name for name in METHODS if name != "full"], "lora"), indirect=True)
def test_the_same_object_is_a_next_stage(runs, method, export_is_gone):
    model = load(runs)
    first = runs.train("first", model=model, model_name=None, **method)
    later = {"train_path": runs.file("later.jsonl", tiny.rows(8, seed=5))}
    expected = runs.train("by path", init_adapter=first.path, **later)
    if export_is_gone:
        first.path.rename(runs.folder / "moved")
    second = runs.train("second", model=model, model_name=None, lora_config=method["lora_config"], **later)
    assert_same_run(second, expected, tolerance=0)
    stages = json.loads((second.model / "trainloop.json").read_text())["stages"]
    assert [stage["task"] for stage in stages] == ["lm", "lm"]


@pytest.mark.parametrize("method", mostly_slow(["tokens", "saved modules", "embeddings"], "tokens"), indirect=True)
def test_the_model_of_a_result_is_a_next_stage(runs, method):
    first = trainloop.train(**runs.settings("first", **method))
    model = first.model
    with pytest.raises(UsageError, match="cannot go back"):
        runs.train("first", model=model, model_name=None, overwrite=True)
    trainloop.check(**runs.settings(model=model, model_name=None))
    assert_same_logits(model, reference.load(runs["first"].model)[0])

    expected = runs.train("by path", init_adapter=first)
    assert_same_run(runs.train(model=model, model_name=None), expected, tolerance=0)
    assert_same_logits(model, reference.load(expected.model)[0])


STARTS = [
    *("merged", "configured", "exported", "interrupted", "overwritten"),
    *("adapted anew", "built", "resized", "scaled", "drawn"),
]


def model_that_was(how, runs):
    """With its tokenizer, if no folder has that."""
    model, name = load(runs), runs.common["model_name"]
    if how in ("exported", "overwritten"):
        runs.train("first", model=model, model_name=None)
        if how == "overwritten":
            runs.train("first", overwrite=True, seed=3, lr=0.1)
    elif how == "interrupted":
        with pytest.raises(KeyboardInterrupt):
            runs.train("first", model=model, model_name=None, callbacks=[ctrl_c_at(1)])
    elif how == "merged":
        model = peft.PeftModel.from_pretrained(model, runs.baseline(lora_config=LORA).model).merge_and_unload()
    elif how == "adapted anew":
        adapted = peft.get_peft_model(model, peft.LoraConfig(**LORA))
        runs.train("first", model=adapted, model_name=None)
        model = peft.get_peft_model(adapted.merge_and_unload(), peft.LoraConfig(**LORA))
    elif how == "built":
        return tiny.model(), tiny.tokenizer()
    elif how == "resized":
        tokenizer = tiny.tokenizer()
        tokenizer.add_tokens(["a cat"])
        model.resize_token_embeddings(len(tokenizer))
        return model, tokenizer
    elif how == "scaled":
        rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
        model = transformers.AutoModelForCausalLM.from_pretrained(name, rope_parameters=rope)
    elif how == "configured":  # which shows in no weight and no buffer
        model = transformers.AutoModelForCausalLM.from_pretrained(name, hidden_act="relu", rms_norm_eps=0.1)
    elif how == "drawn":
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(name))
    return model, None


@pytest.mark.parametrize("how", first_are_quick(2, STARTS))
def test_an_adapter_names_the_weights_that_it_was_trained_on(runs, how):
    model, tokenizer = model_that_was(how, runs)
    result = trainloop.train(**runs.settings(model=model, tokenizer=tokenizer, model_name=None, lora=True))
    assert_same_logits(model, reference.load(runs["run"].model)[0])
    assert_same_logits(model, result.model)


@pytest.mark.parametrize("how", first_are_quick(1, [how for how in [*STARTS, "loaded"] if how != "adapted anew"]))
def test_full_tuning_is_compared_with_the_weights_that_it_started_from(runs, how):
    model, tokenizer = model_that_was(how, runs)
    result = trainloop.train(**runs.settings(model=model, tokenizer=tokenizer, model_name=None, lr=1e-12))
    assert result["trainable_parameters"] == model.num_parameters()
    base, tuned = trainloop.compare(result, max_new_tokens=1).values()
    assert base["eval_loss"] == pytest.approx(tuned["eval_loss"], abs=1e-5)


def after_a_first_stage(how, runs):
    if how == "merged":
        return trainloop.train(**runs.settings("first", lora_config=LORA)).model.merge_and_unload()
    if how == "edited":
        model = transformers.AutoModelForCausalLM.from_pretrained(runs.train("first").model)
        model.lm_head.weight.data *= 2
        return model
    model = load(runs)
    with pytest.raises(KeyboardInterrupt):
        runs.train("first", model=model, model_name=None, lora=how == "adapted", callbacks=[ctrl_c_at(1)])
    return model


@pytest.mark.parametrize("how", first_are_quick(1, ["merged", "edited", "interrupted", "adapted"]))
def test_weights_that_no_export_has_keep_their_history(runs, how):
    model, new_rows = after_a_first_stage(how, runs), tiny.rows(5, seed=1)
    rows = {"train_data": tiny.rows(8, seed=5), "test_data": tiny.rows(11, seed=0)[:3] + new_rows}
    for _ in range(2):
        settings = runs.settings(model=model, model_name=None, train_path=None, test_path=None, overwrite=True)
        result = trainloop.train(**settings | rows)
        assert result["training_rows_left_out"] == 3
    bare, _ = trainloop.compare(result, baseline="base", max_new_tokens=1).values()
    assert bare["eval_loss"] == pytest.approx(reference.eval_loss(runs.common["model_name"], runs.common["test_path"]))
    start, _ = trainloop.compare(result, max_new_tokens=1).values()
    assert start["eval_loss"] != pytest.approx(bare["eval_loss"])


@pytest.mark.parametrize(
    ("family", "edit"),
    [
        ("llama", lambda model: setattr(model.config, "rms_norm_eps", 0.1)),
        ("llama", lambda model: model.config.rope_parameters.update(rope_theta=10.0)),
        ("mixtral", lambda model: setattr(model.config, "num_experts_per_tok", 1)),
        ("llama", lambda model: setattr(model, "lm_head", torch.nn.Linear(32, tiny.VOCAB))),
    ],
)
def test_an_object_that_no_files_would_give_back_is_refused(runs, model_folder, family, edit):
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder(family))
    edit(model)
    with pytest.raises(UsageError, match="than its config describes"):
        runs.train(model=model, model_name=None)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.TOWERS, *tiny.ENCODERS])
def test_every_family_is_as_named_and_follows_its_config(tmp_path, family, dtype):
    built = tiny.model_with_tower(family) if family in tiny.TOWERS else tiny.model(family)
    built.save_pretrained(tmp_path)
    model = type(built).from_pretrained(tmp_path).to(dtype).train()
    check_follows_its_config(model)
    assert is_as_named(model, revision=None)


def test_a_check_without_a_folder_is_of_a_next_stage(runs, monkeypatch):
    monkeypatch.chdir(runs.folder)
    model = load(runs)
    runs.train("runs/first", model=model, model_name=None, lora=True, as_test=True)
    assert trainloop.check(model=model)["method"] == "lora"


@pytest.mark.parametrize("dtype", first_are_quick(1, [torch.bfloat16, torch.float32]))
def test_an_unchanged_object_keeps_its_name(runs, dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(runs.common["model_name"], dtype=dtype)
    model.config.use_cache, model.config.pad_token_id = False, 3
    run = runs.train(model=model, model_name=None, lora=True, as_test=True)
    assert peft.PeftConfig.from_pretrained(run.model).base_model_name_or_path == str(runs.common["model_name"])


@pytest.mark.slow
@pytest.mark.parametrize("task", ["lm", "classification", "reward", "embedding", "dpo"])
def test_a_next_stage_starts_from_the_export_and_needs_no_copy(runs, task):
    model = load(runs if task == "lm" else set_up(runs, task))
    runs.train("first", model=model, model_name=None, as_test=True)
    second = runs.train("second", model=model, model_name=None, as_test=True)
    assert json.loads((second.path / "start_paths.json").read_text())["model_name"] == str(runs["first"].model)


@pytest.mark.slow
def test_a_base_in_the_cache_keeps_its_pooling_and_prompts(runs, tmp_path, model_folder):
    from sentence_transformers import SentenceTransformer

    set_up(runs, "embedding", as_test=True)
    base = SentenceTransformer(model_folder("bert", chat_template=None), prompts={"query": "a cat "}, truncate_dim=12)
    base[1].pooling_mode = "cls"
    base.save(str(tmp_path / "base"))
    model = transformers.AutoModel.from_pretrained(tmp_path / "base")
    model.get_input_embeddings().weight.data *= 2
    exported = SentenceTransformer(str(runs.train(model=model, model_name=None).model))
    assert (exported[1].pooling_mode, exported.prompts["query"], exported.truncate_dim) == ("cls", "a cat ", 12)


@pytest.mark.slow
@pytest.mark.parametrize("first", [{"unfreeze": ["model.norm"]}, {"lora_config": LORA | {"modules_to_save": ["norm"]}}])
def test_what_one_stage_froze_trains_in_the_next(runs, first):
    model = load(runs)
    if "lora_config" in first:
        model, first = peft.get_peft_model(model, peft.LoraConfig(**first["lora_config"])), {}
    runs.train("first", model=model, model_name=None, as_test=True, **first)
    model = model if first else model.merge_and_unload()
    run = runs.train(model=model, model_name=None, as_test=True)
    assert run.summary["trainable_parameters"] == model.num_parameters()


@pytest.mark.parametrize("method", mostly_slow(["lora", "full"], "lora"), indirect=True)
def test_it_stops_where_its_export_does(runs, method):
    model = load(runs)
    rows = [{"messages": said("user", row["prompt"]) + said("assistant", "yes")} for row in tiny.rows(8)]
    run = runs.train(model=model, model_name=None, train_path=runs.file("chats.jsonl", rows), as_test=True, **method)
    stop_tokens = transformers.GenerationConfig.from_pretrained(run.model).eos_token_id
    assert model.generation_config.eos_token_id == stop_tokens != load(runs).generation_config.eos_token_id


@pytest.mark.slow
def test_a_next_stage_keeps_the_added_tokens(runs, tmp_path):
    (tmp_path / "tokens.json").write_text('{"tokens": ["a cat"]}')
    model, tokenizer = load(runs), tiny.tokenizer()
    with pytest.raises(KeyboardInterrupt):
        tokens = {"tokenizer": tokenizer, "special_token_path": tmp_path / "tokens.json"}
        runs.train("first", model=model, model_name=None, callbacks=[ctrl_c_at(1)], **tokens)
    with pytest.raises(UsageError, match="tokenizer= lacks a cat"):
        runs.train(model=model, model_name=None, tokenizer=tokenizer)
    assert "a cat" in reference.load(runs.train(model=model, model_name=None, as_test=True).model)[1].get_vocab()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "modernbert", "tokens", "biases"])
def test_a_peft_model_saves_all_that_the_run_has_trained(runs, tmp_path, model_folder, kind):
    options, settings, loader = {"r": 4, "target_modules": "all-linear"}, {}, peft.AutoPeftModelForCausalLM
    if kind == "tokens":
        (tmp_path / "tokens.json").write_text('{"tokens": ["a cat"]}')
        settings["special_token_path"] = tmp_path / "tokens.json"
    elif kind == "biases":
        runs.common["model_name"], options["bias"] = model_folder("qwen2"), "all"
    else:
        set_up(runs, "classification", model_name=model_folder(kind))
        options = {"task_type": "SEQ_CLS", "target_modules": ["query" if kind == "bert" else "Wqkv"]}
        classifier = transformers.AutoModelForSequenceClassification
        classifier.from_pretrained(runs.common["model_name"], num_labels=3).save_pretrained(tmp_path / "base")
        tiny.tokenizer().save_pretrained(tmp_path / "base")
        runs.common["model_name"], loader = tmp_path / "base", peft.AutoPeftModelForSequenceClassification
    adapted = peft.get_peft_model(load(runs), peft.LoraConfig(**options))
    losses = [runs.train(model=adapted, model_name=None, overwrite=True, **settings).summary["eval_loss"] for _ in "ab"]
    assert losses[0] == losses[1]
    adapted.save_pretrained(tmp_path / "saved")
    transformers.AutoTokenizer.from_pretrained(runs["run"].model).save_pretrained(tmp_path / "saved")
    assert_same_logits(adapted, loader.from_pretrained(tmp_path / "saved"))


def test_what_the_user_changes_between_two_runs_stays(runs):
    model = load(runs)
    first_rows = model.get_input_embeddings().weight.clone()
    runs.train(model=model, model_name=None, as_test=True)
    model.get_input_embeddings().requires_grad_(False)
    model.config.note = "mine"
    runs.train(model=model, model_name=None, as_test=True, overwrite=True)
    assert torch.equal(model.get_input_embeddings().weight, first_rows) and model.config.note == "mine"


def test_an_earlier_stages_cell_cannot_be_run_again(runs):
    model = load(runs)
    for name in ("first", "second"):
        runs.train(name, model=model, model_name=None, lora=True, as_test=True)
    with pytest.raises(UsageError, match="cannot go back"):
        runs.train("first", model=model, model_name=None, lora=True, overwrite=True)


def test_a_new_peft_model_trains_from_its_own_factors(runs, tmp_path, command):
    adapted = peft.get_peft_model(load(runs), peft.LoraConfig(**LORA))
    adapted.save_pretrained(tmp_path / "new")
    run = runs.train(model=adapted, model_name=None)
    assert_same_run(run, runs.train("by path", init_adapter=tmp_path / "new"), tolerance=0)
    assert_same_logits(adapted, reference.load(run.model)[0])
    adapted.save_pretrained(tmp_path / "trained")
    assert_same_logits(adapted, peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "trained"))
    assert "unknown" not in command("compare", run.path, "--output", tmp_path / "page.html", "--max-new-tokens", 1)


@pytest.mark.slow
def test_a_script_with_a_new_peft_model_resumes(runs):
    def new():
        return peft.get_peft_model(load(runs), peft.LoraConfig(**LORA))

    first = new()
    unbroken = runs.train("unbroken", model=copy.deepcopy(first), model_name=None, max_steps=4)
    with pytest.raises(KeyboardInterrupt):
        runs.train(model=first, model_name=None, max_steps=4, callbacks=[ctrl_c_at(1)])
    assert_same_run(runs.train(model=new(), model_name=None, max_steps=4, resume=True), unbroken, tolerance=1e-6)


@pytest.mark.parametrize(
    "loader", first_are_quick(1, [peft.AutoPeftModelForCausalLM, transformers.AutoModelForCausalLM])
)
def test_a_loaded_adapter_is_the_start_and_the_reference(runs, loader):
    first = runs.baseline(lora_config=LORA)
    set_up(runs, "dpo")
    model = loader.from_pretrained(first.model)
    run = runs.train(model=model, model_name=None)
    assert_same_run(run, runs.train("by path", init_adapter=first.path), tolerance=0)
    assert_same_logits(model, reference.load(run.model)[0])
    model.save_pretrained(runs.folder / "saved")
    assert_same_logits(model, loader.from_pretrained(runs.folder / "saved"))


@pytest.mark.slow
@pytest.mark.parametrize("task", ["classification", "reward", "embedding", "dpo", "grpo", "distill"])
@pytest.mark.parametrize("lora", [None, LORA], ids=["full", "lora"])
def test_every_kind_of_model_resumes_and_goes_on(runs, tmp_path, task, lora):
    set_up(runs, task, lora_config=lora, max_steps=3)
    model = load(runs)
    with pytest.raises(KeyboardInterrupt):
        runs.train(model=model, model_name=None, callbacks=[ctrl_c_at(1)])
    first = runs.train(model=model, model_name=None, resume=True)
    assert_same_run(first, runs.baseline(), tolerance=0)
    start = {"init_adapter": first.path, "lora_config": None} if lora else {"model_name": first.model}
    assert_same_run(runs.train("next", model=model, model_name=None), runs.train("by path", **start), tolerance=1e-6)
    model.save_pretrained(tmp_path / "saved")
    assert_same_logits(model, type(model).from_pretrained(tmp_path / "saved"))


@pytest.mark.parametrize("method", mostly_slow(METHODS, "lora"), indirect=True)
def test_a_run_that_is_refused_leaves_the_object_as_it_was(runs, method):
    model = load(runs)
    runs.train(model=model, model_name=None, **method)
    before = copy.deepcopy(model)
    with pytest.raises(UsageError, match="not the run that was saved"):
        runs.train(model=model, model_name=None, resume=True, lr=0.5, **method)
    trainloop.check(**runs.settings("other", model=model, model_name=None))
    torch.testing.assert_close(model.state_dict(), before.state_dict(), atol=0, rtol=0)


def test_resuming_a_finished_run_gives_a_fresh_object_its_weights(runs):
    run, model = runs.train(lora_config=LORA), load(runs)
    runs.train(model=model, model_name=None, lora_config=LORA, resume=True)
    assert_same_logits(model, reference.load(run.model)[0])


def with_two_adapters(model):
    model.add_adapter("other", peft.LoraConfig(**LORA))


@pytest.mark.parametrize(
    ("change", "settings", "message"),
    [
        (with_two_adapters, {}, "default, other"),
        (lambda model: model.merge_adapter(), {}, "merged or switched off"),
        (lambda model: model.get_input_embeddings().requires_grad_(True), {}, "embed_tokens.*modules_to_save"),
        (lambda model: model.model.model.layers[0].mlp.up_proj.set_scale("default", 0.5), {}, "another scale"),
        (lambda model: setattr(model.peft_config["default"], "lora_alpha", 64), {}, "another scale"),
        (lambda model: None, {"lora_r": 2}, "Drop lora_r="),
        (lambda model: None, {"lora": False}, "merge_and_unload"),
    ],
)
def test_an_adapter_that_would_not_train_as_the_user_means_is_refused(runs, change, settings, message):
    adapted = peft.get_peft_model(load(runs), peft.LoraConfig(**LORA))
    change(adapted)
    names = list(adapted.state_dict())
    with pytest.raises(UsageError, match=message):
        runs.train(model=adapted, model_name=None, **settings)
    assert list(adapted.state_dict()) == names


def test_an_adapter_that_unties_the_embeddings_is_refused_with_the_fix(runs, model_folder):
    def adapted(**options):
        model = transformers.AutoModelForCausalLM.from_pretrained(model_folder("llama", tie_word_embeddings=True))
        return peft.get_peft_model(model, peft.LoraConfig(**LORA, **options))

    with pytest.raises(UsageError, match="List both under modules_to_save, with ensure_weight_tying=True"):
        runs.train(model=adapted(modules_to_save=["lm_head"]), model_name=None)
    model = adapted(modules_to_save=["lm_head", "embed_tokens"], ensure_weight_tying=True)
    run = runs.train(model=model, model_name=None, as_test=True)
    assert_same_logits(model, reference.load(run.model)[0])


@pytest.mark.no_shortcuts
def test_ctrl_c_is_not_lost_in_a_finaliser():
    class Garbage:
        def __del__(self):
            signal.raise_signal(signal.SIGINT)

    garbage = Garbage()
    garbage.itself = garbage
    with pytest.raises(KeyboardInterrupt):
        del garbage
        release_memory()
