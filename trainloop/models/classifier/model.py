"""A sequence classifier as transformers defines it, so that its export needs nothing of ours."""

import copy
import json
import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate.utils import send_to_device
from torch import Tensor, nn

from trainloop.config.config import Config
from trainloop.config.files import read_json_object
from trainloop.data.dataset import Data
from trainloop.data.example import Tokens
from trainloop.errors import UsageError, abridge
from trainloop.models.causality import is_decoder
from trainloop.models.check.self_check import Forwards, SelfCheck
from trainloop.models.classifier.cross_encoder import NO_ACTIVATION, CrossEncoderFiles
from trainloop.models.classifier.logits import PaddedLogits, logits_by
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.fast.path import TECHNIQUES, FastPath
from trainloop.models.flops import FlopCounter
from trainloop.models.given import open_source
from trainloop.models.loading import is_inside, name_of
from trainloop.models.lora.guard import has_suffix
from trainloop.models.lora.saved import SavedAdapter
from trainloop.models.memory.dry_run import DryRun
from trainloop.models.miniature import probe_rows
from trainloop.models.model import Model
from trainloop.models.saving import save_model, save_tokenizer
from trainloop.models.tokens import add_token_rows

logger = logging.getLogger(__name__)

ADAPTER_FOLDER, ADAPTER_LABELS = "adapter", "labels.json"
PADDING = 0  # in the miniature, whose weights mean nothing


