"""Chooses the fast path at start-up, by holding each candidate against the model's own forward.

The check runs on a second copy of the model's first layers, in fp32. So its tolerance is tight whatever the run's
precision, it fits beside any engine, and it cannot disturb the weights that will be trained.
"""

import copy
import inspect
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from trainloop.data.example import Tokens
from trainloop.data.prefixes import MIN_SHARED_TOKENS
from trainloop.errors import UsageError, abridge, describe
from trainloop.models.fast.attention import SHORT_ROW
from trainloop.models.fast.head import pick_logprobs
from trainloop.models.fast.kernels import remove_kernels
from trainloop.models.fast.scoring import FastPath, Scorer
from trainloop.models.loading import per_layer_lists, transformer_blocks, with_first_layers

logger = logging.getLogger(__name__)

LOGPROB_TOLERANCE = 1e-4  # for any one label, relative to 1 + its size
GRADIENT_TOLERANCE = 1e-3  # for any one tensor, relative to its norm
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
    logprobs: Tensor
    gradients: dict[str, Tensor | None]


def shallow_config(skeleton: Any) -> Any:
    """The config with the fewest first layers, at least two, that include every kind of layer."""
    config = copy.deepcopy(skeleton.config)
    text_config = config.get_text_config()
    depth, blocks = getattr(text_config, "num_hidden_layers", None), transformer_blocks(skeleton)
    if depth != len(blocks):
        return config
    per_layer = per_layer_lists(text_config)
    kinds = [repr([_kind(block), [value[i] for value in per_layer.values()]]) for i, block in enumerate(blocks)]
    needed = min(depth, max(2, 1 + max(map(kinds.index, kinds))))
    try:
        config = with_first_layers(config, needed)
        with torch.device("meta"):
            shallow = type(skeleton)(copy.deepcopy(config))
    except Exception:  # a config that describes its layers in some other way
        return copy.deepcopy(skeleton.config)
    same_layers = list(map(_kind, transformer_blocks(shallow))) == list(map(_kind, blocks[:needed]))
    return config if same_layers else copy.deepcopy(skeleton.config)


def _kind(block: nn.Module) -> list[Any]:
    def switches(module: nn.Module) -> dict[str, Any]:
        simple = {name: value for name, value in vars(module).items() if isinstance(value, bool | str | None)}
        return {name: value for name, value in simple.items() if not name.startswith("_") and name != "training"}

    return [(type(module).__name__, switches(module)) for module in block.modules()]


