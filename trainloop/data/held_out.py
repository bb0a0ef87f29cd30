"""To be deleted once its importers name `splits`."""

from trainloop.data.splits import as_held_out, held_out_lines, holds_out_whole_rows

__all__ = ["as_held_out", "held_out_lines", "holds_out_whole_rows"]
