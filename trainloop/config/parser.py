"""The command-line parser. Its mistakes become sentences about flags, in place of the library's own reports."""

import argparse
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import MISSING, Field, fields
from difflib import SequenceMatcher
from functools import cache
from itertools import takewhile
from pathlib import Path
from types import UnionType
from typing import Any, Literal, NoReturn, Union, get_args, get_origin

import jsonargparse

from trainloop.config.own_settings import declared_fields
from trainloop.config.setting import flag
from trainloop.config.settings_file import announce_task, read_settings_file
from trainloop.config.tasks import GROUPS, SETTINGS
from trainloop.config.trl_advice import explain
from trainloop.config.trl_names import ALIASES, BATCH_NAMES, SWITCHES, TRL_NAMES, with_our_names
from trainloop.errors import UsageError, suggest

_KIND_NAMES = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: 'a JSON object, as in {"a": 1}',
}
# Where TRL's values are of another kind than ours.
_WIDER_TYPES: dict[str, Any] = {
    "lr": float | Literal["auto"],
    "learning_rate": float | Literal["auto"],
    "num_train_epochs": float,
    "lr_scheduler_type": str,
    "max_length": int | Literal["None"] | None,
    "warmup_steps": float,
    "scale_rewards": bool | Literal["group", "none"],
}


class Parser(jsonargparse.ArgumentParser):
    """Accepts - and _ alike in flags, and raises UsageError for a mistake."""

    def __init__(self, prog: str, description: str) -> None:
        self.typed_flags: dict[str, dict[str, Any]] = {}
        super().__init__(prog=prog, description=description, allow_abbrev=False, conflict_handler="resolve")

    def error(self, message: str, ex: Exception | None = None) -> NoReturn:
        raise UsageError(f"{message}. See --help.")

    def parse(self, argv: Sequence[str]) -> dict[str, Any]:
        """The values that `argv` sets, without defaults."""
        words, faults = [], []
        for word in argv:
            if word.startswith("--"):
                typed, equals, value = word.partition("=")
                name = typed.replace("_", "-")
                if name not in self._option_string_actions:
                    faults.append(f"Unknown flag {typed}.{suggest_spelling(name, self._option_string_actions)}")
                word = name + equals + value
            words.append(word)
        if faults:
            raise UsageError("\n".join(faults) + " See --help.")
        try:
            return vars(self.parse_args(words, defaults=False))
        except UsageError:
            self._refuse_wrong_kinds(words)
            raise

    def add_argument(self, *names: Any, **options: Any) -> Any:
        action = super().add_argument(*names, **options)
        if "type" in options and "choices" not in options:
            parser = getattr(self, "parser", self)  # the library gives this method to its groups too
            parser.typed_flags |= dict.fromkeys(names, options)
        return action

    def _refuse_wrong_kinds(self, words: list[str]) -> None:
        """The library's report is about Python's types. Trying each flag alone shows which one it means."""
        words = [part for word in words for part in (word.split("=", 1) if word.startswith("--") else [word])]
        for index, word in enumerate(words):
            if options := self.typed_flags.get(word):
                values = list(takewhile(lambda value: not value.startswith("--"), words[index + 1 :]))
                for value in values if options.get("nargs") == "+" else values[:1]:
                    trial = Parser("trainloop", "")
                    trial.add_argument("--value", type=options["type"])
                    try:
                        trial.parse_args([f"--value={value}"])
                    except UsageError:
                        raise UsageError(wrong_kind(word.lstrip("-"), options["type"], value)) from None


class SettingsParser(Parser):
    """For the flags of a run, which may have TRL's names."""

    unused: Collection[str] = ()  # the settings that this command does not take

    def parse(self, argv: Sequence[str]) -> dict[str, Any]:
        names = {word.partition("=")[0][2:].replace("-", "_") for word in argv if word.startswith("--")}
        declared = declared_fields(_task_in(argv), names - self._own_flags())
        for name, field in declared.items():
            self.add_argument(flag(name), **_argument_options(field, field.type))
        if unused := sorted(names.intersection(self.unused) - self._all_flags()):
            raise UsageError(f"{flag(unused[0])} only matters in training, so `{self.prog}` does not take it. Drop it.")
        if not self.unused:  # the rest of TRL's names are for training
            for name in (names & TRL_NAMES) - self._all_flags():  # only those in use, as there are two hundred
                self.add_argument(flag(name), type=Any, nargs="?", const=True)
        values = super().parse(argv)
        if conditions := _conditions_in(argv):
            values["where"] = conditions
        own = {name: values.pop(name) for name in declared if name in values}
        return own | with_our_names({name: _from_pythons_words(name, value) for name, value in values.items()})

    def _all_flags(self) -> set[str]:
        return {action.dest for action in self._actions}

    def _own_flags(self) -> set[str]:
        """Those that the command has added."""
        return self._all_flags() - SETTINGS.keys() - TRL_NAMES - {"help"}


def _task_in(argv: Sequence[str]) -> str:
    """Ahead of all else, since a task of the user's may bring flags."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--task", nargs="?")
    parser.add_argument("--config", nargs="?", type=Path)
    given, _ = parser.parse_known_args(argv)
    if given.task or not given.config:
        return given.task or "lm"
    task = str(read_settings_file(given.config).get("task") or "lm")
    announce_task(given.config, task)
    return task


def _conditions_in(argv: Sequence[str]) -> list[str] | None:
    """A second --where adds to the first, where any other flag would replace it."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--where", nargs="+", action="extend")
    conditions = parser.parse_known_args(argv)[0].where
    if conditions is None or len(conditions) == 1:  # a single value is left to the main parser, which reads null
        return None
    return conditions


