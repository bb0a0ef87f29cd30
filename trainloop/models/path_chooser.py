"""Decides which techniques a language model uses on this hardware, and puts each through the start-up check."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from accelerate.utils import patch_environment

from trainloop.config.config import Config
from trainloop.config.tasks import TASKS
from trainloop.errors import UsageError
from trainloop.models.blueprint import Blueprint
from trainloop.models.causality import refuse_if_it_sees_ahead
from trainloop.models.device_setup import DeviceSetup, device_name
from trainloop.models.fast.compile_check import with_compiling
from trainloop.models.fast.grouped_product import has_grouped_kernel
from trainloop.models.fast.kernel_choice import choose_kernels
from trainloop.models.fast.path import FastPath
from trainloop.models.fast.recurrent import recurrent_layers
from trainloop.models.fast.recurrent_packages import missing_kernels
from trainloop.models.fast.scoring import Scorer
from trainloop.models.fast.self_check import Verdict, choose_fast_path, probe_lengths, problem_with
from trainloop.models.fast.techniques import TECHNIQUES, RunFacts
from trainloop.models.four_bit import unpacking_buffer
from trainloop.models.memory import long_rows
from trainloop.models.memory.allocator import release_memory
from trainloop.models.memory.model import RowShape
from trainloop.models.quantisation import is_plain_experts
from trainloop.models.sampling.check import problem_with_decoder
from trainloop.models.sampling.decoders import Decoder, OwnCacheDecoder, SharedCacheDecoder

logger = logging.getLogger(__name__)


@dataclass
class PathChooser:
    blueprint: Blueprint
    config: Config
    setup: DeviceSetup
    longest: int  # the longest sequence, in tokens
    shares_prefixes: bool

    def verdict(self) -> Verdict:
        """For a GPU that is only planned, the check runs on the CPU."""
        setup, source = self.setup, self.blueprint.source
        techniques, balancing_weight = self._techniques(), self.config.model.router_aux_loss_coef
        with _checking():
            failed, warnings = choose_kernels(self.blueprint, setup, techniques)
        techniques -= failed
        if "grouped_kernel" in failed:
            techniques |= self.config.hardware.techniques & {"masked_lora"}
        device, assumed = setup.device, frozenset[str]()
        if setup.is_planned:
            device, assumed = torch.device("cpu"), techniques & {"varlen", "recurrent_kernels"}

        @torch.enable_grad()
        def check() -> list[Any]:
            model = self.blueprint.miniature().to(device)
            found = self._check(model, techniques - assumed)
            del model
            release_memory()
            return found.to_json()

        lengths = probe_lengths(source.config, self.longest)
        question = ["self-check", device_name(device), sorted(techniques - assumed), lengths, balancing_weight]
        with _checking():
            verdict = Verdict.from_json(self.blueprint.remembered(question, check))
        verdict.warnings = warnings + verdict.warnings
        if setup.sequence_group:
            self._refuse_if_rows_cannot_be_split(verdict.fast_path)
        if self.blueprint.packs_experts and "expert_lora" in techniques - verdict.fast_path.extras:
            raise UsageError(f"The experts of {source.name} cannot run in 4 bits. Add --quantize-experts false.")
        if setup.device.type == "cuda" and (missing := missing_kernels(self.blueprint.skeleton)):
            verdict.warnings.append(
                f"The recurrent layers run slowly without their kernels: pip install {' '.join(missing)}"
            )

        if verdict.fast_path.layout == "packed":
            verdict.fast_path = verdict.fast_path.adding(*assumed)
        return verdict

    def _check(self, miniature: Any, techniques: frozenset[str]) -> Verdict:
        refuse_if_it_sees_ahead(miniature, self.blueprint.source.name)
        return choose_fast_path(miniature, self.longest, techniques, self.config.model.router_aux_loss_coef)

    def _techniques(self) -> frozenset[str]:
        """Those that the user allows and that can pay here."""
        skeleton, text_config = self.blueprint.skeleton, self.blueprint.source.config.get_text_config()
        run = RunFacts(
            setup=self.setup,
            has_lora=self.blueprint.lora is not None,
            has_attention_dropout=bool(getattr(text_config, "attention_dropout", 0)),
            shares_prefixes=self.shares_prefixes,
            is_built_in_task=self.config.model.task in TASKS,
            has_experts=any(map(is_plain_experts, skeleton.modules())),
            has_grouped_kernel=has_grouped_kernel(self.setup.device, self.setup.compute_dtype),
            has_recurrent_layers=bool(recurrent_layers(skeleton)),
            lacks_recurrent_kernels=bool(missing_kernels(skeleton)),
        )
        allowed = self.config.hardware.techniques
        return frozenset(name for name in allowed if TECHNIQUES[name].applies(run))

    def path_to_train_on(self, rows: Callable[[], RowShape], samples: bool = False) -> FastPath:
        """The verdict's and, where the run is to try them, compiling and CUDA graphs.

        Only a run that `samples` for each update repays compiling the decode step, and keeping its cache.
        """
        fast_path = self.verdict().announce()
        if self.setup.compiles:
            allowed = self._techniques() if samples else self._techniques() - {"compiled_decoding"}
            with torch.enable_grad():
                fast_path = with_compiling(fast_path, self.blueprint, self.config, self.setup, rows(), allowed)
            unpacking_buffer.cache_clear()  # of those in fp32, which only the check needs
            release_memory()
        return fast_path

    def _refuse_if_rows_cannot_be_split(self, fast_path: FastPath) -> None:
        source, ranks = self.blueprint.source, self.setup.ranks_per_row
        if fast_path.layout != "packed" or recurrent_layers(self.blueprint.skeleton):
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
        weight, group = self.config.model.router_aux_loss_coef, self.setup.sequence_group
        miniature = partial(self.blueprint.miniature, fewest_heads=self.setup.ranks_per_row)
        if fault := self._problem(miniature, lambda model: Scorer(model, fast_path, weight, sequence_group=group)):
            name = self.blueprint.source.name
            raise UsageError(f"--sequence-parallel is not exact for {name}: {fault}. Drop the flag.")

    def decoder_class(self, fast_path: FastPath) -> type[Decoder] | None:
        """The fastest way to sample that is exact for this model, if one is."""

        def miniature() -> Any:
            return self.blueprint.miniature(built_anew=True).to(self.setup.device)

        def problem(kind: type[Decoder]) -> str | None:
            with _checking(), torch.autocast(self.setup.device.type, enabled=False):
                return problem_with_decoder(kind, miniature, fast_path, self.longest)

        candidates: list[type[Decoder]] = [SharedCacheDecoder] if fast_path.layout == "packed" else []
        lengths = probe_lengths(self.blueprint.source.config, self.longest)
        for kind in [*candidates, OwnCacheDecoder]:
            question = ["self-check", device_name(self.setup.device), str(fast_path), lengths, kind.__name__]
            if not (fault := self.blueprint.remembered(question, partial(problem, kind))):
                return kind
            logger.info("Self-check: %s is left out, as %s.", kind.__name__, fault)
        return None

    def possible_lean_measures(self) -> frozenset[str]:
        allowed = long_rows.MEASURES & self.config.hardware.techniques
        # A task whose weights differ from row to row finds its rows by their places, which tiles would shift.
        return allowed if self.shares_prefixes else allowed - {"tiled_mlp"}

    def lean_measures(self, fast_path: FastPath) -> frozenset[str]:
        """Those for long rows that are exact. They are checked only once a run is known to need them."""

        def lean_scorer(measure: str, model: Any) -> Scorer:
            scorer = Scorer(model, fast_path, self.config.model.router_aux_loss_coef)
            scorer.make_lean(frozenset({measure}), above=0)
            return scorer

        miniature = partial(self.blueprint.miniature, built_anew=True)  # a user's own object is adapted by now
        exact = set()
        for measure in sorted(self.possible_lean_measures()):
            question = ["self-check", device_name(self.setup.device), str(fast_path), measure]
            check = partial(self._problem, miniature, partial(lean_scorer, measure))
            if fault := self.blueprint.remembered(question, check):
                logger.warning("Self-check: %s is left out, as %s. Long rows may not fit.", measure, fault)
            else:
                exact.add(measure)
        return frozenset(exact)

    def _problem(self, miniature: Callable[[], Any], make_scorer: Callable[[Any], Scorer]) -> str | None:
        with _checking():
            return problem_with(make_scorer, miniature().to(self.setup.device), self.longest)


@contextmanager
def _checking() -> Iterator[None]:
    """What follows draws alike, whether a check ran or was remembered. Triton's kernels do not round to TF32."""
    with torch.random.fork_rng(devices=[]), patch_environment(TRITON_F32_DEFAULT="ieee"):
        yield
