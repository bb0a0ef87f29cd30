"""A trained reward model, as one of the rewards of --task grpo."""

import logging
from dataclasses import replace

import torch
from accelerate.utils import send_to_device

from trainloop.config.flags import config_from_dict
from trainloop.config.migrations import EARLIER_DEFAULTS, is_earlier
from trainloop.data.rows import Row
from trainloop.data.text.conversation import Conversation, Message
from trainloop.data.text.formats import Completion
from trainloop.data.text.messages import read_turns
from trainloop.data.text.prompts import as_turns, has_chat_context, make_conversation
from trainloop.errors import DropRow, UsageError
from trainloop.models.device_setup import DeviceSetup
from trainloop.tasks.reward.task import RewardModelling
from trainloop.tasks.snapshots import open_model

logger = logging.getLogger(__name__)

LONGEST_READ = 8192  # tokens, unless it was trained on more or has fewer positions
_HOW_IT_READS = ("ctx_len", "max_prompt_length", "max_completion_length", "chat_template_kwargs", "chat_date")


class RewardModel:
    """It reads a prompt with its own tokenizer and chat template. Each rank holds all of it."""

    def __init__(self, name: str, trust_remote_code: bool, cache_dir: str | None) -> None:
        self.export = open_model(name, None, trust_remote_code)  # kept, since a checkpoint's files go with it
        trained = self.export.settings
        settings = {key: trained.get(key) for key in (*_HOW_IT_READS, "system_prompt")}
        settings |= {"task": "reward", "model_name": self.export.base_name, "cache_dir": cache_dir}
        settings |= {"trust_remote_code": trust_remote_code}
        if is_earlier(trained) and settings["max_prompt_length"] == EARLIER_DEFAULTS["max_prompt_length"]:
            settings["max_prompt_length"] = None  # nobody chose it
        if self.export.adapter or trained.get("task", "reward") != "reward":
            raise UsageError(f"--reward {name} is no whole reward model. Train one with --task reward.")
        self.task = RewardModelling(config_from_dict(settings, required=()))
        self.classifier = self.task.classifier
        if len(self.classifier.stored_labels or []) != 1:
            raise UsageError(f"--reward {name} has no head with one score. Train it with --task reward.")
        self.reads_chats = self.export.record.get("chat", bool(self.classifier.tokenizer.chat_template))
        # GRPO's rows may be longer than those that it was trained on.
        longest = self.classifier.source.context_length(None, LONGEST_READ)
        self.classifier.ctx_len = max(self.classifier.ctx_len, longest)
        self._setup: DeviceSetup | None = None
        self.has_warned = False

    def load(self, device: torch.device, precision: str) -> None:
        self._setup = DeviceSetup(device, precision)
        self.classifier.frozen = True
        self.classifier.load(self._setup, data=None)
        self.task.to(device).eval()

    @torch.no_grad()
    def __call__(self, prompt: str | list[Message], context: Row, texts: list[str]) -> list[float | None]:
        """One forward for all answers, with their prompt computed once. `context` has columns such as `system`."""
        if self._setup is None:  # `trainloop check` loads no weights
            return [None] * len(texts)
        answers = [self._with_answer(prompt, context, text) for text in texts]
        try:
            sequences = self.task.encode_answers(answers).sequences
        except DropRow:  # a score for part of the prompt would be a guess
            self.warn_of_long_prompts()
            return [None] * len(texts)
        logits = self.classifier.logits
        with self._setup.autocast():
            return logits(send_to_device(logits.collate(sequences), self._setup.device))[:, 0].tolist()

    def warn_of_long_prompts(self) -> None:
        if not self.has_warned:
            logger.warning(
                "The reward model %s reads %d tokens, and gives no reward where a prompt fills those. "
                "Shorten such prompts, or use a reward model with a longer context.",
                self.export.name,
                self.classifier.ctx_len,
            )
        self.has_warned = True

    def _with_answer(self, prompt: str | list[Message], context: Row, text: str) -> Conversation | Completion:
        if isinstance(prompt, str) and not (self.reads_chats or has_chat_context(context)):
            return Completion(prompt, text)
        turns = as_turns(prompt) if isinstance(prompt, str) else read_turns(prompt, "prompt")
        conversation = make_conversation(context, turns + as_turns(text, "assistant"), self.task.config.data)
        return replace(conversation, scored=conversation.scored[-1:])
