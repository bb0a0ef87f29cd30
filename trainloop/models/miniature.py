"""A model's code at a fraction of its size: its first few layers, narrow ones, and the rows that a check runs."""

import copy
import math
import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from trainloop.config.config import Config
from trainloop.data.example import Tokens
from trainloop.data.packing import MIN_SHARED_TOKENS
from trainloop.errors import is_out_of_memory
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.fast.attention import SHORT_ROW
from trainloop.models.given import GivenModel
from trainloop.models.loading import Source, per_layer_lists, quiet_transformers, transformer_blocks, with_first_layers
from trainloop.models.lora.adapter import Lora
from trainloop.models.parts import disable_dropout
from trainloop.models.quantisation import pack_linear_layers

FEW_TOKENS = 256
MOST_LAYERS_TRIED = 16
NARROW = 64
NARROW_HEAD = 16
LOGIT_SIZE = 3.0  # as in a trained model, so that a cap on the logits shows
_INNER_WIDTH = re.compile(r"intermediate_size|ffn_dim|ffn_hidden_size|^n_inner$|^d_ff$")
# Lengths at which a model starts to behave differently.
THRESHOLDS = (
    "sliding_window",
    "attention_chunk_size",
    "window_size",
    "attention_window_size",
    "keep_window_size",
    "original_max_position_embeddings",
    "index_topk",
    "floor_scale",
)
ROW_LENGTH = 48


class RealModel(Protocol):
    """What miniatures, checks and dry runs read of a `Model`. None of it needs the weights."""

    config: Config
    source: Source
    lora: Lora | None
    in_4bit: bool
    packs_experts: bool
    shares_prefixes: bool

    @property
    def skeleton(self) -> Any: ...

    @property
    def trained_skeleton(self) -> Any: ...

    def trial_inputs(self) -> dict[str, Tensor]: ...

    def remembered(self, question: list[Any], answer: Callable[[], Any]) -> Any: ...


def trains_nothing(real: RealModel) -> bool:
    return not trained_kinds(real.trained_skeleton)


def miniature_of(real: RealModel, fewest_heads: int = 1, built_anew: bool = False) -> Any:
    """A few narrow layers in fp32, with random weights and with an adapter that is not zero.

    Its experts are never packed into 4 bits, as the model's own forward needs them whole.
    """
    torch.default_generator.manual_seed(0)
    if isinstance(real.source, GivenModel) and not built_anew:  # the user may have changed the object
        config = copy.deepcopy(shallow_config(real.skeleton))
        config.get_text_config().vocab_size = real.source.config.get_text_config().vocab_size  # less added tokens
        model = real.source.weights(torch.float32, config)
    else:
        model = _narrowest_that_runs(real, fewest_heads)
    if real.in_4bit:
        pack_linear_layers(model, text_layers(model), torch.float32)
    _choose_what_trains(model, real)
    if trains_nothing(real):  # gradients still pass through it
        for parameter in model.parameters():
            parameter.requires_grad_(parameter.is_floating_point())
    for name, parameter in model.named_parameters():
        if "lora_" in name and not parameter.any():
            torch.nn.init.normal_(parameter, std=0.02)
    return model


def _narrowest_that_runs(real: RealModel, fewest_heads: int) -> Any:
    def random_model(config: Any) -> Any:
        model = real.source.build(config).eval()
        randomise(model)
        return model

    for config in _narrow_configs(shallow_config(real.skeleton)):
        if getattr(config.get_text_config(), "num_attention_heads", fewest_heads) < fewest_heads:
            continue
        try:
            model = random_model(config)
            with torch.no_grad():
                model(**real.trial_inputs(), use_cache=False)
            return model
        except Exception as error:  # in any way, where widths do not fit together
            if is_out_of_memory(error):
                raise
    return random_model(shallow_config(real.skeleton))


def shallow_skeleton(real: RealModel, setup: DeviceSetup) -> Any:
    """The first layers at their real width, on the meta device, in the precision that they compute in."""
    with torch.device("meta"):
        return _in_precision(real, shallow_config(real.skeleton), setup)


