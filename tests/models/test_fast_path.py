import peft
import pytest
import torch

from tests import reference, tiny
from tests.runs import LORA, first_are_quick
from trainloop.data.example import Tokens
from trainloop.models.check import self_check
from trainloop.models.fast import attention, head, scoring
from trainloop.models.fast.batch import Layout
from trainloop.models.fast.head import LogitTransform
from trainloop.models.fast.path import FastPath
from trainloop.models.fast.scoring import Scorer
from trainloop.models.miniature import probe_rows

pytestmark = pytest.mark.no_shortcuts

FAST = FastPath("packed", True)
LONGROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}


def rows(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [Tokens(torch.randint(tiny.VOCAB, (n,), generator=generator).tolist(), [True] * n) for n in lengths]


def score(model, route, sequences, **options):
    scorer = Scorer(model, route)
    return scorer(scorer.collate(sequences), **options)


def own_logprobs(model, sequences):
    ids = [torch.tensor(sequence.ids) for sequence in sequences]
    return torch.cat(
        [model(input_ids=i[None]).logits[0, :-1].log_softmax(-1).gather(1, i[1:, None])[:, 0] for i in ids]
    )


def checked_path(model):
    """The layout and the head that the start-up check chooses."""
    probes = probe_rows(model.eval(), 100)
    own = self_check.own_logprobs(model, probes)
    return self_check.choose_fast_path(
        model, FAST.techniques, own, lambda path: self_check.scored_by(Scorer(model, path), probes)
    ).fast_path


def gradients(model, loss):
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    return dict(zip(trained, torch.autograd.grad(loss, list(trained.values())), strict=True))


@pytest.mark.parametrize(
    ("family", "overrides", "layout"),
    first_are_quick(
        4,
        [
            ("bloom", {}, "padded"),
            *[
                (name, {}, "packed")
                for name in ("llama", "gemma2", "qwen3_moe", "mistral", "qwen2", "qwen3", "gpt2", "phi")
            ],
            *[(name, {}, "packed") for name in ("phi3", "cohere", "granite", "mixtral")],
            *[(name, {}, "packed") for name in ("qwen3_5_text", "qwen3_next", "falcon_h1")],
            ("mamba", {}, "padded"),
            # Its rotary frequencies depend on the longest row in the batch.
            ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 32}, "one row"),
        ],
    ),
)
def test_every_family_trains_as_its_own_forward_does(runs, model_folder, family, overrides, layout, capsys):
    folder = model_folder(family, **overrides)
    run = runs.train(model_name=folder, router_aux_loss_coef=0)
    losses, norms, _ = reference.train(folder, runs.common["train_path"], 3)
    assert run.column("train_loss_batch") == pytest.approx(losses, abs=1e-4)
    assert run.column("grad_norm") == pytest.approx(norms, abs=1e-4, rel=1e-4)
    assert run.summary["route"].startswith(layout) and "head in chunks" in run.summary["route"]
    assert ("Not exact for this model: packed rows" in capsys.readouterr().err) == (layout != "packed")

    adapted = runs.train("lora", model_name=folder, lora=True, lr=0.02)
    of_adapters = {"folded_lora", "expert_lora", "fused_gate"}
    assert set(adapted.summary["route"].split(", ")) - of_adapters == set(run.summary["route"].split(", "))
    assert "folded_lora" in adapted.summary["route"] and "fused_norm" in run.summary["route"]
    assert ("shared_prefixes" in run.summary["route"]) == (layout == "packed")
    for result in (run, adapted):
        exported = reference.eval_loss(result.model, runs.common["test_path"])
        assert result.summary["eval_loss"] == pytest.approx(exported, abs=1e-4)


@pytest.mark.parametrize("kernel", ["eager", "sdpa"])
def test_packed_rows_cannot_see_each_other(kernel):
    model = tiny.model()
    model.set_attn_implementation(kernel)
    first, second = rows(9, 14)
    alone = own_logprobs(model, [second])
    packed = score(model, FAST, [first, second])
    assert packed.label_counts == [8, 13]
    torch.testing.assert_close(packed.logprobs[8:], alone)
    assert torch.equal(score(model, FAST, [*rows(9, seed=1), second]).logprobs[8:], packed.logprobs[8:])


