"""The start-up check. It decides which techniques a model uses on this hardware, and leaves out those that are wrong.

Most are tried on a miniature of the model in fp32, against its own forward. So the tolerance is tight whatever the
run's precision, little memory is needed, and the weights that will be trained are not touched.
"""

import inspect
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from accelerate.utils import patch_environment
from torch import Tensor

from trainloop.config.tasks import TASKS
from trainloop.data.example import Tokens
from trainloop.errors import UsageError, abridge
from trainloop.models.causality import refuse_if_it_sees_ahead
from trainloop.models.check.compare import (
    GRADIENT_TOLERANCE,
    Expected,
    Reference,
    Results,
    by_norm,
    compare,
    gradients_of,
    problem_in,
)
from trainloop.models.check.compiled import with_compiling
from trainloop.models.check.kernels import choose_kernels
from trainloop.models.device_setup import DeviceSetup, device_name
from trainloop.models.fast.experts import has_grouped_kernel
from trainloop.models.fast.head import pick_logprobs
from trainloop.models.fast.kernels import restore_classes
from trainloop.models.fast.path import TECHNIQUES, FastPath, RunFacts
from trainloop.models.fast.recurrent import allow_kernels, installed_kernels, missing_kernels, recurrent_layers
from trainloop.models.fast.scoring import Scorer
from trainloop.models.memory import long_rows
from trainloop.models.memory.allocator import release_memory
from trainloop.models.memory.model import RowShape
from trainloop.models.miniature import ROW_LENGTH, RealModel, miniature_of, probe_lengths, probe_rows
from trainloop.models.quantisation import is_plain_experts, unpacking_buffer
from trainloop.models.sampling.check import check_decoder
from trainloop.models.sampling.decoders import Decoder, OwnCacheDecoder, SharedCacheDecoder

logger = logging.getLogger(__name__)

OUTPUT_TOLERANCE = 1e-4  # for any one log-probability or logit, relative to 1 + its size

# Each forward's outputs, with the number whose gradient is taken. They are computed one at a time, to save memory.
Forwards = Iterable[tuple[Tensor, Tensor]]


@dataclass
class Verdict:
    fast_path: FastPath
    warnings: list[str]

    def announce(self) -> FastPath:
        for warning in self.warnings:
            logger.warning("%s", warning)
        logger.info("Self-check: the model's own loss and gradients are matched by %s.", self.fast_path)
        return self.fast_path

    def to_json(self) -> list[Any]:
        return [self.fast_path.layout, self.fast_path.chunked_head, sorted(self.fast_path.extras), self.warnings]

    @classmethod
    def from_json(cls, stored: list[Any]) -> "Verdict":
        layout, chunked_head, extras, warnings = stored
        return cls(FastPath(layout, chunked_head, frozenset(extras)), warnings)


