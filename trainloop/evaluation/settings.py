"""The settings under which each model of an evaluation is scored.

The lead run gives the task, the way to read the rows, and each setting that `defines_score`. The rest are the
model's own. A flag beats both.
"""

from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

from trainloop.config.config import Config
from trainloop.config.files import HELD_OUT, read_settings_file
from trainloop.config.flags import config_from_dict
from trainloop.config.groups import CHAT_SETTINGS, ENCODING_SETTINGS, SHARED_GROUPS
from trainloop.config.migrations import with_implied_settings
from trainloop.config.setting import flag, names_in
from trainloop.config.stored import SCORING_SETTINGS, run_settings
from trainloop.config.tasks import SETTINGS, TASKS, settings_with, spec_of
from trainloop.config.tasks.shared import ReferenceSettings
from trainloop.errors import UsageError
from trainloop.exports.exported import CLASSIFIER_TASKS, Export
from trainloop.tasks.classes import find_task
from trainloop.tasks.reference import LOCAL_FOLDER, can_score_for

# They say how to read the test rows, so the lead gives them.
_ROW_SETTINGS = ("prompt_field", "completion_field", "text_rows", "train_on", "where", "group_by")
# A model keeps these even under another task, so that it is prompted as it was trained.
_PROMPT_SETTINGS = (*CHAT_SETTINGS, "chat_date", "mx", "seed", "processor_kwargs", "with_images")


@runtime_checkable
class OpensItsExport(Protocol):
    @classmethod
    def settings_to_evaluate(cls, export: Export) -> dict[str, Any]:
        """What the task needs to load its export, besides the model's name and its adapter."""


@dataclass
class Candidate:
    """A model to score."""

    model: Export
    run: Export  # whose prompts it gets: its own, or those of the run that it is the start of
    reference_of: Export  # the run whose reference model it gets, under a task that has one
    reference_is_baseline: bool = False  # whether that run is the baseline

    @classmethod
    def alone(cls, model: Export) -> "Candidate":
        return cls(model, model, model)


def names_test_rows(given: dict[str, Any]) -> bool:
    return bool(given.get("test_path")) or "test_data" in given


def own_test_rows(runs: list[Export]) -> dict[str, Any]:
    """The settings with which the first of these that had test rows was evaluated."""
    for export in runs:
        folder = export.run_folder
        settings = with_implied_settings(run_settings(folder) if folder else {})
        names = ["max_test_rows", "test_sample"]
        if folder and settings and read_settings_file(folder / "config.yaml").get("metrics"):  # the user's own too
            names.append("max_new_tokens")
        if folder and settings.get("test_size") and (folder / HELD_OUT).is_file():
            return {name: settings.get(name) for name in names} | {"test_path": [str(folder / HELD_OUT)]}
        if settings.get("test_path") and not settings["test_path"][0].startswith("<"):  # or they were a Python object
            return {name: settings.get(name) for name in (*names, "test_path", "sheet", "encoding", "skip_bad_rows")}
    raise UsageError(f"{runs[0].name} has no test rows of its own. Give the rows to score with --test-path.")


def task_to_score(lead: Export, given: dict[str, Any]) -> str:
    task = given.get("task") or lead.settings.get("task") or "lm"
    if task not in TASKS and not given.get("task"):  # a downloaded model must not choose the code that runs
        raise UsageError(f"This model was trained with a task of its own, {task}. Name it with --task.")
    return task


def scored_like(baseline: Export, task: str) -> dict[str, Any]:
    """A DPO loss, for one, falls if only --kl-beta is raised."""
    if baseline.settings.get("task") != task:
        return {}
    settings = for_task(task, baseline.settings)
    return {name: settings[name] for name in settings_with("defines_score") if settings.get(name) is not None}


def for_task(task: str, given: dict[str, Any]) -> dict[str, Any]:
    """Those of the flags that this task takes."""
    spec = spec_of(task)
    taken = set(names_in(*SHARED_GROUPS.values(), *spec.groups)) - set(spec.refuses)
    return {name: value for name, value in given.items() if name in taken or name not in SETTINGS} | {"task": task}


def config_to_score(candidate: Candidate, lead: Export, given: dict[str, Any]) -> Config:
    """The flags that are `given` beat the settings of the candidate's run and of the `lead` one."""
    task = task_to_score(lead, given)
    _refuse_another_kind(candidate.model, task)
    to_load = _settings_to_load(candidate, lead, task)
    inherited = _inherited(candidate.run, lead, task) | _template(candidate)
    fallback = {name: value for name, value in inherited.items() if name not in to_load}
    config = config_from_dict(to_load | given | {"task": task}, fallback, required=())
    for name, value in config.settings_with("defines_score").items():
        if name in settings_with("names_code") and lead.record.get("settings", {}).get(name) and not value:
            raise UsageError(f"{lead.name} was trained with a {flag(name)}. No export brings code, so name it again.")
    settings = config.settings()
    if lead.record.get("has_judge_prompt") and "judge" in (settings["reward"] or []) and not settings["judge_prompt"]:
        raise UsageError(f"{lead.name} was trained with a --judge-prompt. No export brings that, so name one again.")
    return config


