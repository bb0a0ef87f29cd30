"""A model's history: the stages of training that it has been through, and the inputs that those have trained on.

The stages are public, in the record and the manifest. The hashes of the inputs and the paths of local files stay on
this machine: in the run's folder or, for a merged model, in a subfolder that no upload takes along.
"""

import hashlib
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from safetensors import safe_open

from trainloop.checkpoint.exports import write_record
from trainloop.checkpoint.format import Damaged, read_manifest
from trainloop.config.config import Config
from trainloop.config.files import START_PATHS, TRAINING_INPUTS, read_json_object
from trainloop.config.migrations import upgraded_inputs
from trainloop.config.stored import run_settings, start_paths_in
from trainloop.data.dataset import Data
from trainloop.data.seen import NO_HASHES, training_inputs
from trainloop.errors import reading
from trainloop.exports.card import describe_rows, public_name
from trainloop.models.integrity import EXPORT_RECORD, RESTORE, export_holding, file_checksum, is_checkpoint, read_record
from trainloop.models.lora.saved import WEIGHTS, model_folder

NEVER_UPLOADED = Path(".cache/huggingface/trainloop")  # huggingface_hub passes over all that is in its parent
_STARTS = ("start_from", "init_adapter", "init_hypernetwork", "model_name")  # the first that is given counts


@dataclass(frozen=True)
class Stage:
    task: str | None = None  # None for an adapter that trainloop did not train
    started_from: str | None = None
    start_checksum: str | None = None
    training_data: list[dict[str, Any]] = field(default_factory=list)
    rows_are_known: bool = False  # whether the history has the hashes of their inputs
    group_by: str | None = None  # if so, it has those of this column too


@dataclass(frozen=True)
class History:
    stages: list[Stage] = field(default_factory=list)  # the oldest first
    inputs: np.ndarray = field(default_factory=lambda: NO_HASHES)
    checksum: str | None = None  # of the weights that they have led to

    def with_rows(self, data: Data, keeps_hashes: bool) -> Self:
        """Those that the last stage trains on."""
        described = list(map(describe_rows, data.train.parts))
        last = replace(self.stages[-1], training_data=described, rows_are_known=keeps_hashes)
        inputs = training_inputs(data.train.parts, self.inputs) if keeps_hashes else self.inputs
        return replace(self, stages=[*self.stages[:-1], last], inputs=inputs)

    def to_json(self) -> dict[str, Any]:
        """Its entry in a record or a manifest."""
        return {"stages": list(map(asdict, self.stages))}

    def files(self) -> dict[str, bytes]:
        return {TRAINING_INPUTS: self.inputs.astype("<u8").tobytes()} if len(self.inputs) else {}

    def describe_unknown_rows(self, name: str, group_by: str | None) -> list[str]:
        sentences = []
        if whose := self._stages_of(name, [not stage.rows_are_known for stage in self.stages]):
            sentences.append(f"The training rows of {whose} are unknown, so some of the scored rows may be among them.")
        lacks_groups = [stage.rows_are_known and stage.group_by != group_by for stage in self.stages]
        if group_by and (whose := self._stages_of(name, lacks_groups)):
            sentences.append(f"The values of {group_by} in {whose} are unknown, as it had no --group-by on that.")
        return sentences

    def _stages_of(self, name: str, is_meant: list[bool]) -> str | None:
        numbers = [str(number) for number, meant in enumerate(is_meant, 1) if meant]
        if not numbers:
            return None
        return name if all(is_meant) else f"stage {' and '.join(numbers)} of {name}"


@dataclass(frozen=True)
class Provenance:
    """What a folder needs beside a model's weights, so that later stages know of the earlier ones."""

    record: dict[str, Any]
    history: History
    start_paths: dict[str, Any]

    def write(self, draft: Path) -> None:
        write_record(draft, self.record | self.history.to_json())
        self.write_local_files(draft)

    def write_local_files(self, draft: Path) -> None:
        """After the record, which must not list them."""
        (draft / NEVER_UPLOADED).mkdir(parents=True)
        files = self.history.files() | {".gitignore": b"*\n", START_PATHS: json.dumps(self.start_paths).encode()}
        for name, content in files.items():
            (draft / NEVER_UPLOADED / name).write_bytes(content)


def start_paths_of_object(config: Config) -> dict[str, Any]:
    """Of a run that got model=, for which its config.yaml only says <model>."""
    return start_paths_in(config.repeatable_settings() | {"model_name": config.objects.model.name_or_path})


def start_of(settings: Mapping[str, Any]) -> str | None:
    return next((str(settings[name]) for name in _STARTS if settings.get(name)), None)


def history_of_new_run(config: Config) -> History:
    """Its own stage comes last, as yet without rows."""
    settings = config.settings()
    if config.objects.model is not None:
        settings["model_name"] = config.objects.model.name_or_path
    before = _history_of_start(settings)
    own = Stage(
        Path(config.model.task).name, _name_of(start_of(settings) or ""), before.checksum, group_by=config.data.group_by
    )
    return History([*before.stages, own], before.inputs)


