"""Draws docs/speed.svg from the table in docs/performance.md: `python -m benchmarks.chart`."""

import html
import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
ROW = re.compile(r"^\| (`[^|:]*)[^|]* \|[^|]*\| ([\d.]+) \(([\d.]+)-([\d.]+)\) \|", re.MULTILINE)
LEFT, PER_UNIT, ROW_HEIGHT = 150, 90, 32


def bar(index, workload, *figures):
    label = html.escape(workload.replace("`", ""))
    median, low, high = (LEFT + PER_UNIT * float(figure) for figure in figures)
    y = 44 + ROW_HEIGHT * index
    return (
        f'<text x="{LEFT - 8}" y="{y + 4}" text-anchor="end">{label}</text>'
        f'<path d="M{LEFT} {y}H{median:.0f}" stroke="#93c5fd" stroke-width="20"/>'
        f'<path d="M{low:.0f} {y}H{high:.0f}" stroke="#1e293b"/>'
        f'<text x="{high + 8:.0f}" y="{y + 4}">{figures[0]}x</text>'
    )


if __name__ == "__main__":
    rows = ROW.findall((DOCS / "performance.md").read_text())
    height = 44 + ROW_HEIGHT * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="660" height="{height}" style="font: 13px sans-serif">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="8" y="18">Speed against TRL\'s best (dashed): median and range</text>',
        *(bar(index, *row) for index, row in enumerate(rows)),
        f'<path d="M{LEFT + PER_UNIT} 28V{height - 12}" stroke="#64748b" stroke-dasharray="3"/></svg>',
    ]
    (DOCS / "speed.svg").write_text("\n".join(parts) + "\n")
