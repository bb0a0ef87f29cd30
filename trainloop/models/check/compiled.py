"""The start-up check of compiling and of CUDA graphs: on the run's device, in its precision, at the model's real width.

It uses the model's first layers with random weights. What it compiles is what the run then uses.
"""

import copy
import logging
import statistics
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch import Tensor

from trainloop.data.cache import cache_root
from trainloop.data.example import Tokens
from trainloop.errors import describe
from trainloop.models.causality import is_decoder
from trainloop.models.check.compare import GRADIENT_TOLERANCE, Results, by_norm, compare, gradients_of
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.fast.compiling import Compiler, keep_compiled_code_in
from trainloop.models.fast.graphs import Graphs
from trainloop.models.fast.path import FastPath
from trainloop.models.fast.recurrent import recurrent_layers
from trainloop.models.fast.scoring import Scorer, balancing_weight_of
from trainloop.models.memory.model import RowShape
from trainloop.models.miniature import FEW_TOKENS, ROW_LENGTH, RealModel, probe_rows, shallow_model, trains_nothing
from trainloop.models.quantisation import stays_quantised
from trainloop.models.sampling.decode_loop import DecodeLoop, Request
from trainloop.models.sampling.decoders import SharedCacheDecoder

logger = logging.getLogger(__name__)

# In 16 bits, no two ways to compute agree closely. So both are held against fp32, and compiled code may be off by so
# many times as much as the fast path is.
ROUNDING_ALLOWANCE = 3
# In a trial pack. The compiler shapes its kernels for the first size that it meets, so that is a usual one, and the
# same in a resume.
TOKENS = {"cpu": 256, "cuda": 4096}

Exercise = Callable[[Any, FastPath, DeviceSetup, Graphs], Results]  # it gets the model first


def with_compiling(
    fast_path: FastPath,
    real: RealModel,
    setup: DeviceSetup,
    rows: RowShape,
    allowed: frozenset[str],
) -> FastPath:
    """`fast_path` with as much of the two as gives its results. Nothing is remembered: it must compile anyway."""
    if reason := _why_not_compile(fast_path, real, setup):
        logger.info("%s is not compiled, as %s.", real.source.name, reason)
        return fast_path

    logger.info("Compiling the model's blocks. That may take a minute, and less in later runs.")
    keep_compiled_code_in(cache_root(real.config.data.cache_dir) / "compiled")
    # Compiled blocks gather the keys of shared prefixes in every pack or in none.
    uncompiled = fast_path if rows.shared_prefix else fast_path.without("shared_prefixes")
    trying = "compiling"
    try:
        with torch.random.fork_rng(devices=[setup.device] if setup.device.type == "cuda" else []):
            model = shallow_model(real, setup)
            packs = _two_packs(model, setup, rows.longest_sequence)
        training = _Trial(partial(_train, packs), model, uncompiled, setup)
        fast_path = training.checked(uncompiled.adding("compile"))
        if "cuda_graph" in allowed:
            trying = "CUDA graphs"
            fast_path = training.checked(fast_path.adding("cuda_graph"))
    except Exception as error:  # the compiler has many ways to fail, and the run needs none of it
        logger.warning("Self-check: going on without %s. %s", trying, describe(error).splitlines()[0])

    if "compile" in fast_path.extras and "compiled_decoding" in allowed:
        try:
            decoding = _Trial(_decode, model, uncompiled, setup)
            fast_path = decoding.checked(fast_path.adding("compiled_decoding"))
        except Exception as error:
            logger.warning("Self-check: going on without compiled decoding. %s", describe(error).splitlines()[0])
    return fast_path


def _why_not_compile(fast_path: FastPath, real: RealModel, setup: DeviceSetup) -> str | None:
    skeleton = real.skeleton
    if trains_nothing(real):
        return "none of its weights train"
    if fast_path.layout != "packed" or not is_decoder(skeleton):
        return "only a decoder on packed rows is"
    if skeleton.can_generate() and not fast_path.chunked_head:
        return "it runs its own forward, with its own head"
    if setup.device.type != "cpu" and "varlen" not in fast_path.extras:
        return "that needs the variable-length attention kernel: 16 bits, on an Ampere GPU or a later one"
    if setup.gathers_per_module or setup.sequence_group:
        return "its blocks talk to other ranks under ZeRO-3 and --sequence-parallel"
    if recurrent_layers(skeleton):
        return "its recurrent layers take the rows' lengths from the host"
    if real.packs_experts or stays_quantised(real.source.config) or setup.precision == "fp8":
        return "the start-up check cannot try that on these quantised layers"
    if real.in_4bit and "folded_lora" not in fast_path.extras:
        return "4-bit layers need folded_lora for that"
    if balancing_weight_of(skeleton, real.config.model.router_aux_loss_coef):
        return "the balancing loss of its experts needs hooks in its blocks"
    text_config = real.source.config.get_text_config()
    has_sinks = any(name.endswith(".sinks") for name, _ in skeleton.named_parameters())
    if has_sinks or any(getattr(text_config, name, None) for name in ("attn_logit_softcapping", "attention_dropout")):
        return "the variable-length attention kernel has no capped scores, sinks or dropout"
    if real.lora and real.lora.options.get("use_dora"):
        return "the compiler cannot trace DoRA"
    return None


