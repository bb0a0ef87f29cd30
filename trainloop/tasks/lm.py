"""Language modelling: cross-entropy on text, completions or an assistant's turns."""

import copy
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import transformers

from trainloop.config.config import Config
from trainloop.config.defaults import SUPERVISED
from trainloop.config.objects import find_function
from trainloop.config.setting import flag, names_in
from trainloop.config.stored import run_settings
from trainloop.config.tasks.language import ImageSettings
from trainloop.data.dataset import Data, Examples, Part
from trainloop.data.example import Example, sequences_of
from trainloop.data.images.files import ImageFolder
from trainloop.data.images.in_chats import image_tags, present_tags, refuse_empty_places, with_images
from trainloop.data.inputs import turns_given
from trainloop.data.rows import Row
from trainloop.data.text.conversation import Conversation
from trainloop.data.text.formats import (
    COLUMNS,
    PLAIN_FORMATS,
    Completion,
    has_token_ids,
    is_general_text,
    read_token_ids,
    recognise,
    take_first_reference,
)
from trainloop.data.text.long_rows import LongRows
from trainloop.data.text.marks import VERDICTS, as_switch, drop_if_unwanted
from trainloop.data.text.prompts import as_turns, named_columns
from trainloop.data.text.tools import check_answers
from trainloop.data.where import filtered_columns
from trainloop.errors import BadRow, DropRow, UsageError
from trainloop.exports.exported import Export
from trainloop.grading.questions import Question, call_turns_in, question_in
from trainloop.grading.tool_calls import CallTurn
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.fast.batch import TokenBatch
from trainloop.models.given import open_source
from trainloop.models.integrity import read_record
from trainloop.models.language_model import LanguageModel
from trainloop.models.lora.saved import SavedAdapter
from trainloop.models.memory.budget import Budget
from trainloop.models.parts import has_tower
from trainloop.models.vision.model import VisionLanguageModel
from trainloop.tasks.base import Grader, Sums
from trainloop.tasks.causal import CausalTask
from trainloop.tasks.metrics import cross_entropy_metrics, cross_entropy_sums
from trainloop.tasks.own_loss import LossFunction, check_loss

_ADVICE_ON_LABELS = (
    "If 0 marks a bad answer, learn from both kinds with --task kto, or drop those rows with --where NAME=1. "
    "To keep all, add --ignore-labels."
)


