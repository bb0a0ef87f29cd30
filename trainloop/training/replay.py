"""--replay: the model writes general rows before it trains, and a few of them join the updates.

On its own samples a model's expected gradient is zero, so they act as a KL penalty towards the first weights.
"""

import logging
import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np

from trainloop.data.dataset import Examples
from trainloop.data.example import Example
from trainloop.data.text.conversation import Conversation, make_turn
from trainloop.errors import UsageError
from trainloop.models.language_model import LanguageModel
from trainloop.models.sampling.choice import Chooser
from trainloop.models.sampling.decode_loop import DecodeLoop, Request, Sample
from trainloop.tasks.base import Update
from trainloop.training.inference import EngineInference

logger = logging.getLogger(__name__)

SHARE_OF_TOKENS = 0.05
MOST_OF_LABELS = 0.25  # or they would drown out short answers
TOKENS_PER_ROW = 48  # sampling takes one forward for each, however many rows there are
MOST_ROWS = 4096  # a longer run goes through them again
SHORTEST_WORD = 5  # shorter tokens are mostly pieces of words


@dataclass(frozen=True)
class ReplayRows:
    examples: list[Example]
    rows_per_update: float

    @classmethod
    def write(cls, inference: EngineInference, train: Examples) -> Self:
        """Call it while the model has its first weights. The seed fixes the rows, so a resume writes them again."""
        config, model = inference.task.config, inference.task.trained_model()
        assert isinstance(model, LanguageModel)
        if model.decode_loop is None:
            raise UsageError(f"The sampler cannot run {model.source.name}. Drop --replay, and add general rows.")
        tokens_beside_a_row = min(SHARE_OF_TOKENS * train.tokens.mean(), MOST_OF_LABELS * train.units.mean())
        rows_per_update = float(tokens_beside_a_row) * config.batch.global_batch_size / TOKENS_PER_ROW
        count = min(MOST_ROWS, math.ceil(rows_per_update * inference.total_steps))
        logger.info("The model writes general rows to replay: %d.", count)
        prompts = _prompts(model, count, config.optim.seed)
        with model.sampling(may_fold=not inference.budget.is_tight):
            samples = inference.map_over_ranks(partial(_sample, model.decode_loop), prompts)
        sequences = [sample.after(prompt.ids) for prompt, sample in zip(prompts, samples, strict=True)]
        return cls([Example([each], each.labels, source="--replay") for each in sequences], rows_per_update)

    def added_to(self, update: Update, inference: EngineInference) -> Update:
        first, stop = (math.ceil(self.rows_per_update * step) for step in (update.step - 1, update.step))
        added = [self.examples[number % len(self.examples)] for number in range(first, stop)]
        if not added:
            return update
        world = inference.world
        return replace(
            update,
            local_examples=[*update.local_examples, *added[world.replica :: world.num_replicas]],
            global_num_rows=update.global_num_rows + len(added),
            global_num_targets=update.global_num_targets + sum(example.units for example in added),
            global_num_tokens=update.global_num_tokens + sum(example.tokens for example in added),
        )


def _prompts(model: LanguageModel, count: int, seed: int) -> list[Request]:
    """Each has a random word of the vocabulary, so that the rows differ. Every second is a chat, if the model chats."""
    tokens = model.tokenizer.batch_decode([[token] for token in range(model.tokenizer.vocab_size)])
    words = [word for word in map(str.strip, tokens) if word.isalpha() and len(word) >= SHORTEST_WORD] or ["The"]
    prompts = []
    for number, index in enumerate(np.random.RandomState(seed).randint(len(words), size=count)):
        if number % 2 and model.tokenizer.chat_template:
            ids = model.chat.encode_prompt(Conversation([make_turn("user", f"Tell me about {words[index]}.")])).ids
        else:
            ids = model.text.encode_prompt(words[index].capitalize())
        if len(ids) >= model.ctx_len:
            raise UsageError(f"--replay has a prompt of {len(ids)} tokens, and no room to answer. Raise --ctx-len.")
        prompts.append(Request(ids, min(TOKENS_PER_ROW, model.ctx_len - len(ids)), key=(seed, number)))
    return prompts


def _sample(decode_loop: DecodeLoop, prompts: list[Request]) -> list[Sample]:
    return [sample for (sample,) in decode_loop(prompts, 1, Chooser(temperature=1.0))]
