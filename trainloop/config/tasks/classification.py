"""The settings of --task classification."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainloop.config.defaults import CLASSIFICATION
from trainloop.config.groups import CHAT_SETTINGS
from trainloop.config.setting import flag, setting
from trainloop.config.tasks.language import ROW_FORMAT_SETTINGS
from trainloop.config.tasks.shared import DropoutSettings, LabelSettings, Settings, TaskSpec
from trainloop.errors import UsageError

BALANCED = "balanced"
_FOR_CLASSES = ("label_columns", "label_names", "multi_label", "class_weights", "output_per_class")


@dataclass(frozen=True, kw_only=True)
class ClassificationSettings:
    """--task classification"""

    text_field: list[str] | None = setting(None, "The text's column, or two for a pair. Default: text.", encodes=True)
    label_columns: list[str] | None = setting(
        None,
        "A column for each class, with 1 in the rows that have it and 0 in the others.",
        encodes=True,
        instead_of=("label_field",),
        defines_score=True,
    )
    regression: bool = setting(False, "The label is a number to predict, and not a class.", encodes=True)
    multi_label: bool = setting(
        False, "A row may have any number of labels. Default: if a training row has a list.", shapes_run=True
    )
    output_per_class: bool = setting(
        False, "Replace a head that has one output, as a reranker's has, by a new one for the classes.", shapes_run=True
    )


@dataclass(frozen=True, kw_only=True)
class ClassWeightSettings:
    """--task classification, in training"""

    class_weights: str | dict[str, float] | None = setting(
        None, 'Weigh each class in the loss: balanced, or by name as in {"spam": 5}.', shapes_run=True
    )


class ClassificationSpec(TaskSpec):
    groups = (ClassificationSettings, LabelSettings, ClassWeightSettings, DropoutSettings)
    training_only = (ClassWeightSettings,)
    refuses = (*ROW_FORMAT_SETTINGS, *CHAT_SETTINGS, "chat_template", "sequence_parallel", "num_samples")
    unused = ("text_rows", "max_new_tokens", "router_aux_loss_coef")
    rules = CLASSIFICATION

    def defaults(self, given: Mapping[str, Any]) -> dict[str, Any]:
        defaults = {"num_epochs": 5, "warmup_ratio": 0.1}
        if "batch_size_per_device" not in given and "grad_accum" not in given:
            defaults |= {"batch_size_per_device": 32, "global_batch_size": 32}
        return defaults

    def check(self, config: Settings) -> None:
        settings, weights = config.own(ClassificationSettings), config.own(ClassWeightSettings).class_weights
        labels = config.own(LabelSettings)
        if len(settings.text_field or []) > 2:
            raise UsageError("--text-field names more than two columns. Give one, or two for a pair.")
        if settings.regression and (given := config.changed(_FOR_CLASSES)):
            raise UsageError(f"--regression has no classes. Drop it, or {flag(given[0])}.")
        if settings.label_columns and len(set(settings.label_columns)) < max(len(settings.label_columns), 2):
            raise UsageError("--label-columns needs two or more columns, each once. For one, use --label-field.")
        if labels.label_names and len(set(labels.label_names)) < len(labels.label_names):
            raise UsageError("--label-names holds a name twice. List each once.")
        if isinstance(weights, str) and weights != BALANCED:
            raise UsageError(f'--class-weights is {weights}. Write {BALANCED}, or a JSON object such as {{"spam": 5}}.')
        if isinstance(weights, dict) and not all(0 <= weight < math.inf for weight in weights.values()):
            raise UsageError("--class-weights needs finite numbers of at least 0.")
