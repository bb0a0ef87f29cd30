"""A classifier learns each row's label. objectives.py has the loss for each kind of label."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainloop.config.config import Config
from trainloop.config.tasks.classification import ClassificationSettings, ClassWeightSettings
from trainloop.config.tasks.shared import DropoutSettings, LabelSettings
from trainloop.data.dataset import Data, Examples, Part
from trainloop.data.example import Example, Tokens
from trainloop.data.inputs import either_way_round, joined
from trainloop.data.io.label_columns import ClassColumn, NumberColumn
from trainloop.data.rows import Row, column_name, restore_empty_cells, text_field
from trainloop.data.text.marks import drop_if_unwanted
from trainloop.data.text.tokens import check_characters
from trainloop.errors import BadRow, UsageError, abridge, suggest
from trainloop.grading.row_metrics import LOSS, Answer, Table
from trainloop.models.classifier.cross_encoder import CrossEncoderFiles
from trainloop.models.classifier.logits import Inputs, TypedTokens
from trainloop.models.classifier.model import Classifier
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.memory.budget import Budget
from trainloop.models.parts import disable_dropout
from trainloop.tasks.base import Grader, Inference, Sums, Task
from trainloop.tasks.classification import labels, objectives
from trainloop.tasks.classification.objectives import Number, Objective, OneClass, OneOutput, SeveralClasses
from trainloop.tasks.metrics import overall_and_by_set

logger = logging.getLogger(__name__)

DEFAULT_CTX_LEN = 512
CHARACTERS_PER_TOKEN = 100  # at most; the rest of a longer text is not even tokenised
LARGEST_EASY_NUMBER = 20  # a new head's outputs start near 0, and move slowly


class Classification(Task):
    headline = "accuracy"
    trains_on_stored_rows = True
    higher_is_better = True
    sums_in_evaluation = False
    objective: Objective  # once the settings or the rows have named the labels

    def __init__(self, config: Config) -> None:
        classifier = Classifier(config, DEFAULT_CTX_LEN)
        settings, given_labels = config.own(ClassificationSettings), config.own(LabelSettings)
        classes = given_labels.label_names or []
        keeps_one_output = classifier.starts_with_one_output and _one_output_serves(settings, classes)
        if keeps_one_output or (classifier.starts_with_one_output and settings.regression):
            classifier.read_as_before(config.data.ctx_len)
        if keeps_one_output:
            classifier.keep_one_output()
            classes = classes or labels.ZERO_AND_ONE
        super().__init__(classifier.config)
        self.classifier, self.settings, self.keeps_one_output = classifier, settings, keeps_one_output
        self.text_columns = [column_name(name) for name in self.settings.text_field or ["text"]]
        self.label_columns = _label_columns(settings, given_labels.label_field, classes)
        self._given_classes = frozenset(given_labels.label_names or [])
        self.columns = (*self.text_columns, *self.label_columns)
        self.class_weights: Tensor | None = None
        self.classes, self.multi_label = classes, settings.multi_label
        if self.settings.regression or self.classes:
            self._set_objective()

    # Rows

    def encode(self, row: Row) -> Example:
        restore_empty_cells(row)
        example = self.encode_text(row)
        example.extra["label"] = self._read_label(row)
        drop_if_unwanted(row, has_answer=False, other_uses=self.columns)
        return example

    def encoding_key(self) -> dict[str, Any]:
        own = {"classes": sorted(self._given_classes), "prompt": self.classifier.cross_encoder.prompt}
        return super().encoding_key() | own | {"one_output": self.classes if self.keeps_one_output else None}

    def _read_label(self, row: Row, as_written: bool = False) -> labels.Label:
        if self.settings.label_columns:
            return labels.read_ticks(row, self.label_columns)
        column = next((name for name in self.label_columns if name in row), None)
        if column is None:
            fix = "Name another with --label-field"
            if len(flags := labels.columns_of_flags(row)) > 1:
                fix += f" or, if each class has a column, those with --label-columns {abridge(flags, 20, ' ')}"
            raise BadRow(
                f"there is no column {self.label_columns[0]!r}; found {abridge(row)}. {fix}. "
                "Rows without labels are for `trainloop predict`."
            )
        if self.settings.regression:
            return labels.read_number(row[column], column)
        label = labels.read_classes(row[column], column, as_written)
        if not as_written:
            labels.check_is_a_label(label, column, self._given_classes)
        if self.keeps_one_output and self.classes == labels.ZERO_AND_ONE:
            return labels.as_zero_or_one(label)
        return label

    def encode_text(self, row: Row) -> Example:
        """As transformers' pipeline does, with truncation."""
        tokenizer, ctx_len = self.classifier.tokenizer, self.classifier.ctx_len
        if missing := [name for name in self.text_columns if name not in row]:
            raise BadRow(f"there is no column {missing[0]!r}; found {abridge(row)}. Name another with --text-field.")
        texts = [text_field(row, name)[: CHARACTERS_PER_TOKEN * ctx_len] for name in self.text_columns]
        is_shortened = texts != [row[name] for name in self.text_columns]
        check_characters("".join(texts))
        prompted = [self.classifier.cross_encoder.prompt + texts[0], *texts[1:]]
        encoding = tokenizer(*prompted, verbose=False)
        notes = []
        if is_shortened or len(encoding["input_ids"]) > ctx_len:
            encoding = tokenizer(*prompted, truncation=True, max_length=ctx_len)
            notes.append(f"are cut at --ctx-len {ctx_len}")
        if not (ids := encoding["input_ids"]):
            raise BadRow("the text gives no tokens. Fill it in or remove the row.")
        tokens = self.classifier.up_to_the_head(Tokens(ids, [False] * len(ids)))
        types = encoding.get("token_type_ids") or []
        extra = {"types": types} if any(types) and not self.classifier.is_decoder else {}
        row_format = "pairs of texts" if len(texts) == 2 else "texts"
        # Texts that differ only beyond the cut are the same to the model.
        given = tokenizer.decode(ids) if notes else joined(*texts)
        aliases = [either_way_round(*texts)] if len(texts) == 2 else []
        return Example([tokens], 1, extra, row_format, notes, given=[given], aliases=aliases)

    def strata(self, part: Part) -> np.ndarray | None:
        if self.settings.regression:
            return None
        self._read_label_forms(part)
        return labels.rarest_classes(part)

    def _read_label_forms(self, part: Part, is_one_class: bool = False) -> None:
        if part.corrections:  # before --test-size split it
            return
        names = self.classes or None
        if labels.read_vectors(part, self.settings.label_columns or names, is_one_class):
            return
        labels.keep_codes_apart(part, names, partial(self._read_label, as_written=True))
        if self.multi_label:
            labels.split_lists(part, names)

    def _classes_of(self, train: Examples) -> list[str]:
        """In the order that the files give them, if they do."""
        as_encoded = replace(train.parts[-1], positions=np.arange(len(train.parts[-1].table)), corrections={})
        declared = labels.read_vectors(as_encoded, self.settings.label_columns) or [
            name
            for part in train.parts
            for names in part.reader.declared_classes(part.files[0]).values()
            for name in names
        ]
        if not declared:
            return labels.sorted_classes(train)
        return list(dict.fromkeys([*declared, *sorted(labels.count_classes(train))]))

    def settings_for(self, train: Examples | None, tests: dict[str, Examples]) -> dict[str, Any]:
        """The classes, and whether a row may have several. The model's head is made for them."""
        if self.settings.regression or (train is None and self.classes):
            return {}
        found = self._stored_labels() if train is None else self._labels_in(train)
        if found != (self.classes, self.multi_label):
            self.classes, self.multi_label = found
            self._set_objective()
        if train is not None and not (self.keeps_one_output or self.settings.output_per_class):
            self._refuse_to_lose_a_score()
        return {"label_names": self.classes, "multi_label": self.multi_label}

    def _refuse_to_lose_a_score(self) -> None:
        """A new head knows nothing of what a reranker has learned, so the user must ask for it."""
        classifier = self.classifier
        if classifier.starts_with_one_output and len(self.classes) > 1:
            raise UsageError(
                f"{classifier.source.name} has one output, which only tells two classes apart, with one label to a "
                "row. For a new head that has an output for each class, add --output-per-class."
            )
        if classifier.stored_labels is None:
            CrossEncoderFiles.read(classifier.source)  # it refuses one whose head is in further modules

    def _labels_in(self, train: Examples) -> tuple[list[str], bool]:
        for part in train.parts:
            self._read_label_forms(part)
        has_lists = any(isinstance(label, list) for label in labels.labels_in(train))
        return self.classes or self._classes_of(train), self.multi_label or (has_lists and not self.keeps_one_output)

    def _stored_labels(self) -> tuple[list[str], bool]:
        """Those of a classifier that was trained elsewhere."""
        stored, source = self.classifier.stored_labels, self.classifier.source
        if stored is None or len(stored) == 1:
            raise UsageError(f"{source.name} has no head for classes. Train it with --task classification.")
        return stored, source.config.problem_type == SeveralClasses.problem_type

    def arrange_data(self, data: Data) -> Data:
        if not self.settings.regression:
            labels.refuse_unknown(data.train, self.classes, self.multi_label, self.keeps_one_output)
            if self.keeps_one_output and len(found := labels.count_classes(data.train)) == 1:
                raise UsageError(f"The training rows have only the label {abridge(found)}. Add rows with the other.")
            self._class_weights(data.train)  # to refuse wrong ones before any weights are read
        elif (largest := np.abs(list(labels.labels_in(data.train))).mean()) > LARGEST_EASY_NUMBER:
            logger.warning("The labels are about %.3g, which takes long to learn. Scale them to about 1.", largest)
        return data

    def _set_objective(self) -> None:
        if self.settings.regression:
            self.objective = Number([str(self.label_columns[0])])
        elif self.keeps_one_output:
            self.objective = OneOutput(self.classes)
        elif self.multi_label:
            self.objective = SeveralClasses(self.classes)
        else:
            self.objective = OneClass(self.classes)
        if not self.keeps_one_output:
            self.classifier.set_labels(self.objective.outputs, self.objective.problem_type)
        self.answer_metrics = [*self.objective.metrics, LOSS]
        self.headline, self.higher_is_better = self.answer_metrics[0].name, self.answer_metrics[0].higher_is_better

    def _class_weights(self, train: Examples) -> Tensor | None:
        requested, classes = self.config.own(ClassWeightSettings).class_weights, self.objective.outputs
        if requested is None:
            return None
        if isinstance(requested, str):
            return torch.tensor(self.objective.balanced_weights(labels.count_classes(train), len(train)))
        if unknown := [name for name in requested if name not in classes]:
            raise UsageError(f"--class-weights names {unknown[0]!r}, which is no label.{suggest(unknown[0], classes)}")
        return torch.tensor([float(requested.get(name, 1)) for name in classes])

    # Training

    def load(self, placement: DeviceSetup, data: Data) -> Budget:
        self.class_weights = self._class_weights(data.train)
        self.classifier.load(placement, data)
        if self.config.own(DropoutSettings).disable_dropout:
            disable_dropout(self)
        return self.classifier.choose_budget(self, placement, data)

    def collate(self, examples: Sequence[Example]) -> dict[str, Any]:
        targets = self.objective.targets([example.extra["label"] for example in examples])
        weights = {} if self.class_weights is None else {"weights": self.class_weights}
        return {"texts": self.collate_texts(examples), "targets": targets} | weights

    def collate_texts(self, examples: Sequence[Example]) -> list[Inputs]:
        sequences = [TypedTokens(**vars(row.sequences[0]), types=row.extra.get("types", ())) for row in examples]
        return self.classifier.logits.collate(sequences)

    def forward(self, batch: dict[str, Any]) -> Sums:
        logits = self.classifier.logits(batch["texts"])
        if not self.training:
            return {"logits": logits}
        return {"loss": self.objective.losses(logits, batch["targets"], batch.get("weights")).sum()}

    # Evaluating

    def grader(self, tests: dict[str, Examples]) -> Grader:
        if not self.settings.regression:
            for examples in tests.values():
                for part in examples.parts:
                    self._read_label_forms(part, is_one_class=not self.multi_label)
                labels.refuse_unknown(examples, self.classes, self.multi_label, self.keeps_one_output)
        return Grader(self.answer_metrics, lambda name, inference: self._answers(tests[name], inference), self._tables)

    def _answers(self, examples: Examples, inference: Inference) -> list[Answer]:
        outputs = inference.outputs_by_row(examples, self.config.rows_to_evaluate(len(examples)), "logits")
        return [self._answer(example, torch.from_numpy(logits)) for example, logits in outputs]

    def _answer(self, example: Example, logits: Tensor) -> Answer:
        expected, predicted = example.extra["label"], self.objective.decide(logits)["label"]
        loss = float(self.objective.losses(logits[None], self.objective.targets([expected])))
        text = self.classifier.tokenizer.decode(example.sequences[0].ids, skip_special_tokens=True)
        details = {"expected": expected, "predicted": predicted, "loss": loss}
        return Answer(example.row, example.source, text, _as_text(expected), _as_text(predicted), details=details)

    def corpus_metrics(self, tests: dict[str, Examples], inference: Inference) -> dict[str, Any]:
        by_set = {
            name: list(labels.labels_in(examples))[: self.config.rows_to_evaluate(len(examples))]
            for name, examples in tests.items()
        }
        return overall_and_by_set(self._baseline, by_set)

    def _baseline(self, expected: list[Any]) -> dict[str, float]:
        """What the same answer to every row would score."""
        name, predicted = next(iter(self.objective.guesses(expected).items()))
        answers = [
            Answer(0, "", "", "", "", details={"expected": label, "predicted": guess})
            for label, guess in zip(expected, predicted, strict=True)
        ]
        return {
            f"{name}/{metric.name}": metric.over_answers(answers)
            for metric in self.objective.metrics
            if metric is not objectives.PEARSON  # a constant has no correlation
        }

    @property
    def has_new_head(self) -> bool:
        return self.classifier.has_new_head

    def guesses(self, test_set: Examples) -> dict[str, list[Answer]]:
        rows = test_set.fetch(range(self.config.rows_to_evaluate(len(test_set))))
        expected = [row.extra["label"] for row in rows]
        logits = self.objective.constant_logits(expected)
        constant = [self._answer(row, logits) for row in rows]
        return {
            name: [self._guess(answer, guess) for answer, guess in zip(constant, predicted, strict=True)]
            for name, predicted in self.objective.guesses(expected).items()
        }

    def _guess(self, answer: Answer, label: labels.Label) -> Answer:
        guess = replace(answer, generated=_as_text(label), details=answer.details | {"predicted": label}, counts={})
        for metric in self.answer_metrics:
            count = objectives.moments_by_chance if metric is objectives.PEARSON else metric.count
            guess.counts[metric.name] = count(guess) or {}
        return guess

    # For people to read

    def _tables(self, answers: list[Answer]) -> list[Table]:
        tables = [] if self.settings.regression else [objectives.confused_pairs(answers)]
        return [table for table in [*tables, objectives.worst_mistakes(answers)] if table.rows]

    def show(self, example: Example) -> list[tuple[str, bool]]:
        return [*super().show(example), ("\n", False), (_as_text(example.extra["label"]), True)]

    def describe(self) -> dict[str, str]:
        if self.keeps_one_output:
            return {"Labels": f"{self.classes[0]} for a low score and {self.classes[1]} for a high one"}
        return {"Labels": f"{len(self.classes)}: {abridge(self.classes, 100)}"} if self.classes else {}

    # Saving

    def export(self, weights: dict[nn.Parameter, Tensor], folder: Path) -> None:
        self.classifier.export(weights, folder)

    def how_to_load(self, folder: Path) -> str:
        return f'Load the result with transformers.pipeline("text-classification", model={str(folder)!r}).'


def _one_output_serves(settings: ClassificationSettings, given_classes: list[str]) -> bool:
    if settings.output_per_class or settings.regression or settings.multi_label or settings.label_columns:
        return False
    return len(given_classes) in (0, 2)


def _label_columns(settings: ClassificationSettings, label_field: str | None, classes: list[str]) -> list[str]:
    """One for each class, or else those of which a row needs one."""
    if settings.label_columns:
        return [column_name(name) for name in settings.label_columns]
    names = [column_name(label_field)] if label_field else ["label", "labels"]
    if settings.regression:
        return [NumberColumn(name) for name in names]
    return [ClassColumn(name, classes) for name in names]


def _as_text(label: labels.Label) -> str:
    return f"{label:.6g}" if isinstance(label, float) else ", ".join(labels.as_list(label)) or "(none)"
