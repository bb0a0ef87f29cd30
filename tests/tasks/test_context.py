import json
import math

import peft
import pytest
import torch
import transformers

from tests import reference
from tests.runs import assert_same_run, planned
from tests.tasks.rows import SMALL_HYPERNETWORK, contexts, said, set_up
from trainloop import TrainingError, UsageError
from trainloop.config.flags import config_from_dict
from trainloop.models.device_setup import DeviceSetup
from trainloop.optim.optimizers import parameter_groups
from trainloop.tasks.context.adapters import RowAdapters, Targets
from trainloop.tasks.context.hypernetwork import Hypernetwork, l1_terms, lora_scale
from trainloop.tasks.context.rows import draws_per_epoch, mixing_probabilities
from trainloop.tasks.context.task import accuracy_metrics, accuracy_sums, distillation_losses, teacher_targets
from trainloop.training.loop import Trainer

WITHOUT_SIZES = dict.fromkeys(SMALL_HYPERNETWORK)


@pytest.fixture(autouse=True)
def hypernetwork(runs):
    set_up(runs, "context-to-lora")


def loaded(runs, **settings):
    task, data = planned(config_from_dict(runs.settings(**settings)))
    task.load(DeviceSetup(), data)
    return task, data


def test_the_hand_checked_adapter():
    assert list(map(lora_scale, (1, 4, 8))) == pytest.approx([2, 16, 45.25483])
    model = torch.nn.ModuleDict({"up": torch.nn.Linear(2, 2)})
    x, (a, b) = torch.ones(1, 2), torch.tensor([[1.0, 2], [3, -1]]).view(2, 1, 1, 1, 2)
    plain = model.up(x)
    adapters = RowAdapters(model, Targets(model, {"r": 1, "target_modules": ["up"], "lora_dropout": 0}))
    adapters.use([(torch.cat([a[0], a[0]], 1), torch.cat([b[0], 0 * b[0]], 1))], torch.tensor([0]))
    assert (model.up(x) - plain)[0].tolist() == pytest.approx([18, -6]) and l1_terms([(a, b)]).tolist() == [3.5]
    adapters.clear()
    assert torch.equal(model.up(x), plain)


def test_the_hand_checked_loss_and_metrics(monkeypatch):
    monkeypatch.setattr("trainloop.tasks.context.task.TEACHER_TOKENS", 2)
    teacher = teacher_targets(torch.tensor([[0.6, 0.1, 0.3]]).log())
    loss = distillation_losses(torch.tensor([[0.5, 0.25, 0.25]]).log(), *teacher).item()
    assert (loss, loss + 0.6 * math.log(0.6) + 0.3 * math.log(0.3)) == pytest.approx((0.83178, 0.16409), abs=1e-5)
    sums = accuracy_sums(torch.tensor([True, True, False, True]), [4])
    metrics = accuracy_metrics({name: float(value) for name, value in sums.items()} | {"nll": 4 * math.log(4)})
    assert list(metrics.values()) == pytest.approx([0.75, 2 / 3, 0.5, 4])
    three = {"nll": -math.log(0.5 * 0.25 * 0.125), "labels": 3, "responses": 1}
    assert accuracy_metrics(sums | three)["perplexity"] == pytest.approx(4)


def test_the_mix_of_data_sets(runs):
    assert mixing_probabilities([9000, 950, 50]) == pytest.approx([0.89548, 0.09452, 0.01], abs=1e-5)
    assert mixing_probabilities([1] * 100 + [100]) == pytest.approx([0.005] * 100 + [0.5])
    assert draws_per_epoch([9000, 950, 50]) == [9000, 950, 101]
    paths = [runs.file("large.jsonl", contexts(250)), runs.file("tiny.jsonl", contexts(1))]
    task, data = planned(config_from_dict(runs.settings(train_path=paths)))
    schedule = task.make_schedule(data)
    rows = [row for step in range(1, schedule.steps_per_epoch + 1) for row in schedule.rows(step)]
    assert sorted(rows) == [*range(250), 250, 250, 250]


def test_the_sizes_for_smollm2s_shape(runs, model_folder, tmp_path):
    shape = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "num_attention_heads": 9}
    transformers.LlamaConfig(**shape, num_key_value_heads=3).save_pretrained(tmp_path / "shape")
    transformers.AutoTokenizer.from_pretrained(model_folder()).save_pretrained(tmp_path / "shape")
    task, _ = planned(config_from_dict(runs.settings(model_name=tmp_path / "shape", latent_size=128, lora_config=None)))
    with torch.device("meta"):
        (head,) = task.generator._new_network().heads
    assert (task.generator.encoder.layers, head.weight.numel()) == (7, 8_110_080)
    assert task.generator.targets.plan.total == 30 * 8 * (1536 + 576)


