"""Chooses between a language model and one that can be shown images."""

import transformers

from trainloop.config.config import Config
from trainloop.config.setting import flag, names_in
from trainloop.config.tasks.language import ImageSettings
from trainloop.errors import UsageError
from trainloop.models.given import open_source
from trainloop.models.integrity import read_record
from trainloop.models.language_model import LanguageModel
from trainloop.models.lora.saved import SavedAdapter
from trainloop.models.towers import has_tower
from trainloop.models.vision.model import VisionLanguageModel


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