@dataclass
class SelfCheck:
    """For a language model. Another kind of model overrides `_techniques` and `_forwards`."""

    real: RealModel
    setup: DeviceSetup
    longest: int  # the longest sequence, in tokens

    def verdict(self) -> Verdict:
        """For a GPU that is only planned, the check runs on the CPU."""
        setup, source = self.setup, self.real.source
        techniques, balancing_weight = self._techniques(), self.real.config.model.router_aux_loss_coef
        failed, warnings = self._choose_kernels(techniques)
        techniques -= failed
        if "grouped_kernel" in failed:
            techniques |= self.real.config.hardware.techniques & {"masked_lora"}
        device, assumed = setup.device, frozenset[str]()
        if setup.is_planned:
            device, assumed = torch.device("cpu"), techniques & {"varlen", "recurrent_kernels"}

        @torch.enable_grad()
        def check() -> list[Any]:
            model = miniature_of(self.real).to(device).eval()
            found = choose_fast_path(model, techniques - assumed, *self._forwards(model))
            del model
            release_memory()
            return found.to_json()

        lengths = probe_lengths(source.config, self.longest)
        question = ["self-check", device_name(device), sorted(techniques - assumed), lengths, balancing_weight]
        with _checking():
            verdict = Verdict.from_json(self.real.remembered(question, check))
        verdict.warnings = warnings + verdict.warnings
        if setup.sequence_group:
            self._refuse_if_rows_cannot_be_split(verdict.fast_path)
        if self.real.packs_experts and "expert_lora" in techniques - verdict.fast_path.extras:
            raise UsageError(f"The experts of {source.name} cannot run in 4 bits. Add --quantize-experts false.")
        if setup.device.type == "cuda" and (missing := missing_kernels(self.real.skeleton)):
            verdict.warnings.append(
                f"The recurrent layers run slowly without their kernels: pip install {' '.join(missing)}"
            )

        if verdict.fast_path.layout == "packed":
            verdict.fast_path = verdict.fast_path.adding(*assumed)
        return verdict

    def _choose_kernels(self, techniques: frozenset[str]) -> tuple[frozenset[str], list[str]]:
        if _is_on_gpu(self.setup):
            with _checking():
                return choose_kernels(self.real, self.setup, techniques)
        if installed_kernels(self.real.skeleton):  # transformers before 5.25 hands them a CPU's tensors
            allow_kernels(self.real.skeleton, False)
        return frozenset(), []

    def _forwards(self, model: Any) -> tuple[Forwards, Callable[[FastPath], Forwards]]:
        """The miniature's own, which are the reference, and those by any fast path."""
        refuse_if_it_sees_ahead(model, self.real.source.name)
        rows = probe_rows(model, self.longest)
        return own_logprobs(model, rows), lambda fast_path: scored_by(self._scorer(model, fast_path), rows)

    def _scorer(self, model: Any, fast_path: FastPath, **options: Any) -> Scorer:
        return Scorer(model, fast_path, self.real.config.model.router_aux_loss_coef, **options)

    def _techniques(self) -> frozenset[str]:
        """Those that the user allows and that can pay here."""
        skeleton, text_config = self.real.skeleton, self.real.source.config.get_text_config()
        run = RunFacts(
            setup=self.setup,
            has_lora=self.real.lora is not None,
            has_attention_dropout=bool(getattr(text_config, "attention_dropout", 0)),
            shares_prefixes=self.real.shares_prefixes,
            is_built_in_task=self.real.config.model.task in TASKS,
            has_experts=any(map(is_plain_experts, skeleton.modules())),
            has_grouped_kernel=has_grouped_kernel(self.setup.device, self.setup.compute_dtype),
            has_recurrent_layers=bool(recurrent_layers(skeleton)),
            lacks_recurrent_kernels=bool(missing_kernels(skeleton)),
        )
        allowed = self.real.config.hardware.techniques
        return frozenset(name for name in allowed if TECHNIQUES[name].applies(run))

    def path_to_train_on(self, rows: Callable[[], RowShape], samples: bool = False) -> FastPath:
        """The verdict's and, where the run is to try them, compiling and CUDA graphs.

        Only a run that `samples` for each update repays compiling the decode step, and keeping its cache.
        """
        fast_path = self.verdict().announce()
        if self.setup.compiles:
            allowed = self._techniques() if samples else self._techniques() - {"compiled_decoding"}
            with torch.enable_grad():
                fast_path = with_compiling(fast_path, self.real, self.setup, rows(), allowed)
            unpacking_buffer.cache_clear()  # of those in fp32, which only the check needs
            release_memory()
        return fast_path

    def _refuse_if_rows_cannot_be_split(self, fast_path: FastPath) -> None:
        source, ranks = self.real.source, self.setup.ranks_per_row
        if fast_path.layout != "packed" or recurrent_layers(self.real.skeleton):
            raise UsageError(
                f"--sequence-parallel cannot split the rows of {source.name}: it has recurrent layers, "
                "attention of its own, or positions that depend on a row's length. Drop the flag."
            )
        heads = source.config.get_text_config().num_attention_heads
        if heads < ranks:
            raise UsageError(
                f"--sequence-parallel {ranks} needs an attention head for each rank, and {source.name} has {heads}. "
                "Lower it."
            )

    def check_across_ranks(self, fast_path: FastPath) -> None:
        """Its verdict is never remembered, since all ranks must take part."""
        miniature = partial(miniature_of, self.real, fewest_heads=self.setup.ranks_per_row)
        scorer = partial(self._scorer, fast_path=fast_path, sequence_group=self.setup.sequence_group)
        if fault := self._problem_with(scorer, miniature):
            name = self.real.source.name
            raise UsageError(f"--sequence-parallel is not exact for {name}: {fault}. Drop the flag.")

    def decoder_class(self, fast_path: FastPath) -> type[Decoder] | None:
        """The fastest way to sample that is exact for this model, if one is."""

        def miniature() -> Any:
            return miniature_of(self.real, built_anew=True).to(self.setup.device)

        def problem(kind: type[Decoder]) -> str | None:
            with _checking(), torch.autocast(self.setup.device.type, enabled=False):
                return problem_in(check_decoder, kind, miniature, fast_path, self.longest)

        candidates: list[type[Decoder]] = [SharedCacheDecoder] if fast_path.layout == "packed" else []
        lengths = probe_lengths(self.real.source.config, self.longest)
        for kind in [*candidates, OwnCacheDecoder]:
            question = ["self-check", device_name(self.setup.device), str(fast_path), lengths, kind.__name__]
            if not (fault := self.real.remembered(question, partial(problem, kind))):
                return kind
            logger.info("Self-check: %s is left out, as %s.", kind.__name__, fault)
        return None

    def possible_memory_savers(self) -> frozenset[str]:
        allowed = long_rows.MEMORY_SAVERS & self.real.config.hardware.techniques
        # A task whose weights differ from row to row finds its rows by their places, which tiles would shift.
        return allowed if self.real.shares_prefixes else allowed - {"tiled_mlp"}

    def exact_memory_savers(self, fast_path: FastPath) -> frozenset[str]:
        """Of the techniques for long rows. They are checked only once a run is known to need them."""

        def scorer_with(technique: str, model: Any) -> Scorer:
            scorer = self._scorer(model, fast_path)
            scorer.save_memory_with(frozenset({technique}), above=0)
            return scorer

        miniature = partial(miniature_of, self.real, built_anew=True)  # a user's own object is adapted by now
        exact = set()
        for technique in sorted(self.possible_memory_savers()):
            question = ["self-check", device_name(self.setup.device), str(fast_path), technique]
            check = partial(self._problem_with, partial(scorer_with, technique), miniature)
            if fault := self.real.remembered(question, check):
                logger.warning("Self-check: %s is left out, as %s. Long rows may not fit.", technique, fault)
            else:
                exact.add(technique)
        return frozenset(exact)

    def _problem_with(self, make_scorer: Callable[[Any], Scorer], miniature: Callable[[], Any]) -> str | None:
        """How one more way to score differs from the model's own forward, if it does."""

        def check(model: Any, rows: list[Tokens], reference: Reference) -> None:
            scorer = make_scorer(model)
            found = _differentiate(model, scored_by(scorer, rows))
            if group := scorer.sequence_group:  # averaged, as an engine would
                for parameter in filter(lambda each: each.requires_grad, model.parameters()):
                    own = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
                    parameter.grad = group.sum(own) / group.size
            compare(found | gradients_of(model), reference)

        with _checking():
            model = miniature().to(self.setup.device).eval()
            rows = probe_rows(model, self.longest)
            return problem_in(check, model, rows, _reference(model, own_logprobs(model, rows)))


