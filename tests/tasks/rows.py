"""Rows for each built-in task, of unequal sizes, from the tiny tokenizer's words."""

import random

from tests import tiny
from tests.tiny import WORDS


def text(generator, most=9, least=1):
    return " ".join(generator.choices(WORDS, k=generator.randint(least, most)))


def said(role, content):
    return [{"role": role, "content": content}]


def translations(count, seed=0):
    generator = random.Random(seed)
    rows = [
        {"task": "generate", "src_segm": text(generator), "src_lang": "blue", "tgt_segm": None} for _ in range(count)
    ]
    for index, row in enumerate(rows):
        if index % 3:
            row |= {"task": "translate", "src_lang": ["one", "two"][index % 2]}
            row |= {"tgt_segm": text(generator, 15), "tgt_lang": "red"}
    return rows


def groups(count, seed=0):
    """Every third is flat."""
    generator, rows = random.Random(seed), []
    for index in range(count):
        size = 2 + index % 4
        rewards = [generator.random() if index % 3 else 0.1 for _ in range(size)]
        completions = [said("assistant", text(generator, 12)) for _ in range(size)]
        rows.append({"prompt": said("user", text(generator, 25, 12)), "completions": completions, "rewards": rewards})
    return rows


def pairs(count, seed=0, chat=True):
    generator = random.Random(seed)
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return [
        {name: said(role, text(generator, 20)) if chat else " " + text(generator, 20) for name, role in roles.items()}
        for _ in range(count)
    ]


def verdicts(count, seed=0):
    """A third are bad."""
    rows = enumerate(pairs(count, seed))
    return [{"prompt": row["prompt"], "completion": row["chosen"], "label": index % 3 > 0} for index, row in rows]


def searches(count, seed=0):
    """With none, one or two hard negatives."""
    generator = random.Random(seed)
    rows = [{name: f"{text(generator)} {name[0]}{index}" for name in ("query", "positive")} for index in range(count)]
    return [
        row | {"negatives": [f"{text(generator)} {n} {index}" for n in range(index % 3)]}
        for index, row in enumerate(rows)
    ]


def edges(count, seed=0):
    """Among few nodes, so that keys repeat, and queries come back as keys; no edge occurs twice."""
    generator = random.Random(seed)
    nodes = [f"{text(generator)} {index}" for index in range(max(6, count // 2))]
    chosen = generator.sample([(a, b) for a in nodes for b in nodes if a < b], count)
    return [dict(zip(("q_text", "k_text"), generator.sample(edge, 2), strict=True)) for edge in chosen]


def contexts(count, seed=0):
    generator = random.Random(seed)
    return [
        {"context": text(generator, 30)}
        | {name: [text(generator, 6) for _ in range(1 + index % 3)] for name in ("prompts", "responses")}
        for index in range(count)
    ]


def prompts(count, seed=0):
    generator = random.Random(seed)
    return [{"prompt": said("user", text(generator, 25)), "level": index % 3} for index in range(count)]


def labelled(count, seed=0):
    generator = random.Random(seed)
    return [{"text": text(generator, 25), "label": ["red", "blue", "green"][index % 3]} for index in range(count)]


def letters(completions, level, **_):
    """A reward. Every third group is flat."""
    return [len(completion[0]["content"]) % 5 * factor for completion, factor in zip(completions, level, strict=True)]


SMALL_HYPERNETWORK = {"latent_size": 16, "n_latent_queries": 3, "num_blocks": 1, "head_size": 4}
SMALL_HYPERNETWORK |= {"attention_heads": 4, "key_value_heads": 2, "lora_config": {"r": 2}}
TASKS = {
    "translation": (translations, {"max_new_tokens": 5, "num_beams": 2, "num_epochs": 1}),
    "grouped-preference": (groups, {"num_samples": 0}),
    "dpo": (pairs, {}),
    "kto": (verdicts, {}),
    "embedding": (searches, {}),
    "grpo": (prompts, {"reward": [f"{__file__}:letters"], "num_generations": 3, "max_completion_length": 10}),
    "distill": (tiny.rows, {}),
    "reward": (pairs, {}),
    "classification": (labelled, {"num_epochs": 1, "batch_size_per_device": 16}),
    "link-prediction": (edges, {"pool_size": 4}),
    "context-to-lora": (contexts, SMALL_HYPERNETWORK),
}


def _saved_once(folder, *family, **shape):
    return str(folder) if folder.exists() else tiny.save(folder, *family, **shape)


def set_up(runs, task, **settings):
    """Makes `runs` train this task, on 11 rows, and evaluate it on 9."""
    rows, own = TASKS[task]
    files = {"train_path": runs.file("train.jsonl", rows(11)), "test_path": runs.file("test.jsonl", rows(9, seed=1))}
    if task == "distill":
        own = {"teacher": _saved_once(runs.baselines / "teacher", "qwen3", hidden_size=48, vocab_size=tiny.VOCAB + 8)}
    if settings.get("model_name") in tiny.ENCODERS:
        settings["model_name"] = _saved_once(runs.baselines / settings["model_name"], settings["model_name"])
    if task == "grpo" and "model_name" not in settings:  # a fifth of its tokens end an answer, so that lengths differ
        own = own | {"model_name": _saved_once(runs.baselines / "terse", eos_token_id=list(range(4, 68)))}
    runs.common |= {"task": task} | files | own | settings
    return runs