class _Trial:
    """An exercise whose reference is `fast_path` in fp32, with a tolerance from that path's own rounding."""

    def __init__(self, exercise: Exercise, model: Any, fast_path: FastPath, setup: DeviceSetup) -> None:
        self.exercise, self.model, self.setup = exercise, model, setup
        exact = exercise(copy.deepcopy(model).float(), fast_path, replace(setup, precision="no"), Graphs())
        self.reference = by_norm(exact, GRADIENT_TOLERANCE)
        rounded = self._run(fast_path)
        rounding = {name: expected.error(rounded[name]) for name, expected in self.reference.items()}
        usual = statistics.median(rounding.values())
        for name, expected in self.reference.items():
            expected.tolerance += ROUNDING_ALLOWANCE * max(rounding[name], usual)

    def checked(self, fast_path: FastPath) -> FastPath:
        compare(self._run(fast_path), self.reference)
        return fast_path

    def _run(self, fast_path: FastPath) -> Results:
        graphs = Graphs(falls_back=False)
        try:
            return self.exercise(self.model, fast_path, self.setup, graphs)
        finally:
            graphs.clear()


def _two_packs(model: Any, setup: DeviceSetup, longest: int) -> list[list[Tokens]]:
    """The second has the size of the first, so it shows whatever was kept of the first one's bounds."""
    rows = probe_rows(model, longest)
    while sum(map(len, rows)) < TOKENS.get(setup.device.type, TOKENS["cpu"]):
        ids = torch.randint(FEW_TOKENS, (ROW_LENGTH,)).tolist()
        rows.append(Tokens(ids, [True] * ROW_LENGTH))
    return [rows, rows[::-1]]


def _train(packs: list[list[Tokens]], model: Any, fast_path: FastPath, setup: DeviceSetup, graphs: Graphs) -> Results:
    """The gradients add up over the packs, as over an update's micro-batches."""
    scorer = Scorer(model.train(), fast_path, balancing_weight=0, graphs=graphs)
    scorer.compiler = Compiler(falls_back=False)
    model.zero_grad()
    outputs = {f"output {index}": _one_pass(scorer, rows, setup) for index, rows in enumerate(packs)}
    return outputs | gradients_of(model)


def _one_pass(scorer: Scorer, rows: list[Tokens], setup: DeviceSetup) -> Tensor:
    batch = scorer.pack(rows).to(setup.device, non_blocking=setup.device.type == "cuda")
    with setup.autocast():
        hidden = scorer.backbone(batch.inputs).last_hidden_state[0].index_select(0, batch.positions).float()
    # Weights that differ, so that every label and every feature counts in its own way.
    weights = torch.arange(hidden.numel(), device=setup.device).sin().view_as(hidden)
    (hidden * weights).sum().backward()
    return hidden.detach()


def _decode(model: Any, fast_path: FastPath, setup: DeviceSetup, graphs: Graphs) -> Results:
    """The second batch has other prompts, and replays the graphs of the first. In each, most answers end early.

    One answer to each prompt, as an evaluation has, is compiled apart from any larger number.
    """
    scorer = Scorer(model.eval(), fast_path, graphs=graphs)
    scorer.compiler = Compiler(falls_back=False)
    loop, results = DecodeLoop(scorer, SharedCacheDecoder, stop_ids=()), {}
    prompt_lengths = [(5, 19, 2, 11, 7), (13, 3, 8, 23, 4)]
    for count, batch in product((2, 1), (0, 1)):
        requests = [Request(list(range(length, 2 * length)), 6, key=(length,)) for length in prompt_lengths[batch]]
        requests[batch] = replace(requests[batch], limit=12)
        with setup.autocast():
            answers = loop(requests, count, _fixed_tokens)
        found = [number for group in answers for answer in group for number in answer.logprobs]
        results[f"decoded batch {batch} with {count} to a prompt"] = torch.tensor(found)
    return results


def _fixed_tokens(logits: Tensor, seeds: Tensor, positions: Tensor) -> Tensor:
    """A chooser that no rounding can sway. In place of a log-probability it gives a weighted sum of all logits."""
    tokens = (seeds + positions) % FEW_TOKENS
    summary = (logits.float() * torch.arange(logits.shape[1], device=logits.device).sin()).sum(1)
    return torch.stack([tokens.float(), summary, summary])
