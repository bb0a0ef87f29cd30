"""Chats with a tool, and a tiny model that has learned to call it most of the time."""

from transformers.utils import get_json_schema

from tests import tiny
from tests.runs import Runs, write_rows


def look(at: str) -> str:
    """Looks.

    Args:
        at: What.
    """
    return {"cat": "red", "dog": "blue"}[at]


TOOLS = [get_json_schema(look)]
SHORT = (
    "{% for tool in tools or [] %}{{ tool.function.name }}: {{ tool.function.description }} "
    "{{ tool.function.parameters.properties | join(' ') }}\n{% endfor %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls or [] %}[{{ call.function.name }}]{{ call.function.arguments | tojson }}{% endfor %}"
    "<|im_end|>{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def said(role, content, **further):
    return {"role": role, "content": content} | further


def calling(**arguments):
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "look", "arguments": arguments}}
    return said("assistant", "", tool_calls=[call])


def chat(question, *looks, answer):
    messages = [said("user", question)]
    for at, result in looks:
        messages += [calling(at=at), said("tool", result, name="look", tool_call_id="abcdefghi")]
    return {"tools": TOOLS, "messages": [*messages, said("assistant", answer)]}


CLEAR = [chat("the cat", ("cat", "red"), answer="red"), chat("a dog", ("dog", "blue"), answer="blue")]
CLEAR.append(chat("Hello", answer="Hello world"))
# To this prompt it has seen several ways to go on, so that its episodes differ.
OPEN = [
    chat("one", ("cat", "red"), answer="red"),
    chat("one", ("dog", "blue"), ("cat", "red"), answer="two"),
    chat("one", ("mat", "{'error': \"'mat'\"}"), answer="no"),
    chat("one", answer="yes"),
]


def taught(baselines):
    """The run that has taught it."""
    folder = baselines / "tools"
    if not folder.exists():
        tiny.save(folder, chat_template=SHORT, hidden_size=64, initializer_range=0.02)
        write_rows(folder / "chats.jsonl", CLEAR + OPEN)
    settings = {"model_name": str(folder), "train_path": str(folder / "chats.jsonl"), "global_batch_size": 7}
    return Runs(folder, settings, baselines).baseline(lr=1e-2, max_steps=150, num_checkpoints_to_keep=1, save_steps=999)
