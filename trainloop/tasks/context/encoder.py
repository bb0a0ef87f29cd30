"""The frozen encoder: a model's first layers, whose features of a context are computed once and kept."""

from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from trainloop.data.text.chat import Chat
from trainloop.data.text.conversation import Conversation, make_turn
from trainloop.data.text.tokens import check_characters
from trainloop.errors import UsageError
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.loading import Source, weights_fingerprint, with_first_layers
from trainloop.models.memory.fake import FakeTensor

ANY_DAY = "2025-01-01"  # for a template that prints the date; a document must give the same adapter every day
CACHE_BYTES = 2e9  # in the host's memory. Once it is full, further contexts are encoded each time.


class ContextEncoder(nn.Module):
    def __init__(self, source: Source, layers: int | None) -> None:
        super().__init__()
        self.source = source
        self.tokenizer = self.source.tokenizer()
        self.chat = Chat(self.tokenizer, date=ANY_DAY) if self.tokenizer.chat_template else None
        config = self.source.config.get_text_config()
        self.width = config.hidden_size
        self.layers = layers or max(1, config.num_hidden_layers // 4)
        self.max_tokens = self.source.context_length(None, 2**31)
        if self.layers > config.num_hidden_layers:
            raise UsageError(
                f"--encoder-layers is {layers}, but {source.name} has {config.num_hidden_layers}. Lower it."
            )
        self._cache: dict[tuple[int, ...], Tensor] = {}
        self._cached_bytes = 0

    def tokenise(self, context: str) -> list[int]:
        context = context.strip()
        check_characters(context)
        if self.chat is None:
            return self.tokenizer.encode(context, verbose=False)
        return self.chat.encode_unscored(Conversation([make_turn("user", context)]))

    def load(self, setup: DeviceSetup) -> None:
        config = with_first_layers(self.source.config, self.layers)
        self.model: Any = self.source.weights(setup.weight_dtype(frozen=True), config).requires_grad_(False)
        self.model.pooler = None  # a checkpoint may lack it, and it would then be random
        self.fingerprint = weights_fingerprint(self.model, setup)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, contexts: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """(contexts, tokens, width), padded, and which tokens are real."""
        features = [self._features(tuple(ids)).to(self.model.device) for ids in contexts]
        real = [context.new_ones(len(context), dtype=torch.bool) for context in features]
        return nn.utils.rnn.pad_sequence(features, batch_first=True), nn.utils.rnn.pad_sequence(real, batch_first=True)

    @torch.no_grad()
    def _features(self, ids: tuple[int, ...]) -> Tensor:
        """Each context runs alone, so that its bits do not depend on what else missed the cache."""
        if ids in self._cache:
            return self._cache[ids]
        features = self.model(input_ids=torch.tensor([ids], device=self.model.device)).last_hidden_state[0]
        if self._cached_bytes < CACHE_BYTES and not isinstance(features, FakeTensor):
            self._cache[ids] = features.cpu()
            self._cached_bytes += features.nbytes
        return features
