"""Splits a command line into named values, and writes --help."""

import argparse
import textwrap
from collections.abc import Collection, Mapping, Sequence
from dataclasses import MISSING, Field
from pathlib import Path
from types import NoneType
from typing import Any, Literal, NoReturn

from trainloop.config.files import announce_task, read_settings_file
from trainloop.config.groups import SHARED_GROUPS
from trainloop.config.schema import (
    TYPES,
    choices,
    declared_fields,
    item_type,
    overruled_by,
    read_value,
    takes,
    typed,
    with_defaults,
)
from trainloop.config.setting import flag, names_in
from trainloop.config.tasks import GROUPS, SETTINGS, spec_of
from trainloop.config.trl_names import ALIASES, BATCH_NAMES, SWITCHES, TRL_NAMES, with_our_names
from trainloop.errors import ONLY_TYPOS, UsageError, suggest

# What --help shows before a task is named.
COMMON_SETTINGS = (
    *("model_name", "task", "lora", "lora_r", "load_in_4bit"),
    *("train_path", "test_path", "test_size", "prompt_field", "completion_field", "system_prompt", "ctx_len"),
    *("batch_size_per_device", "global_batch_size", "num_epochs", "max_steps", "lr", "num_devices", "fsdp"),
    *("output_dir", "eval_steps", "metrics", "as_test", "resume", "overwrite"),
)
_CHANGE_DEFAULTS = ("lora", "tools", "on_policy", "private")  # --help also gives the defaults under each of these
_EXAMPLE = """example:
  trainloop finetune --model-name HuggingFaceTB/SmolLM2-135M-Instruct --lora \\
      --train-path chats.jsonl --test-size 0.05 --output-dir runs/chat"""
_MORE_HELP = """`--task grpo --help` adds that task's flags and defaults, as for any task.
--help-all lists every flag, and TRL's names. Flags accept - and _ alike."""
_HELP_FLAGS = ("-h", "--help", "--help-all")
_PLACEHOLDERS = {bool: "BOOL", float: "X", int: "N", str: "TEXT", dict: "JSON"}


class Parser(argparse.ArgumentParser):
    """Accepts - and _ alike in flags, takes an annotation as a flag's `type`, and raises UsageError for a mistake."""

    def __init__(self, prog: str, description: str, **options: Any) -> None:
        self.flags: dict[str, argparse.Action] = {}  # a positional argument is listed by its name
        self.types: dict[str, Any] = {}
        super().__init__(
            prog,
            description=textwrap.fill(description, 78),
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            **options,
        )

    def add_argument(self, *names: str, section: Any = None, **options: Any) -> argparse.Action:
        """`section` is an argument group to list it under."""
        kind = None if "choices" in options else options.pop("type", None)
        if options.get("default", argparse.SUPPRESS) != argparse.SUPPRESS:
            options["help"] = options.get("help", "") + " Default: %(default)s."
        action = section.add_argument(*names, **options) if section else super().add_argument(*names, **options)
        self.flags |= dict.fromkeys(names, action)
        if kind:
            self.types[action.dest] = list[kind] if action.nargs == "+" else kind  # type: ignore[valid-type]
        return action

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See --help.")

    def parse(self, argv: Sequence[str]) -> dict[str, Any]:
        words = [_with_dashes(word) for word in argv]
        if unknown := [name for name in _flags_in(words) if name not in self.flags]:
            raise UsageError("\n".join(map(self._describe_unknown, unknown)) + " See --help.")
        values = vars(self.parse_args(words))
        values |= {name: _read_words(values[name], kind) for name, kind in self.types.items() if name in values}
        values = self._translate(values)
        return values | typed({name: value for name, value in values.items() if name in self.types}, self.types)

    def _translate(self, values: dict[str, Any]) -> dict[str, Any]:
        return values

    def _describe_unknown(self, name: str) -> str:
        if positional := self.flags.get(name.removeprefix("--")):
            return f"Unknown flag {name}. Give {positional.metavar} without a flag."
        return f"Unknown flag {name}.{suggest(name, self.flags, ONLY_TYPOS)}"


