"""Renders one turn as the model meets it at inference: exactly the generation prompt, and then the answer."""

import re
from dataclasses import dataclass

from trainloop.data.text.messages import REASONING_KEYS, Conversation, Message
from trainloop.data.text.template import PROBE, Template, common_prefix
from trainloop.errors import BadRow

_OPEN_BLOCK = re.compile(r"([<\[])([\w:]*think\w*[>\]])(\s*)\Z", re.IGNORECASE)
_CLOSED_BLOCK = re.compile(r"</think>\s*\Z")


@dataclass
class RenderedTurn:
    prompt: str
    answer: str


def split_reasoning(message: Message, template: Template) -> tuple[str, str]:
    """The reasoning, from its field or from a <think> block at the start, and the rest of the content."""
    content = message["content"]
    if message.get("reasoning_content"):
        return message["reasoning_content"], content
    reasoning, found, rest = content.partition("</think>")
    is_block = reasoning.lstrip().startswith("<think>") or "think>" in template.source  # its prompt may have opened it
    if not (found and is_block):
        return "", content
    return reasoning.strip().removeprefix("<think>").strip(), rest.lstrip("\n")


def with_reasoning_where_it_is_read(message: Message, template: Template) -> Message:
    if message["role"] != "assistant" or "</think>" not in message["content"]:
        return message
    if not template.needs_reasoning_in_a_field:
        return message
    reasoning, content = split_reasoning(message, template)
    return message | {"content": content} | dict.fromkeys(REASONING_KEYS, reasoning)


def render_turn(template: Template, conversation: Conversation, turn: int) -> RenderedTurn:
    context, message, tools = conversation.messages[:turn], conversation.messages[turn], conversation.tools

    def finished(context: list[Message], message: Message) -> str:
        return template.render([*context, message], tools=tools)

    prompt = template.render(context, prompt=True, tools=tools)
    answer = _continuation(prompt, finished(context, message))
    if answer is None:
        # Finishing the turn changes what comes before it, as when Mistral drops the system prompt.
        # A mark at the end of the context shows where the turn's own text begins.
        marked = [*context[:-1], context[-1] | {"content": context[-1]["content"] + PROBE}]
        _, found, header = template.render(marked, prompt=True, tools=tools).partition(PROBE)
        if found:
            answer = _continuation(header, finished(marked, message).partition(PROBE)[2])

    reasoning, content = split_reasoning(message, template)
    opened = _OPEN_BLOCK.search(prompt[-100:])
    closing_tag = f"{opened[1]}/{opened[2]}" if opened else ""
    if _CLOSED_BLOCK.search(prompt[-100:]) and "</think>" in message["content"]:
        answer = None  # the prompt has switched thinking off, and a second block must not follow
    if answer is not None and (not opened or (closing_tag in answer and reasoning.strip() in answer)):
        return RenderedTurn(prompt, answer)

    # The generation prompt is not how the template writes a finished turn. So take the answer alone.
    bare = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    lead, found, _ = finished(context, {"role": "assistant", "content": PROBE}).rpartition(PROBE)
    if not found:
        raise BadRow(f"the chat template leaves out message {turn + 1}. Give another template with --chat-template.")
    whole = finished(context, bare | {"content": content})
    answer = whole[len(common_prefix(lead, whole)) :]
    if not opened:
        return RenderedTurn(prompt, answer)

    # The prompt has opened a reasoning block, so the answer must fill and close it.
    before_tag, after_tag = ("\n", "\n\n") if "\n" in opened[3] else ("", "")
    if lead.rstrip().endswith(closing_tag):
        after_tag = lead[len(lead.rstrip()) :]
    return RenderedTurn(prompt, reasoning.strip() + before_tag + closing_tag + after_tag + answer.lstrip("\n"))


def _continuation(start: str, whole: str) -> str | None:
    return whole[len(start) :] if whole.startswith(start) else None
