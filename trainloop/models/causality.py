"""Refuses a model that could see the token that it is to predict. Its loss would fall to zero, and mean nothing."""

from typing import Any

import torch
import transformers

from trainloop.errors import UsageError
from trainloop.models.check.compare import Expected, compare, problem_in
from trainloop.models.loading import Source

TOLERANCE = 1e-4  # relative to the largest logit
_ADVICE = "Use a causal language model, such as Llama or GPT-2."


def is_decoder(skeleton: Any) -> bool:
    """By what its attention layers say or, if it has none that do, by the heads that exist for it."""
    if flags := [module.is_causal for module in skeleton.modules() if hasattr(module, "is_causal")]:
        return any(flags)
    kind = type(skeleton.config)
    return kind in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and kind not in transformers.MODEL_FOR_MASKED_LM_MAPPING


def refuse_by_config(source: Source) -> None:
    """It needs no weights, so `trainloop check` knows too."""
    config = source.config
    if config.is_encoder_decoder:
        raise UsageError(
            f"{source.name} is an encoder-decoder model ({config.model_type}), and its encoder would be left out. "
            + _ADVICE
        )
    says_so = getattr(config, "is_decoder", False) or getattr(config, "causal", False)
    if type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not says_so:
        raise _sees_ahead(source.name, config.model_type)


@torch.no_grad()
def refuse_if_it_sees_ahead(model: Any, name: str) -> None:
    """Changes the second half of a row, and looks at the logits of the first."""
    config = model.config.get_text_config()
    length = min(8, getattr(config, "max_position_embeddings", None) or 8)
    rows = torch.randint(config.vocab_size, (2, length), generator=torch.Generator().manual_seed(0))
    rows[1, : length // 2] = rows[0, : length // 2]
    model.eval()
    first, second = (
        model(input_ids=row[None].to(model.device), use_cache=False).logits[0, : length // 2] for row in rows
    )
    first, second = first.nan_to_num(0, 0, 0), second.nan_to_num(0, 0, 0)  # a model may ban tokens
    expected = Expected(first, tolerance=TOLERANCE * float(first.abs().max()))
    if problem_in(compare, {"a logit": second}, {"a logit": expected}):
        raise _sees_ahead(name, model.config.model_type)


def _sees_ahead(name: str, model_type: str) -> UsageError:
    return UsageError(
        f"{name} ({model_type}) is not causal: each position sees the tokens after it, and so its own target. "
        f"{_ADVICE} An encoder can be tuned with --task classification or --task embedding."
    )