class SettingsParser(Parser):
    """For the flags of a run, which may have TRL's names. Its result holds only those that were given."""

    def __init__(self, prog: str, description: str, only: Collection[str]) -> None:
        super().__init__(prog, description, argument_default=argparse.SUPPRESS)
        self.only = only
        self.is_for_training = "train_path" in only
        self.own_fields: dict[str, Field[Any]] = {}  # of a task that the user wrote
        self.add_argument("--help-all", action="help", help="Show every flag.")
        self.add_argument("--config", metavar="FILE", help="A YAML or JSON file with the same names; flags win.")

    def parse(self, argv: Sequence[str]) -> dict[str, Any]:
        """The settings become flags only now, since --task decides which there are, and what --help says."""
        given = _flags_in([_with_dashes(word) for word in argv])
        names = [name[2:].replace("-", "_") for name in given if name in _HELP_FLAGS or name not in self.flags]
        task = _task_in(argv)
        self.own_fields = declared_fields(task or "lm", names)
        if unused := [name for name in names if name in SETTINGS and name not in (*self.only, *self.own_fields)]:
            raise UsageError(f"{flag(unused[0])} only matters in training, so `{self.prog}` does not take it. Drop it.")

        shows_all = "--help-all" in given
        self._add_settings(task, shows_all or not self.is_for_training)
        self._add_trl_names(shows_all)
        positionals = [str(action.metavar) for action in self.flags.values() if not action.option_strings]
        self.usage = " ".join(["%(prog)s", *positionals, "[flags]"])
        self.epilog = _MORE_HELP if self.is_for_training else "What a run was trained with replaces these defaults."
        return super().parse(argv)

    def _translate(self, values: dict[str, Any]) -> dict[str, Any]:
        own = {name: values.pop(name) for name in self.own_fields if name in values}
        values |= {name: None for name in TRL_NAMES & values.keys() if values[name] == "None"}  # as Python spells it
        return own | with_our_names(values)

    def _add_settings(self, task: str | None, shows_all: bool) -> None:
        """Those of other tasks are accepted too, so that the error is about the task."""
        spec, defaults = spec_of(task or "lm"), _describe_defaults(task or "lm")
        groups = (*SHARED_GROUPS.values(), *spec.groups)
        shown = {*COMMON_SETTINGS, *with_defaults({"task": task or "lm"}), *(names_in(*spec.groups) if task else [])}
        shown &= set(names_in(*groups)) - set(spec.refuses)

        sections = {group: self.add_argument_group(group.__doc__) for group in SHARED_GROUPS.values()}
        task_section = self.add_argument_group(f"--task {task or 'lm'}")
        sections |= dict.fromkeys(spec.groups, task_section)
        sections |= {group: self.add_argument_group(group.__doc__) for group in GROUPS if group not in groups}
        for name, declared in self.own_fields.items():
            self._add_setting(name, declared.type, _help_of(declared, _describe_value(declared.default)), task_section)
        for group, section in sections.items():
            for name in [name for name in names_in(group) if name in self.only and SETTINGS[name].metadata["is_flag"]]:
                help = _help_of(SETTINGS[name], defaults.get(name)) if shows_all or name in shown else None
                self._add_setting(name, _flag_type(name), help, section, SETTINGS[name].metadata["short"])
        if not self.is_for_training:
            self.flags["--model-name"].help = "An adapter's base model, if it has moved."

    def _add_trl_names(self, is_shown: bool) -> None:
        section = self.add_argument_group("TRL's names")
        for alias, name in (ALIASES | BATCH_NAMES).items():
            if name in self.only:
                self._add_setting(alias, _flag_type(name), f"Sets {flag(name)}." if is_shown else None, section)
        for alias, (_, name, _) in SWITCHES.items():
            if name in self.only:
                self._add_setting(alias, bool | None, f"Sets {flag(name)}." if is_shown else None, section)
        if self.is_for_training:
            for name in TRL_NAMES:
                self._add_setting(name, bool | Any | None, None, section)

    def _add_setting(self, name: str, kind: Any, help: str | None, section: Any, short: str | None = None) -> None:
        """If `help` is None it is hidden. The flag of a command or of a user's task keeps a name that it has taken."""
        if flag(name) in self.flags:
            return
        options: dict[str, Any] = {"metavar": _placeholder(kind)}
        options["help"] = argparse.SUPPRESS if help is None else help.replace("%", "%%")
        if takes(kind, bool):
            options |= {"nargs": "?", "const": True}  # `--lora false` overrules a config file
        elif item_type(kind):
            options |= {"nargs": "+", "action": "extend" if name == "where" else "store"}
        self.add_argument(*filter(None, [flag(name), short]), section=section, **options)
        self.types[name] = kind


