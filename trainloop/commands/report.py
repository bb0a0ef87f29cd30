"""`trainloop report`."""

from collections.abc import Sequence
from pathlib import Path

from trainloop.config.flags import Parser
from trainloop.errors import UsageError


def main(argv: Sequence[str]) -> int:
    parser = Parser("trainloop report", "Rebuild a run's report.html, or compare several runs on one page.")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="Output folders.")
    parser.add_argument("--output", help="The file to write. Default: RUN/report.html, or comparison.html for several.")
    given = parser.parse(argv)
    from trainloop.monitor.report import render_report

    folders = [Path(run).expanduser() for run in given["runs"]]
    target = Path(given.get("output") or (folders[0] / "report.html" if len(folders) == 1 else "comparison.html"))
    page = render_report(folders)
    try:
        target.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise UsageError(f"Cannot write {target}: {error.strerror}. Choose another --output.") from None
    print(target)
    return 0
