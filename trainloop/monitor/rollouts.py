"""OUT/rollouts/, which has a file of episodes for each update, and the sample of them that a report shows."""

import gzip
import json
import re
import zlib
from contextlib import suppress
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from trainloop.data.text.conversation import Call, Message, Text, Turn
from trainloop.monitor.events import to_json

Rollout = dict[str, Any]  # one episode; docs/tasks/grpo.md lists its fields

FIELDS = ["step", "row", "group", "reward", "rewards", "advantage", "ended", "tokens", "messages", "first_answer"]
FIELDS += ["rendered_prompt", "reset"]
SHOWN_CHARACTERS = 1200
STEPS_SHOWN, EPISODES_SHOWN = 20, 200


def file_of(folder: Path, step: int) -> Path:
    return folder / f"step-{step:06d}.jsonl.gz"


def files_by_step(folder: Path) -> dict[int, Path]:
    """In order. A file of any other name is the user's."""
    found = (re.fullmatch(r"step-(\d{6,})\.jsonl\.gz", file.name) for file in folder.glob("step-*"))
    return {step: file_of(folder, step) for step in sorted(int(name[1]) for name in found if name)}


def compressed(rollouts: list[Rollout]) -> bytes:
    """Without a date, so that equal episodes give equal files."""
    return gzip.compress("".join(to_json(rollout) + "\n" for rollout in rollouts).encode(), compresslevel=6, mtime=0)


def as_shown(rollout: Rollout) -> dict[str, Any]:
    """With its prompt and its answers as short texts, and the columns of `log_extra`."""
    prompt, answers = rollout["messages"][: rollout["first_answer"]], rollout["messages"][rollout["first_answer"] :]
    generated = "\n".join(map(_describe, answers))
    if len(generated) > SHOWN_CHARACTERS:  # a reward mostly reads the end
        generated = f"{generated[: SHOWN_CHARACTERS // 2]} … {generated[-SHOWN_CHARACTERS // 2 :]}"
    return {name: rollout[name] for name in ("step", "reward", "rewards", "advantage", "ended")} | {
        "source": rollout["row"],
        "prompt": "\n".join(f"{message['role']}: {_describe(message)}" for message in prompt)[-SHOWN_CHARACTERS:],
        "generated": generated,
        "logged": {name: str(value)[:SHOWN_CHARACTERS] for name, value in rollout.items() if name not in FIELDS},
    }


def _describe(message: Message) -> str:
    calls = tuple(Call(**call["function"]) for call in message.get("tool_calls", []))
    return Turn(message["role"], (Text(message["content"]),), calls).describe()


def best_and_worst(rollouts: list[Rollout]) -> list[dict[str, Any]]:
    rewarded = (rollout for rollout in rollouts if rollout["reward"] is not None)
    ranked = sorted(rewarded, key=itemgetter("reward"), reverse=True)
    return list(map(as_shown, ranked if len(ranked) <= 4 else ranked[:2] + ranked[-2:]))


def sample_of_run(folder: Path) -> list[dict[str, Any]]:
    """From updates that are spread evenly over it."""
    files, shown = spread(list(files_by_step(folder).values()), STEPS_SHOWN), []
    for file in files:
        with suppress(OSError, EOFError, zlib.error, ValueError, LookupError, TypeError):  # the page does without it
            rollouts = list(map(json.loads, gzip.decompress(file.read_bytes()).splitlines()))
            shown += [as_shown(rollouts[index]) for index in _to_show(rollouts, EPISODES_SHOWN // len(files))]
    return shown


def _to_show(rollouts: list[Rollout], count: int) -> list[int]:
    """The highest and the lowest of each reward, since gaming shows there, and then others up to `count`."""
    chosen: set[int] = set()
    values = [{"": rollout["reward"]} | rollout["rewards"] for rollout in rollouts]
    for name in values[0]:
        scored = [(each[name], index) for index, each in enumerate(values) if each[name] is not None]
        if scored:
            chosen |= {min(scored)[1], max(scored)[1]}
    others = [index for index in range(len(rollouts)) if index not in chosen]
    return sorted([*chosen, *spread(others, max(0, count - len(chosen)))])


def spread(items: list[Any], count: int) -> list[Any]:
    """From the first to the last."""
    return [items[round(place)] for place in np.linspace(0, len(items) - 1, min(count, len(items)))]