class LanguageModelling(CausalTask):
    headline = "perplexity"
    rules_for_defaults = SUPERVISED
    trains_on_stored_rows = True
    loss: LossFunction | None = None  # trains instead of the summed cross-entropy; a subclass may write it as a method

    def __init__(self, config: Config) -> None:
        super().__init__(config, open_language_model(config))
        # A subclass has hooks of its own, so it inherits no promise about them.
        self.trains_on_stored_rows = vars(type(self)).get("trains_on_stored_rows", False)
        self.columns = (*COLUMNS, "input_ids", *named_columns(config.data))
        self.columns_of_text = (*COLUMNS, *named_columns(config.data))
        self.long_rows = LongRows(config.data.long_rows, self.ctx_len)
        folder = config.settings()["image_folder"]
        self.image_folder = ImageFolder(folder) if folder else None
        if self.config.settings()["with_images"]:
            self.trains_on_stored_rows = False  # or all of an update's pixels would be in memory at once
        if path := config.settings()["loss"]:  # wrapped, since a module would become a part of the model
            self.loss = partial(find_function(path[0], "--loss", "loss", config.objects))
        self._loss_fingerprint = "cross-entropy"

    def encoding_key(self) -> dict[str, Any]:
        image_folder = str(self.image_folder.path) if self.image_folder else None
        own = {"takes_lists": self._takes_lists, "refuses_each_label_of_0": self._refuses_each_label_of_0}
        return super().encoding_key() | own | {"image_folder": image_folder}

    @cached_property
    def _takes_lists(self) -> bool:
        """Several right answers mean something only to a metric. Without one, a list is more likely a mistake."""
        return bool(self.config.settings()["metrics"])

    @classmethod
    def settings_to_evaluate(cls, export: Export) -> dict[str, Any]:
        folder = run_settings(export.run_folder).get("image_folder") if export.run_folder else None
        return {"image_folder": folder} if folder and Path(folder).is_dir() else {}

    def encode(self, row: Row) -> Example | list[Example]:
        if has_token_ids(row, self.columns_of_text):
            return self._encode_token_ids(row)
        has_several_answers = self._takes_lists and take_first_reference(row, self.config.data)
        row_format, content = self._recognise(row)
        if self._refuses_each_label_of_0 and row_format != "text":
            self._refuse_a_label_of_0(row)
        if isinstance(content, Conversation):
            examples = self._encode_conversation(content)
            examples[0].given = turns_given(content, self.config.data.system_prompt)
        else:
            examples = self._encode_completion(content, row_format)
            examples[0].given = [content.prompt.strip() or content.completion]
            if content.prompt.strip():  # a later stage may part the same text elsewhere
                examples[0].aliases = [content.prompt + content.completion]
        if is_general_text(row, self.config.data):
            examples[0].notes.append("are plain text, without the columns that the flags name")
        if has_several_answers:
            examples[0].notes.append("have several answers, of which the loss takes the first, and a metric the best")
        for example in examples:
            example.format = row_format
        return examples if len(examples) > 1 else examples[0]

    @property
    def _refuses_each_label_of_0(self) -> bool:
        """A stream cannot wait to see whether a whole column is of 0 and 1."""
        return self.config.data.streaming and not self.config.data.ignore_labels

    def _refuse_a_label_of_0(self, row: Row) -> None:
        for name in VERDICTS:
            if name in self.columns_of_text or as_switch(dict.get(row, name)) is not False:
                continue
            if name not in filtered_columns(self.config.data, "="):
                raise BadRow(f"its {name} is 0. {_ADVICE_ON_LABELS.replace('NAME', name)}")

    def _encode_token_ids(self, row: Row) -> list[Example]:
        drop_if_unwanted(row)
        if self._refuses_each_label_of_0:
            self._refuse_a_label_of_0(row)
        tokens = read_token_ids(row, self.language_model.embedding_rows)
        examples = self.long_rows.fit_text(tokens, [], has_prompt=tokens.last_answer_start() is not None)
        for example in examples:
            example.format = "token ids"
        return examples

    def _recognise(self, row: Row) -> tuple[str, Completion | Conversation]:
        """Only for a vision-language model can text name an image, or a place for one."""
        if self.image_folder:
            row = self.image_folder.apply_to_row(row)
        row_format, content = recognise(row, self.config.data)
        if not isinstance(self.language_model, VisionLanguageModel):
            if isinstance(content, Conversation) and any(present_tags(turn.text, row) for turn in content.turns):
                content.notes.append(
                    "name image files in <img> tags, which stay text, since this model reads only text"
                )
            return row_format, content

        if isinstance(content, Completion) and image_tags(content.prompt, row):  # only a chat shows images
            row_format, content = recognise(row, replace(self.config.data, chat=True))
        if isinstance(content, Conversation):
            refuse_empty_places(content.turns, row)
        elif present_tags(content.completion, row):
            raise BadRow("the text to learn holds an <img> tag, and no model can write an image. Put it in a prompt.")
        else:
            refuse_empty_places(as_turns(content.prompt), row)
        return row_format, content

    def _encode_completion(self, row: Completion, row_format: str) -> list[Example]:
        tokens = self.text.encode(row.prompt, row.completion)
        examples = self.long_rows.fit_text(tokens, self.text.opening_ids, has_prompt=bool(row.prompt.strip()))
        if isinstance(self.language_model, VisionLanguageModel):  # plain text may spell the image token
            for sequence in sequences_of(examples):
                with_images(sequence, [], self.language_model.processor.token_id)
        if row_format != "text" and not row.prompt.strip():
            examples[0].notes.append("have an empty prompt")
        if self.config.data.chat:
            examples[0].notes.append("are plain text, to which no chat template or system prompt applies")
        return examples

    def _encode_conversation(self, row: Conversation) -> list[Example]:
        if self.config.data.train_on == "last_turn":
            row.scored = row.scored[-1:]
        if not row.scored:
            raise DropRow("none of the assistant's turns is marked for training")
        check_answers(row)
        return self.long_rows.fit_chat(self.chat, row)

    def settings_for(self, train: Examples | None, tests: dict[str, Examples]) -> dict[str, Any]:
        parts = [part for examples in (train, *tests.values()) if examples for part in examples.parts]
        if not (isinstance(self.language_model, VisionLanguageModel) and any(part.statistics.images for part in parts)):
            return {}
        if not self.language_model.uses_images:
            self.language_model.use_images(self.config.own(ImageSettings).train_tower)
            self.trains_on_stored_rows = False
        return {"with_images": True}

    def arrange_data(self, data: Data) -> Data:
        if self.config.settings()["train_tower"] and not any(part.statistics.images for part in data.train.parts):
            raise UsageError("--train-tower needs images, and no training row has one. Drop it.")
        if not (self.config.data.ignore_labels or self.config.data.streaming):
            for part in data.train.parts:
                _refuse_labels_of_0_and_1(part, asked_for=filtered_columns(self.config.data, "="))
        return data

    def grader(self, tests: dict[str, Examples]) -> Grader | None:
        if self.image_folder:
            for examples in tests.values():
                self.image_folder.apply_to_reader(examples.parts[0].reader)
        return super().grader(tests)

    def uses_chat(self, data: Data) -> bool:
        return any(name not in PLAIN_FORMATS for part in data.train.parts for name in part.statistics.formats)

    def load(self, placement: DeviceSetup, data: Data) -> Budget:
        if self.loss:
            self._loss_fingerprint = check_loss(self.loss, placement.device)
        return super().load(placement, data)

    def forward(self, batch: list[TokenBatch]) -> Sums:
        if self.loss and self.training:
            scores = self.score(batch)
            return {"loss": self.loss(scores), "cross_entropy": -scores.total.detach()}
        return cross_entropy_sums(self.score(batch, summed=True), self.training)

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"loss": self._loss_fingerprint}

    def metrics(self, sums: dict[str, float], units: int) -> dict[str, float]:
        return cross_entropy_metrics(sums, units)

    def read_question(self, row: Row) -> Question | None:
        if has_token_ids(row, self.columns_of_text) or self._subclass_rewrites(row):
            return super().read_question(row)
        others = take_first_reference(row, self.config.data)
        _, content = self._recognise(row)
        question = self._read_question(content)
        return question and replace(question, other_references=others, call_turns=self._call_turns(content))

    def _subclass_rewrites(self, row: Row) -> bool:
        """Then only its tokens say what the model is asked, and what it should answer."""
        if type(self).encode is LanguageModelling.encode:
            return False
        try:
            usual = LanguageModelling.encode(self, copy.deepcopy(row))
        except (BadRow, DropRow):
            return True
        encoded = [usual, self.encode(copy.deepcopy(row))]
        first, second = (sequences_of(each if isinstance(each, list) else [each]) for each in encoded)
        return first != second

    def _call_turns(self, chat: Completion | Conversation) -> list[CallTurn]:
        if not isinstance(chat, Conversation):
            return []
        if self.config.data.train_on == "last_turn":
            chat = replace(chat, scored=chat.scored[-1:])
        return call_turns_in(chat, self.language_model)

    def _read_question(self, content: Completion | Conversation) -> Question | None:
        """From the row's text: its tokens may have been cut, or have merged the prompt's end with the answer."""
        if not isinstance(content, Conversation):
            if not content.prompt.strip():
                return None
            return Question(self.text.encode_prompt(content.prompt), content.prompt, content.completion)
        index = self.long_rows.last_turn_that_starts_within(self.chat, content)
        context = content.excerpt(0, index)
        if content.turns[index].calls:  # only the template knows what a call looks like
            (tokens,) = self.chat.encode_conversation(replace(content, scored=[index]))
            question = question_in(tokens, self.language_model)
            return question and replace(question, chat=context)
        shown = [turn for turn in context.turns if turn.role != "system"]
        if len(shown) == 1:
            prompt = shown[0].describe()
        else:
            prompt = "\n".join(f"{turn.role}: {turn.describe()}" for turn in shown)
        ids = self.chat.encode_prompt(context).as_prompt()
        return Question(ids, prompt, content.turns[index].content(), chat=context)