def _from_pythons_words(name: str, value: Any) -> Any:
    return None if name in TRL_NAMES and value == "None" else value


def suggest_spelling(name: str, known: Iterable[str]) -> str:
    """Only for a slip of the fingers. Another program's name for something else may look much like one of ours."""
    bare = name.lstrip("-")
    return suggest(name, [other for other in known if SequenceMatcher(None, bare, other.lstrip("-")).ratio() > 0.85])


def wrong_kind(name: str, kind: Any, value: Any) -> str:
    return f"{flag(name)} is {str(value)[:80]!r}. Give {_describe_kind(kind)}."


def _describe_kind(kind: Any) -> str:
    if isinstance(kind, UnionType) and {int, float} <= set(get_args(kind)):
        return _KIND_NAMES[float]
    if get_origin(kind) in (UnionType, Union):
        return " or ".join(_describe_kind(option) for option in get_args(kind) if option is not type(None))
    if get_origin(kind) is Literal:
        choices = get_args(kind)
        return f"one of {', '.join(choices)}" if len(choices) > 1 else choices[0]
    if get_origin(kind) is list:
        return f"{_describe_kind(get_args(kind)[0])} for each of its values"
    return _KIND_NAMES.get(get_origin(kind) or kind, str(kind))


def settings_parser(
    prog: str = "trainloop finetune", description: str = "Fine-tune a language model.", only: Collection[str] = SETTINGS
) -> Parser:
    """`only` names the settings that the command uses."""
    parser = SettingsParser(prog, f"{description} Flags accept - and _ alike.")
    parser.unused = SETTINGS.keys() - set(only)
    parser.usage = "%(prog)s [flags]"
    parser.add_argument("--config", metavar="FILE", help="A YAML or JSON file with the same names; flags win.")
    for group in GROUPS:
        used = [declared for declared in fields(group) if declared.name in only]
        if not used:
            continue
        section = parser.add_argument_group(group.__doc__)
        for declared in used:
            names = [flag(declared.name)]
            if declared.metadata["short"]:
                names.append(declared.metadata["short"])
            section.add_argument(*names, **_argument_options(declared, _WIDER_TYPES.get(declared.name, declared.type)))
    section = parser.add_argument_group("TRL's names")
    for alias, name in (ALIASES | BATCH_NAMES).items():
        if name not in only:
            continue
        kind = _WIDER_TYPES.get(alias, SETTINGS[name].type)
        options = _argument_options(SETTINGS[name], kind)
        options["help"] = f"Sets {flag(name)}."
        options.pop("default", None)
        section.add_argument(flag(alias), **options)
    for alias, effects in SWITCHES.items():
        if all(name in only for settings in effects.values() for name in settings):
            section.add_argument(flag(alias), type=bool | None, nargs="?", const=True, help="As in TRL.")
    return parser


def _argument_options(declared: Field[Any], kind: Any) -> dict[str, Any]:
    options: dict[str, Any] = {"type": kind, "help": declared.metadata.get("help", "").replace("%", "%%")}
    if declared.default is MISSING and declared.default_factory is MISSING:
        options["help"] += " Required."
    elif declared.default is not MISSING:
        options["default"] = declared.default

    if bool in (kind, *get_args(kind)):
        options |= {"nargs": "?", "const": True}  # `--lora false` overrides a config file
    elif item_type := _list_item_type(kind):
        options |= {"type": item_type, "nargs": "+"}
    elif get_origin(kind) is Literal:
        options |= {"type": str, "choices": get_args(kind)}
    elif declared.default is None:
        options["type"] = kind | None
    return options


def _list_item_type(annotation: Any) -> Any:
    """str for `list[str]` and for `list[str] | None`; None if it is no list."""
    for kind in (annotation, *get_args(annotation)):
        if get_origin(kind) is list:
            return get_args(kind)[0]
    return None


@cache
def _type_checker(declared: tuple[Field[Any], ...]) -> Parser:
    parser = Parser("trainloop", "")
    for field in declared:
        parser.add_argument(flag(field.name), **_argument_options(field, field.type))
    return parser


def typed(settings: dict[str, Any], declared: Mapping[str, Field[Any]] = SETTINGS) -> dict[str, Any]:
    """The values in their declared types. One error lists every unknown name and every value of the wrong kind."""
    checker = _type_checker(tuple(declared.values()))
    values = {name: _as_parser_takes_it(declared[name], value) for name, value in settings.items() if name in declared}
    faults = [
        explain(name, value) or f"Unknown setting {name}.{suggest_spelling(name, declared)}"
        for name, value in settings.items()
        if name not in declared
    ]
    checked = _checked(checker, values)
    if checked is None:
        wrong = [name for name, value in values.items() if _checked(checker, {name: value}) is None]
        faults += [wrong_kind(name, declared[name].type, settings[name]) for name in wrong]
    if faults or checked is None:
        raise UsageError("\n".join(faults))
    return checked


def _as_parser_takes_it(field: Field[Any], value: Any) -> Any:
    if field.name == "mx" and value is False:  # YAML reads a bare `no` as false
        return "no"
    if value is not None and _list_item_type(field.type) and not isinstance(value, list):
        return [value]
    return value


def _checked(checker: Parser, values: dict[str, Any]) -> dict[str, Any] | None:
    filled = {name: value for name, value in values.items() if value is not None}
    try:
        parsed = vars(checker.parse_object(filled, defaults=False))
    except Exception:  # it has many ways to refuse
        return None
    return {name: parsed.get(name) for name in values}
