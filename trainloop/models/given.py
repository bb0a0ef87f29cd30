"""A model that the user passes as an object. It is trained in place."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from torch import nn

from trainloop import compat
from trainloop.config.config import Config
from trainloop.errors import UsageError
from trainloop.models.fast.kernels import restore_classes
from trainloop.models.loading import Source, quiet_transformers


def open_source(config: Config, auto_class: Any = transformers.AutoModelForCausalLM) -> Source:
    """The model that the run starts from, however it was given."""
    model, tokenizer = config.objects.behind(config.model.model_name), config.objects.tokenizer
    if tokenizer is not None and not isinstance(tokenizer, transformers.PreTrainedTokenizerBase):
        raise UsageError(
            f"tokenizer= is a {type(tokenizer).__name__}. Give what AutoTokenizer.from_pretrained returns."
        )
    if model is None:
        settings = config.model
        return Source(settings.model_name, settings.trust_remote_code, auto_class, tokenizer, settings.revision)
    if config.model.revision:
        raise UsageError("revision picks what to download, and model= is loaded already. Use model_name=.")
    if config.model.load_in_4bit:
        raise UsageError("load_in_4bit quantises a model as it loads, and model= is loaded already. Use model_name=.")
    return GivenModel(model, config.model.trust_remote_code, auto_class, tokenizer)


class GivenModel(Source):
    def __init__(self, model: Any, trust_remote_code: bool, auto_class: Any, tokenizer: Any) -> None:
        if auto_class is transformers.AutoModel:
            model = model.base_model  # without any head
        elif auto_class is transformers.AutoModelForSequenceClassification:
            if not type(model).__name__.endswith("ForSequenceClassification"):
                raise UsageError(
                    f"model= is a {type(model).__name__}, not a classifier. Load it with {auto_class.__name__}."
                )
        elif auto_class and (not model.can_generate() or model.config.is_encoder_decoder):
            raise UsageError(
                f"model= is a {type(model).__name__}, not a causal language model. Load it with AutoModelForCausalLM."
            )
        if tokenizer is None and not model.name_or_path:
            raise UsageError("model= was not loaded from a folder or the hub. Give its tokenizer as tokenizer=.")
        self.model = self._as_given = model
        self.config = copy.deepcopy(model.config)
        self.config.architectures = [type(model).__name__]  # not those of the checkpoint that it was loaded from
        self.name = model.name_or_path or type(model).__name__
        self.is_local = not model.name_or_path or Path(model.name_or_path).exists()
        if not self.is_local and isinstance(file := try_to_load_from_cache(self.name, "config.json"), str):
            commits = list(Path(file).parent.parent.iterdir())  # a model does not say which it was loaded from
            self.revision = commits[0].name if len(commits) == 1 else None
        self.trust_remote_code = trust_remote_code
        self.given_tokenizer = tokenizer

    def skeleton(self) -> Any:
        with torch.device("meta"):
            skeleton = self.build(self.config)
        frozen = {name for name, parameter in self.model.named_parameters() if not parameter.requires_grad}
        for name, parameter in skeleton.named_parameters():
            parameter.requires_grad_(name not in frozen)
        return skeleton

    def build(self, config: Any, dtype: torch.dtype = torch.float32) -> Any:
        with quiet_transformers():
            model = type(self.model)(copy.deepcopy(config))
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype)
        return model

    def download(self) -> None:
        """There is nothing to fetch."""

    def keep_weights(self) -> None:
        self._as_given = copy.deepcopy(self.model).cpu()

    def weights(self, dtype: torch.dtype, config: Any = None, **options: Any) -> Any:
        """A copy, of only the first layers if `config` has fewer. Call it or `keep_weights` before adapting."""
        given, config = self._as_given, copy.deepcopy(config or self.config)
        own_text_config, text_config = given.config.get_text_config(), config.get_text_config()
        # deepcopy puts in whatever its memo already holds for an object.
        memo = {id(given.config): config, id(own_text_config): text_config}
        depth = getattr(own_text_config, "num_hidden_layers", None)
        for module in given.modules():
            if isinstance(module, nn.ModuleList) and len(module) == depth and depth != text_config.num_hidden_layers:
                memo[id(module)] = copy.deepcopy(module[: text_config.num_hidden_layers], memo)
                break
        model = copy.deepcopy(given, memo).eval().requires_grad_(True)
        for parameter in model.parameters():  # not `model.to`, which would also round the rotary tables
            parameter.data = parameter.data.to(dtype)
        return model

    def weights_to_train(self, dtype: torch.dtype, **options: Any) -> Any:
        """The user's own object. Its weights may be widened, but are never rounded."""
        for parameter in self.model.parameters():
            parameter.data = parameter.data.to(torch.promote_types(parameter.dtype, dtype))
        self.model.zero_grad()
        return self.model


def check_given_model(model: Any) -> None:
    if not isinstance(model, transformers.PreTrainedModel):
        raise UsageError(f"model= is a {type(model).__name__}. Give a transformers model.")
    if getattr(model, "is_quantized", False):
        raise UsageError("model= is quantised. Give model_name= and load_in_4bit=True instead.")
    devices = {parameter.device for parameter in model.parameters()}
    if len(devices) > 1 or torch.device("meta") in devices:
        raise UsageError("model= is not whole on one device. Load it without device_map, or give model_name=.")


@contextmanager
def usable_afterwards(model: Any) -> Iterator[None]:
    """Undoes the fast path on the user's object, so that it takes ordinary inputs again."""
    if not isinstance(model, transformers.PreTrainedModel):
        yield
        return
    attention = model.config._attn_implementation
    were_checkpointing = compat.checkpointing_modules(model)
    try:
        yield
    finally:
        restore_classes(model)
        with quiet_transformers():
            model.set_attn_implementation(attention)
        for module in compat.checkpointing_modules(model):
            module.gradient_checkpointing = False
        for module in were_checkpointing:
            module.gradient_checkpointing = True
        model.eval()