@pytest.mark.parametrize("summed", [True, False])
@pytest.mark.parametrize(
    ("family", "lora"),
    [
        ("llama", {"target_modules": ["lm_head"], "init_lora_weights": False}),
        ("qwen3", {"target_modules": ["q_proj"], "init_lora_weights": False, "trainable_token_indices": [3, 5]}),
        *[(family, None) for family in ("phi", "gemma2", "cohere", "granite")],
    ],
)
def test_the_chunked_head_equals_the_models_own(family, lora, summed, monkeypatch):
    monkeypatch.setattr(scoring, "LOGITS_PER_CHUNK", {"cpu": 0})
    model, sequences = tiny.model(family), rows(100, 70, 5)
    if family == "phi":
        torch.nn.init.normal_(model.lm_head.bias)
    if lora:
        peft.get_peft_model(model, peft.LoraConfig(**lora))
    weights = torch.full((172,), 0.01) if summed else torch.randn(172) / 100
    expected = own_logprobs(model, sequences)
    expected_gradients = gradients(model, expected @ weights)
    scores = score(model, FAST, sequences, summed=summed)
    torch.testing.assert_close(scores.logprobs, expected)
    found = gradients(model, scores.total / 100 if summed else scores.logprobs @ weights)
    torch.testing.assert_close(found, expected_gradients)
    assert all(gradient.any() for gradient in found.values())


def leaky_attention(module, query, key, value, mask, layout, **options):
    return attention.packed_attention(module, query, key, value, mask, Layout([sum(layout.lengths)], [[0]]), **options)


def windowless_attention(*arguments, **options):
    return attention.packed_attention(*arguments, **options | {"sliding_window": None})


def attention_with_a_wrong_backward(module, query, key, *arguments, **options):
    return attention.packed_attention(module, query, key.detach(), *arguments, **options)


@pytest.mark.parametrize(
    ("wrong", "symptom"),
    first_are_quick(
        1,
        [
            (leaky_attention, "loss is off"),
            (windowless_attention, "loss is off"),
            (attention_with_a_wrong_backward, "gradient"),
        ],
    ),
)
def test_the_check_catches_wrong_attention_and_the_run_stays_right(
    runs, model_folder, monkeypatch, capsys, wrong, symptom
):
    monkeypatch.setitem(attention.AttentionInterface._global_mapping, attention.PACKED_ATTENTION, wrong)
    folder = model_folder("mistral", sliding_window=56)  # longer than the check's ordinary rows
    run = runs.train(model_name=folder, lora_config=LORA)
    assert run.summary["route"].startswith("padded") and symptom in capsys.readouterr().err
    losses, *_ = reference.train(folder, runs.common["train_path"], 3, lora=LORA)
    assert run.column("train_loss_batch") == pytest.approx(losses, abs=1e-4)


def test_the_check_catches_a_logit_scale_that_it_does_not_know(monkeypatch):
    monkeypatch.setattr(LogitTransform, "of", lambda config: LogitTransform())
    assert checked_path(tiny.model("granite")) == FastPath("packed", False)


def test_the_check_uses_an_adapter_that_is_not_zero(runs, monkeypatch):
    monkeypatch.setattr(head, "as_matrix", lambda module: (module.weight, None))
    run = runs.train(lora_config={"target_modules": ["lm_head"]}, as_test=True)
    assert run.summary["route"].startswith("packed rows, the model's own head")


@pytest.mark.parametrize("head_trains", [True, False])
def test_the_head_in_fp16_stays_in_range_under_the_loss_scale(head_trains):
    """Summed over the labels before the scale applies, these gradients would pass fp16's largest number."""
    torch.manual_seed(0)
    hidden, targets = (torch.randn(2000, 8) + 200).requires_grad_(), torch.zeros(2000, dtype=torch.long)
    layer = torch.nn.Linear(8, 50).requires_grad_(head_trains)
    layer.weight.data.mul_(0.01)
    inputs = [hidden, *layer.parameters()] if head_trains else [hidden]
    expected = torch.autograd.grad(head.pick_logprobs(layer(hidden), targets).sum() * 64 / 2000, inputs)
    options = head.HeadOptions(LogitTransform(), 50 * 700, sharded=False, summed=True, onednn=False)
    with torch.autocast("cpu", torch.float16):
        _, total = head.head_logprobs(layer, layer.forward, hidden, options, targets)
    for found, right in zip(torch.autograd.grad(total * 64 / 2000, inputs), expected, strict=True):
        assert (found - right).norm() < 0.005 * right.norm()
