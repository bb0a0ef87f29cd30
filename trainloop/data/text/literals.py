"""Reads a value in a tool call, which templates write as JSON, as Python, or as a mix of the two. Nothing is run."""

import ast
import json
import warnings
from contextlib import suppress
from typing import Any

_WORDS = {"true": True, "false": False, "null": None}


def read_literal(text: str, quote: str = "") -> Any:
    """Raises ValueError. A `quote` of several characters is a token that stands around a string, as in Gemma 4."""
    if len(quote) > 1:
        text = "".join(repr(part) if index % 2 else part for index, part in enumerate(text.split(quote)))
    with suppress(ValueError, RecursionError):
        return json.loads(text, strict=False)
    try:
        with warnings.catch_warnings(action="ignore"):  # of a stray backslash
            tree = _AsPython().visit(ast.parse(text.strip(), mode="eval"))
        return json.loads(json.dumps(ast.literal_eval(tree)))
    except (SyntaxError, TypeError, RecursionError, MemoryError) as error:
        raise ValueError(str(error)) from None


class _AsPython(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_WORDS[node.id]) if node.id in _WORDS else node

    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        node.keys = [ast.Constant(key.id) if isinstance(key, ast.Name) else key for key in node.keys]
        return self.generic_visit(node)
