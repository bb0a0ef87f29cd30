"""Finds the token at which a model must stop, and ends each answer with it."""

from typing import Any

from trainloop.data.text.template import Template, common_prefix
from trainloop.errors import UsageError


class TurnEnd:
    """Most templates close an answer with a token. In some, such as GLM's, the next role's token is its end."""

    def __init__(self, template: Template) -> None:
        self._tokenizer: Any = template.tokenizer
        after_last = template.after_last_answer()
        before_next = template.between_answer_and_question()
        self._closing = self._find_closing(after_last, before_next, template.after_question())

        # For a template without a closing token: what to put after an answer, and after a tool call.
        self._after_answer = self._through_first_token(before_next) or self._tokenizer.eos_token or ""
        self._after_call = self._through_first_token(template.between_call_and_result()) or self._after_answer
        if self._closing:
            self.tokens = [self._closing]
        else:
            self.tokens = list(dict.fromkeys(self._tokens_in(self._after_answer + self._after_call)))
        if not self.tokens:
            raise UsageError("Neither the chat template nor the tokenizer has a token to end a turn. Set an EOS token.")

    def finish(self, answer: str, is_call: bool) -> str:
        """`answer` is all that the template wrote after the generation prompt."""
        if not self._closing:
            return answer.rstrip() + (self._after_call if is_call else self._after_answer)
        before, found, _ = answer.rpartition(self._closing)
        return before + found if found else answer.rstrip()  # a tool call may end in a token of its own

    def _find_closing(self, after_last: str, before_next: str, after_question: str) -> str | None:
        # Only what follows every answer can end a turn. Phi-3, for one, adds its EOS after the last.
        always = self._tokens_in(common_prefix(after_last, before_next))
        if not always:
            return next(iter(self._tokens_in(after_last)), None)
        if self._tokenizer.eos_token in always:
            return self._tokenizer.eos_token
        # Cohere closes the response first, and then the turn. It may go on to open the next, as after a question.
        openers = self._tokens_in(after_question)[1:]
        return next((token for token in reversed(always) if token not in openers), always[0])

    def _through_first_token(self, text: str) -> str:
        tokens = self._tokens_in(text)
        return text[: text.index(tokens[0]) + len(tokens[0])] if tokens else ""

    def _tokens_in(self, text: str) -> list[str]:
        added = self._tokenizer.added_tokens_decoder
        ids = self._tokenizer.encode(text, add_special_tokens=False)
        return [added[i].content for i in ids if i in added and added[i].content.strip() and added[i].content in text]
