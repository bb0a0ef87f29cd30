"""Makes up rows for each built-in task, from templates: `python examples/make_task_rows.py FOLDER`."""

import itertools
import json
import random
import sys
from pathlib import Path

COLOURS = "red blue green yellow black white pink brown gray orange purple gold silver tan lime navy".split()  # noqa: SIM905
ANIMALS = (  # noqa: SIM905
    "otter fox horse goat mouse rabbit tiger lion bear wolf deer sheep camel zebra panda koala frog snake eagle owl "
    "duck goose swan crow shark whale seal crab ant bee moth spider cat dog cow pig hen rat bat elk "
    "mole toad newt lizard turtle parrot pigeon salmon trout squid snail worm beetle monkey donkey llama "
    "badger beaver falcon heron hare lemur lynx moose oyster pony raven sloth stork walrus weasel yak"
).split()
THINGS = "hat car door kite mug sofa boat lamp scarf fence".split()  # noqa: SIM905
FRENCH = {"le chat": "the cat", "le chien": "the dog", "mon frère": "my brother", "la fille": "the girl"}
DOINGS = {"dort": "sleeps", "mange": "eats", "chante": "sings", "attend": "waits"}
PLACES = {"ici": "here", "dehors": "outside", "à la maison": "at home", "dans le jardin": "in the garden"}


def said(role, content):
    return [{"role": role, "content": content}]


def translations(generator):
    rows = []
    for words in itertools.product(FRENCH.items(), DOINGS.items(), PLACES.items()):
        source, target = (" ".join(side).capitalize() + "." for side in zip(*words, strict=True))
        rows.append(
            {"task": "translate", "src_segm": source, "src_lang": "French", "tgt_segm": target, "tgt_lang": "English"}
        )
        rows.append({"task": "generate", "src_segm": target, "src_lang": "English"})
    return generator.sample(rows, len(rows))


def groups(generator, count=200):
    """Half of the colours, chosen at random, are the good answers. No thing is asked about twice."""
    colours, rows = generator.sample(COLOURS, len(COLOURS)), []
    for animal, thing in generator.sample(list(itertools.product(ANIMALS, THINGS)), count):
        answers = generator.sample(generator.sample(colours[:8], 2) + generator.sample(colours[8:], 2), 4)
        row = {"prompt": said("user", f"Pick a colour for the {animal}'s {thing}.")}
        row["completions"] = [said("assistant", answer) for answer in answers]
        rows.append(row | {"rewards": [int(answer in colours[:8]) for answer in answers]})
    return rows


def pairs(generator):
    return [
        {"prompt": row["prompt"]}
        | {name: row["completions"][row["rewards"].index(reward)] for name, reward in [("chosen", 1), ("rejected", 0)]}
        for row in groups(generator)
    ]


def verdicts(generator, count=200):
    """One answer of each group, with a thumb up or down."""
    return [
        {"prompt": row["prompt"], "completion": row["completions"][0], "label": bool(row["rewards"][0])}
        for row in groups(generator, count)
    ]


def searches(generator):
    """Each animal has its own thing. The passage to find has that, in the colour that is asked for."""
    rows = []
    for (animal, thing), colour in itertools.product(zip(ANIMALS, THINGS, strict=False), COLOURS):
        other = generator.choice([each for each in THINGS if each != thing])
        passages = {"positive": f"For sale: a {colour} {thing}.", "negative": f"For sale: a {colour} {other}."}
        rows.append({"query": f"A present for my {animal}, in {colour}"} | passages)
    return generator.sample(rows, len(rows))


def edges(generator):
    """Each animal is linked to one thing, in any colours."""
    ends = itertools.product(zip(ANIMALS, THINGS, strict=False), COLOURS, COLOURS)
    return [
        {"q_text": f"A {first} {animal}", "k_text": f"A {second} {thing}"}
        for (animal, thing), first, second in generator.sample(list(ends), 320)
    ]


def fact(animal, colour):
    row = {"context": f"The {animal} is {colour}.", "prompts": [f"What colour is the {animal}?"]}
    return row | {"responses": [f" {colour}"]}


def facts(generator, count=400, animals=ANIMALS):
    return [fact(generator.choice(animals), generator.choice(COLOURS)) for _ in range(count)]


def sums(generator):
    """Each sum of two numbers below 20, once."""
    terms = generator.sample(list(itertools.product(range(20), repeat=2)), 400)
    return [{"prompt": f"What is {first} + {second}?", "answer": first + second} for first, second in terms]


def labels(generator):
    """Each is about an animal, a thing or a colour."""
    kinds = {"animal": ANIMALS, "thing": THINGS, "colour": COLOURS}
    frames = ["Tell me about {}.", "I was thinking of {} today.", "What do you know of {}?", "My favourite is {}."]
    rows = [{"text": frame.format(word), "label": kind} for kind in kinds for word in kinds[kind] for frame in frames]
    return generator.sample(rows, len(rows))


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    for make in (translations, groups, pairs, verdicts, searches, edges, facts, sums, labels):
        lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in make(random.Random(0))]
        (folder / f"{make.__name__}.jsonl").write_text("".join(lines), encoding="utf-8")
    nodes = [f"A {colour} {noun}" for colour in COLOURS for noun in ANIMALS[: len(THINGS)] + THINGS]
    (folder / "nodes.tsv").write_text("".join(f"{number}\t{text}\n" for number, text in enumerate(nodes)))
