"""A pretrained encoder or decoder that turns each text into one vector."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as QUERY_AND_VALUE
from torch import Tensor

from trainloop.config.config import Config
from trainloop.config.tasks.embedding import EncoderSettings
from trainloop.data.dataset import Data
from trainloop.data.example import Tokens
from trainloop.data.text.tokens import check_characters
from trainloop.errors import BadRow, UsageError
from trainloop.models.causality import is_decoder
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.given import open_source
from trainloop.models.loading import Source
from trainloop.models.lora.saved import model_folder
from trainloop.models.memory.rehearsal import Rehearsal
from trainloop.models.pretrained import PretrainedModel
from trainloop.tasks.links import ranking
from trainloop.tasks.links.modules import Modules, read_modules

LONGEST_DEFAULT = 2**20  # a tokenizer without a limit gives 1e30


class TextEncoder(PretrainedModel):
    def __init__(
        self, config: Config, default_lora_dropout: float, defaults: Modules, is_for_search: bool = False
    ) -> None:
        """`defaults` are for a plain transformers model. Only a model for search puts prompts before its texts."""
        source = open_source(config, transformers.AutoModel)
        if source.config.is_encoder_decoder:
            raise UsageError(f"{source.name} has an encoder and a decoder. Use a model that is one or the other.")
        settings, own = config.own(EncoderSettings), own_modules(source, config.model.init_adapter)
        if is_for_search and settings.pooling == "auto" and _is_cross_encoder(config, source, own):
            raise UsageError(
                f"{source.name} is a cross-encoder or a classifier: its head scores a text or a pair, and it gives no "
                "embeddings. Start from an embedding model, such as sentence-transformers/all-MiniLM-L6-v2. "
                "To drop the head and train its transformer alone, choose a --pooling."
            )
        if own and own.has_default_prompt and not is_for_search:
            own.unsupported = own.unsupported or "a prompt before every text"
        if own and own.unsupported and settings.pooling == "auto":
            raise UsageError(
                f"{source.name} has {own.unsupported}, which trainloop cannot train. To train its transformer alone, "
                "whose embeddings will be others, choose a --pooling."
            )
        pooling = _choose_pooling(settings.pooling, own, source.skeleton(), defaults.pooling)
        similarity: str = settings.similarity
        if similarity == "auto":
            similarity = (own or defaults).similarity
        config = config.replace(pooling=pooling, similarity=similarity)
        if config.model.lora and config.model.lora_config is None and not config.model.init_adapter:
            config = config.replace(lora_config=_default_lora(source.config.model_type, default_lora_dropout))
        default_ctx_len = (own.max_length or source.tokenizer().model_max_length) if own else defaults.max_length
        super().__init__(config, source, default_ctx_len=min(default_ctx_len or 1, LONGEST_DEFAULT))
        self.pooling = pooling
        normalises = own is not None and own.normalises and similarity == "cosine"
        self.modules_to_write = Modules(pooling, similarity, self.ctx_len, normalises)
        if own and is_for_search:
            self.modules_to_write.prompts = own.prompts

    def tokenise(self, text: str) -> Tokens:
        check_characters(text)
        ids = self.tokenizer.encode(text, truncation=True, max_length=self.ctx_len)
        if not ids:
            raise BadRow("a text gives no tokens. Fill it in or remove the row.")
        return Tokens(ids, [False] * len(ids))

    def pad(self, texts: list[list[int]]) -> tuple[Tensor, Tensor]:
        """The ids and the attention mask."""
        width = max(map(len, texts))
        padding = self.tokenizer.pad_token_id or 0
        ids = torch.tensor([text + [padding] * (width - len(text)) for text in texts])
        mask = torch.tensor([[1] * len(text) + [0] * (width - len(text)) for text in texts])
        return ids, mask

    def embed(self, ids: Tensor, mask: Tensor) -> Tensor:
        """(texts, tokens) to (texts, width), in fp32."""
        return self._embed(self.model, ids, mask)

    def _embed(self, model: Any, ids: Tensor, mask: Tensor) -> Tensor:
        no_cache = {"use_cache": False} if getattr(self.source.config, "use_cache", False) else {}
        hidden = model(input_ids=ids, attention_mask=mask, **no_cache).last_hidden_state
        return ranking.pool(hidden.float(), mask, self.pooling)

    def rehearsal(self, setup: DeviceSetup, data: Data | None) -> Rehearsal:
        def objective(model: Any) -> Callable[[Sequence[Tokens]], Callable[[], Tensor]]:
            return lambda texts: lambda: self._embed(model, *self.pad([text.ids for text in texts])).sum()

        return Rehearsal(self.blueprint, setup, objective, f"embeddings, {self.pooling}")


def own_modules(source: Source, adapter: str | None = None) -> Modules | None:
    """An adapter's come before those of its base model."""

    def in_adapter(name: str) -> Path | None:
        file = model_folder(adapter) / name if adapter else None
        return file if file and file.is_file() else None

    return read_modules(in_adapter) or read_modules(source.find_file)


def _is_cross_encoder(config: Config, source: Source, own: Modules | None) -> bool:
    if own:  # an embedding model's config may still name the classifier that it was made from
        return own.is_cross_encoder
    given = config.objects.behind(config.model.model_name)  # its source has taken the head off
    architectures = source.config.architectures if given is None else [type(given).__name__]
    return any(name.endswith("ForSequenceClassification") for name in architectures or [])


def _default_lora(model_type: str, dropout: float) -> dict[str, Any]:
    usual = ["q_lin", "v_lin"] if model_type == "distilbert" else ["q_proj", "v_proj"]
    targets = list(QUERY_AND_VALUE.get(model_type, usual))
    return {"r": 8, "lora_alpha": 16, "lora_dropout": dropout, "target_modules": targets}


def _choose_pooling(requested: str, own: Modules | None, skeleton: Any, of_encoders: str) -> str:
    is_causal = is_decoder(skeleton)
    if requested == "auto" and own:
        return own.pooling
    if requested == "auto":
        return "last" if is_causal else of_encoders
    if requested == "cls" and is_causal:
        raise UsageError("In a decoder the first token sees no other, so --pooling cls ignores the text. Use last.")
    return requested
