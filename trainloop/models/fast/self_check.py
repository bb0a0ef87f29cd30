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
from itertools import product
from typing import Any

import torch
from accelerate.utils import send_to_device
from torch import Tensor, nn
from torch.nn.functional import grouped_mm

from trainloop.data.example import Tokens
from trainloop.data.prefixes import MIN_SHARED_TOKENS
from trainloop.errors import TrainingError, UsageError, abridge, describe
from trainloop.models.fast.attention import SHORT_ROW, WIDEST_FLASH_HEAD, attend_in_one_kernel, attend_row_by_row
from trainloop.models.fast.batch import Layout, RowBounds
from trainloop.models.fast.head import pick_logprobs
from trainloop.models.fast.path import FastPath
from trainloop.models.fast.recurrent import WholeRows, in_one_kernel, recurrent_layers, row_by_row
from trainloop.models.fast.recurrent_packages import allow_kernels
from trainloop.models.fast.scoring import Scorer
from trainloop.models.fast.swapping import restore_classes
from trainloop.models.fast.techniques import possible_extras
from trainloop.models.miniature import text_layers

logger = logging.getLogger(__name__)

LOGPROB_TOLERANCE = 1e-4  # for any one label, relative to 1 + its size
GRADIENT_TOLERANCE = 1e-3  # for any one tensor, relative to its norm
KERNEL_TOLERANCE = 0.04  # rounding to bf16 gives under 0.01, and a mask that is one token off more than 0.15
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


def head_widths(model: Any) -> list[int]:
    """Of the attention layers that the variable-length kernel can run. A miniature's may be narrower."""
    config, recurrent = model.config.get_text_config(), recurrent_layers(model)
    modules = [module for layer in text_layers(model) for module in layer.modules() if module not in recurrent]
    names = ("head_dim", "qk_head_dim", "head_size", "attention_head_size")
    widths = {width for module in modules for name in names if type(width := getattr(module, name, None)) is int}
    if not widths and getattr(config, "num_attention_heads", None):
        widths = {config.hidden_size // config.num_attention_heads}
    return sorted(width for width in widths if width % 8 == 0 and width <= WIDEST_FLASH_HEAD)


def varlen_problem(widths: list[int], device: torch.device, dtype: torch.dtype) -> str | None:
    """That kernel has no fp32 form, so it is checked alone, where rounding cannot add up over layers.

    It is compiled apart for each width of a head and each type.
    """
    layout = Layout(lengths=[19, 5, 2, 30], contexts=[[0], [0, 1], [0, 2], [3]])
    generator = torch.Generator().manual_seed(0)

    def with_gradients(
        attend: Callable[..., Tensor], tensors: list[Tensor], dtype: torch.dtype, options: dict[str, Any]
    ) -> list[Tensor]:
        *inputs, upstream = tensors
        leaves = [tensor.detach().to(dtype).requires_grad_() for tensor in inputs]
        attended = attend(*leaves, options=options)
        return [attended.detach(), *torch.autograd.grad(attended, leaves, upstream.transpose(1, 2).to(dtype))]

    in_one_kernel = partial(attend_in_one_kernel, bounds=send_to_device(RowBounds.of(layout), device))
    row_by_row = partial(attend_row_by_row, nn.Identity(), layout=layout, blocked=False)
    for width in widths:
        tensors = [torch.randn(1, heads, 56, width, generator=generator).to(device, dtype) for heads in (4, 2, 2, 4)]
        for options in ({"scaling": 1.6 * width**-0.5}, {"sliding_window": 4}):  # not the default scale
            expected = with_gradients(row_by_row, tensors, torch.float32, options)
            if fault := _problem_in_16_bits(partial(with_gradients, in_one_kernel, tensors, dtype, options), expected):
                return f"{fault} for heads of width {width}"
    return None


def grouped_kernel_problem(device: torch.device) -> str | None:
    """It runs only in bf16. An expert without tokens must get a gradient of zero, and not what its memory held."""
    lengths = [0, 900, 0, 1, 67, 0]
    ends = torch.tensor(lengths).cumsum(0).to(device, torch.int32)
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, torch.bfloat16)

    def one_by_one(rows: Tensor, stack: Tensor) -> Tensor:
        return torch.cat([part.float() @ each.float() for part, each in zip(rows.split(lengths), stack, strict=True)])

    def with_gradients(multiply: Callable[..., Tensor], rows: Tensor, stack: Tensor, upstream: Tensor) -> list[Tensor]:
        leaves = [rows.detach().requires_grad_(), stack.detach().requires_grad_()]
        result = multiply(*leaves)
        torch.full_like(stack, torch.nan)  # freed at once, for the allocator to hand to the stack's gradient
        return [result.detach(), *torch.autograd.grad(result, leaves, upstream.to(result.dtype))]

    for inputs, outputs in ((256, 384), (256, 8), (8, 384)):  # an expert's matrix, and an adapter's factors
        rows, upstream = random(sum(lengths), inputs), random(sum(lengths), outputs)
        for stack in (random(len(lengths), inputs, outputs), random(len(lengths), outputs, inputs).mT):
            expected = with_gradients(one_by_one, rows, stack, upstream)
            in_one_kernel = partial(with_gradients, partial(grouped_mm, offs=ends), rows, stack, upstream)
            if fault := _problem_in_16_bits(in_one_kernel, expected):
                return fault
    return None


