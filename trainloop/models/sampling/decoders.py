"""Two ways to get each running answer's next logits: with the shared cache, or with the model's own."""

import inspect
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trainloop.data.example import Tokens
from trainloop.models.fast.batch import packed_batch, to_device
from trainloop.models.fast.scoring import Scorer
from trainloop.models.sampling.key_values import KeyValues

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")  # by the family and the version of transformers


class SharedCacheDecoder:
    """For a model that takes packed rows. Each prompt runs once, and a finished answer costs nothing more."""

    def __init__(self, scorer: Scorer, prompts: list[list[int]], answers_per_prompt: int) -> None:
        self.scorer, self.device = scorer, scorer.model.device
        sequences = [Tokens(ids, [False] * len(ids)) for ids in prompts]
        self.batch = packed_batch(sequences, "shared_prefixes" in scorer.fast_path.extras).to(self.device)
        self.cache = KeyValues(self.batch.places, answers_per_prompt, self.device)
        self.prompt_lengths = to_device(np.repeat(list(map(len, prompts)), answers_per_prompt), self.device)

    def start(self) -> Tensor:
        logits = self.scorer.logits_at(self.batch.inputs | {"key_values": self.cache}, self.cache.places[:, -1])
        return logits.repeat_interleave(self.cache.answers_per_prompt, dim=0)

    def step(self, rows: list[int], tokens: list[int]) -> Tensor:
        """These rows of the last logits go on, each with its token."""
        if len(rows) < len(self.cache.seats):
            self.cache.keep(rows)
        positions = self.prompt_lengths[self.cache.seats] + self.cache.length
        self.cache.length += 1
        inputs = {"input_ids": to_device(np.array([tokens]), self.device), "position_ids": positions[None]}
        return self.scorer.logits_at(inputs | {"key_values": self.cache})


class OwnCacheDecoder:
    """For any other, such as one with recurrent layers. All answers run until the last has ended."""

    def __init__(self, scorer: Scorer, prompts: list[list[int]], answers_per_prompt: int) -> None:
        self.scorer, self.model = scorer, scorer.model
        width = max(map(len, prompts))
        rows = [ids for ids in prompts for _ in range(answers_per_prompt)]
        self.ids = torch.tensor([ids[:1] * (width - len(ids)) + ids for ids in rows], device=self.model.device)
        self.mask = torch.tensor([[0] * (width - len(ids)) + [1] * len(ids) for ids in rows], device=self.model.device)
        self.running = list(range(len(rows)))
        self.state: dict[str, Any] = {}

    def start(self) -> Tensor:
        return self._run(self.ids)

    def step(self, rows: list[int], tokens: list[int]) -> Tensor:
        self.running = [self.running[row] for row in rows]
        new = self.ids[:, -1:].clone()
        new[self.running, 0] = torch.tensor(tokens, device=new.device)
        self.mask = torch.cat([self.mask, torch.ones_like(new)], dim=1)
        return self._run(new)

    def _run(self, ids: Tensor) -> Tensor:
        inputs = {"input_ids": ids, "attention_mask": self.mask, "use_cache": True, **self.state}
        if self.scorer.takes_positions:
            inputs["position_ids"] = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        if "logits_to_keep" in inspect.signature(self.model.forward).parameters:
            inputs["logits_to_keep"] = 1
        if self.state and not hasattr(self.model.config.get_text_config(), "num_attention_heads"):  # as in Mamba
            del inputs["attention_mask"]
        with self.scorer.own_forward():
            outputs = self.model(**inputs)
        name = next(name for name in _CACHE_NAMES if name in outputs)
        self.state = {name: outputs[name]}
        return outputs.logits[self.running, -1]


Decoder = SharedCacheDecoder | OwnCacheDecoder
