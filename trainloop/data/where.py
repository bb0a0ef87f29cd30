"""--where: keeps the rows whose columns meet its conditions."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from trainloop.config.expressions import Condition, parse_condition
from trainloop.config.groups import DataSettings
from trainloop.data.rows import FEW_VALUES, Record, Row, column_name, peek
from trainloop.errors import BadRow, DropRow


def filtered_columns(settings: DataSettings, relation: str | None = None) -> set[str]:
    """Those that a condition names, or one with this relation."""
    conditions = map(parse_condition, settings.where or [])
    return {column_name(each.column) for each in conditions if relation in (None, each.relation)}


class RowFilter:
    """All conditions must hold. Of several with = on one column, any will do."""

    def __init__(self, conditions: Iterable[str] = ()) -> None:
        self.by_column: dict[str, list[Condition]] = defaultdict(list)
        for condition in map(parse_condition, conditions):
            self.by_column[column_name(condition.column)].append(condition)
        self.absent: set[str] = set()  # the columns that no row has
        self.left_out: dict[str, Counter[str]] = defaultdict(Counter)  # for each column, the rows by their values

    def start(self, records: Iterable[Record]) -> None:
        """Before each pass over a data set, it looks for the columns. Conditions on one that no row has are skipped."""
        self.left_out.clear()
        self.absent = set(self.by_column)
        if not self.absent:
            return
        for _, row, empty_columns in records:
            if isinstance(row, dict):
                self.absent = {name for name in self.absent - {*row, *empty_columns} if peek(row, name) is None}
            if not self.absent:
                return

    def apply(self, record: Record) -> Record | None:
        """None for a row that is left out."""
        if not self.by_column or isinstance(record.row, BadRow):
            return record
        try:
            return record if all(self._keeps(record.row, column) for column in self.by_column) else None
        except BadRow as fault:
            return record._replace(row=fault)

    def _keeps(self, row: Row, column: str) -> bool:
        cell = peek(row, column)
        if column in self.absent or isinstance(cell, DropRow):
            return True
        if isinstance(cell, BadRow):
            raise cell
        choices = [condition.holds_for(cell) for condition in self.by_column[column] if condition.relation == "="]
        limits = [condition.holds_for(cell) for condition in self.by_column[column] if condition.relation != "="]
        if all(limits) and (not choices or any(choices)):
            return True
        values = self.left_out[column]
        shown = "missing" if cell is None else f"{cell!r:.40}"
        if shown not in values and len(values) >= FEW_VALUES:
            shown = "others"
        values[shown] += 1
        return False

    def dropped(self) -> dict[str, int]:
        """The count of rows so far, by reason."""
        return {
            f"--where does not keep its {column} ({', '.join(values)})": values.total()
            for column, values in self.left_out.items()
        }
