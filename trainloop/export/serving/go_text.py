"""Small pieces of a Go template."""

import json

MARK = "trainloop_{}_mark"


def quoted(text: str) -> str:
    """As a Go string, in which nothing can end the action or the Modelfile's quotes."""
    escaped = json.dumps(text, ensure_ascii=False)[1:-1].replace('\\"', "\\x22")
    return f'"{escaped}"' if text else "``"


def printing(text: str) -> str:
    return f"{{{{ {quoted(text)} }}}}" if text else ""


def either(condition: str, then: str, otherwise: str) -> str:
    return then if then == otherwise else f"{{{{ if {condition} }}}}{then}{{{{ else }}}}{otherwise}{{{{ end }}}}"