def choose_fast_path(
    model: Any, techniques: frozenset[str], own: Forwards, by_path: Callable[[FastPath], Forwards]
) -> Verdict:
    """The fastest path within `techniques` that gives the model's own outputs and gradients."""
    reference = _reference(model, own)
    warnings = _unused_adapters(model)
    own_attention = model.config._attn_implementation

    @cache
    def problem(fast_path: FastPath) -> str | None:
        found = problem_in(lambda: compare(_differentiate(model, by_path(fast_path)) | gradients_of(model), reference))
        restore_classes(model)
        model.config._attn_implementation = own_attention
        return found

    layouts: list[Any] = ["packed", "padded", "single"] if "packing" in techniques else ["padded", "single"]
    chunked_heads = [True, False] if "chunked_head" in techniques else [False]
    candidates = [FastPath(layout, chunked_head) for layout in layouts for chunked_head in chunked_heads]

    fastest = candidates[0].adding(*candidates[0].possible_extras(techniques))
    if not problem(fastest):
        return Verdict(fastest, warnings)

    chosen = next((candidate for candidate in candidates if not problem(candidate)), None)
    if chosen is None:
        raise UsageError(f"This model's forward does not repeat its own results: {problem(candidates[-1])}.")
    failures = []
    if chosen != candidates[0]:
        failures.append(f"{candidates[0]} ({problem(candidates[0])})")
    for extra in sorted(chosen.possible_extras(techniques)):
        extended = chosen.adding(extra)
        if fault := problem(extended):
            failures.append(f"{extra} ({fault})")
        else:
            chosen = extended
    warnings.append(f"Self-check: falling back to {chosen}. Not exact for this model: {'; '.join(failures)}.")
    return Verdict(chosen, warnings)


