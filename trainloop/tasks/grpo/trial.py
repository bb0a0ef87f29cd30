"""What `trainloop check` shows of a GRPO run: its rewards on some answers, or a whole episode."""

import logging
from typing import Any

from trainloop.data.dataset import Data
from trainloop.data.example import Example
from trainloop.data.text.conversation import make_turn
from trainloop.models.device_setup import DeviceSetup
from trainloop.parallel.devices import choose_device, fastest_precision
from trainloop.parallel.environment import Position
from trainloop.tasks.episodes import collect_environment_rewards
from trainloop.tasks.grpo.rewards import Group, Progress, Rewards, group_of
from trainloop.tasks.grpo.rows import call_turn_for
from trainloop.tasks.sampler import Sampler

logger = logging.getLogger(__name__)

ROWS_TRIED = 3


def trial_rewards(rewards: Rewards, tokenizer: Any, data: Data, total_steps: int) -> str:
    lines = []
    for row in data.train.fetch(range(min(ROWS_TRIED, len(data.train)))):
        texts = [text for text in (row.extra.get("reference"), "I do not know.", "") if text is not None]
        ids = [tokenizer.encode(text, add_special_tokens=False) for text in texts]
        group, shown = Group(row.source, row.extra, texts, ids), texts
        if row.extra.get("wanted"):
            turns = [call_turn_for(row.extra, make_turn("assistant", text), stopped=True) for text in texts]
            turns[0].generated = turns[0].wanted
            group.call_turns, shown = turns, [turn.generated.describe() for turn in turns]
        (values,) = rewards([group], Progress(0, total_steps))
        lines.append(f"-- {row.source}")
        for index, text in enumerate(shown):
            scores = ", ".join(f"{name} {of_answers[index]}" for name, of_answers in values.items())
            lines.append(f"{text[-60:]!r}: {scores}")
    if rewards.sources():
        lines.append("A reward model or a local judge gives None here, because no weights are loaded.")
    return "\n".join(lines)


def trial_episode(sampler: Sampler, rewards: Rewards, data: Data, total_steps: int) -> str:
    """It loads the weights, and plays the first row twice."""
    model, device = sampler.model, choose_device(Position())
    setup = DeviceSetup(device, fastest_precision(device) if device.type == "cuda" else "no")
    num_weights = sum(weight.numel() for weight in model.skeleton.parameters())
    if num_weights * setup.compute_dtype.itemsize > setup.memory / 2:
        return "None is played, since the model would take over half of this device's memory."
    model.is_chat = model.uses_tools = True
    model.load(setup, data=None)
    model.to(device).eval()
    assert model.decode_loop is not None
    (row,), plays = data.train.fetch([0]), []
    for _ in range(2):
        (episodes,) = sampler.start([row], count=1, step=1)
        with setup.autocast():
            sampler.play([episodes], model.decode_loop, sampler.choose)
        collect_environment_rewards(episodes, sampler.toolbox)
        (values,) = rewards([group_of(row, episodes, model)], Progress(0, total_steps))
        sampler.toolbox.release()
        plays.append((episodes[0].tokens, values))
    if plays[0] != plays[1]:
        logger.warning(
            "A repeat of the episode differs, so a resumed run will not repeat an unbroken one. Have reset take a "
            "`seed` and use it, and keep the time and other randomness out of the tools' results and the rewards."
        )

    tokens, values = plays[0]
    text = "".join(f"[[{piece}]]" if is_scored else piece for piece, is_scored in model.show(Example([tokens], 1)))
    scores = ", ".join(f"{name} {value}" for name, (value,) in values.items())
    return f"-- {row.source}\n{text}\nRewards: {scores}"
