"""Folds an adapter into its base model, and checks that the logits stay as they were."""

import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft.tuners.lora import LoraLayer
from torch import Tensor

from trainloop.errors import TrainingError, UsageError
from trainloop.exports.exported import Export
from trainloop.models.causality import refuse_by_config
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.parts import PROCESSOR_FILES
from trainloop.models.quantisation import stays_quantised
from trainloop.models.saving import save_model, save_tokenizer

PROBE = "The quick brown fox jumps over the lazy dog. What is 12 times 7? It is 84."
MAX_FP32_DRIFT = 1e-3  # relative to the largest logit


@dataclass
class Standalone:
    """An export as one plain model on the CPU."""

    export: Export
    model: Any
    tokenizer: Any
    drift: dict[str, float]  # by precision, the largest change in a logit

    def save(self, folder: Path) -> None:
        weights = {parameter: parameter.data for parameter in self.model.parameters()}
        save_model(self.model, weights, self.export.source, folder)
        save_tokenizer(self.tokenizer, folder)
        for name in PROCESSOR_FILES:  # an adapter's own hold its --processor-kwargs
            if (self.export.folder / name).is_file():
                shutil.copyfile(self.export.folder / name, folder / name)
        self.export.describe_derived(folder, {"merge_drift": self.drift})


def merge(export: Export, dtype: str = "float32") -> Standalone:
    """The adapter, if there is one, is added in fp32. The result is then rounded once."""
    if stays_quantised(export.source.config):
        raise UsageError(
            f"{export.base_name} is quantised, and would round the adapter away. "
            "Give the unquantised model as --model-name."
        )
    refuse_by_config(export.source)
    setup, tokenizer = DeviceSetup(), export.tokenizer()
    model = export.add_adapter(export.load_base(setup), tokenizer, setup)
    ids = torch.tensor([tokenizer.encode(PROBE) + sorted(tokenizer.added_tokens_decoder)[-4:]])
    ids = ids.clamp(max=model.config.get_text_config().vocab_size - 1)

    before = _logits(model, ids)
    if export.adapter:
        model = merge_and_unload(model)
    drift = {"float32": float((_logits(model, ids) - before).abs().max())}
    if not drift["float32"] <= MAX_FP32_DRIFT * max(float(before.abs().max()), 1):
        raise TrainingError(
            f"Merging changes the logits by {drift['float32']:.3g}, so nothing was written. Use the adapter as it is."
        )
    if dtype != "float32":
        for parameter in model.parameters():  # buffers keep their precision
            parameter.data = parameter.data.to(getattr(torch, dtype))
        drift[dtype] = float((_logits(model, ids) - before).abs().max())
    return Standalone(export, model, tokenizer, drift)


@torch.no_grad()
def _logits(model: Any, ids: Tensor) -> Tensor:
    return model(input_ids=ids).logits.float()


def merge_and_unload(adapted: Any) -> Any:
    """A tied embedding and head come apart wherever the adapter changes them differently."""
    embedding, head = adapted.get_input_embeddings(), adapted.get_output_embeddings()
    if head is None:  # of a classifier or a text encoder
        return adapted.merge_and_unload()
    if isinstance(embedding, LoraLayer) or isinstance(head, LoraLayer):
        plain_head = head.get_base_layer() if isinstance(head, LoraLayer) else getattr(head, "original_module", head)
        plain_head.weight = torch.nn.Parameter(plain_head.weight.detach().clone())
    merged = adapted.merge_and_unload()
    if not torch.equal(merged.get_input_embeddings().weight, merged.get_output_embeddings().weight):
        merged.config.tie_word_embeddings = merged.config.get_text_config().tie_word_embeddings = False
    return merged
