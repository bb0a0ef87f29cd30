"""Chooses the fast path at start-up, by holding each candidate against the model's own forward.

The check runs on a miniature of the model, in fp32. So its tolerance is tight whatever the run's precision, it needs
little memory, and it cannot disturb the weights that will be trained.
"""

import copy
import inspect
import logging
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn

from trainloop.data.example import Tokens
from trainloop.data.prefixes import MIN_SHARED_TOKENS
from trainloop.errors import TrainingError, UsageError, abridge, describe
from trainloop.models.fast.attention import SHORT_ROW, attend_in_one_kernel, attend_row_by_row
from trainloop.models.fast.batch import Layout, RowBounds
from trainloop.models.fast.head import pick_logprobs
from trainloop.models.fast.path import FastPath
from trainloop.models.fast.recurrent import in_one_kernel, recurrent_layers, row_by_row
from trainloop.models.fast.scoring import Scorer
from trainloop.models.fast.swapping import restore_classes
from trainloop.models.fast.techniques import possible_extras

logger = logging.getLogger(__name__)

LOGPROB_TOLERANCE = 1e-4  # for any one label, relative to 1 + its size
GRADIENT_TOLERANCE = 1e-3  # for any one tensor, relative to its norm
VARLEN_TOLERANCE = 0.04  # rounding to bf16 gives under 0.01, and a mask that is one token off more than 0.15
# Lengths at which a model starts to behave differently.
THRESHOLDS = (
    "sliding_window",
    "attention_chunk_size",
    "window_size",
    "attention_window_size",
    "keep_window_size",
    "original_max_position_embeddings",
    "index_topk",
    "floor_scale",
)
ROW_LENGTH = 48


@dataclass
class Outcome:
    results: Tensor  # log-probabilities, or a classifier's logits
    gradients: dict[str, Tensor | None]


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


def probe_lengths(config: Any, longest: int) -> list[int]:
    """Unequal, and one of them past every threshold that the data crosses."""
    config = config.get_text_config()
    settings = vars(config) | (getattr(config, "rope_parameters", None) or {})
    crossed = [value for name in THRESHOLDS if type(value := settings.get(name)) is int and 0 < value < longest]
    if longest > SHORT_ROW:  # where our own attention changes its kernel
        crossed.append(SHORT_ROW)
    return [min(length, longest) for length in (11, max(crossed, default=0) + ROW_LENGTH, 3, 23)]