def test_it_starts_as_the_base_model_and_only_the_b_sides_get_a_gradient(runs):
    run = runs.train(as_test=True, eval_at_start=True)
    model, tokenizer = reference.load(runs.common["model_name"])
    nll = torch.cat([each for row in contexts(9, 1) for each, *_ in plain_responses(model, tokenizer, row)])
    assert run.events("eval")[0]["perplexity"] == pytest.approx(nll.mean().exp().item(), rel=1e-4)
    moments = run.tensors(1, "exp_avg")
    assert all(name.startswith("generator.network.") for name in moments)
    assert {name.rpartition(".")[2] for name, moment in moments.items() if moment.any()} == {"gain_b", "shared_b"}


def test_gains_biases_norms_queries_and_the_shared_adapter_are_not_decayed(runs):
    task, _ = loaded(runs)
    decayed = set(parameter_groups(task, 0.01)[0]["params"])
    for name, parameter in task.generator.network.named_parameters():
        assert (parameter in decayed) == (name.endswith(".weight") and "norm" not in name), name


def test_an_adapter_depends_on_neither_padding_nor_its_neighbours_and_features_are_cached(runs):
    task, data = loaded(runs)
    calls, ids = [], sorted((example.extra["context"] for example in data.train.fetch(range(4))), key=len)
    task.generator.encoder.model.register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(task.generator(ids)[0][0][:1], task.generator(ids[:1])[0][0])
    assert len(calls) == 4 and task.tokenizer.decode(ids[0]).startswith("<|im_start|>user\n")
    assert len(task.generator.encoder.model.layers) == 1


def plain_responses(model, tokenizer, row, context=""):
    """For each response: its tokens' negative log-likelihoods, all log-probabilities there, and the tokens."""
    for prompt, response in zip(row["prompts"], row["responses"], strict=True):
        opening, end = f"{context}{prompt}\n", "</s>"
        if tokenizer.chat_template:
            opening = tokenizer.apply_chat_template(
                said("user", context + prompt), add_generation_prompt=True, tokenize=False
            )
            end = "<|im_end|>"
        before, labels = tokenizer.encode(opening), torch.tensor(tokenizer.encode(response + end))
        logprobs = model(torch.tensor([before + labels.tolist()])).logits[0, len(before) - 1 : -1].log_softmax(-1)
        yield -logprobs.gather(1, labels[:, None])[:, 0], logprobs, labels


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_plain_peft_gives_our_logits_losses_and_metrics(runs, model_folder, command, tmp_path, family):
    folder = model_folder() if family == "llama" else model_folder("gpt2", chat_template=None)
    rows = contexts(3, seed=2)
    settings = {"model_name": folder, "test_path": runs.file("three.jsonl", rows), "lr": 2e-2, "l1_coef": 0.1}
    if family == "gpt2":
        settings |= {
            "use_kl_loss": True,
            "per_context_loss": True,
            "encoder_model": model_folder("bert", chat_template=None),
        }
    run = runs.train(**settings)
    task, _ = loaded(runs, init_hypernetwork=run.path, model_name=folder, **WITHOUT_SIZES)
    base, tokenizer = reference.load(folder)
    nll, correct, distilled, l1 = [], [], [], []
    for number, row in enumerate(rows):
        (document := tmp_path / "document.txt").write_text(row["context"] + "\n")
        command("adapt", run.path, "--document", document, "--output-dir", adapter := tmp_path / f"adapter{number}")
        model = peft.AutoPeftModelForCausalLM.from_pretrained(adapter).eval()
        responses = list(plain_responses(model, tokenizer, row))
        batch = task.eval().collate([task.encode(row)])
        task.generator.adapters.use(
            task.generator.network.with_shared(task.generator(batch["contexts"])), *batch["owners"]
        )
        expected = torch.cat([logprobs for _, logprobs, _ in responses])
        torch.testing.assert_close(task.score.distribution(*batch["tokens"]), expected, atol=1e-4, rtol=0)
        assert (expected[0] - next(plain_responses(base, tokenizer, row))[1][0]).abs().max() > 0.01
        nll += [each for each, *_ in responses]
        correct += [logprobs.argmax(1) == labels for _, logprobs, labels in responses]
        teachers = [each.topk(16) for _, each, _ in plain_responses(base, tokenizer, row, row["context"] + "\n\n")]
        by_question = [
            -(p.exp() * q.gather(1, k)).sum(1).mean() for (p, k), (_, q, _) in zip(teachers, responses, strict=True)
        ]
        distilled.append(sum(by_question) / len(by_question))
        factors = peft.get_peft_model_state_dict(model)
        l1.append(sum((w[:2] if "lora_A" in name else w[:, :2]).abs().mean() for name, w in factors.items()) / 2)
    token_loss = sum(distilled) / 3 if family == "gpt2" else torch.cat(nll).mean()
    expected = {"eval_token_loss": token_loss, "eval_l1": sum(l1) / 3, "eval_loss": token_loss + 0.1 * sum(l1) / 3}
    expected |= {"perplexity": torch.cat(nll).mean().exp(), "token_accuracy": torch.cat(correct).float().mean()}
    assert {name: run.summary[name] for name in expected} == pytest.approx(
        {k: float(v) for k, v in expected.items()}, rel=1e-4
    )

    _, logprobs, _ = responses[0]
    answer = command("generate", adapter, "--prompt", row["prompts"][0], "--max-new-tokens", 1)
    assert answer == tokenizer.decode(logprobs[0].argmax()) + "\n"
    assert "trainloop adapt" in command("generate", run.path, "--prompt", "a", status=2)
    document.write_text(" cat" * 300)
    assert "reads at most 256" in command(
        "adapt", run.path, "--document", document, "--output-dir", tmp_path / "x", status=2
    )