def recurrent_problems(model: Any, device: torch.device, dtype: torch.dtype, packed: bool) -> dict[str, str]:
    """Holds the packages' kernels against plain PyTorch in fp32 on the CPU, where the miniature `model` is.

    The fault is "recurrent_packages" if a row alone is wrong, and "recurrent_kernels" if only a pack is.
    Most of these rows are so short that a leak from one to the next outweighs rounding.
    """
    lengths, width = [70, 1, 3, 2, 5, 1, 2, 19], model.get_input_embeddings().weight.shape[1]
    generator = torch.Generator().manual_seed(0)
    rows, upstream = torch.randn(2, 1, sum(lengths), width, generator=generator)

    def with_gradient(
        run: Callable[..., Tensor], layer: nn.Module, device: torch.device, dtype: torch.dtype
    ) -> list[Tensor]:
        leaf = rows.to(device, copy=True).requires_grad_()
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            output = run(layer, leaf, WholeRows(lengths, device)).float()
        return [output.detach().cpu(), torch.autograd.grad(output, leaf, upstream.to(device))[0].cpu()]

    runs = {"recurrent_packages": row_by_row}
    if packed:
        runs["recurrent_kernels"] = in_one_kernel
    problems: dict[str, str] = {}
    for layer in {type(layer): copy.deepcopy(layer) for layer in recurrent_layers(model)}.values():
        allow_kernels(model, False)
        try:
            expected = with_gradient(row_by_row, layer.eval(), torch.device("cpu"), torch.float32)
        except Exception as error:  # a model's remote code may have no plain form
            problems["recurrent_kernels"] = f"nothing on a CPU can check it: {describe(error).splitlines()[0]}"
            continue
        finally:
            allow_kernels(model, True)
        layer.to(device)
        for (name, run), is_training in product(runs.items(), (False, True)):  # Mamba has other kernels for training
            on_device = partial(with_gradient, run, layer.train(is_training), device, dtype)
            if fault := _problem_in_16_bits(on_device, expected):
                problems[name] = fault
                break
    return problems


def _problem_in_16_bits(run: Callable[[], list[Tensor]], expected: list[Tensor]) -> str | None:
    try:
        found = run()
    except torch.OutOfMemoryError:  # the machine's fault, and no verdict on the kernel
        raise
    except Exception as error:
        return f"it fails with {describe(error).splitlines()[0]}"
    for ours, theirs in zip(found, expected, strict=True):
        gap = float((ours.float() - theirs.float()).norm() / theirs.float().norm())
        if not gap <= KERNEL_TOLERANCE:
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