def _history_of_start(settings: Mapping[str, Any], visited: Collection[Path] = ()) -> History:
    start, base = start_of(settings), settings.get("model_name")
    of_base = history_of(base, settings.get("revision"), visited) if base else History()
    if start is None or start == base:
        return of_base
    of_start = history_of(start, visited=visited)
    stages = of_start.stages if of_start.checksum else [Stage()]  # it is on the hub, or gone
    if not stages or stages[0].task is None:  # it does not say what its base had been through
        stages = [*of_base.stages, *stages]
    return History(stages, np.union1d(of_base.inputs, of_start.inputs), of_start.checksum)


def history_of(name: str, revision: str | None = None, visited: Collection[Path] = ()) -> History:
    """Of a run's folder, an export, a checkpoint or any model. `visited` are the runs that have led here."""
    folder = _find(name, revision)
    record, checksums = _record_of(folder) if folder else ({}, None)
    if folder and not record and (folder / WEIGHTS).is_file():  # an adapter from elsewhere
        return History([Stage()] if _is_trained(folder / WEIGHTS) else [], checksum=file_checksum(folder / WEIGHTS))
    if not (folder and record):
        return History()

    checksum = hashlib.sha256(json.dumps(checksums, sort_keys=True).encode()).hexdigest()[:16]
    local = local_folder(folder)
    inputs = _read_inputs(local)
    if "stages" in record:
        with reading(folder, RESTORE):
            stages = [Stage(**entry) for entry in record["stages"]]
        if not len(inputs):
            stages = [replace(stage, rows_are_known=False) for stage in stages]
        return History(stages, inputs, checksum)

    # An earlier version kept only a run's own inputs, but its config.yaml leads to the others.
    start_paths = start_paths_of(local)
    before = History() if local in visited else _history_of_start(start_paths, [*visited, local])
    own = Stage(
        task=record["settings"].get("task", "lm"),
        started_from=_name_of(start_of(start_paths) or record.get("base_model", "")),
        training_data=record.get("training_data", []),
        rows_are_known=len(inputs) > 0,
    )
    return History([*before.stages, own], np.union1d(before.inputs, upgraded_inputs(inputs)), checksum)


def _is_trained(adapter: Path) -> bool:
    """One factor of a new adapter is zero, and the first update changes that."""
    with reading(adapter, RESTORE), safe_open(adapter, "pt") as file:
        factors = [name for name in file.keys() if "lora_B" in name or "lora_embedding_A" in name]  # noqa: SIM118
        return not factors or any(file.get_tensor(name).any() for name in factors)


def _name_of(start: str) -> str:
    """It is public, so it is no path. A run's export and its checkpoints go by the run's name."""
    folder = Path(start).expanduser()
    if start and folder.exists():
        run = local_folder(export_holding(folder))
        if folder.resolve().is_relative_to(run):
            return f"{run.name}/{folder.name}" if is_checkpoint(folder) else run.name
    return public_name(start)


def _find(name: str, revision: str | None) -> Path | None:
    """Of a model on the hub, only the record is fetched."""
    if Path(name).expanduser().exists():
        return export_holding(model_folder(name))
    with suppress(OSError, ValueError, EntryNotFoundError):  # it has none, or loading explains the failure
        return Path(hf_hub_download(name, EXPORT_RECORD, revision=revision)).parent
    return None


def _record_of(folder: Path) -> tuple[dict[str, Any], Any]:
    """With the checksums of the weights."""
    if not is_checkpoint(folder):
        record = read_record(folder)
        return record, record.get("checksums")
    try:
        manifest = read_manifest(folder)
    except Damaged:  # loading says so
        return {}, None
    record = (manifest.get("origin") or {}).get("record", {})
    return record | manifest | {"settings": manifest["identity"]}, manifest["files"]


def local_folder(model: Path) -> Path:
    """Where the hashes of an export or a checkpoint are, if anywhere: in its run's folder while it lies there."""
    model = model.resolve()
    run = model.parent.parent if is_checkpoint(model) else model.parent
    lies_in_its_run = (is_checkpoint(model) or model.name == "model") and (run / "metrics.jsonl").is_file()
    return run if lies_in_its_run else model / NEVER_UPLOADED


def start_paths_of(local: Path) -> dict[str, Any]:
    """The settings that name the models which a run began with."""
    return start_paths_in(
        read_json_object(local / START_PATHS) if (local / START_PATHS).is_file() else run_settings(local)
    )


def _read_inputs(local: Path) -> np.ndarray:
    if not (local / TRAINING_INPUTS).is_file():
        return NO_HASHES
    with reading(local / TRAINING_INPUTS, "Restore it, or delete it to score all rows."):
        return np.frombuffer((local / TRAINING_INPUTS).read_bytes(), dtype="<u8")