def test_no_adapter_stays_active_after_an_update_or_an_evaluation(runs, monkeypatch):
    ids, found, save = torch.tensor([[5, 6, 7]]), [], Trainer.save

    def saving(trainer, *rest):
        with trainer.task.score.own_forward():
            found.append(trainer.task.model(ids).logits)
        save(trainer, *rest)

    monkeypatch.setattr(Trainer, "save", saving)
    runs.train(lr=1e-2, save_steps=2)  # step 2 follows an update, and step 3 an evaluation
    torch.testing.assert_close(found, [reference.load(runs.common["model_name"])[0](ids).logits] * 2)


def test_the_l1_gradient_is_a_mean_over_the_updates_contexts(runs):
    settings = {"global_batch_size": 11, "batch_size_per_device": 2, "max_grad_norm": 0, "as_test": True, "l1_coef": 3}
    found = runs.train(**settings).tensors(1, "exp_avg")["generator.network.heads.0.gain_a"]
    task, data = loaded(runs)
    ((a, _),) = task.generator([example.extra["context"] for example in data.train.fetch(range(11))])
    torch.testing.assert_close(
        10 * found, torch.autograd.grad(3 * a.abs().mean(), task.generator.network.heads[0].gain_a)[0]
    )


def test_recomputation_and_padding_change_nothing(runs):
    settings = {"lr": 1e-3, "lora_config": {"r": 2, "target_modules": ["q_proj", "down_proj"]}}
    plain = runs.train("plain", **settings)
    assert_same_run(runs.train(memory_limit=0.001, no_fast_path=True, **settings), plain)
    assert_same_run(runs.train("tight", memory_limit=0.001, **settings), plain)


def test_repeat_and_negative_prompts_are_added_to_training_alone(runs):
    task, data = loaded(runs, repeat_prob=1, add_negative_prompt=True, use_kl_loss=True)
    rows, examples = contexts(11), data.train.fetch(range(22))
    assert data.train.units.tolist() == [sum(s.labels for s in example.sequences) for example in examples]
    for row, own, negative in zip(rows, examples, examples[11:], strict=False):
        assert task.show(own)[-1] == (row["context"] + "<|im_end|>", True)
        assert len(own.extra["with_context"]) == len(own.sequences) == len(row["prompts"]) + 1
        (prompt, _), (response, _) = task.show(negative)
        (lender,) = (other for other in rows if f"user\n{other['context']}\n\n" in prompt)
        assert lender is not row and response.removesuffix("<|im_end|>") in lender["responses"]
        assert negative.extra["context"] == own.extra["context"]
    assert [len(example.sequences) for example in data.tests["test"].fetch(range(9))] == [1, 2, 3] * 3


def test_the_baseline_is_one_lora_with_the_context_in_the_prompt(runs, command):
    run = runs.train(baseline=True, **WITHOUT_SIZES)
    options = json.loads((run.model / "adapter_config.json").read_text())
    assert (options["lora_alpha"] / options["r"], options["target_modules"]) == (
        pytest.approx(2 * 8**0.5),
        ["down_proj"],
    )
    model, tokenizer = reference.load(run.model)
    rows = [plain_responses(model, tokenizer, row, row["context"] + "\n\n") for row in contexts(9, 1)]
    expected = torch.cat([nll for row in rows for nll, *_ in row]).mean().item()
    evaluated = json.loads(command("evaluate", run.path, "--test-path", runs.common["test_path"]))
    assert [run.summary["eval_loss"], evaluated["eval_loss"]] == pytest.approx([expected] * 2, abs=1e-4)


def test_training_goes_on_from_a_trained_hypernetwork(runs, model_folder):
    first = runs.train("first", lr=1e-2)
    second = runs.train(init_hypernetwork=first.path, eval_at_start=True, **WITHOUT_SIZES)
    assert second.column("eval_loss", "eval")[0] == first.summary["eval_loss"]
    with pytest.raises(UsageError, match="trained with --latent-size 16"):
        runs.train("third", init_hypernetwork=first.path, latent_size=8)
    with pytest.raises(UsageError, match="of another shape"):
        runs.train("third", init_hypernetwork=first.path, model_name=model_folder(num_hidden_layers=4), **WITHOUT_SIZES)


def test_the_guard_catches_an_adapter_of_the_wrong_size(runs, monkeypatch):
    forward = Hypernetwork.forward
    monkeypatch.setattr(Hypernetwork, "forward", lambda *given: [(a[:, :, :1], b) for a, b in forward(*given)])
    with pytest.raises(TrainingError, match="should have 320 parameters, but the hypernetwork generates 224"):
        runs.train()
