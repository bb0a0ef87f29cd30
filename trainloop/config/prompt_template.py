"""The syntax of --prompt-template."""

from functools import cache
from string import Formatter

from trainloop.errors import UsageError


@cache
def parse_prompt_template(template: str) -> list[tuple[str, str | None]]:
    """Pieces of text, each with the column that follows it. A name is only ever looked up, never evaluated."""
    advice = "Write each column as {name}, and a brace that is meant as text twice."
    try:
        parsed = list(Formatter().parse(template))
    except ValueError as error:
        raise UsageError(f"--prompt-template is malformed: {error}. {advice}") from None
    if any(column == "" or spec or conversion for _, column, spec, conversion in parsed):
        raise UsageError(f"--prompt-template has braces around something that is no column's name. {advice}")
    if not any(column for _, column, _, _ in parsed):
        raise UsageError(f"--prompt-template names no column, so every prompt would be the same. {advice}")
    # A shell passes \n on as two characters.
    return [(text.replace("\\n", "\n"), column) for text, column, _, _ in parsed]
