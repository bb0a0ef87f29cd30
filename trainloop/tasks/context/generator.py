"""From contexts to adapters: the frozen encoder with the hypernetwork, built for one base model, and saved for it."""

import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from trainloop.config.config import Config
from trainloop.config.files import read_json_object
from trainloop.config.setting import flag, names_in
from trainloop.config.stored import stored_settings
from trainloop.config.tasks.context import ContextSettings
from trainloop.data.dataset import Data
from trainloop.data.text.chat import Chat
from trainloop.data.text.conversation import Conversation, make_turn
from trainloop.data.text.tokens import check_characters
from trainloop.errors import UsageError, reading
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.given import open_source
from trainloop.models.integrity import RESTORE, verify_export
from trainloop.models.loading import Source, weights_fingerprint, with_first_layers
from trainloop.models.lora.saved import model_folder
from trainloop.models.memory.fake import FakeTensor, make_fake
from trainloop.models.tokens import Vocabulary
from trainloop.tasks.context.adapters import RowAdapters, Targets, read_options
from trainloop.tasks.context.hypernetwork import Factors, Hypernetwork, Sizes

logger = logging.getLogger(__name__)

CONFIG, WEIGHTS = "hypernetwork.json", "hypernetwork.safetensors"
FORMAT_VERSION = 1
_SETTINGS = (*names_in(Sizes), "encoder_layers", "lora_config", "encoder_model")  # those that are saved
_MODELS = ("encoder", "base model")
ANY_DAY = "2025-01-01"  # for a template that prints the date; a document must give the same adapter every day
CACHE_BYTES = 2e9  # in the host's memory. Once it is full, further contexts are encoded each time.


class ContextEncoder(nn.Module):
    """A model's first layers, frozen, whose features of a context are computed once and kept."""

    def __init__(self, source: Source, layers: int | None) -> None:
        super().__init__()
        self.source = source
        self.tokenizer = self.source.tokenizer()
        self.chat = Chat(self.tokenizer, date=ANY_DAY) if self.tokenizer.chat_template else None
        config = self.source.config.get_text_config()
        self.width = config.hidden_size
        self.layers = layers or max(1, config.num_hidden_layers // 4)
        self.max_tokens = self.source.context_length(None, 2**31)
        if self.layers > config.num_hidden_layers:
            raise UsageError(
                f"--encoder-layers is {layers}, but {source.name} has {config.num_hidden_layers}. Lower it."
            )
        self._cache: dict[tuple[int, ...], Tensor] = {}
        self._cached_bytes = 0

    def tokenise(self, context: str) -> list[int]:
        context = context.strip()
        check_characters(context)
        if self.chat is None:
            return self.tokenizer.encode(context, verbose=False)
        return self.chat.encode_unscored(Conversation([make_turn("user", context)]))

    def load(self, setup: DeviceSetup) -> None:
        config = with_first_layers(self.source.config, self.layers)
        self.model: Any = self.source.weights(setup.weight_dtype(frozen=True), config).requires_grad_(False)
        self.model.pooler = None  # a checkpoint may lack it, and it would then be random
        self.fingerprint = weights_fingerprint(self.model, setup)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, contexts: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """(contexts, tokens, width), padded, and which tokens are real."""
        features = [self._features(tuple(ids)).to(self.model.device) for ids in contexts]
        real = [context.new_ones(len(context), dtype=torch.bool) for context in features]
        return nn.utils.rnn.pad_sequence(features, batch_first=True), nn.utils.rnn.pad_sequence(real, batch_first=True)

    @torch.no_grad()
    def _features(self, ids: tuple[int, ...]) -> Tensor:
        """Each context runs alone, so that its bits do not depend on what else missed the cache."""
        if ids in self._cache:
            return self._cache[ids]
        features = self.model(input_ids=torch.tensor([ids], device=self.model.device)).last_hidden_state[0]
        if self._cached_bytes < CACHE_BYTES and not isinstance(features, FakeTensor):
            self._cache[ids] = features.cpu()
            self._cached_bytes += features.nbytes
        return features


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

    def attach_to(self, model: Any) -> None:
        self.adapters = RowAdapters(model, self.targets)

    def load_fake_beside(self, model: Any, setup: DeviceSetup) -> None:
        self.encoder.model, self.network = self._skeletons(setup)
        make_fake(self)
        self.attach_to(model)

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
