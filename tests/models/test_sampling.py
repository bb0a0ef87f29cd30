"""The sampler: its logits, and where its randomness comes from."""

import pytest
import torch
from scipy import stats

from tests import tiny
from tests.runs import LORA, mostly_slow
from trainloop import load_model
from trainloop.models.sampling.choice import Chooser
from trainloop.models.sampling.decoders import OwnCacheDecoder, SharedCacheDecoder
from trainloop.models.sampling.folding import folded
from trainloop.models.sampling.key_values import KeyValues
from trainloop.models.sampling.sampler import DecodeLoop, Request

PROMPTS = [[5] * 20 + [6, 7], [9], [5] * 20 + [8], [30, 31, 32, 33]]
STOPS = range(0, tiny.VOCAB, 25)
RECURRENT = ("mamba", "falcon_h1", "qwen3_5_text", "bloom")


def plain_sample(model, request, number, temperature):
    """One answer alone, with a whole forward for each token."""
    choose, ids = Chooser([(*request.key, number)], temperature), []
    while len(ids) < request.limit and not (ids and ids[-1] in STOPS):
        logits = model(input_ids=torch.tensor([request.ids + ids]), use_cache=False).logits[:, -1]
        ids += choose(logits, [0])[0]
    return ids


@torch.no_grad()
@pytest.mark.parametrize("family", mostly_slow(tiny.FAMILIES, "llama", "gemma2", "gpt2", "mamba"))
def test_a_batch_samples_what_each_answer_would_alone(model_folder, family):
    language_model = load_model(model_folder(family)).language_model.eval()
    decoder = language_model.decode_loop.decoder_class
    assert decoder is (OwnCacheDecoder if family in RECURRENT else SharedCacheDecoder)
    requests = [Request(ids, limit=6 if len(ids) == 4 else 40, key=(1, row)) for row, ids in enumerate(PROMPTS)]
    found = DecodeLoop(language_model.score, decoder, STOPS)(requests, count=3, temperature=0.8)
    plain = tiny.model(family)
    expected = [[plain_sample(plain, request, number, 0.8) for number in range(3)] for request in requests]
    assert [[sample.ids for sample in group] for group in found] == expected
    assert len({len(sample.ids) for group in found for sample in group}) > 3
    assert all(sample.stopped == (sample.ids[-1] in STOPS) for group in found for sample in group)


def test_tokens_are_drawn_with_their_probabilities():
    logits, draws = torch.linspace(-1, 2, 11).roll(4), 20_000  # 11 is no square, so the last block is short
    choose = Chooser([(0, answer) for answer in range(200)], temperature=1.5)
    results = [choose(logits.expand(200, -1), range(200)) for _ in range(draws // 200)]
    counts = torch.tensor([tokens for tokens, _ in results]).flatten().bincount()
    probabilities = (logits.double() / 1.5).softmax(0)
    assert stats.chisquare(counts, probabilities * draws).pvalue > 0.01
    assert results[0][1] == pytest.approx([stats.entropy(probabilities)] * 200, rel=1e-5)


def test_rounding_noise_in_a_large_vocabulary_changes_no_token():
    torch.manual_seed(0)
    logits, keys = torch.randn(100, 50_000), [(answer,) for answer in range(100)]
    noisy = logits + 1e-4 * torch.randn_like(logits)
    assert Chooser(keys, 1.0)(logits, range(100))[0] == Chooser(keys, 1.0)(noisy, range(100))[0]


@torch.no_grad()
def test_each_prompt_runs_once_and_finished_answers_leave(model_folder):
    language_model, lengths = load_model(model_folder()).language_model.eval(), []
    sampler = DecodeLoop(language_model.score, language_model.decode_loop.decoder_class, STOPS)
    embedding = language_model.transformer.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].numel()))
    groups = sampler([Request(ids, 30, (row,)) for row, ids in enumerate(PROMPTS)], count=4, temperature=1)
    assert lengths[0] == 20 + 2 + 1 + 1 + 4
    assert sum(lengths[1:]) == sum(len(sample.ids) - 1 for group in groups for sample in group)


@torch.no_grad()
@pytest.mark.parametrize("onednn", [False, True])
def test_folding_gives_the_adapters_logits_and_changes_no_weight(model_folder, onednn):
    language_model = load_model(model_folder("qwen2"), lora_config=LORA | {"init_lora_weights": False}).language_model
    model, ids = language_model.transformer, torch.tensor([PROMPTS[0]])
    with language_model.score.own_forward():
        before = model(input_ids=ids).logits
        with folded(model, onednn):
            model.model.layers[0].mlp.up_proj.lora_B["default"].weight.neg_()  # it is not read again
            torch.testing.assert_close(model(input_ids=ids).logits, before)
            model.model.layers[0].mlp.up_proj.lora_B["default"].weight.neg_()
        assert torch.equal(model(input_ids=ids).logits, before)


@pytest.mark.no_shortcuts
def test_a_wrong_decoder_is_left_out(model_folder, monkeypatch):
    hidden = KeyValues._hidden
    monkeypatch.setattr(KeyValues, "_hidden", lambda self, window: hidden(self, None))
    assert load_model(model_folder("mistral")).language_model.decode_loop.decoder_class is OwnCacheDecoder
