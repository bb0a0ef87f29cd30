"""The frozen encoder: a model's first layers, whose features of a context are computed once and kept."""

from collections.abc import Sequence
from typing import Any, Self

import torch
import transformers
from torch import Tensor, nn

from trainloop.data.chat import Chat
from trainloop.data.spans import check_characters, tokenize_spans
from trainloop.errors import UsageError
from trainloop.model.loading import Source, weights_fingerprint, with_first_layers
from trainloop.model.placement import Placement

CACHE_BYTES = 2e9  # in the host's memory. Once it is full, further contexts are encoded each time.


class ContextEncoder(nn.Module):
    def __init__(self, name: str, layers: int | None, trust_remote_code: bool) -> None:
        super().__init__()
        self.source = Source(name, trust_remote_code, transformers.AutoModel)
        self.tokenizer = self.source.tokenizer()
        self.chat = Chat(self.tokenizer) if self.tokenizer.chat_template else None
        config = self.source.config.get_text_config()
        self.width, self.layers = config.hidden_size, layers or max(1, config.num_hidden_layers // 4)
        self.max_tokens = self.source.context_length(None, 2**31)
        if self.layers > config.num_hidden_layers:
            raise UsageError(f"--encoder-layers is {layers}, but {name} has {config.num_hidden_layers}. Lower it.")
        self._cache: dict[tuple[int, ...], Tensor] = {}
        self._cached_bytes = 0

    def tokenise(self, context: str) -> list[int]:
        check_characters(context := context.strip())
        if self.chat is None:
            return self.tokenizer.encode(context, verbose=False)
        return tokenize_spans(self.tokenizer, self.chat.render([{"role": "user", "content": context}]), []).ids

    def load(self, placement: Placement) -> None:
        config = with_first_layers(self.source.config, self.layers)
        self.model: Any = self.source.weights(placement.weight_dtype(frozen=True), config).requires_grad_(False)
        self.model.pooler = None  # a checkpoint may lack it, and it would then be random
        self.fingerprint = weights_fingerprint(self.model, placement)

    def train(self, mode: bool = True) -> Self:
        return super().train(False)

    def forward(self, contexts: Sequence[Sequence[int]]) -> tuple[Tensor, Tensor]:
        """(contexts, tokens, width), padded, and which tokens are real."""
        features = [self._features(tuple(ids)).to(self.model.device) for ids in contexts]
        real = [each.new_ones(len(each), dtype=torch.bool) for each in features]
        return nn.utils.rnn.pad_sequence(features, batch_first=True), nn.utils.rnn.pad_sequence(real, batch_first=True)

    @torch.no_grad()
    def _features(self, ids: tuple[int, ...]) -> Tensor:
        """Each context runs alone, so that its bits do not depend on what else missed the cache."""
        if ids in self._cache:
            return self._cache[ids]
        features = self.model(input_ids=torch.tensor([ids], device=self.model.device)).last_hidden_state[0]
        if self._cached_bytes < CACHE_BYTES:
            self._cache[ids], self._cached_bytes = features.cpu(), self._cached_bytes + features.nbytes
        return features
