"""A user's model object across runs.

A run takes it without an adapter: one that it has becomes the run's `init_adapter`. Given again for the same output
folder, it is first put back as that run found it. For another folder, it is the start of a next stage.
"""

import copy
import hashlib
import logging
import tempfile
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from torch import nn

from trainloop.config.config import Config
from trainloop.data.cache import cache_root
from trainloop.errors import UsageError
from trainloop.exports.card import export_record
from trainloop.exports.exported import Export
from trainloop.exports.history import History, Provenance, start_paths_of_object
from trainloop.exports.merging import merge_and_unload
from trainloop.models.device_setup import DeviceSetup
from trainloop.models.given import check_given_model, open_source
from trainloop.models.integrity import file_checksum, read_record
from trainloop.models.language_model import LanguageModel
from trainloop.models.loading import transformer_blocks
from trainloop.models.lora.injected import InjectedAdapter, unwrapped
from trainloop.models.model import Model, TrainedModel
from trainloop.models.origin import check_follows_its_config, is_as_named, rename, save_as_base
from trainloop.models.saving import save_tokenizer, with_stop_tokens
from trainloop.models.snapshot import Snapshot

logger = logging.getLogger(__name__)

_LORA_SETTINGS = ("lora_config", "lora_r", "lora_alpha", "lora_dropout", "lora_target_modules")