def shallow_model(real: RealModel, setup: DeviceSetup) -> Any:
    """The same on the run's device, with random weights and few tokens, and without dropout."""
    config = copy.deepcopy(shallow_config(real.skeleton))
    config.get_text_config().update({"vocab_size": FEW_TOKENS, "pad_token_id": None})
    torch.manual_seed(0)
    with setup.device:
        model = _in_precision(real, config, setup)
    randomise(model)
    for name, parameter in model.named_parameters():
        if "lora_B" in name:  # or attention would be so sharp that rounding hid a fault
            torch.nn.init.normal_(parameter, std=0.02)
    disable_dropout(model)
    return model


def _in_precision(real: RealModel, config: Any, setup: DeviceSetup) -> Any:
    dtype = setup.compute_dtype if real.lora or trains_nothing(real) else setup.dtype_in_forward()
    model = real.source.build(config, dtype)
    if real.in_4bit and model.device.type != "meta":
        pack_linear_layers(model, text_layers(model), dtype)
    _choose_what_trains(model, real)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data = parameter.data.to(setup.dtype_in_forward())
    return model


def _choose_what_trains(model: Any, real: RealModel) -> None:
    """Whatever trains in any layer of the real model does so in every layer here."""
    if real.lora:
        real.lora.inject_into_miniature(model)
        return
    trained = trained_kinds(real.skeleton)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(_without_numbers(name) in trained)


def trained_kinds(skeleton: Any) -> set[str]:
    return {_without_numbers(name) for name, weight in skeleton.named_parameters() if weight.requires_grad}


def _without_numbers(name: str) -> str:
    return re.sub(r"\d+", "N", name)


# Fewer and narrower layers


def text_layers(model: Any) -> list[nn.Module]:
    """The repeated layers that text goes through, without those of a tower for images or sound."""
    depth = getattr(model.config.get_text_config(), "num_hidden_layers", None)
    stacks = [module for module in model.get_decoder().modules() if isinstance(module, nn.ModuleList)]
    return next((list(stack) for stack in stacks if len(stack) == depth), transformer_blocks(model))


def layer_kinds(model: Any) -> list[str]:
    """Layers of one kind run the same code."""

    def switches(module: nn.Module) -> dict[str, Any]:
        simple = {name: value for name, value in vars(module).items() if isinstance(value, bool | str | None)}
        return {name: value for name, value in simple.items() if not name.startswith("_") and name != "training"}

    layers, config = text_layers(model), model.config.get_text_config()
    lists = []
    if getattr(config, "num_hidden_layers", None) == len(layers):
        lists = [row for row in per_layer_lists(config).values() if row != list(range(len(layers)))]
    return [
        repr([[(type(module).__name__, switches(module)) for module in layer.modules()], [row[index] for row in lists]])
        for index, layer in enumerate(layers)
    ]


@lru_cache(maxsize=4)
def shallow_config(skeleton: Any) -> Any:
    """The config with the fewest first layers, at least two, that include every kind of layer."""
    kinds = set(layer_kinds(skeleton))
    depth = getattr(skeleton.config.get_text_config(), "num_hidden_layers", None) or 0
    for layers in range(max(2, len(kinds)), min(depth, MOST_LAYERS_TRIED + 1)):
        with suppress(Exception):  # the config describes its layers in some other way, or needs more of them
            config = with_first_layers(skeleton.config, layers)
            for tower in _towers(config):
                _lower(tower, re.compile("^(num_hidden_layers|depth)$"), 1)
            if getattr(config.get_text_config(), "num_kv_shared_layers", 0):  # it counts from the last layer
                config.get_text_config().num_kv_shared_layers = layers // 2
            with torch.device("meta"), quiet_transformers():
                if set(layer_kinds(type(skeleton)(copy.deepcopy(config)))) >= kinds:
                    return config
    return copy.deepcopy(skeleton.config)


def layers_left_out(real: RealModel) -> list[int]:
    """For each layer that the shallow model lacks, the last one of the same kind that it has."""
    with torch.device("meta"):
        shallow = layer_kinds(real.source.build(shallow_config(real.skeleton)))
    last_of_kind = {kind: index for index, kind in enumerate(shallow)}
    missing = Counter(layer_kinds(real.skeleton)) - Counter(shallow)
    return [last_of_kind[kind] for kind in missing.elements()]