class Classifier(Model):
    peft_task_type = "SEQ_CLS"
    merges_adapter = True
    logits: PaddedLogits  # set by `load`
    cross_encoder = CrossEncoderFiles()  # set by `read_as_before`
    predicts_a_number = False  # so a CrossEncoder must put no activation on it

    def __init__(self, config: Config, default_ctx_len: int) -> None:
        """It has the checkpoint's own labels, or two without names, until `set_labels` is called."""
        source = open_source(config, transformers.AutoModelForSequenceClassification)
        if source.config.is_encoder_decoder:
            raise UsageError(f"{source.name} has an encoder and a decoder. Use a model that is one or the other.")
        skeleton = source.skeleton()
        source.head_modules = _head_modules(skeleton)
        patterns = config.model.unfreeze
        if patterns:  # a new head that stayed frozen could learn nothing
            patterns = list(dict.fromkeys([*patterns, *source.head_modules]))
        super().__init__(config, source, default_ctx_len=default_ctx_len, unfreeze=patterns)
        self.is_decoder = self.shares_prefixes = is_decoder(skeleton)
        self._stored_config = copy.deepcopy(source.config)
        self.stored_labels = _stored_labels(source.config)
        self._adapters_labels = _labels_of_adapter(self.init_adapter)
        self.labels = self._adapters_labels or self.stored_labels or []
        self.starts_with_one_output = len(self.labels) == 1
        if self.is_decoder:  # transformers finds a row's last token by the padding behind it
            self.tokenizer.pad_token = self.tokenizer.pad_token or self.tokenizer.eos_token

    def set_labels(self, labels: list[str], problem_type: str | None) -> None:
        """`problem_type` is transformers' name for it, from which a pipeline knows what the logits mean."""
        config = self.source.config
        config.id2label = dict(enumerate(labels))
        config.label2id = {label: index for index, label in enumerate(labels)}
        config.problem_type = problem_type
        self.labels, self.predicts_a_number = labels, problem_type == "regression"
        if (saved := self._adapters_labels) is not None and not _means_the_same(saved, labels):
            raise UsageError(f"--init-adapter has a head for other labels: {abridge(saved)}. Drop it.")
        self.plan_what_trains()

    def keep_one_output(self) -> None:
        """Instead of `set_labels`."""
        is_own_head = self.stored_labels == self.labels  # and not an adapter's
        self.set_labels(self.labels, self._stored_config.problem_type if is_own_head else None)
        self.predicts_a_number = False  # whatever its problem_type, its scores stay on their scale

    def read_as_before(self, ctx_len: int | None) -> None:
        """With the prompt and the length that its head was trained with. `ctx_len` is the user's, if any."""
        self.cross_encoder = CrossEncoderFiles.read(self.source)
        if ctx_len is None:
            positions = self.source.context_length(0, 0) - _first_position(self.skeleton)
            self.ctx_len = min(self.tokenizer.model_max_length, positions)
            self.config = self.config.replace(ctx_len=self.ctx_len)

    @property
    def has_new_head(self) -> bool:
        """As far as can be told: a head whose labels have no names may never have been trained."""
        if len(self.labels) == 1:
            return len(self.stored_labels or []) != 1
        return self.stored_labels != self.labels

    def _fit_lora(self, options: dict[str, Any], skeleton: Any) -> dict[str, Any]:
        """The head trains in full."""
        others = options.get("modules_to_save") or []
        if self.init_adapter:  # peft has added all names that it knows for a head, whichever the model has
            modules = [name for name, _ in skeleton.named_modules()]
            others = [ending for ending in others if any(has_suffix(name, [ending]) for name in modules)]
        return options | {"modules_to_save": list(dict.fromkeys([*others, *self.source.head_modules]))}

    def up_to_the_head(self, tokens: Tokens) -> Tokens:
        """A decoder's head reads the last token that is no padding, as it will in transformers."""
        end = len(tokens)
        while self.is_decoder and end > 1 and tokens.ids[end - 1] == self.tokenizer.pad_token_id:
            end -= 1
        return replace(tokens, ids=tokens.ids[:end], scored=tokens.scored[:end])

    # Loading

    def load(self, setup: DeviceSetup, data: Data | None) -> None:
        check = self.self_check(setup, data)
        self.fast_path = check.path_to_train_on(partial(self.row_shape, data))
        super().load(setup, data)
        self.logits = logits_by(self.transformer, self.fast_path, setup.graphs)
        self.count_flops = FlopCounter(self.transformer)

    def _read_weights(self, setup: DeviceSetup, dtype: torch.dtype, options: dict[str, Any]) -> Any:
        if quantisation := options.get("quantization_config"):
            quantisation.llm_int8_skip_modules = list(self.source.head_modules)
        if self.lora:  # the export merges the adapter into them
            self.source.keep_weights()
        # For the checkpoint's own labels first: ZeRO-3 cannot pass over a layer of another size.
        model = self._relabelled(self.source.weights_to_train(dtype, config=self._stored_config, **options))
        new = {name for name, _ in model.named_parameters() if name in self.source.not_loaded}
        if not _means_the_same(self.stored_labels, self.labels):
            layer = _output_layer(model)
            new |= {name for name, _ in model.get_submodule(layer).named_parameters(prefix=layer)}
        _start_afresh(model, new, self.config.optim.seed, setup)
        if new and not self.init_adapter:
            logger.info("These weights are new: %s.", abridge(sorted(new)))
        return model

    def _pretrained_head_modules(self) -> list[str]:
        """peft trains no pooler by itself."""
        new = [*self.source.not_loaded, f"{_output_layer(self.skeleton)}.weight"]
        return [module for module in self.source.head_modules if not any(is_inside(name, [module]) for name in new)]

    def _relabelled(self, model: Any) -> Any:
        _relabel(model, self.source.config)
        if self.predicts_a_number:
            model.config.sentence_transformers = dict(NO_ACTIVATION)
        for name in self.source.head_modules:
            model.get_submodule(name).requires_grad_(True)
        return self._with_padding_token(model)

    def _with_padding_token(self, model: Any) -> Any:
        """Set only now: a model that is built with one never trains that token's embedding."""
        if self.is_decoder:
            model.config.get_text_config().pad_token_id = self.tokenizer.pad_token_id
        return model

    def self_check(self, setup: DeviceSetup, data: Data | None) -> SelfCheck:
        longest = data.longest if data else self.ctx_len
        return _ClassifierCheck(self, setup, longest)

    # Micro-batches

    def dry_run(self, setup: DeviceSetup, data: Data | None) -> DryRun:
        self.plan_fast_path(setup, data)
        fast_path = self.counted_path.for_dry_run(setup)

        def objective(model: Any) -> Callable[[Sequence[Tokens]], Callable[[], Tensor]]:
            logits = logits_by(self._with_padding_token(model), fast_path)

            def prepare(sequences: Sequence[Tokens]) -> Callable[[], Tensor]:
                batch = logits.collate(sequences)
                return lambda: logits(batch).sum()

            return prepare

        return DryRun(self, setup, objective, f"logits, {fast_path}")

    def load_fake(self, model: Any, setup: DeviceSetup) -> None:
        self.model = self._with_padding_token(model)
        self.logits = logits_by(model, self.fast_path.for_dry_run(setup))

    @property
    def counted_path(self) -> FastPath:
        """A packed encoder pads for its embeddings and its attention, so its memory is counted with the padding."""
        if self.fast_path.layout == "packed" and not self.is_decoder:
            return replace(self.fast_path, layout="padded")
        return self.fast_path

    # Saving

    def export(self, weights: dict[nn.Parameter, Tensor], folder: Path) -> None:
        """Always a whole model, because transformers reads an adapter's labels from its base model."""
        self.tokenizer.model_max_length = self.ctx_len
        self.cross_encoder.write(folder, self.predicts_a_number)
        if not self.lora:
            super().export(weights, folder)
            return
        adapter_folder = folder / ADAPTER_FOLDER
        super().export(weights, adapter_folder)
        (adapter_folder / ADAPTER_LABELS).write_text(json.dumps({"labels": self.labels}), encoding="utf-8")

        base = self._relabelled(self.source.weights(torch.float32, self._stored_config))
        add_token_rows(base, self.vocabulary, DeviceSetup())
        adapted = self.lora.inject(base)
        SavedAdapter(str(adapter_folder)).load_into(adapted)
        merged = adapted.merge_and_unload()
        save_model(merged, {parameter: parameter.data for parameter in merged.parameters()}, self.source, folder)
        save_tokenizer(self.tokenizer, folder)

    def facts(self) -> dict[str, Any]:
        return super().facts() | {"route": str(self.fast_path)}


