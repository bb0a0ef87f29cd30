"""The reference model: a frozen copy or, where that is the same thing, the trained model with its adapter off."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from trainloop import compat
from trainloop.errors import UsageError
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.fast.batch import TokenBatch
from trainloop.models.fast.scoring import Scorer
from trainloop.models.language_model import LanguageModel
from trainloop.models.loading import Source, weights_fingerprint
from trainloop.models.tokens import add_token_rows

_UNKNOWN_BASE = "a local folder"  # an export names no local path


class ReferenceModel(nn.Module):
    """It holds weights only if it is a copy."""

    def __init__(self, policy: LanguageModel, name: str | None) -> None:
        super().__init__()
        if name == _UNKNOWN_BASE:
            raise UsageError("This model's reference was a local folder. Give it as --reference-model.")
        self.source: Source | None = None
        self.fingerprint: str | None = None
        # With its adapter off, a model whose own biases train is not the one that it started as.
        can_switch_off = policy.lora is not None and policy.lora.options.get("bias", "none") == "none"
        if name:
            self.source = Source(name, policy.config.model.trust_remote_code)
            same_tokens = self.source.tokenizer().get_vocab().items() <= policy.tokenizer.get_vocab().items()
            if not same_tokens or self.source.config.model_type != policy.source.config.model_type:
                raise UsageError("--reference-model must have the architecture and the tokenizer of --model-name.")
        elif not can_switch_off:
            self.source = policy.source

    @property
    def name(self) -> str | None:
        if self.source is None:
            return None
        return _UNKNOWN_BASE if self.source.is_local else self.source.name

    def load(self, policy: LanguageModel, setup: DeviceSetup) -> None:
        if self.source is None:
            return
        with setup.loading():
            model = self.source.weights(setup.weight_dtype(frozen=policy.lora is not None))
            self.fingerprint = weights_fingerprint(model, setup)
            add_token_rows(model, policy.vocabulary, setup)
        self.model: Any = model.requires_grad_(False)

    def follow_fast_path(self, policy: LanguageModel) -> None:
        """The two then take the same batches."""
        if self.source is not None:
            score = policy.score
            self.score = Scorer(self.model, score.fast_path, score.balancing_weight, score.sharded)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    @torch.no_grad()
    def logprobs(self, policy: LanguageModel, tokens: list[TokenBatch]) -> Tensor:
        if self.source is not None:
            return self.score(tokens).logprobs
        with compat.adapter_switched_off(policy.model):
            return policy.score(tokens).logprobs
