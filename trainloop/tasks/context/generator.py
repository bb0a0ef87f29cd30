"""From contexts to adapters: the frozen encoder with the hypernetwork, built for one base model, and saved for it."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from trainloop.config.config import Config
from trainloop.config.files import read_json_object
from trainloop.config.flags import stored_settings
from trainloop.config.setting import flag, names_in
from trainloop.config.tasks.context import ContextSettings
from trainloop.data.dataset import Data
from trainloop.errors import UsageError, reading
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.given import open_source
from trainloop.models.integrity import RESTORE, verify_export
from trainloop.models.loading import Source, with_first_layers
from trainloop.models.lora.saved import model_folder
from trainloop.models.memory.fake import make_fake
from trainloop.models.tokens import Vocabulary
from trainloop.tasks.context.adapters import Targets, read_options
from trainloop.tasks.context.encoder import ContextEncoder
from trainloop.tasks.context.hypernetwork import Factors, Hypernetwork, Sizes

logger = logging.getLogger(__name__)

CONFIG, WEIGHTS = "hypernetwork.json", "hypernetwork.safetensors"
FORMAT_VERSION = 1
_SETTINGS = (*names_in(Sizes), "encoder_layers", "lora_config", "encoder_model")  # those that are saved
_MODELS = ("encoder", "base model")


class SavedHypernetwork:
    """Its weights as safetensors, and a JSON file that names its base model and its sizes."""

    def __init__(self, name: str) -> None:
        self.folder = model_folder(name)
        if not (self.folder / CONFIG).is_file():
            raise UsageError(f"{name} holds no hypernetwork. Give the folder of a --task context-to-lora run.")
        description = read_json_object(self.folder / CONFIG)
        if description.get("format_version") != FORMAT_VERSION:
            raise UsageError(f"{self.folder / CONFIG} has a format that this version does not know. Upgrade trainloop.")
        verify_export(self.folder)
        with reading(self.folder / CONFIG, RESTORE):
            self.settings = stored_settings(description["settings"], self.folder / CONFIG, frozenset(_SETTINGS))
            self.fingerprints: dict[str, str] = {name: description["fingerprints"][name] for name in _MODELS}
            self._base_model = str(description["base_model"])

    def base_model(self, given: str | None) -> str:
        if not given and Path(self._base_model).is_absolute() and not Path(self._base_model).exists():
            raise UsageError(
                f"The hypernetwork's base model is no longer at {self._base_model}. Give it as --model-name."
            )
        return given or self._base_model

    def load_into(self, network: nn.Module) -> None:
        with reading(self.folder / WEIGHTS, RESTORE):
            weights = load_file(self.folder / WEIGHTS)
        try:
            network.load_state_dict(weights)
        except RuntimeError:
            raise UsageError(
                f"The hypernetwork in {self.folder} was trained for a model or an encoder of another shape. "
                f"Its base model is {self._base_model}."
            ) from None


def _choose_settings(config: Config, saved: dict[str, Any], skeleton: Any) -> dict[str, Any]:
    """A saved hypernetwork keeps its own. Its encoder may have moved, so that may be named anew."""
    settings = {name: value for name, value in config.settings().items() if name in _SETTINGS}
    for name, value in saved.items():
        if name not in config.explicit:
            settings[name] = value
        elif name != "encoder_model" and settings[name] != value:
            raise UsageError(f"--init-hypernetwork was trained with {flag(name)} {value}. Drop {flag(name)}.")
    return settings | {"lora_config": read_options(settings["lora_config"], config.model.lora_overrides, skeleton)}


class AdapterGenerator(nn.Module):
    def __init__(self, config: Config, skeleton: Any) -> None:
        """Loads no weights yet. `self.config` has the sizes, the encoder's depth and the LoRA config filled in."""
        super().__init__()
        start = config.own(ContextSettings).init_hypernetwork
        self.saved = SavedHypernetwork(start) if start else None
        settings = _choose_settings(config, self.saved.settings if self.saved else {}, skeleton)
        if settings["encoder_model"]:
            source = Source(settings["encoder_model"], config.model.trust_remote_code, transformers.AutoModel)
        else:
            source = open_source(config, transformers.AutoModel)
        self.encoder = ContextEncoder(source, settings["encoder_layers"])
        self.config = config.replace(**settings | {"encoder_layers": self.encoder.layers})

        self.sizes = Sizes(**{name: settings[name] for name in names_in(Sizes)})
        if self.sizes.attention_heads % self.sizes.key_value_heads:
            raise UsageError(f"--attention-heads must be a multiple of --key-value-heads {self.sizes.key_value_heads}.")
        self.targets = Targets(skeleton, settings["lora_config"])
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
        save_file({name: weights[parameter] for name, parameter in self.network.named_parameters()}, folder / WEIGHTS)
        settings = {name: self.config.settings()[name] for name in _SETTINGS}
        if settings["encoder_model"]:
            settings["encoder_model"] = self.encoder.source.name
        description = {"base_model": base_model, "settings": settings, "fingerprints": self._fingerprints}
        content = json.dumps({"format_version": FORMAT_VERSION} | description, indent=2)
        (folder / CONFIG).write_text(content + "\n", encoding="utf-8")
