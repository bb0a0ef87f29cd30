"""How a model is prompted and where it stops: all that a runtime must be told besides the weights."""

from dataclasses import replace
from typing import Any

from trainloop.data.text.chat import Chat
from trainloop.data.text.conversation import Conversation, Message, Turn, make_turn
from trainloop.data.text.messages import read_turns
from trainloop.data.text.replies import Replies
from trainloop.data.text.tokens import USER_TOKENS, PlainText
from trainloop.exports.merging import Standalone
from trainloop.models.generation import stop_tokens

Prompt = str | list[Message]  # messages for a chat model, and text for any other


class Prompting:
    def __init__(self, merged: Standalone) -> None:
        record, settings = merged.export.record, merged.export.settings
        self.tokenizer = merged.tokenizer
        self.text = PlainText(self.tokenizer)
        self.suffix = record.get("prompt_suffix", "")
        self.system_prompt: str | None = settings.get("system_prompt")
        self.chat = None
        if record.get("chat", bool(self.tokenizer.chat_template)):
            self.chat = Chat(self.tokenizer, settings.get("chat_template_kwargs"), settings.get("chat_date"))
        self.replies = Replies(self.chat) if self.chat else None
        self.uses_tools = bool(self.chat and record.get("uses_tools"))
        self.tools: list[Any] = record.get("tools") or []  # if all rows had the same
        ends_of_turn = self.chat.stop_ids if self.chat else []
        if self.replies and self.uses_tools:
            ends_of_turn = [*ends_of_turn, self.replies.end_of_call]
        self.stop_ids = stop_tokens(merged.model.generation_config, *ends_of_turn, self.tokenizer.eos_token_id)
        # A runtime prints no control token. The tokens that the user added are meant to be read.
        added = self.tokenizer.added_tokens_decoder.items()
        printed = set(self.tokenizer.init_kwargs.get(USER_TOKENS, [])) - set(self.tokenizer.all_special_tokens)
        self.control_ids = {token_id for token_id, token in added if token.special and token.content not in printed}
        self.control_ids |= set(self.stop_ids) & self.tokenizer.added_tokens_decoder.keys()

    def encode(self, prompt: Prompt) -> list[int]:
        if isinstance(prompt, str):
            return self.text.encode_prompt(prompt + self.suffix)
        return self.encode_chat(Conversation(read_turns(prompt, "messages")))

    def encode_chat(self, request: Conversation) -> list[int]:
        assert self.chat is not None
        return self.chat.encode_prompt(replace(request, turns=self._with_system_prompt(request.turns))).ids

    def render(self, turns: list[Turn], tools: list[Any] | None = None) -> str:
        """Up to where the answer starts, and without a BOS that the runtime adds."""
        assert self.chat is not None
        text = self.chat.template.render(self._with_system_prompt(turns), prompt=True, tools=tools)
        return text.removeprefix(self.tokenizer.bos_token) if self.adds_bos else text

    @property
    def adds_bos(self) -> bool:
        """Whether the runtime is to put the BOS before each prompt. It then drops that of a template."""
        bos = [self.tokenizer.bos_token_id]
        if self.text.opening_ids != bos:
            return False
        return self.chat is None or self.encode([{"role": "user", "content": "a"}])[:1] == bos

    def _with_system_prompt(self, turns: list[Turn]) -> list[Turn]:
        if self.system_prompt and turns[0].role != "system":
            return [make_turn("system", self.system_prompt), *turns]
        return turns
