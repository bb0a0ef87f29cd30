"""Chooses a route at start-up, by holding each against the model's own forward.

The check runs on a second copy of the model's first layers, in fp32. So its tolerance is tight whatever the run's
precision, it fits beside any backend, and it cannot disturb the weights that will be trained.
"""

import copy
import inspect
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainloop.data.example import Tokens
from trainloop.errors import UsageError, abridge, describe
from trainloop.model.head import pick_logprobs
from trainloop.model.loading import transformer_blocks
from trainloop.model.scoring import Route, Scorer

logger = logging.getLogger(__name__)

ROUTES = [Route(layout, chunked) for layout in ("packed", "padded", "single") for chunked in (True, False)]  # type: ignore[arg-type]
LOGPROB_TOLERANCE = 1e-4  # for any one label, relative to 1 + its size
GRADIENT_TOLERANCE = 1e-3  # for any one tensor, relative to its norm
# Lengths at which a model starts to behave differently.
THRESHOLDS = (
    *("sliding_window", "attention_chunk_size", "window_size", "attention_window_size", "keep_window_size"),
    *("original_max_position_embeddings", "index_topk", "floor_scale"),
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
    per_layer = {
        name: value for name, value in vars(text_config).items() if isinstance(value, list) and len(value) == depth
    }
    kinds = [repr([_kind(block), [value[i] for value in per_layer.values()]]) for i, block in enumerate(blocks)]
    needed = min(depth, max(2, 1 + max(map(kinds.index, kinds))))
    try:
        text_config.num_hidden_layers = needed
        for name, value in per_layer.items():
            setattr(text_config, name, value[:needed])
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
    generator = torch.Generator().manual_seed(0)
    rows = []
    for length in (11, max(crossed, default=0) + ROW_LENGTH, 3, 23):
        length = min(length, longest)
        ids = torch.randint(config.vocab_size, (length,), generator=generator).tolist()
        rows.append(Tokens(ids, [i < 6 or i > length - ROW_LENGTH // 2 for i in range(length)]))
    rows[0].ids[-2:] = [config.vocab_size - 1] * 2  # added tokens come last
    return rows


def choose_route(model: Any, longest: int, routes: list[Route], balancing_weight: float | None = None) -> Route:
    """The first of `routes` that gives the model's own loss and gradients."""
    model.eval()
    rows = probe_rows(model, longest)
    reference = _differentiate(model, _own_logprobs(model, rows))
    _warn_of_idle_adapters(reference)
    failures = []
    for route in routes:
        own_attention = model.config._attn_implementation
        try:
            scorer = Scorer(model, route, balancing_weight)
            scores = scorer([batch.to(model.device) for batch in scorer.collate(rows)], summed=True)
            problem = _difference(_differentiate(model, iter([(scores.logprobs, scores.total)])), reference)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            problem = f"it fails with {describe(error).splitlines()[0]}"
        finally:
            model.config._attn_implementation = own_attention
        if problem is None:
            if failures:
                logger.warning("Self-check: falling back to %s. Not exact for this model: %s.", route, failures[0])
            else:
                logger.info("Self-check: the loss and gradients of the model's own forward are matched by %s.", route)
            return route
        failures.append(f"{route} ({problem})")
    raise UsageError(f"This model's forward does not repeat its own results, so it cannot be checked: {failures[-1]}.")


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


def _difference(outcome: Outcome, reference: Outcome) -> str | None:
    gap = (outcome.logprobs - reference.logprobs).abs()
    if not (gap <= LOGPROB_TOLERANCE * (1 + reference.logprobs.abs())).all():
        return f"a token's loss is off by {gap.max():.2g}"
    expected = {name: gradient for name, gradient in reference.gradients.items() if gradient is not None}
    # Some gradients are zero but for rounding, such as that of a key's bias.
    floor = 1e-3 * max(float(gradient.norm()) for gradient in expected.values())
    for name, gradient in expected.items():
        found = outcome.gradients[name]
        error = float((gradient if found is None else found - gradient).norm()) / max(
            float(gradient.norm()), floor, 1e-30
        )
        if not error <= GRADIENT_TOLERANCE:
            return f"the gradient of {name} is off by {error:.2%}"
    return None


def _warn_of_idle_adapters(reference: Outcome) -> None:
    def kinds(reached: bool) -> set[str]:
        names = [name for name, gradient in reference.gradients.items() if (gradient is not None) == reached]
        return {re.sub(r"\d+", "N", name.partition(".lora_")[0]) for name in names if ".lora_" in name}

    if idle := sorted(kinds(reached=False) - kinds(reached=True)):
        logger.warning("These adapters get no gradient, as the model never calls their modules: %s.", abridge(idle))
