"""Direct preference optimisation, with the sigmoid loss (Rafailov et al., 2023)."""

from dataclasses import replace

from torch.nn.functional import logsigmoid

from trainloop.config.config import Config
from trainloop.data.dataset import Data
from trainloop.data.example import Example, Tokens
from trainloop.data.io.files import Row
from trainloop.data.text.chat import Chat
from trainloop.data.text.messages import Conversation
from trainloop.data.text.prompts import PROMPT_COLUMNS, named_columns
from trainloop.models.fast.batch import TokenBatch
from trainloop.tasks.base import Sums
from trainloop.tasks.causal import CausalTask
from trainloop.tasks.preference import pairs
from trainloop.tasks.preference.answers import encode_answers, encode_reply, has_chats
from trainloop.tasks.preference.pairs import SPLIT_SEED
from trainloop.tasks.reference import ReferenceModel
from trainloop.tasks.shared_settings import ReferenceSettings


class DirectPreference(CausalTask):
    split_seed = SPLIT_SEED
    trains_on_stored_rows = True

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.columns = (*PROMPT_COLUMNS, *pairs.COLUMNS, *named_columns(config.data))
        self.beta = config.own(ReferenceSettings).kl_beta
        self.reference = ReferenceModel(self.language_model)

    def encode(self, row: Row) -> Example:
        return pairs.noting_if_alike(encode_answers(self.language_model, row, pairs.answers_in(row), _with_its_tail))

    def uses_chat(self, data: Data) -> bool:
        return has_chats(data)

    def forward(self, batch: list[TokenBatch]) -> Sums:
        reference_logprobs = self.reference.logprobs(batch)
        scores = self.score(batch)
        rewards = self.beta * scores.per_sequence(scores.logprobs - reference_logprobs)
        chosen, rejected = rewards.view(-1, 2).T
        return pairs.sums(-logsigmoid(chosen - rejected), chosen, rejected, self.training)

    def metrics(self, sums: dict[str, float], units: int) -> dict[str, float]:
        return pairs.with_evaluation_names({name: total / units for name, total in sums.items()})

    def sample(self, example: Example) -> dict[str, str] | None:
        return super().sample(replace(example, sequences=example.sequences[:1]))


def _with_its_tail(chat: Chat, conversation: Conversation) -> Tokens:
    """What the template writes after the last end token, mostly a newline, is scored too, as TRL scores it."""
    tokens = encode_reply(chat, conversation)
    _, found, tail = chat.render(conversation).rpartition(chat.end_of_turn)
    ids = chat.tokenizer.encode(tail, add_special_tokens=False) if found and not tail.strip() else []
    return replace(tokens, ids=tokens.ids + ids, scored=tokens.scored + [True] * len(ids))