@dataclass(kw_only=True)
class LastRun:
    """The one that a model object comes from. It is kept on that object, as `trainloop_run`."""

    folder: Path
    earlier_folders: tuple[Path, ...] = ()  # of the stages before it
    start: Snapshot | None = None  # the object as that run found it, less any adapter
    start_adapter: str | None = None
    start_provenance: Provenance | None = None
    can_be_repeated: bool = False  # whether those are all of its start
    lora_settings: dict[str, Any] | None = None
    # As the run has left it:
    adapter_config: Any = None
    tokenizer: Any = None
    provenance: Provenance | None = None
    is_sharded: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the object does not come from a run."""
        return type(None), ()


class ModelObject:
    """A context around a run. Unless that `begins`, the object is as it was afterwards."""

    def __init__(self, config: Config, folder: str | Path, can_rewind: bool = True) -> None:
        """`folder` is the run's. To rewind full tuning, a copy of the weights stays in host memory."""
        self.config = config  # inside the context, it has the model as a run can take it
        self.can_rewind = can_rewind
        self._wrapper = config.objects.model
        self.model = unwrapped(self._wrapper)
        self.folder = Path(folder).expanduser().resolve()
        self._run = LastRun(folder=self.folder)
        self._as_given: Snapshot | None = None
        self._trained: Model | None = None

    def __enter__(self) -> Self:
        if self.model is not None:
            check_given_model(self.model)
            try:
                self._prepare()
            except BaseException:
                self._put_back()
                raise
        return self

    def __exit__(self, *error: Any) -> None:
        if self._trained is None:
            self._put_back()
            return
        model, run = self.model, self._run
        if isinstance(self._trained, LanguageModel):
            model.generation_config = with_stop_tokens(model.generation_config, self._trained.stop_tokens())
        if not self.config.model.lora and (self.folder / "model" / "config.json").is_file():
            rename(model, str(self.folder / "model"))
        if run.start and not run.is_sharded:
            if not self.config.model.lora:  # `unfreeze` is meant for one run
                run.start.restore_flags()
            run.start.forget_unchanged()
        model.trainloop_run = run

    def name_base(self) -> None:
        """Afterwards the object's name loads the weights that the run starts from."""
        if self.model is None:
            return
        source = open_source(self.config, auto_class=None)
        will_be_replaced = Path(source.name).resolve().is_relative_to(self.folder / "model")
        if will_be_replaced or not is_as_named(self.model, source.revision):
            check_follows_its_config(self.model)
            provenance = self._run.start_provenance or _provenance_in(Path(source.name))
            folder = _saved_in_cache("base", partial(save_as_base, self.model, source), provenance, self.config)
            rename(self.model, str(folder))
            logger.warning("No other folder has the weights and the config of model=, so they are kept in %s.", folder)

    def begins(self, trained: TrainedModel, history: History, is_sharded: bool) -> None:
        """From here on the object belongs to this run, however that ends."""
        if self.model is None or not isinstance(trained, Model):
            return
        self._trained, self._as_given = trained, None
        self._run.tokenizer, self._run.is_sharded = trained.tokenizer, is_sharded
        record = export_record(trained.config, data=None, step=None, results={})
        self._run.provenance = Provenance(record, history, start_paths_of_object(trained.config))
        if trained.lora:
            self._run.adapter_config = trained.model.peft_config["default"]
            # transformers' own would write peft's names for the weights, which it cannot read.
            self.model.save_pretrained = partial(_save_merged, self.model, trained.model)
            if self._wrapper is not self.model:  # it saves this config, to which the run may have added modules
                self._wrapper.peft_config["default"] = self._run.adapter_config

    def _prepare(self) -> None:
        model, run = self.model, self._run
        last: LastRun | None = getattr(model, "trainloop_run", None)
        self._refuse_to_go_back(last)
        adapter = InjectedAdapter.of(model)
        rewound = last.start.values if last and last.start and (adapter or self._repeats(last)) else ()
        self._as_given = Snapshot(model, rewound)
        vars(model).pop("trainloop_run", None)

        run.start_provenance = last.provenance if last else None
        tokenizer = self.config.objects.tokenizer
        has_another_adapter = last and last.adapter_config is not (adapter.config if adapter else None)
        if last and (has_another_adapter or not (adapter or self._repeats(last))):
            tokenizer = _with_the_tokens_of(last, tokenizer)
        if not adapter:
            _undo_freezing_by_peft(last.start.places if last and last.start else list(model.parameters()), model)
        if has_another_adapter:
            vars(model).pop("save_pretrained", None)
            last = None

        if last and last.start and self._repeats(last):
            logger.info("model= is put back as the run in %s found it.", last.folder)
            last.start.restore()
            run.start_adapter, run.earlier_folders = last.start_adapter, last.earlier_folders
            run.start_provenance = last.start_provenance
        elif last:
            logger.info("model= comes from the run in %s, and this one goes on from there.", last.folder)
            run.start_adapter = self._take_out(adapter, last)
            run.earlier_folders = (*last.earlier_folders, last.folder)
        else:
            run.start_adapter = self._take_out(adapter, None)

        run.lora_settings = {name: self.config.settings()[name] for name in self.config.changed(_LORA_SETTINGS)}
        if run.start_adapter:
            self.config = _starting_from(run.start_adapter, self.config, run.lora_settings, last)
        self.config = self.config.with_objects(replace(self.config.objects, model=model, tokenizer=tokenizer))
        has_lora = self.config.model.lora
        if self.can_rewind or has_lora:
            run.start = Snapshot(model, _changed_under_lora(model) if has_lora else list(model.parameters()))
            run.can_be_repeated = True

    def _repeats(self, last: LastRun) -> bool:
        """Whether this run resumes that one, replaces it, or branches off it."""
        branch = self.config.run.start_from
        return self.folder == last.folder or bool(
            branch and Path(branch).expanduser().resolve().is_relative_to(last.folder)
        )

    def _refuse_to_go_back(self, last: LastRun | None) -> None:
        if last and last.is_sharded:
            raise UsageError(f"model= was left sharded by the run in {last.folder}. Load its export instead.")
        if last and (self.folder in last.earlier_folders or (self._repeats(last) and not last.can_be_repeated)):
            raise UsageError(
                f"model= has been trained since the run in {self.folder} began, and cannot go back there. "
                "Load it afresh or, for a next stage, choose another output_dir."
            )

    def _take_out(self, adapter: InjectedAdapter | None, last: LastRun | None) -> str | None:
        """Returns a folder that has it."""
        if adapter is None:
            return None
        folder = _folder_of(adapter, last, self.config)
        adapter.remove()
        if last and last.start:  # its embeddings may have grown
            last.start.restore()
        return folder

    def _put_back(self) -> None:
        for snapshot in (self._run.start, self._as_given):
            if snapshot:
                snapshot.forget_unchanged()
                snapshot.restore()


