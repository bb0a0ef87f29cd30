"""A tool, and rows for docs/tools.md. `python examples/calculator.py FOLDER` writes the rows."""

import json
import random
import sys
from pathlib import Path

from transformers.utils import get_json_schema


def add(a: int, b: int) -> int:
    """Adds.

    Args:
        a: A number.
        b: A number.
    """
    return a + b


def sums(count, seed):
    generator = random.Random(seed)
    pairs = [(generator.randint(10_000, 99_999), generator.randint(10_000, 99_999)) for _ in range(count)]
    return [{"prompt": f"What is {a} + {b}?", "answer": a + b, "a": a, "b": b} for a, b in pairs]


def chat(row, uses_the_tool=True):
    """Without the tool the assistant guesses, and is wrong."""
    call = {"type": "function", "function": {"name": "add", "arguments": {"a": row["a"], "b": row["b"]}}}
    messages = [{"role": "user", "content": row["prompt"]}]
    if uses_the_tool:
        messages.append({"role": "assistant", "content": "", "tool_calls": [call]})
        messages.append({"role": "tool", "name": "add", "content": str(row["answer"])})
    answer = row["answer"] if uses_the_tool else round(row["answer"], -3)
    messages.append({"role": "assistant", "content": f"It is {answer}."})
    return {"tools": [get_json_schema(add)], "messages": messages}


def main(folder):
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        "chats": map(chat, sums(120, seed=0)),
        "sums": ({"prompt": row["prompt"], "answer": row["answer"]} for row in sums(120, seed=1)),
    }
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
