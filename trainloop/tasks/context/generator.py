"""From contexts to adapters: the frozen encoder and the hypernetwork, built for one base model."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from trainloop.config import Config
from trainloop.errors import UsageError
from trainloop.model.placement import Placement
from trainloop.model.tokens import Vocabulary
from trainloop.settings import flag
from trainloop.tasks.context.adapters import Targets, read_options
from trainloop.tasks.context.encoder import ContextEncoder
from trainloop.tasks.context.hypernetwork import Factors, Hypernetwork, Sizes
from trainloop.tasks.context.saved import SavedHypernetwork, save_hypernetwork

logger = logging.getLogger(__name__)


def adopt_saved_settings(config: Config, saved: SavedHypernetwork) -> None:
    """An encoder that has moved may be named anew; its weights are compared once they are loaded."""
    for name, value in saved.settings.items():
        if name not in config.explicit:
            setattr(config, name, value)
        elif name != "encoder_model" and getattr(config, name) != value:
            raise UsageError(f"--init-hypernetwork was trained with {flag(name)} {value}. Drop {flag(name)}.")


class AdapterGenerator(nn.Module):
    def __init__(self, config: Config, skeleton: Any) -> None:
        """Loads no weights yet."""
        super().__init__()
        if config.attention_heads % config.key_value_heads:
            raise UsageError(f"--attention-heads must be a multiple of --key-value-heads {config.key_value_heads}.")
        self.config = config
        self.sizes = Sizes(**{declared.name: getattr(config, declared.name) for declared in fields(Sizes)})
        config.lora_config = read_options(config.lora_config, skeleton)
        self.targets = Targets(skeleton, config.lora_config)
        name = config.encoder_model or config.model_name
        self.encoder = ContextEncoder(name, config.encoder_layers, config.trust_remote_code)
        config.encoder_layers = self.encoder.layers

    def encoding_key(self) -> str:
        return Vocabulary(self.encoder.tokenizer, [], {}).fingerprint()

    def load(self, placement: Placement, base_fingerprint: str | None) -> None:
        self.encoder.load(placement)
        torch.manual_seed(self.config.seed)
        self.network = self._new_network()
        self._fingerprints = {"base model": base_fingerprint, "encoder": self.encoder.fingerprint}
        if self.config.init_hypernetwork:
            saved = SavedHypernetwork(self.config.init_hypernetwork)
            saved.load_into(self.network)
            for name, fingerprint in self._fingerprints.items():
                if fingerprint not in (None, saved.fingerprints[name]):
                    logger.warning("The %s has other weights than the hypernetwork was trained with.", name)
        with torch.no_grad():
            self.targets.check(self.network(torch.zeros(1, 1, self.encoder.width), torch.ones(1, 1, dtype=torch.bool)))
        logger.info("LoRA guard passed: %s", self.describe())

    def _new_network(self) -> Hypernetwork:
        targets = self.targets
        return Hypernetwork(self.sizes, self.encoder.width, targets.layers, targets.rank, targets.shapes)

    def forward(self, contexts: Sequence[Sequence[int]]) -> list[Factors]:
        return self.network(*self.encoder(contexts))

    def describe(self) -> str:
        with torch.device("meta"):
            trained = sum(parameter.numel() for parameter in self._new_network().parameters())
        return (
            f"a hypernetwork of {trained:,} parameters, on {self.encoder.layers} frozen encoder layers, writes "
            f"adapters of {self.targets.plan.total:,} parameters for {len(self.targets.plan.counts)} modules."
        )

    def save(self, weights: dict[nn.Parameter, Tensor], folder: Path, base_model: str) -> None:
        settings = asdict(self.sizes) | {"encoder_layers": self.encoder.layers, "lora_config": self.targets.options}
        settings["encoder_model"] = self.config.encoder_model and self.encoder.source.name
        description = {"base_model": base_model, "settings": settings, "fingerprints": self._fingerprints}
        save_hypernetwork(folder, {name: weights[p] for name, p in self.network.named_parameters()}, description)
