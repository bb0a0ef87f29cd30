"""What a run trains, without its weights. The start-up check and the memory model work from this alone."""

import copy
import hashlib
import json
import re
import uuid
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch

from trainloop.data.cache import cache_root, code_version
from trainloop.errors import is_out_of_memory
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.dropout import disable_dropout
from trainloop.models.given import GivenModel
from trainloop.models.loading import Source
from trainloop.models.lora.adapter import Lora
from trainloop.models.miniature import layer_kinds, narrow_configs, randomise, shallow_config, text_layers
from trainloop.models.quantisation import pack_linear_layers

FEW_TOKENS = 256
_LIBRARIES = (
    "torch",
    "peft",
    "triton",
    "liger-kernel",
    "kernels",
    "flash-linear-attention",
    "fla-core",
    "mamba-ssm",
    "causal-conv1d",
    "bitsandbytes",
)


class Blueprint:
    in_4bit = False
    packs_experts = False  # into 4 bits too. A miniature keeps its own whole, as the model's forward needs them so.

    def __init__(self, source: Source, skeleton: Any, lora: Lora | None, cache_dir: str | None) -> None:
        """`skeleton` has no adapter. Without `lora`, its parameters that require a gradient are those that train."""
        self.source = source
        self.skeleton = skeleton
        self.lora = lora
        self.cache_dir = cache_dir
        self.is_frozen = lora is None and not self._trained_kinds()
        self.trial_inputs = {"input_ids": torch.tensor([[1, 2, 3]])}  # what a miniature must be able to run
        self._answers: dict[str, Any] = {}

    @property
    def trained_skeleton(self) -> Any:
        """With any adapter in it."""
        return self.lora.skeleton if self.lora else self.skeleton

    @cached_property
    def shallow_config(self) -> Any:
        return shallow_config(self.skeleton)

    @cached_property
    def layers_left_out(self) -> list[int]:
        """For each layer that the shallow model lacks, the last one of the same kind that it has."""
        with torch.device("meta"):
            shallow = layer_kinds(self.source.build(self.shallow_config))
        last_of_kind = {kind: index for index, kind in enumerate(shallow)}
        missing = Counter(layer_kinds(self.skeleton)) - Counter(shallow)
        return [last_of_kind[kind] for kind in missing.elements()]

    def miniature(self, fewest_heads: int = 1, built_anew: bool = False) -> Any:
        """A few narrow layers in fp32, with random weights and with an adapter that is not zero."""
        torch.default_generator.manual_seed(0)
        if isinstance(self.source, GivenModel) and not built_anew:  # the user may have changed the object
            model = self.source.weights(torch.float32, self._without_added_tokens(self.shallow_config))
        else:
            model = self._narrowest_that_runs(fewest_heads)
        if self.in_4bit:
            pack_linear_layers(model, text_layers(model), torch.float32)
        self._choose_what_trains(model)
        if self.is_frozen:  # gradients still pass through it
            for parameter in model.parameters():
                parameter.requires_grad_(parameter.is_floating_point())
        for name, parameter in model.named_parameters():
            if "lora_" in name and not parameter.any():
                torch.nn.init.normal_(parameter, std=0.02)
        return model

    def _without_added_tokens(self, config: Any) -> Any:
        config = copy.deepcopy(config)
        config.get_text_config().vocab_size = self.source.config.get_text_config().vocab_size
        return config

    def _narrowest_that_runs(self, fewest_heads: int) -> Any:
        for config in narrow_configs(self.shallow_config):
            if getattr(config.get_text_config(), "num_attention_heads", fewest_heads) < fewest_heads:
                continue
            try:
                model = self._random_model(config)
                with torch.no_grad():
                    model(**self.trial_inputs, use_cache=False)
                return model
            except Exception as error:  # in any way, where widths do not fit together
                if is_out_of_memory(error):
                    raise
        return self._random_model(self.shallow_config)

    def _random_model(self, config: Any) -> Any:
        model = self.source.build(config).eval()
        randomise(model)
        return model

    def shallow_skeleton(self, setup: DeviceSetup) -> Any:
        """The first layers at their real width, on the meta device, in the precision that they compute in."""
        with torch.device("meta"):
            return self._in_precision(self.shallow_config, setup)

    def shallow_model(self, setup: DeviceSetup) -> Any:
        """The same on the run's device, with random weights and few tokens, and without dropout."""
        config = copy.deepcopy(self.shallow_config)
        config.get_text_config().update({"vocab_size": FEW_TOKENS, "pad_token_id": None})
        torch.manual_seed(0)
        with setup.device:
            model = self._in_precision(config, setup)
        randomise(model)
        for name, parameter in model.named_parameters():
            if "lora_B" in name:  # or attention would be so sharp that rounding hid a fault
                torch.nn.init.normal_(parameter, std=0.02)
        disable_dropout(model)
        return model

    def _in_precision(self, config: Any, setup: DeviceSetup) -> Any:
        dtype = setup.compute_dtype if self.lora or self.is_frozen else setup.dtype_in_forward()
        model = self.source.build(config, dtype)
        if self.in_4bit and model.device.type != "meta":
            pack_linear_layers(model, text_layers(model), dtype)
        self._choose_what_trains(model)
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.to(setup.dtype_in_forward())
        return model

    def _choose_what_trains(self, model: Any) -> None:
        """Whatever trains in any layer of the whole model does so in every layer here."""
        if self.lora:
            self.lora.inject_into_miniature(model)
            return
        trained = self._trained_kinds()
        for name, parameter in model.named_parameters():
            parameter.requires_grad_(_without_numbers(name) in trained)

    def _trained_kinds(self) -> set[str]:
        return {_without_numbers(name) for name, weight in self.skeleton.named_parameters() if weight.requires_grad}

    # Answers that are worth remembering

    def remembered(self, question: list[Any], answer: Callable[[], Any]) -> Any:
        """`answer()`, a JSON value, unless it is known for this question about this model, under these versions."""
        if isinstance(self.source, GivenModel) or self.source.trust_remote_code:  # another run could not know its code
            if repr(question) not in self._answers:
                self._answers[repr(question)] = answer()
            return self._answers[repr(question)]
        key = hashlib.sha256(repr([self._fingerprint, question]).encode()).hexdigest()[:32]
        file = cache_root(self.cache_dir) / "models" / f"{key}.json"
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(file.read_bytes())
            if stored["sha256"] == _checksum(stored["answer"]):
                return stored["answer"]
        found = answer()
        with suppress(OSError):  # it only saves time
            _write_at_once(file, json.dumps({"answer": found, "sha256": _checksum(found)}))
        return found

    @cached_property
    def _fingerprint(self) -> list[Any]:
        classes = dict.fromkeys(type(module) for module in self.skeleton.modules())
        patches = [(kind.__name__, kind.forward.__module__, kind.forward.__qualname__) for kind in classes]
        trained = self.lora.options if self.lora else sorted(self._trained_kinds())
        shapes = {name: tensor.shape for name, tensor in self.trial_inputs.items()}
        return [
            self.source.name,
            self.skeleton.config.to_json_string(),
            patches,
            code_version(),
            _versions(),
            trained,
            shapes,
            self.in_4bit,
        ]


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+", "N", name)


def _versions() -> dict[str, str]:
    versions = {}
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    return versions


def _checksum(answer: Any) -> str:
    return hashlib.sha256(json.dumps(answer).encode()).hexdigest()


def _write_at_once(file: Path, content: str) -> None:
    """Several ranks may write it together."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(uuid.uuid4().hex)
    draft.write_text(content, encoding="utf-8")
    draft.replace(file)
