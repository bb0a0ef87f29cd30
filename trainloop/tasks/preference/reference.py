"""The reference model: a frozen copy or, where that is the same thing, the trained model with its adapter off."""

from typing import Any, Self

import torch
from torch import Tensor, nn

from trainloop import compat
from trainloop.errors import UsageError
from trainloop.export.exported import Export
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.fast.batch import TokenBatch
from trainloop.models.integrity import file_checksum
from trainloop.models.language_model import LanguageModel
from trainloop.models.loading import Source, weights_fingerprint
from trainloop.models.lora.adapter import Lora, read_lora_options
from trainloop.models.lora.saved import WEIGHTS, SavedAdapter
from trainloop.models.quantisation import four_bit_options
from trainloop.models.tokens import add_token_rows, grow_embeddings

LOCAL_FOLDER = "a local folder"  # an export names no local path


class ReferenceModel(nn.Module):
    """It holds weights only if it is a copy."""

    def __init__(self, policy: LanguageModel, name: str | None) -> None:
        """`name` is that of a model or an adapter. Without one, the reference is the policy's base model."""
        super().__init__()
        if name == LOCAL_FOLDER:
            raise UsageError(
                "This model's reference was a local folder: the model or the --init-adapter that its run started "
                "from. Give it as --reference-model."
            )
        self.source: Source | None = None
        self.adapter: SavedAdapter | None = None
        self.fingerprint: str | None = None
        # With its adapter off, a model whose own biases train is not the one that it started as.
        can_switch_off = policy.lora is not None and policy.lora.options.get("bias", "none") == "none"
        if name:
            named = Export(name, policy.source.name if policy.lora else None, policy.config.model.trust_remote_code)
            self.adapter = named.adapter
            self.source = policy.source if named.adapter and policy.lora else named.source
            same_tokens = self.source.tokenizer().get_vocab().items() <= policy.tokenizer.get_vocab().items()
            if not same_tokens or self.source.config.model_type != policy.source.config.model_type:
                raise UsageError("--reference-model must have the architecture and the tokenizer of --model-name.")
        elif not can_switch_off:
            self.source = policy.source

    def include_init_adapter(self, policy: LanguageModel) -> None:
        if policy.init_adapter:
            self.source, self.adapter = policy.source, policy.init_adapter

    @property
    def name(self) -> str | None:
        if self.source is None:
            return None
        return LOCAL_FOLDER if self.adapter or self.source.is_local else self.source.name

    def load(self, policy: LanguageModel, setup: DeviceSetup) -> None:
        if self.source is None:
            return
        lora = _plan_adapter(self.adapter, self.source, policy) if self.adapter else None
        with setup.loading():
            options = four_bit_options(setup) if lora and policy.config.model.load_in_4bit else {}
            model = self.source.weights(setup.weight_dtype(frozen=policy.lora is not None), **options)
            self.fingerprint = weights_fingerprint(model, setup)
            add_token_rows(model, policy.vocabulary, setup)
            if self.adapter and lora:
                with setup.injecting(model, lora.weights_read(model)):
                    self.adapter.load_into(lora.inject(model))
                setup.cast_trained_weights(model)  # as the policy's are, so that the two start out equal
                self.fingerprint += file_checksum(self.adapter.folder / WEIGHTS)
        self.model: Any = model.requires_grad_(False)

    def follow(self, policy: LanguageModel, setup: DeviceSetup) -> None:
        """Call it once both are loaded. They then take the same batches."""
        if self.source is None:
            return
        if self.adapter and self.adapter is policy.init_adapter and not setup.sharded:
            self._share_frozen_weights(policy)
        self.score = policy.score.for_model(self.model)

    def _share_frozen_weights(self, policy: LanguageModel) -> None:
        """The copy then costs only the memory of its adapter."""
        for name, parameter in policy.transformer.named_parameters(remove_duplicate=False):
            if not parameter.requires_grad:
                owner, _, attribute = name.rpartition(".")
                setattr(self.model.get_submodule(owner), attribute, parameter)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    @torch.no_grad()
    def logprobs(self, policy: LanguageModel, tokens: list[TokenBatch]) -> Tensor:
        if self.source is not None:
            return self.score(tokens).logprobs
        with compat.adapter_switched_off(policy.model):
            return policy.score(tokens).logprobs


def _plan_adapter(adapter: SavedAdapter, source: Source, policy: LanguageModel) -> Lora:
    skeleton = source.skeleton()
    grow_embeddings(skeleton, policy.vocabulary)
    return Lora(read_lora_options(None, skeleton, adapter), skeleton, policy.vocabulary, policy.peft_task_type)