def own_logprobs(model: Any, rows: list[Tokens]) -> Forwards:
    keeps_logits = "logits_to_keep" in inspect.signature(model.forward).parameters
    for row in rows:
        ids = torch.tensor(row.ids, device=model.device)
        positions = torch.tensor(row.scored[1:], device=model.device).nonzero()[:, 0]
        if keeps_logits and len(row) > 2 * ROW_LENGTH:  # all logits of a long row may not fit
            logits = model(input_ids=ids[None], use_cache=False, logits_to_keep=positions).logits[0]
        else:
            logits = model(input_ids=ids[None], use_cache=False).logits[0, positions]
        logprobs = pick_logprobs(logits, ids[positions + 1])
        yield logprobs, logprobs.sum()


def scored_by(scorer: Scorer, rows: list[Tokens]) -> Forwards:
    scores = scorer([batch.to(scorer.model.device) for batch in scorer.collate(rows)], summed=True)
    yield scores.logprobs, scores.total


def _differentiate(model: Any, forwards: Forwards) -> Results:
    """Returns the outputs, and leaves the gradients in the model."""
    model.zero_grad()
    outputs = []
    for output, total in forwards:
        total.backward()
        outputs.append(output.detach())
    return {"a token's loss": torch.cat(outputs)}


def _reference(model: Any, own: Forwards) -> Reference:
    outputs = _differentiate(model, own)
    by_entry = {name: Expected(value, OUTPUT_TOLERANCE, 1 + value.abs()) for name, value in outputs.items()}
    return by_entry | by_norm(gradients_of(model), GRADIENT_TOLERANCE)


def _unused_adapters(model: Any) -> list[str]:
    """After a backward pass."""

    def kinds(reached: bool) -> set[str]:
        names = [name for name, p in model.named_parameters() if p.requires_grad and (p.grad is not None) == reached]
        return {re.sub(r"\d+", "N", name.partition(".lora_")[0]) for name in names if ".lora_" in name}

    if unused := sorted(kinds(reached=False) - kinds(reached=True)):
        return [f"These adapters get no gradient, as the model never calls their modules: {abridge(unused)}."]
    return []


def _is_on_gpu(setup: DeviceSetup) -> bool:
    return setup.device.type == "cuda" and not setup.is_planned


@contextmanager
def _checking() -> Iterator[None]:
    """What follows draws alike, whether a check ran or was remembered. Triton's kernels do not round to TF32."""
    with torch.random.fork_rng(devices=[]), patch_environment(TRITON_F32_DEFAULT="ieee"):
        yield
