"""From contexts to adapters: the frozen encoder and the hypernetwork, built for one base model."""

import logging
from collections.abc import Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from trainloop.config.config import Config
from trainloop.config.setting import flag
from trainloop.config.tasks.context import ContextSettings
from trainloop.data.dataset import Data
from trainloop.errors import UsageError
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.given import open_source
from trainloop.models.loading import Source, with_first_layers
from trainloop.models.memory.meter import make_fake
from trainloop.models.tokens import Vocabulary
from trainloop.tasks.context.adapters import Targets, read_options
from trainloop.tasks.context.encoder import ContextEncoder
from trainloop.tasks.context.hypernetwork import Factors, Hypernetwork, Sizes
from trainloop.tasks.context.saved import SavedHypernetwork, save_hypernetwork

logger = logging.getLogger(__name__)


def _with_saved_settings(config: Config, saved: SavedHypernetwork) -> Config:
    """An encoder that has moved may be named anew; its weights are compared once they are loaded."""
    settings = config.settings()
    for name, value in saved.settings.items():
        if name in config.explicit and name != "encoder_model" and settings[name] != value:
            raise UsageError(f"--init-hypernetwork was trained with {flag(name)} {value}. Drop {flag(name)}.")
    return config.replace(**{name: value for name, value in saved.settings.items() if name not in config.explicit})


class AdapterGenerator(nn.Module):
    def __init__(self, config: Config, skeleton: Any) -> None:
        """Loads no weights yet. `self.config` has the sizes, the encoder's depth and the LoRA config filled in."""
        super().__init__()
        start = config.own(ContextSettings).init_hypernetwork
        self.saved = SavedHypernetwork(start) if start else None
        if self.saved:
            config = _with_saved_settings(config, self.saved)

        settings = config.own(ContextSettings)
        if settings.attention_heads % settings.key_value_heads:
            raise UsageError(f"--attention-heads must be a multiple of --key-value-heads {settings.key_value_heads}.")
        self.sizes = Sizes(**{declared.name: getattr(settings, declared.name) for declared in fields(Sizes)})
        self.targets = Targets(skeleton, read_options(config.model, skeleton))
        if settings.encoder_model:
            source = Source(settings.encoder_model, config.model.trust_remote_code, transformers.AutoModel)
        else:
            source = open_source(config, transformers.AutoModel)
        self.encoder = ContextEncoder(source, settings.encoder_layers)
        self.config = config.replace(lora_config=self.targets.options, encoder_layers=self.encoder.layers)
        self._fingerprints: dict[str, str] = {}

    def encoding_key(self) -> str:
        return Vocabulary(self.encoder.tokenizer, [], {}).fingerprint()

    def load(self, setup: DeviceSetup) -> None:
        self.encoder.load(setup)
        self.check_fingerprint("encoder", self.encoder.fingerprint)
        torch.manual_seed(self.config.optim.seed)
        self.network = self._new_network()
        if self.saved:
            self.saved.load_into(self.network)
        with torch.no_grad():
            self.targets.check(self.network(torch.zeros(1, 1, self.encoder.width), torch.ones(1, 1, dtype=torch.bool)))
        logger.info("LoRA guard passed: %s", self.describe())

    def planned_parameters(self, setup: DeviceSetup, data: Data | None) -> list[nn.Parameter]:
        return [parameter for module in self._skeletons(setup) for parameter in module.parameters()]

    def load_fake(self, setup: DeviceSetup) -> None:
        self.encoder.model, self.network = self._skeletons(setup)
        make_fake(self)

    def _skeletons(self, setup: DeviceSetup) -> tuple[nn.Module, Hypernetwork]:
        source = self.encoder.source
        with torch.device("meta"):
            encoder = source.build(with_first_layers(source.config, self.encoder.layers), setup.compute_dtype)
            return encoder.requires_grad_(False), self._new_network()

    def check_fingerprint(self, name: str, fingerprint: str) -> None:
        """Of the "encoder" or the "base model". It is kept, to be saved with the hypernetwork."""
        self._fingerprints[name] = fingerprint
        if self.saved and self.saved.fingerprints[name] != fingerprint:
            logger.warning("The %s has other weights than the hypernetwork was trained with.", name)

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
        has_separate_encoder = self.config.own(ContextSettings).encoder_model is not None
        settings["encoder_model"] = self.encoder.source.name if has_separate_encoder else None
        description = {"base_model": base_model, "settings": settings, "fingerprints": self._fingerprints}
        save_hypernetwork(folder, {name: weights[p] for name, p in self.network.named_parameters()}, description)