def probe_rows(model: Any, longest: int) -> list[Tokens]:
    """The two ends of each are scored."""
    config = model.config.get_text_config()
    generator = torch.Generator().manual_seed(0)
    rows = []
    for length in probe_lengths(config, longest):
        ids = torch.randint(config.vocab_size, (length,), generator=generator).tolist()
        rows.append(Tokens(ids, [i < 6 or i > length - ROW_LENGTH // 2 for i in range(length)]))
    rows[0].ids[-2:] = [config.vocab_size - 1] * 2  # added tokens come last
    if len(rows[1]) > MIN_SHARED_TOKENS + 4:  # it shares a prefix, with labels in it, and then goes its own way
        rows.append(Tokens(rows[1].ids[:-4] + rows[2].ids, rows[1].scored[:-4] + [True] * len(rows[2])))
    return rows


def choose_fast_path(
    model: Any, longest: int, techniques: frozenset[str], balancing_weight: float | None = None
) -> Verdict:
    """For a language model."""
    rows = probe_rows(model.eval(), longest)
    reference = differentiate(model, own_logprobs(model, rows))
    return fastest_exact(
        model, techniques, reference, lambda fast_path: through(Scorer(model, fast_path, balancing_weight), rows)
    )


def fastest_exact(
    model: Any, techniques: frozenset[str], reference: Outcome, run: Callable[[FastPath], Outcome]
) -> Verdict:
    """The fastest path within `techniques` on which `run` gives the model's own results and gradients."""
    warnings = _unused_adapters(reference)
    if "varlen" in techniques and (fault := varlen_problem(model.device)):
        warnings.append(f"Self-check: the variable-length attention kernel is left out, as {fault}.")
        techniques -= {"varlen"}
    if "recurrent_kernels" in techniques and (fault := recurrent_kernels_problem(model)):
        warnings.append(f"Self-check: the recurrent layers' variable-length kernel is left out, as {fault}.")
        techniques -= {"recurrent_kernels"}

    @cache
    def problem(fast_path: FastPath) -> str | None:
        return _problem(model, partial(run, fast_path), reference)

    layouts: list[Any] = ["packed", "padded", "single"] if "packing" in techniques else ["padded", "single"]
    chunked_heads = [True, False] if "chunked_head" in techniques else [False]
    candidates = [FastPath(layout, chunked_head) for layout in layouts for chunked_head in chunked_heads]

    fastest = candidates[0].adding(*possible_extras(candidates[0], techniques))
    if not problem(fastest):
        return Verdict(fastest, warnings)

    chosen = next((candidate for candidate in candidates if not problem(candidate)), None)
    if chosen is None:
        raise UsageError(f"This model's forward does not repeat its own results: {problem(candidates[-1])}.")
    failures = []
    if chosen != candidates[0]:
        failures.append(f"{candidates[0]} ({problem(candidates[0])})")
    for extra in sorted(possible_extras(chosen, techniques)):
        extended = chosen.adding(extra)
        if fault := problem(extended):
            failures.append(f"{extra} ({fault})")
        else:
            chosen = extended
    warnings.append(f"Self-check: falling back to {chosen}. Not exact for this model: {'; '.join(failures)}.")
    return Verdict(chosen, warnings)


def problem_with(make_scorer: Callable[[Any], Scorer], model: Any, longest: int) -> str | None:
    """How one more path differs from the model's own forward, if it does."""
    rows = probe_rows(model.eval(), longest)
    reference = differentiate(model, own_logprobs(model, rows))
    return _problem(model, lambda: through(make_scorer(model), rows), reference)


def _problem(model: Any, run: Callable[[], Outcome], reference: Outcome) -> str | None:
    own_attention = model.config._attn_implementation
    try:
        return _difference(run(), reference)
    except (torch.OutOfMemoryError, TrainingError):  # the machine's fault, and no verdict on the path
        raise
    except Exception as error:
        return f"it fails with {describe(error).splitlines()[0]}"
    finally:
        restore_classes(model)
        model.config._attn_implementation = own_attention


def through(scorer: Scorer, rows: list[Tokens]) -> Outcome:
    scores = scorer([batch.to(scorer.model.device) for batch in scorer.collate(rows)], summed=True)
    outcome = differentiate(scorer.model, iter([(scores.logprobs, scores.total)]))
    if group := scorer.sequence_group:  # averaged, as an engine would
        for name, gradient in outcome.gradients.items():
            own = torch.zeros_like(scorer.model.get_parameter(name)) if gradient is None else gradient
            outcome.gradients[name] = group.sum(own) / group.size
    return outcome


def varlen_problem(device: torch.device) -> str | None:
    """That kernel has no fp32 form, so it is checked alone, where bf16's rounding cannot add up over layers."""
    layout = Layout(lengths=[19, 5, 2, 30], contexts=[[0], [0, 1], [0, 2], [3]])
    generator = torch.Generator().manual_seed(0)
    tensors = [torch.randn(1, heads, 56, 64, generator=generator).to(device, torch.bfloat16) for heads in (4, 2, 2, 4)]
    *inputs, upstream = tensors

    def with_gradients(attend: Callable[..., Tensor], dtype: torch.dtype, options: dict[str, Any]) -> list[Tensor]:
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
        attended = attend(*leaves, options=options)
        return [attended.detach(), *torch.autograd.grad(attended, leaves, upstream.transpose(1, 2).to(dtype))]

    in_one_kernel = partial(attend_in_one_kernel, bounds=send_to_device(RowBounds.of(layout), device))
    row_by_row = partial(attend_row_by_row, nn.Identity(), layout=layout, blocked=False)
    for options in ({"scaling": 0.2}, {"sliding_window": 4}):
        expected = with_gradients(row_by_row, torch.float32, options)
        if fault := _problem_in_16_bits(partial(with_gradients, in_one_kernel, torch.bfloat16, options), expected):
            return fault
    return None


def recurrent_kernels_problem(model: Any) -> str | None:
    """They too run only in 16 bits. Most of these rows are so short that a leak from one to the next outweighs that."""
    lengths, width = [70, 1, 3, 2, 5, 1, 2, 19], model.get_input_embeddings().weight.shape[1]
    generator = torch.Generator().manual_seed(0)
    rows, upstream = torch.randn(2, 1, sum(lengths), width, generator=generator).to(model.device)

    def with_gradient(run: Callable[..., Tensor], layer: nn.Module) -> list[Tensor]:
        leaf = rows.clone().requires_grad_()
        with torch.autocast(model.device.type, torch.bfloat16):
            output = run(layer, leaf, lengths).float()
        return [output.detach(), *torch.autograd.grad(output, leaf, upstream)]

    for layer in {type(layer): copy.deepcopy(layer) for layer in recurrent_layers(model)}.values():
        expected = with_gradient(row_by_row, layer.eval())
        for is_training in (False, True):  # Mamba has other kernels for training
            if fault := _problem_in_16_bits(partial(with_gradient, in_one_kernel, layer.train(is_training)), expected):
                return fault
    return None


def _problem_in_16_bits(run: Callable[[], list[Tensor]], expected: list[Tensor]) -> str | None:
    try:
        found = run()
    except torch.OutOfMemoryError:  # the machine's fault, and no verdict on the kernel
        raise
    except Exception as error:
        return f"it fails with {describe(error).splitlines()[0]}"
    for ours, theirs in zip(found, expected, strict=True):
        gap = float((ours - theirs).norm() / theirs.norm())
        if not gap <= VARLEN_TOLERANCE:
            return f"it is off by {gap:.1%}"
    return None


def own_logprobs(model: Any, rows: list[Tokens]) -> Iterator[tuple[Tensor, Tensor]]:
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


def differentiate(model: nn.Module, parts: Iterator[tuple[Tensor, Tensor]]) -> Outcome:
    """`parts` are results, each with the number whose gradient is taken."""
    model.zero_grad()
    results = []
    for part, total in parts:
        total.backward()
        results.append(part.detach())
    return Outcome(torch.cat(results), {name: p.grad for name, p in model.named_parameters() if p.requires_grad})


def _difference(outcome: Outcome, reference: Outcome) -> str | None:
    gap = (outcome.results - reference.results).abs()
    if not (gap <= LOGPROB_TOLERANCE * (1 + reference.results.abs())).all():
        return f"a token's loss is off by {gap.max():.2g}"
    expected = {name: gradient for name, gradient in reference.gradients.items() if gradient is not None}
    # Some gradients are zero but for rounding, such as that of a key's bias.
    floor = 1e-3 * max(float(gradient.norm()) for gradient in expected.values())
    for name, gradient in expected.items():
        found = outcome.gradients[name]
        difference = gradient if found is None else found - gradient
        error = float(difference.norm()) / max(float(gradient.norm()), floor, 1e-30)
        if not error <= GRADIENT_TOLERANCE:
            return f"the gradient of {name} is off by {error:.2%}"
    return None


def _unused_adapters(reference: Outcome) -> list[str]:
    def kinds(reached: bool) -> set[str]:
        names = [name for name, gradient in reference.gradients.items() if (gradient is not None) == reached]
        return {re.sub(r"\d+", "N", name.partition(".lora_")[0]) for name in names if ".lora_" in name}

    if unused := sorted(kinds(reached=False) - kinds(reached=True)):
        return [f"These adapters get no gradient, as the model never calls their modules: {abridge(unused)}."]
    return []