def _refuse_labels_of_0_and_1(part: Part, asked_for: set[str]) -> None:
    """They may mark bad answers, or be classes. True and false are never classes, and are followed."""
    has_answers = any(name != "text" for name in part.statistics.formats)
    if not has_answers:
        return
    for name in (part.statistics.unused.keys() & VERDICTS) - asked_for:
        values = set(map(as_switch, part.statistics.values[name] or []))
        if False in values and None not in values:
            raise UsageError(f"{part.name} has a column {name!r} of 0 and 1. {_ADVICE_ON_LABELS.replace('NAME', name)}")


def open_language_model(config: Config, frozen: bool = False) -> LanguageModel:
    """Only a task that has the settings for images can be shown any."""
    source = open_source(config)
    if has_tower(source.config) and ImageSettings in config.spec.groups:
        if config.own(ImageSettings).with_images or _starts_from_images(config):
            config = config.replace(with_images=True)
            source.auto_class = transformers.AutoModelForImageTextToText
        settings = config.own(ImageSettings)
        model = VisionLanguageModel(config, source, settings.processor_kwargs, frozen)
        if settings.with_images:
            model.use_images(settings.train_tower)
        return model
    if given := config.changed(names_in(ImageSettings)):
        raise UsageError(f"{flag(given[0])} needs a vision-language model, and {source.name} reads only text. Drop it.")
    return LanguageModel(config, source, frozen=frozen)


def _starts_from_images(config: Config) -> bool:
    """Then its adapter names the modules of the whole model, and not of the text part."""
    adapter = config.model.init_adapter
    return bool(adapter and read_record(SavedAdapter(adapter).folder).get("settings", {}).get("with_images"))
