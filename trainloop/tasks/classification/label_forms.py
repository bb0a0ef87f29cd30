"""Forms of labels that no row can settle alone. [0, 1] may be a one-hot vector, and 250.0 a code or the number 250."""

import re
from collections import defaultdict
from collections.abc import Callable

from trainloop.data.dataset import Part
from trainloop.data.rows import Row
from trainloop.errors import UsageError
from trainloop.tasks.classification.labels import SEPARATOR, Label, as_list, is_vector

_DECIMAL = re.compile(r"-?\d+\.\d+")


def _labels(part: Part) -> list[Label]:
    return [extra["label"] for extra in part.extras()]


def read_vectors(part: Part, names: list[str] | None, is_one_class: bool = False) -> list[str] | None:
    """Turns a 0 or 1 for each class into the classes that have a 1. Returns all classes, if the rows have that form.

    Without `names`, a class is called by its position. `is_one_class` says that the model gives one label to a row.
    """
    labels = _labels(part)
    vectors = [label for label in labels if isinstance(label, list) and is_vector(label)]
    # Among lists of other lengths, [0, 1] names two classes. A list that repeats a number never names classes.
    repeats = next((vector for vector in vectors if len(set(vector)) < len(vector)), None)
    if not repeats and len(vectors) < len(labels):
        return None
    width = len(repeats or vectors[0])
    if not repeats and names and len(names) != width:
        return None
    if names == ["0", "1"] and not is_one_class and all(vector == names for vector in vectors):
        return None

    names = names or [str(position) for position in range(width)]
    chosen = []
    for row, label in enumerate(labels):
        if not (isinstance(label, list) and is_vector(label) and len(label) == len(names)):
            raise UsageError(
                f"{part.fetch(row).source}: the labels are lists with a 0 or 1 for each of {len(names)} classes, and "
                f"this row has {', '.join(as_list(label))[:80] or 'none'}. Give it {len(names)}, or name the classes."
            )
        chosen.append(sorted(name for name, flag in zip(names, label, strict=True) if flag == "1"))
    is_one_hot = all(len(classes) == 1 for classes in chosen)
    for row, classes in enumerate(chosen):
        part.correct_extra(row, label=classes[0] if is_one_hot else classes)
    return names


def split_lists(part: Part, names: list[str] | None) -> None:
    """Reads "delay, damage" as two labels, unless it is among the `names`."""
    known = set(names or [])
    for row, label in enumerate(_labels(part)):
        if isinstance(label, str) and label not in known and SEPARATOR.search(label):
            part.correct_extra(row, label=sorted(set(SEPARATOR.split(label.strip())) - {""}))


def keep_codes_apart(part: Part, names: list[str] | None, read_as_written: Callable[[Row], Label]) -> None:
    """1.0 is usually how pandas writes 1. Among labels such as 3.1, though, 250.0 and 250 are different codes."""
    classes = names or {name for label in _labels(part) for name in as_list(label)}
    if not any(map(_DECIMAL.fullmatch, classes)):
        return
    written = {number: read_as_written(row) for number, _, row in part.read_again()}
    codes = set(names or _told_apart_by_zero({name for label in written.values() for name in as_list(label)}))

    def settle(name: str) -> str:
        return name if name in codes else name.removesuffix(".0")

    for row, number in enumerate(part.column("row").tolist()):
        label = written[number]
        if any(name in codes and _DECIMAL.fullmatch(name) and name.endswith(".0") for name in as_list(label)):
            part.correct_extra(row, label=sorted(map(settle, label)) if isinstance(label, list) else settle(str(label)))


def _told_apart_by_zero(names: set[str]) -> set[str]:
    alike = defaultdict(set)
    for name in names:
        alike[re.sub(r"\.0+$", "", name)].add(name)
    return {name for group in alike.values() if len(group) > 1 for name in group}