def settings_parser(
    prog: str = "trainloop finetune", description: str | None = None, only: Collection[str] = SETTINGS
) -> Parser:
    """`only` names the settings that the command uses."""
    parser = SettingsParser(prog, description or "", only)
    parser.description = parser.description or f"Fine-tune a language model.\n\n{_EXAMPLE}"
    return parser


def _with_dashes(word: str) -> str:
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def _flags_in(words: Sequence[str]) -> list[str]:
    return [word.partition("=")[0] for word in words if word.startswith("--") or word == "-h"]


def _task_in(argv: Sequence[str]) -> str | None:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--task", nargs="?")
    parser.add_argument("--config", nargs="?", type=Path)
    given, _ = parser.parse_known_args(argv)
    if given.task or not given.config:
        return given.task
    task = str(read_settings_file(given.config).get("task") or "lm")
    announce_task(given.config, task)
    return task


def _flag_type(name: str) -> Any:
    """Any setting may be null, which brings back its default."""
    return (float | Literal["auto"] if name == "lr" else TYPES[name]) | None


def _read_words(words: Any, kind: Any) -> Any:
    """Text stays text. Any other word means what it would in a config file."""
    if words in ("null", ["null"]) and takes(kind, NoneType):
        return None
    if isinstance(words, list):
        return [_read_words(word, item_type(kind)) for word in words]
    is_text = takes(kind, str) or any(isinstance(choice, str) for choice in choices(kind))
    return read_value(words) if isinstance(words, str) and not is_text else words


def _placeholder(kind: Any) -> str:
    kind = item_type(kind) or kind
    names = [placeholder for each, placeholder in _PLACEHOLDERS.items() if takes(kind, each)]
    return "|".join([*names[:1], *map(str, choices(kind))]) or "VALUE"


def _help_of(declared: Field[Any], default: str | None) -> str:
    """A default that the task gives replaces the one that the text describes."""
    help = declared.metadata.get("help", "")
    if declared.default is MISSING and declared.default_factory is MISSING:
        return f"{help} Required."
    return f"{help.partition(' Default: ')[0]} {default}" if default else help


def _describe_defaults(task: str) -> dict[str, str]:
    """A sentence for each setting that has a default under this task."""
    plain = _defaults({"task": task})
    sentences = {name: _describe_value(value) for name, value in (plain | {"task": "lm"}).items()}
    for switch in _CHANGE_DEFAULTS:
        for name, value in _defaults({"task": task, switch: True}).items():
            if name != switch and value != plain.get(name):
                sentences[name] = f"{sentences.get(name, '')} With {flag(switch)}: {value}."
    return sentences


def _defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    of_task = with_defaults(given)
    overruled = overruled_by(of_task)
    return {name: declared.default for name, declared in SETTINGS.items() if name not in overruled} | of_task


def _describe_value(default: Any) -> str:
    if default is None or default is False or default is MISSING:
        return ""
    return f"Default: {'true' if default is True else default}."
