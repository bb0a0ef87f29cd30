"""Holds a call's arguments to its tool's JSON schema, in the loose dialects that data sets write."""

from collections.abc import Iterator
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry
from referencing.exceptions import Unresolvable

from trainloop.errors import BadRow

SECONDS_PER_PATTERN = 1.0
_JSON_TYPES = ("string", "integer", "number", "boolean", "array", "object", "null")
_PYTHON_TYPES = {"str": "string", "int": "integer", "float": "number", "bool": "boolean"}
_PYTHON_TYPES |= {"list": "array", "tuple": "array", "dict": "object"}


def fault_in_arguments(arguments: dict[str, Any], schema: Any) -> str | None:
    """None if they fit, or if the schema is none that could say."""
    if not isinstance(schema, dict):
        return None
    if "properties" not in schema and all(isinstance(value, dict) and "type" in value for value in schema.values()):
        schema = {"properties": schema}  # only the parameters, by name
    try:
        validator = _Validator(_tidy(schema), registry=Registry())  # jsonschema's own registry would fetch a $ref
        fault = next(validator.iter_errors(arguments), None)
    except Unresolvable as error:
        raise BadRow(
            f"a tool's schema refers to {error.ref:.200}, which it does not hold, and nothing is fetched. "
            "Put that definition into the schema."
        ) from None
    except TimeoutError:
        raise BadRow("a pattern in a tool's schema takes too long to match. Simplify it.") from None
    except Exception:  # a malformed schema fails in any way, and says nothing against the call
        return None
    if fault is None:
        return None
    place = ".".join(map(str, fault.absolute_path))
    return f"in {place}, {fault.message:.200}" if place else f"{fault.message:.200}"


def _tidy(schema: Any) -> Any:
    """Without the nulls that a column store fills in, and without a $schema, which would choose another validator."""
    if isinstance(schema, list):
        return list(map(_tidy, schema))
    if not isinstance(schema, dict):
        return schema
    return {key: _tidy(value) for key, value in schema.items() if value is not None and key != "$schema"}


def _type(validator: Any, names: Any, value: Any, schema: dict[str, Any]) -> Iterator[ValidationError]:
    """A name that is not known, such as `any`, allows everything."""
    if value is None and schema.get("nullable"):
        return
    listed = [str(name).lower() for name in (names if isinstance(names, list) else [names])]
    listed = [_PYTHON_TYPES.get(name, name) for name in listed]
    if all(name in _JSON_TYPES for name in listed):
        yield from Draft202012Validator.VALIDATORS["type"](validator, listed, value, schema)


def _required(validator: Any, names: Any, value: Any, schema: dict[str, Any]) -> Iterator[ValidationError]:
    """Some write `"required": true` beside a parameter instead."""
    if isinstance(names, list):
        yield from Draft202012Validator.VALIDATORS["required"](validator, names, value, schema)


def _properties(validator: Any, properties: Any, value: Any, schema: dict[str, Any]) -> Iterator[ValidationError]:
    """A null for an optional parameter leaves it out."""
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    if isinstance(value, dict):
        value = {name: item for name, item in value.items() if item is not None or name in required}
    yield from Draft202012Validator.VALIDATORS["properties"](validator, properties, value, schema)


def _pattern(validator: Any, pattern: Any, value: Any, schema: dict[str, Any]) -> Iterator[ValidationError]:
    """With a time limit, which `re` does not have."""
    if isinstance(value, str) and not regex.search(pattern, value, timeout=SECONDS_PER_PATTERN):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


_Validator = validators.extend(
    Draft202012Validator, {"type": _type, "required": _required, "properties": _properties, "pattern": _pattern}
)
