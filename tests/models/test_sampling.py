"""The sampler: its logits, and where its randomness comes from."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
import transformers
from scipy import stats

from tests import tiny
from tests.models.test_graphs import captures  # noqa: F401
from tests.runs import LORA, assert_same_run, first_are_quick, mostly_slow
from tests.tasks.rows import set_up
from trainloop import load_model
from trainloop.models.fast.graphs import Graphs
from trainloop.models.sampling import decode_loop
from trainloop.models.sampling.choice import Chooser, as_seed, random_bits
from trainloop.models.sampling.decode_loop import DecodeLoop, Request, folded
from trainloop.models.sampling.decoders import OwnCacheDecoder, SharedCacheDecoder
from trainloop.models.sampling.key_values import LayerStep

PROMPTS = [[5] * 20 + [6, 7], [9], [5] * 20 + [8], [30, 31, 32, 33]]
STOPS = range(0, tiny.VOCAB, 25)
REQUESTS = [Request(ids, limit=6 if len(ids) == 4 else 40, key=(1, row)) for row, ids in enumerate(PROMPTS)]
UNPACKED = ("mamba", "bloom")


def plain_sample(model, request, number, temperature):
    """One answer alone, with a whole forward for each token."""
    seed, ids, logprobs = torch.tensor([as_seed((*request.key, number))]), [], []
    while len(ids) < request.limit and not (ids and ids[-1] in STOPS):
        logits = model(input_ids=torch.tensor([request.ids + ids]), use_cache=False).logits[:, -1]
        ids.append(int(Chooser(temperature)(logits, seed, torch.tensor([len(ids)]))[0]))
        logprobs.append(float((logits[0] / temperature).log_softmax(0)[ids[-1]]))
    return ids, logprobs


def assert_samples_alone(found, requests, family):
    plain = tiny.model(family)
    for request, group in zip(requests, found, strict=True):
        for number, sample in enumerate(group):
            ids, logprobs = plain_sample(plain, request, number, 0.8)
            assert sample.ids == ids and sample.logprobs == pytest.approx(logprobs, abs=1e-4)
    assert len({len(sample.ids) for group in found for sample in group}) > 3
    assert all(sample.stopped == (sample.ids[-1] in STOPS) for group in found for sample in group)


@torch.no_grad()
@pytest.mark.parametrize("family", mostly_slow(tiny.FAMILIES, "gemma2", "mamba"))
def test_a_batch_samples_what_each_answer_would_alone(model_folder, family):
    language_model = load_model(model_folder(family)).language_model.eval()
    decoder = language_model.decode_loop.decoder_class
    assert decoder is (OwnCacheDecoder if family in UNPACKED else SharedCacheDecoder)
    found = DecodeLoop(language_model.score, decoder, STOPS)(REQUESTS, 3, Chooser(0.8))
    assert_samples_alone(found, REQUESTS, family)


@torch.no_grad()
@pytest.mark.parametrize("family", first_are_quick(1, ["llama", "gemma2", "mamba", "qwen3_5_text", "falcon_h1"]))
def test_a_later_turn_samples_what_it_would_after_the_whole_text(model_folder, family):
    loop = replace(load_model(model_folder(family)).language_model.eval().decode_loop, stop_ids=STOPS)
    decoder, plain = loop.start(PROMPTS, 2, has_turns=True), tiny.model(family)
    texts = {seq_id: list(PROMPTS[seq_id // 2]) for seq_id in range(8)}
    for turn, seq_ids in enumerate([range(8), [1, 2, 5, 7], [7, 2]]):
        between = {seq_id: [40 + seq_id] * (turn * seq_id * 3) for seq_id in seq_ids}
        requests = {seq_id: Request(between[seq_id], 20, (turn, seq_id, 0)) for seq_id in seq_ids}
        samples = loop.take_turn(decoder, requests, Chooser(0.8))
        for seq_id in seq_ids:
            texts[seq_id] += between[seq_id]
            assert samples[seq_id].ids == plain_sample(plain, Request(texts[seq_id], 20, (turn, seq_id)), 0, 0.8)[0]
            texts[seq_id] += samples[seq_id].ids


@pytest.mark.slow
def test_a_run_with_a_compiled_step_samples_the_same_from_few_graphs(runs, traced):
    set_up(runs, "grpo")
    run = runs.train(compile=True, max_steps=3, test_path=None)
    assert run.column("answer_length") == runs.baseline(max_steps=3, test_path=None).column("answer_length")
    decoding = [graph for graph in traced if "distances" in graph.code]
    assert 2 <= len(decoding) <= 3


@pytest.mark.parametrize("lora", first_are_quick(1, [LORA, None]), ids=["lora", "full"])
def test_so_does_one_whose_captured_steps_serve_later_batches(runs, captures, monkeypatch, lora):  # noqa: F811
    set_up(runs, "grpo", lora_config=lora, max_steps=10, max_completion_length=20, test_path=None)
    used, captured_step = [], decode_loop._captured_step

    def noting(decoder, choose, state):
        captured = captured_step(decoder, choose, state)
        if decoder.graphs:  # the start-up check also decodes without them
            used.append((decoder, captured))
        return captured

    plain = runs.baseline()
    monkeypatch.setattr(decode_loop, "_captured_step", noting)
    run = runs.train(compile=True)
    assert "compiled_decoding" in run.summary["route"] and "cuda_graph" in run.summary["route"]
    assert run.column("entropy") == pytest.approx(plain.column("entropy"), abs=1e-4)
    assert_same_run(run, plain)
    batches_by_graph = Counter(graph for _, graph in {(id(decoder), id(graph)) for decoder, graph in used})
    assert all(graph for _, graph in used) and max(batches_by_graph.values()) > 2


def test_the_check_catches_a_captured_step_that_reads_an_earlier_batchs_cache(runs, captures, monkeypatch, capsys):  # noqa: F811
    monkeypatch.setattr(Graphs, "keep", lambda self, name, tensor: tensor)
    monkeypatch.setattr(SharedCacheDecoder, "tensors", lambda self: [])
    run = set_up(runs, "grpo", max_steps=2, test_path=None).train(compile=True)
    assert "without compiled decoding. Mismatch: decoded batch 1" in capsys.readouterr().err
    assert "cuda_graph" in run.summary["route"] and "compiled_decoding" not in run.summary["route"]
    assert_same_run(run, runs.baseline())


def test_the_generator_is_splitmix64():
    """Its first outputs from the seed 1234567, as its author publishes them."""
    found = random_bits(torch.tensor(1234567), torch.arange(1, 4)).tolist()
    assert [bits % 2**64 for bits in found] == [6457827717110365317, 3203168211198807973, 9817491932198370423]


def draws(choose, logits, count):
    seeds = torch.tensor([as_seed([answer]) for answer in range(200)])
    rows = logits.expand(200, -1)
    return torch.cat([choose(rows, seeds, torch.full([200], position)) for position in range(count // 200)], dim=1)


def test_tokens_are_drawn_with_their_probabilities():
    logits = torch.linspace(-1, 2, 11).roll(4)  # 11 is no square, so the last block is short
    tokens, _, entropies = draws(Chooser(1.5), logits, 20_000)
    probabilities = (logits.double() / 1.5).softmax(0)
    assert stats.chisquare(tokens.long().bincount(), probabilities * 20_000).pvalue > 0.01
    assert entropies[:9].tolist() == pytest.approx([stats.entropy(probabilities)] * 9, rel=1e-5)


def test_top_p_keeps_the_tokens_that_transformers_does():
    logits = torch.linspace(-1, 2, 11).roll(4)
    kept = transformers.TopPLogitsWarper(0.7)(None, logits[None])[0].double().softmax(0)
    counts = draws(Chooser(1.0, top_p=0.7), logits, 4000)[0].long().bincount(minlength=11)
    assert torch.equal(counts > 0, kept > 0) and 1 < (kept > 0).sum() < 11
    assert stats.chisquare(counts[kept > 0], kept[kept > 0] * 4000).pvalue > 0.01


def test_rounding_noise_in_a_large_vocabulary_changes_no_token():
    torch.manual_seed(0)
    logits, keys = torch.randn(100, 50_000), (torch.arange(100), torch.zeros(100, dtype=torch.long))
    noisy = logits + 1e-4 * torch.randn_like(logits)
    assert torch.equal(Chooser(1.0)(logits, *keys)[0], Chooser(1.0)(noisy, *keys)[0])


@torch.no_grad()
def test_each_prompt_runs_once_and_finished_answers_leave(model_folder):
    language_model, lengths = load_model(model_folder()).language_model.eval(), []
    loop = DecodeLoop(language_model.score, language_model.decode_loop.decoder_class, STOPS)
    embedding = language_model.transformer.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].numel()))
    groups = loop([Request(ids, 30, (row,)) for row, ids in enumerate(PROMPTS)], 4, Chooser(1.0))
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
    hidden = LayerStep.hidden
    monkeypatch.setattr(LayerStep, "hidden", lambda self, window: hidden(self, None))
    assert load_model(model_folder("mistral")).language_model.decode_loop.decoder_class is OwnCacheDecoder
