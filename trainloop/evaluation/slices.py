"""--slice-by: the test rows that share each value of a column."""

from trainloop.config.conditions import value_as_text
from trainloop.data.dataset import Examples
from trainloop.data.rows import column_name, peek
from trainloop.errors import UsageError
from trainloop.evaluation.comparison import Slices

MOST_SLICES = 100


def find_slices(tests: dict[str, Examples], column: str | None, max_rows: int | None) -> dict[str, Slices]:
    """By test set. One that lacks the column has none."""
    if column is None:
        return {name: {} for name in tests}
    slices = {name: _slices_of(examples, column, max_rows) for name, examples in tests.items()}
    if not any(slices.values()):
        raise UsageError(f"--slice-by names {column!r}, which no test row has. Correct the name.")
    return slices


def _slices_of(examples: Examples, column: str, max_rows: int | None) -> Slices:
    (part,) = examples.parts
    slices: Slices = {}
    without_value = set()
    for number, _, row in part.read_again(max_rows):
        if value := value_as_text(peek(row, column_name(column))):
            slices.setdefault(f"{column}={value}", set()).add(number)
        else:
            without_value.add(number)
        if len(slices) > MOST_SLICES:
            raise UsageError(f"{part.name} has over {MOST_SLICES} values of {column!r}. Slice by a column with fewer.")
    slices = dict(sorted(slices.items()))
    return slices | {f"no {column}": without_value} if slices and without_value else slices