def _narrow_configs(config: Any) -> Iterator[Any]:
    """The narrowest first. Some families tie their widths together, and run only with a later one.

    The vocabulary, the experts, the windows and how heads share keys all stay, since code may branch on those.
    """
    for cuts in ([_cut_inner_widths, _cut_heads, _cut_width], [_cut_inner_widths, _cut_width], [_cut_inner_widths]):
        narrow = copy.deepcopy(config)
        try:
            for cut in cuts:
                cut(narrow)
        except Exception:  # it lacks such a size, or derives it from others
            continue
        yield narrow


def _cut_inner_widths(config: Any) -> None:
    for part in [config.get_text_config(), *_towers(config)]:
        _lower(part, _INNER_WIDTH, NARROW)
        _lower(part, re.compile("hidden_size_per_layer"), 4)  # of an embedding that each layer has to itself


def _cut_heads(config: Any) -> None:
    config = config.get_text_config()
    key_heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if key_heads > 2:
        config.num_attention_heads = 2 * config.num_attention_heads // key_heads
        _lower(config, re.compile("key_value_heads"), 2)


def _cut_width(config: Any) -> None:
    config = config.get_text_config()
    width = NARROW_HEAD * config.num_attention_heads
    if vars(config).get("head_dim"):  # the heads keep their width whatever the model's is
        width = math.lcm(config.num_attention_heads, NARROW_HEAD)
    config.hidden_size = min(config.hidden_size, width * math.ceil(NARROW / width))


@torch.no_grad()
def randomise(model: Any) -> None:
    """With activations of about unit size. A fresh model's attention is nearly even, and would hide wrong positions."""
    for module in model.modules():
        for parameter in module.parameters(recurse=False):
            if not parameter.is_floating_point():  # it is packed into 4 bits
                continue
            if parameter.dim() < 2:
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
                continue
            inputs = parameter.shape[0] if isinstance(module, Conv1D) else parameter.shape[-1]
            size = LOGIT_SIZE if isinstance(module, nn.Embedding) or module is model.get_output_embeddings() else 1.0
            parameter.normal_(std=size / math.sqrt(max(inputs, 1)))


def _towers(config: Any) -> list[Any]:
    text_config = config.get_text_config()
    if text_config is config:
        return []
    return [part for part in vars(config).values() if isinstance(part, PreTrainedConfig) and part is not text_config]


def _lower(config: Any, names: re.Pattern[str], limit: int) -> None:
    for name, value in list(vars(config).items()):
        if names.search(name) and type(value) is int:
            setattr(config, name, min(value, limit))
        elif names.search(name) and isinstance(value, list):
            setattr(config, name, [min(item, limit) for item in value])


# The rows that a check runs


def probe_lengths(config: Any, longest: int) -> list[int]:
    """Unequal, and one of them past every threshold that the data crosses."""
    config = config.get_text_config()
    settings = vars(config) | (getattr(config, "rope_parameters", None) or {})
    crossed = [value for name in THRESHOLDS if type(value := settings.get(name)) is int and 0 < value < longest]
    if longest > SHORT_ROW:  # where our own attention changes its kernel
        crossed.append(SHORT_ROW)
    return [min(length, longest) for length in (11, max(crossed, default=0) + ROW_LENGTH, 3, 23)]


def probe_rows(model: Any, longest: int) -> list[Tokens]:
    """The two ends of each are scored."""
    config = model.config.get_text_config()
    generator = torch.Generator().manual_seed(0)
    rows = []
    for length in probe_lengths(config, longest):
        ids = torch.randint(config.vocab_size, (length,), generator=generator).tolist()
        rows.append(Tokens(ids, [i < 6 or i > length - ROW_LENGTH // 2 for i in range(length)]))
    rows[0].ids[-2:] = [config.vocab_size - 1] * 2  # added tokens come last
    if len(rows[1]) > MIN_SHARED_TOKENS + 4:  # it shares a prefix, with labels in it, and then goes its own way
        rows.append(Tokens(rows[1].ids[:-4] + rows[2].ids, rows[1].scored[:-4] + [True] * len(rows[2])))
    return rows