def probe_rows(model: Any, longest: int) -> list[Tokens]:
    """Unequal rows, one of them past every threshold that the data crosses. Its two ends are scored."""
    config = model.config.get_text_config()
    settings = vars(config) | (getattr(config, "rope_parameters", None) or {})
    crossed = [value for name in THRESHOLDS if type(value := settings.get(name)) is int and 0 < value < longest]
    if longest > SHORT_ROW:  # where our own attention changes its kernel
        crossed.append(SHORT_ROW)
    generator = torch.Generator().manual_seed(0)
    rows = []
    for length in (11, max(crossed, default=0) + ROW_LENGTH, 3, 23):
        length = min(length, longest)
        ids = torch.randint(config.vocab_size, (length,), generator=generator).tolist()
        rows.append(Tokens(ids, [i < 6 or i > length - ROW_LENGTH // 2 for i in range(length)]))
    rows[0].ids[-2:] = [config.vocab_size - 1] * 2  # added tokens come last
    if len(rows[1]) > MIN_SHARED_TOKENS + 4:  # it shares a prefix, with labels in it, and then goes its own way
        rows.append(Tokens(rows[1].ids[:-4] + rows[2].ids, rows[1].scored[:-4] + [True] * len(rows[2])))
    return rows


def choose_fast_path(
    model: Any, longest: int, techniques: frozenset[str], balancing_weight: float | None = None
) -> FastPath:
    """The fastest path within `techniques` that gives the model's own loss and gradients."""
    model.eval()
    rows = probe_rows(model, longest)
    reference = _differentiate(model, _own_logprobs(model, rows))
    _warn_of_unused_adapters(reference)

    @cache
    def problem(fast_path: FastPath) -> str | None:
        own_attention = model.config._attn_implementation
        try:
            scorer = Scorer(model, fast_path, balancing_weight)
            if "varlen" in fast_path.extras and (fault := _varlen_problem(scorer, rows)):
                return fault
            return _difference(_through(scorer, rows), reference)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"it fails with {describe(error).splitlines()[0]}"
        finally:
            remove_kernels(model)
            model.config._attn_implementation = own_attention

    layouts: list[Any] = ["packed", "padded", "single"] if "packing" in techniques else ["padded", "single"]
    chunked_heads = [True, False] if "chunked_head" in techniques else [False]
    candidates = [FastPath(layout, chunked_head) for layout in layouts for chunked_head in chunked_heads]

    fastest = replace(candidates[0], extras=_possible_extras(candidates[0], techniques))
    if not problem(fastest):
        logger.info("Self-check: the model's own loss and gradients are matched by %s.", fastest)
        return fastest

    chosen = next((candidate for candidate in candidates if not problem(candidate)), None)
    if chosen is None:
        raise UsageError(f"This model's forward does not repeat its own results: {problem(candidates[-1])}.")
    failures = []
    if chosen != candidates[0]:
        failures.append(f"{candidates[0]} ({problem(candidates[0])})")
    for extra in sorted(_possible_extras(chosen, techniques)):
        extended = replace(chosen, extras=chosen.extras | {extra})
        if fault := problem(extended):
            failures.append(f"{extra} ({fault})")
        else:
            chosen = extended
    logger.warning("Self-check: falling back to %s. Not exact for this model: %s.", chosen, "; ".join(failures))
    return chosen


def _possible_extras(fast_path: FastPath, techniques: frozenset[str]) -> frozenset[str]:
    extras = techniques - {"packing", "chunked_head", "allocator"}
    if fast_path.layout != "packed":
        extras -= {"shared_prefixes", "blocked_attention", "varlen"}
    return extras


def _through(scorer: Scorer, rows: list[Tokens]) -> Outcome:
    scores = scorer([batch.to(scorer.model.device) for batch in scorer.collate(rows)], summed=True)
    return _differentiate(scorer.model, iter([(scores.logprobs, scores.total)]))


def _varlen_problem(scorer: Scorer, rows: list[Tokens]) -> str | None:
    """That kernel has no fp32 form, so it is held against attention row by row, both in bf16."""
    row_by_row = Scorer(scorer.model, replace(scorer.fast_path, extras=scorer.fast_path.extras - {"varlen"}))
    with torch.autocast(scorer.model.device.type, torch.bfloat16):
        return _difference(_through(scorer, rows), _through(row_by_row, rows), slack=100)


def _own_logprobs(model: Any, rows: list[Tokens]) -> Iterator[tuple[Tensor, Tensor]]:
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


def _differentiate(model: nn.Module, parts: Iterator[tuple[Tensor, Tensor]]) -> Outcome:
    model.zero_grad()
    logprobs = []
    for part, total in parts:
        total.backward()
        logprobs.append(part.detach())
    return Outcome(torch.cat(logprobs), {name: p.grad for name, p in model.named_parameters() if p.requires_grad})


def _difference(outcome: Outcome, reference: Outcome, slack: float = 1) -> str | None:
    gap = (outcome.logprobs - reference.logprobs).abs()
    if not (gap <= slack * LOGPROB_TOLERANCE * (1 + reference.logprobs.abs())).all():
        return f"a token's loss is off by {gap.max():.2g}"
    expected = {name: gradient for name, gradient in reference.gradients.items() if gradient is not None}
    # Some gradients are zero but for rounding, such as that of a key's bias.
    floor = 1e-3 * max(float(gradient.norm()) for gradient in expected.values())
    for name, gradient in expected.items():
        found = outcome.gradients[name]
        difference = gradient if found is None else found - gradient
        error = float(difference.norm()) / max(float(gradient.norm()), floor, 1e-30)
        if not error <= slack * GRADIENT_TOLERANCE:
            return f"the gradient of {name} is off by {error:.2%}"
    return None


def _warn_of_unused_adapters(reference: Outcome) -> None:
    def kinds(reached: bool) -> set[str]:
        names = [name for name, gradient in reference.gradients.items() if (gradient is not None) == reached]
        return {re.sub(r"\d+", "N", name.partition(".lora_")[0]) for name in names if ".lora_" in name}

    if unused := sorted(kinds(reached=False) - kinds(reached=True)):
        logger.warning("These adapters get no gradient, as the model never calls their modules: %s.", abridge(unused))