# The head


def _head_modules(model: Any) -> list[str]:
    """All that lies behind the layers. It includes BERT's pooler, which many checkpoints lack."""
    modules = [child for child in model.children() if child is not model.base_model]
    if isinstance(pooler := getattr(model.base_model, "pooler", None), nn.Module):
        modules.insert(0, pooler)
    return [str(name_of(model, module)) for module in modules if list(module.parameters())]


def _output_layer(model: Any) -> str:
    head = _head_modules(model)
    layers = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    return [name for name in layers if name in head or is_inside(name, head)][-1]


def _stored_labels(config: Any) -> list[str] | None:
    """Those of a checkpoint that is a classifier already."""
    if not any(name.endswith("ForSequenceClassification") for name in config.architectures or []):
        return None
    return [str(config.id2label[index]) for index in sorted(config.id2label)]


def _labels_of_adapter(adapter: SavedAdapter | None) -> list[str] | None:
    """None for one that was saved elsewhere."""
    if adapter and (file := adapter.folder / ADAPTER_LABELS).is_file():
        return read_json_object(file).get("labels") or []
    return None


def _first_position(model: Any) -> int:
    """RoBERTa's family counts its positions from behind the one for padding."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return 0 if padding is None else padding + 1


def _means_the_same(stored: list[str] | None, labels: list[str]) -> bool:
    """Whether a stored output layer serves for these labels. A single output, or one without a name, fits any."""
    if stored is None or len(stored) != len(labels):
        return False
    return len(labels) == 1 or stored in (labels, [f"LABEL_{index}" for index in range(len(labels))])


def _relabel(model: Any, config: Any) -> None:
    """Give it the labels of `config`, and an output layer of that size."""
    name = _output_layer(model)
    layer = model.get_submodule(name)
    if layer.out_features != config.num_labels:
        like = {"device": layer.weight.device, "dtype": layer.weight.dtype}
        model.set_submodule(name, nn.Linear(layer.in_features, config.num_labels, layer.bias is not None, **like))
    model.num_labels = config.num_labels
    for setting in ("id2label", "label2id", "problem_type"):
        setattr(model.config, setting, getattr(config, setting))


@torch.no_grad()
def _start_afresh(model: Any, names: Collection[str], seed: int, setup: DeviceSetup) -> None:
    """From a generator of their own, because engines draw differently while they load."""
    generator = torch.Generator().manual_seed(seed)
    spread = getattr(model.config.get_text_config(), "initializer_range", None) or 0.02
    for name in sorted(names):
        parameter = model.get_parameter(name)
        with setup.gathered([parameter]):
            if parameter.dim() > 1:
                parameter.copy_(spread * torch.randn(parameter.shape, generator=generator))
            else:  # a bias, or a norm's gain
                parameter.fill_(0.0 if name.endswith("bias") else 1.0)


# The start-up check


class _ClassifierCheck(SelfCheck):
    """The reference is the model's own forward on one row at a time."""

    def _techniques(self) -> frozenset[str]:
        techniques = super()._techniques() - {"chunked_head"}
        if is_decoder(self.real.skeleton):
            return techniques
        return frozenset(name for name in techniques if TECHNIQUES[name].for_encoders)

    def _forwards(self, model: Any) -> tuple[Forwards, Callable[[FastPath], Forwards]]:
        config = model.config.get_text_config()
        if config.pad_token_id is None:
            config.pad_token_id = PADDING
        rows = [_without_padding_token(row, config.pad_token_id) for row in probe_rows(model, self.longest)]
        own = torch.cat([model(input_ids=torch.tensor([row.ids], device=model.device)).logits for row in rows])
        # Weights that differ, so that the gradients show whether each row has its own logits.
        weights = torch.randn(own.shape, generator=torch.Generator().manual_seed(0))

        def weighted(logits: Tensor) -> Forwards:
            yield logits.flatten(), (logits * weights.to(logits)).sum()

        def by_path(fast_path: FastPath) -> Forwards:
            logits = logits_by(model, fast_path)
            return weighted(logits(send_to_device(logits.collate(rows), model.device)))

        return weighted(own), by_path


def _without_padding_token(row: Tokens, padding: int) -> Tokens:
    return Tokens([int(token == 0) if token == padding else token for token in row.ids], [False] * len(row))