def _refuse_another_kind(model: Export, task: str) -> None:
    """A whole language model can get a new head. Its adapter cannot, and a classifier has none to write with."""
    if task not in TASKS or model.is_classifier == (task in CLASSIFIER_TASKS):
        return
    if model.is_classifier or (model.adapter and model.record):
        trained = model.settings.get("task")
        raise UsageError(
            f"{model.name} is from --task {trained}, and --task {task} cannot score it. Evaluate it alone."
        )


def way_to_run(run: Export, lead: Export, task: str) -> list[Any]:
    """All that a run passes on to its start and that can move a score, as its prompts can."""
    settings = _inherited(run, lead, task)
    template = run.folder / "chat_template.jinja"
    names = sorted(SCORING_SETTINGS - {"seed", "metrics", "task"})
    return [*(settings.get(name) or None for name in names), template.is_file() and template.read_bytes()]


def _inherited(run: Export, lead: Export, task: str) -> dict[str, Any]:
    settings, of_run = _trained_with(lead, task), _trained_with(run, task)
    if run.record and run.settings.get("task") == lead.settings.get("task"):
        of_the_lead = {*_ROW_SETTINGS, *settings_with("defines_score")}
        if of_run.get("prompt_template") or settings.get("prompt_template"):  # then the two differ in their wording
            of_the_lead.remove("prompt_field")
        settings |= {name: value for name, value in of_run.items() if name not in of_the_lead}
    elif run.record:
        settings |= {name: value for name, value in of_run.items() if name in _PROMPT_SETTINGS}
    if run.adapter:  # the start of a QLoRA run is in 4 bits too, or the run would answer for their error
        settings |= run.adapter.quantisation()
    return settings


def _trained_with(run: Export, task: str) -> dict[str, Any]:
    """Those of a run's settings that mean the same under this task."""
    spec = spec_of(task)
    own_groups = names_in(*(group for group in spec.groups if group not in spec.training_only))
    if task != run.settings.get("task"):
        own_groups = [name for name in own_groups if name in _PROMPT_SETTINGS]
    trained = run.settings | {"long_rows": with_implied_settings(run.settings).get("long_rows")}
    names = (*ENCODING_SETTINGS, "mx", "seed", "router_aux_loss_coef", *own_groups)
    return {name: trained.get(name) for name in names if name not in spec.refuses}


def _template(candidate: Candidate) -> dict[str, Any]:
    """The start of a run gets that run's."""
    run = candidate.run
    template = run.folder / "chat_template.jinja"
    has_one_template = template.is_file() and not (run.folder / "additional_chat_templates").exists()
    if candidate.model is not run and run.record.get("chat") and has_one_template:
        return {"chat_template": str(template)}
    return {}


def _settings_to_load(candidate: Candidate, lead: Export, task: str) -> dict[str, Any]:
    spec, settings = spec_of(task), candidate.model.settings_to_load()
    task_class = find_task(task)
    if issubclass(task_class, OpensItsExport):
        for export in (candidate.run, candidate.model):
            settings |= task_class.settings_to_evaluate(export)
        of_lead = task_class.settings_to_evaluate(lead)
        settings |= {name: value for name, value in of_lead.items() if name in settings_with("defines_score")}
    if ReferenceSettings in spec.groups:
        settings |= _reference_settings(candidate)
    return settings


def _reference_settings(candidate: Candidate) -> dict[str, Any]:
    """A baseline that had no reference model is the reference itself."""
    model, run = candidate.model, candidate.reference_of
    reference = _reference_of(run)
    if candidate.reference_is_baseline and "reference_model" not in run.record:
        reference = str(run.folder) if run.adapter else run.base_name
    if model.base_name != run.base_name:
        if can_score_for(model.source, run.source, run.source.tokenizer()):
            reference = reference or run.base_name
        else:  # their losses are not comparable anyway
            reference = _reference_of(model)
    return {"reference_has_adapter": False} | ({"reference_model": reference} if reference else {})


def _reference_of(run: Export) -> str | None:
    """None if it is the model without its adapter."""
    reference = run.record.get("reference_model")
    if reference is None and run.record and not run.adapter:  # merged, so there is no adapter to switch off
        reference = LOCAL_FOLDER if run.record.get("base_model_is_local") else run.record.get("base_model")
    if reference == LOCAL_FOLDER:
        paths = run.start_paths
        return paths.get("reference_model") or paths.get("init_adapter") or paths.get("model_name") or reference
    return reference
