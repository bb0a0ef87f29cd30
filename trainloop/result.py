"""What `trainloop.train` returns. It imports torch only when it is asked for a model."""

import sys
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainloop.commands.generate import check_options, make_parser, open_prompter
from trainloop.config.config import Config
from trainloop.errors import BadRow, UsageError, suggest

if TYPE_CHECKING:
    import pandas as pd

    from trainloop.commands.prompter import Prompter
    from trainloop.data.rows import Row
    from trainloop.exports.exported import Export
    from trainloop.training.in_place import LastRun

# Of `trainloop generate`. The first ones can change without loading the model again.
_OF_ONE_ANSWER = ("max_new_tokens", "temperature", "num_beams", "seed")
_OF_THE_PROMPTS = ("system", "format", "chat_template_kwargs", "src_lang", "tgt_lang", "load_in_4bit")


class Result(dict[str, Any]):
    """The content of summary.json, with the run's model and history. As a path, it is the output folder."""

    def __init__(self, summary: dict[str, Any], given: Config) -> None:
        super().__init__(summary)
        self.given = given
        self.output_dir = Path(given.run.output_dir).expanduser().absolute()
        self._summary = self._read_summary()
        self._model: Any = None
        self._origin: LastRun | None = None
        self._prompter: tuple[dict[str, Any], Prompter] | None = None

    @property
    def model(self) -> Any:
        """The export as a plain transformers or peft model, on the GPU if there is one."""
        from trainloop.models.lora.injected import unwrapped

        last_run = getattr(unwrapped(self._model), "trainloop_run", self._origin)  # it has none during a run
        if self._model is None or last_run is not self._origin:  # or it was trained on
            self._model = self._load_model()
            self._origin = unwrapped(self._model).trainloop_run
        return self._model

    @cached_property
    def tokenizer(self) -> Any:
        return self._open_export().tokenizer()

    @cached_property
    def history(self) -> "pd.DataFrame":
        """One row for each event of metrics.jsonl."""
        import pandas as pd

        from trainloop.monitor.events import read_events

        return pd.DataFrame(read_events(self._folder() / "metrics.jsonl"))

    def generate(self, prompt: str | list[dict[str, Any]] | dict[str, Any], **options: Any) -> str:
        """The answer to a text, a list of messages or a row, prompted as in training.

        `options` are flags of `trainloop generate`, such as `max_new_tokens`, `temperature` and `system`.
        """
        import torch

        prompter = self._prompter_for(options)
        if "seed" in options:  # or each call samples on
            torch.manual_seed(options["seed"])
        if isinstance(prompt, str):
            found = prompter.answer_one(prompter.fill_template(prompt), [])
        else:
            found = prompter.answer_row(_read(prompt if isinstance(prompt, dict) else {"messages": prompt}))
        if not found["stopped"]:
            print("trainloop: the answer was cut off; max_new_tokens= allows a longer one.", file=sys.stderr)
        return found["answer"]

    def __fspath__(self) -> str:
        """As it was given, unless the working directory has changed."""
        given = Path(self.given.run.output_dir).expanduser()
        return str(given if given.absolute() == self._folder_with_export() else self.output_dir)

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process, or a file, gets the summary alone."""
        return dict, (dict(self),)

    def _repr_html_(self) -> str | None:
        from trainloop.monitor.report import render_curves

        return render_curves(self.output_dir) if self._is_current() else None

    def _load_model(self) -> Any:
        import torch

        from trainloop.models.device_setup import DeviceSetup
        from trainloop.parallel.devices import choose_device
        from trainloop.parallel.environment import Position, find_position
        from trainloop.training.in_place import load_for_next_stage

        export, device = self._open_export(), choose_device(find_position() or Position())
        in_bf16 = device.type != "cpu" and export.source.config.dtype == torch.bfloat16  # as stored, so nothing rounds
        return load_for_next_stage(export, DeviceSetup(device, "bf16" if in_bf16 else "no"), self.output_dir)

    def _prompter_for(self, changes: dict[str, Any]) -> "Prompter":
        known = (*_OF_ONE_ANSWER, *_OF_THE_PROMPTS)
        if unknown := changes.keys() - known:
            name = min(unknown)
            raise UsageError(f"generate takes no {name}.{suggest(name, known)} It takes: {', '.join(known)}.")
        options = make_parser().parse(["MODEL"]) | changes
        check_options(options)
        of_the_prompts = {name: options[name] for name in _OF_THE_PROMPTS}
        if self._prompter is None or self._prompter[0] != of_the_prompts:
            options |= {
                "model": str(self._folder_with_export()),
                "trust_remote_code": self.given.model.trust_remote_code,
            }
            self._prompter = of_the_prompts, open_prompter(options, any_base=False)
        _, prompter = self._prompter
        prompter.options |= {name: options[name] for name in _OF_ONE_ANSWER}
        return prompter

    def _open_export(self) -> "Export":
        from trainloop.exports.exported import Export

        export = Export(str(self._folder_with_export()), None, self.given.model.trust_remote_code, any_base=False)
        if (export.folder / "hypernetwork.json").exists():
            raise UsageError("This run has trained a hypernetwork. Make an adapter from it with `trainloop adapt`.")
        return export

    def _folder_with_export(self) -> Path:
        if self["status"] == "interrupted":  # any export in there is from before a resume
            raise UsageError(
                f"This run was interrupted at step {self['steps']}, and has no export. Finish it with resume=True, "
                f"or use a folder in {self.output_dir / 'checkpoints'}."
            )
        return self._folder()

    def _folder(self) -> Path:
        if not self._is_current():
            raise UsageError(f"{self.output_dir} no longer holds this run. Give each run an output_dir of its own.")
        return self.output_dir

    def _is_current(self) -> bool:
        return self._summary is not None and self._read_summary() == self._summary

    def _read_summary(self) -> bytes | None:
        file = self.output_dir / "summary.json"
        return file.read_bytes() if file.is_file() else None


def _read(row: dict[str, Any]) -> "Row":
    """As a row of `train_data` would be."""
    from trainloop.data.io.readers import InMemoryReader
    from trainloop.data.rows import WatchedRow

    ((_, record),) = InMemoryReader("prompt", [row], known_columns=())
    if isinstance(record.row, BadRow):
        raise record.row
    return WatchedRow(record.row)
