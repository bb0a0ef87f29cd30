"""The reference model: a frozen copy or, where that is the same thing, the trained model with its adapter off."""

from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from trainloop import compat
from trainloop.config.tasks.shared import ReferenceSettings
from trainloop.data.dataset import Data
from trainloop.errors import UsageError
from trainloop.exports.exported import Export
from trainloop.exports.history import history_of
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.fast.batch import TokenBatch
from trainloop.models.fast.experts import install_expert_lora
from trainloop.models.integrity import file_checksum
from trainloop.models.language_model import LanguageModel
from trainloop.models.loading import Source, weights_fingerprint
from trainloop.models.lora.adapter import Lora, read_lora_options
from trainloop.models.lora.saved import WEIGHTS, SavedAdapter
from trainloop.models.memory.dry_run import fake_model
from trainloop.models.tokens import add_token_rows, grow_embeddings

LOCAL_FOLDER = "a local folder"  # an export names no local path


class ReferenceModel(nn.Module):
    """Keep it as an attribute of a CausalTask, which then loads it. It holds weights only if it is a copy."""

    policy: LanguageModel

    def __init__(self, policy: LanguageModel) -> None:
        """It is --reference-model or, without that, the policy as it starts."""
        super().__init__()
        vars(self)["policy"] = policy  # not as a submodule, or the task would hold it twice
        settings = policy.config.own(ReferenceSettings)
        name = settings.reference_model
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
            own_base = str(named.adapter.options.get("base_model_name_or_path") or "") if named.adapter else ""
            if own_base and history_of(own_base).checksum != history_of(self.source.name).checksum:  # one is merged
                self.source = Export(name, None, named.trust_remote_code).source
            if not can_score_for(self.source, policy.source, policy.tokenizer):
                raise UsageError("--reference-model must have the architecture and the tokenizer of --model-name.")
        elif policy.init_adapter and settings.reference_has_adapter:
            self.source, self.adapter = policy.source, policy.init_adapter
        elif not can_switch_off:
            self.source = policy.source

    @property
    def name(self) -> str | None:
        if self.source is None:
            return None
        return LOCAL_FOLDER if self.adapter or self.source.is_local else self.source.name

    def planned_parameters(self, setup: DeviceSetup, data: Data | None) -> list[nn.Parameter]:
        shares_frozen_weights = self.adapter is not None and self.adapter is self.policy.init_adapter
        if self.source is None or shares_frozen_weights:
            return []
        dtype = setup.weight_dtype(frozen=self.policy.lora is not None)
        return list(self.source.skeleton().to(dtype).requires_grad_(False).parameters())

    def load(self, setup: DeviceSetup) -> None:
        if self.source is None:
            return
        policy = self.policy
        lora = _plan_adapter(self.adapter, self.source, policy) if self.adapter else None
        in_4bit = bool(lora and policy.config.model.load_in_4bit)
        with policy.reading_weights(setup, in_4bit) as options:
            model = self.source.weights(setup.weight_dtype(frozen=policy.lora is not None), **options)
            self.fingerprint = weights_fingerprint(model, setup)
            add_token_rows(model, policy.vocabulary, setup)
            if self.adapter and lora:
                with setup.injecting(model, lora.weights_read(model)):
                    self.adapter.load_into(lora.inject(model))
                setup.cast_trained_weights(model)  # as the policy's are, so that the two start out equal
                self.fingerprint += file_checksum(self.adapter.folder / WEIGHTS)
        if in_4bit and policy.packs_experts:
            install_expert_lora(model)
        self.model: Any = model.requires_grad_(False)

    def load_fake_beside(self, model: Any, setup: DeviceSetup) -> None:
        if self.source is not None:
            self.score = self.policy.fake_scorer(fake_model(self.policy, setup).requires_grad_(False), setup)

    def follow_policy(self, setup: DeviceSetup) -> None:
        """Call it once both are loaded. They then take the same batches."""
        policy = self.policy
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
    def logprobs(self, tokens: list[TokenBatch]) -> Tensor:
        """For each label, as the policy's `score(tokens).logprobs`."""
        tokens = [replace(batch, balancing_weights=None) for batch in tokens]
        if self.source is not None:
            return self.score(tokens).logprobs
        with compat.adapter_switched_off(self.policy.model):
            return self.policy.score(tokens).logprobs


def references_of(task: nn.Module) -> list[ReferenceModel]:
    return [child for child in task.children() if isinstance(child, ReferenceModel)]


def can_score_for(reference: Source, policy: Source, tokenizer: Any) -> bool:
    same_tokens = reference.tokenizer().get_vocab().items() <= tokenizer.get_vocab().items()
    return same_tokens and reference.config.model_type == policy.config.model_type


def _plan_adapter(adapter: SavedAdapter, source: Source, policy: LanguageModel) -> Lora:
    skeleton = source.skeleton()
    grow_embeddings(skeleton, policy.vocabulary)
    return Lora(read_lora_options(None, skeleton, adapter), skeleton, policy.vocabulary, policy.peft_task_type)