def load_for_next_stage(export: Export, setup: DeviceSetup, folder: Path) -> Any:
    """The export of the run in `folder`, as an object from which a later run can take the adapter out again."""
    base = export.load_base(setup)
    run = LastRun(folder=folder.resolve(), tokenizer=export.tokenizer(), provenance=export.provenance())
    if export.adapter:
        run.start = Snapshot(base, _changed_under_lora(base))
    model = export.add_adapter(base, run.tokenizer, setup)
    if run.start:
        run.start.forget_unchanged()
        run.adapter_config = model.peft_config["default"]
    base.trainloop_run = run
    return model


def _changed_under_lora(model: nn.Module) -> list[nn.Parameter]:
    """Only a new head, added tokens and trained biases write into the model's own weights."""
    inside = {each for block in transformer_blocks(model) for each in block.parameters()}
    return [each for each in model.parameters() if each not in inside or each.dim() == 1]


def _with_the_tokens_of(last: LastRun, given: Any) -> Any:
    """The tokenizer for a next stage. The run has added its tokens to a copy of the user's."""
    if given is None:
        return last.tokenizer
    if missing := last.tokenizer.get_added_vocab().keys() - given.get_vocab().keys():
        raise UsageError(f"tokenizer= lacks {min(missing)}, which model= has learned in {last.folder}. Drop it.")
    return given


def _undo_freezing_by_peft(own: Collection[nn.Parameter], model: nn.Module) -> None:
    """`merge_and_unload` leaves all of a model's `own` weights frozen, which no user means for full tuning."""
    if not any(parameter.requires_grad for parameter in own):
        model.requires_grad_(True)


def _folder_of(adapter: InjectedAdapter, last: LastRun | None, config: Config) -> str:
    """An export if there is one, since that has the adapter's history."""
    if named := config.model.init_adapter:
        if not adapter.is_saved_in(named):
            raise UsageError(
                f"model= has another adapter than init_adapter={named}. Drop that, or load the model afresh."
            )
        return named
    if last and last.folder.exists() and adapter.is_saved_in(last.folder):
        return str(last.folder)

    def save(folder: Path) -> None:
        adapter.save(folder)
        if last:
            save_tokenizer(last.tokenizer, folder)

    return str(_saved_in_cache("adapter", save, last.provenance if last else None, config))


def _starting_from(adapter: str, config: Config, lora_settings: dict[str, Any], last: LastRun | None) -> Config:
    if "lora" in config.explicit and not config.model.lora:
        raise UsageError("model= has an adapter, and lora is False. For full tuning, give it after merge_and_unload().")
    if lora_settings and not (last and lora_settings == last.lora_settings):
        raise UsageError(
            f"model= has an adapter, which goes on training. Drop {min(lora_settings)}=, or load the model afresh."
        )
    return config.with_explicit(lora=True, init_adapter=adapter, **dict.fromkeys(lora_settings))


def _provenance_in(folder: Path) -> Provenance | None:
    return Export(str(folder), None, trust_remote_code=False).provenance() if read_record(folder) else None


def _saved_in_cache(kind: str, save: Callable[[Path], None], provenance: Provenance | None, config: Config) -> Path:
    """The folder is named after its content, so all ranks and a resumed run find the same one."""
    parent = cache_root(config.data.cache_dir).absolute() / "given"
    parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=parent) as scratch:
        draft = Path(scratch, kind)
        draft.mkdir()
        save(draft)
        if provenance:
            provenance.write(draft)
        checksums = [file_checksum(file) for file in sorted(draft.rglob("*")) if file.is_file()]
        folder = parent / f"{kind}-{hashlib.sha256(repr(checksums).encode()).hexdigest()[:16]}"
        with suppress(OSError):  # it is there already
            draft.rename(folder)
    return folder


def _save_merged(model: Any, adapted: Any, *arguments: Any, **options: Any) -> None:
    """Saves a copy of `model` with the adapter added in. In fp32, since fewer bits would round that away."""
    # deepcopy puts in whatever its memo already holds for an object.
    memo = {id(each): nn.Parameter(each.detach().to("cpu", torch.float32, copy=True)) for each in model.parameters()}
    model, adapted = copy.deepcopy((model, adapted), memo)
    del model.save_pretrained
    merge_and_unload(adapted)
    model.save_pretrained(*arguments, **options)
