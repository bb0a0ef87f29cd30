"""Fine-tune language models with a plain PyTorch loop on accelerate."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Loaded on first use, so that `trainloop --help` does not wait for torch.
_PUBLIC = {
    "train": "trainloop.finetune",
    "Result": "trainloop.result",
    "check": "trainloop.commands.check",
    "evaluate": "trainloop.commands.evaluate",
    "compare": "trainloop.commands.compare",
    "export": "trainloop.commands.export",
    "Task": "trainloop.tasks.base",
    "CausalTask": "trainloop.tasks.causal",
    "LanguageModelling": "trainloop.tasks.lm",
    "ReferenceModel": "trainloop.tasks.reference",
    "Sampler": "trainloop.tasks.sampler",
    "Grader": "trainloop.tasks.base",
    "TrainedModel": "trainloop.models.model",
    "Example": "trainloop.data.example",
    "Tokens": "trainloop.data.example",
    "Budget": "trainloop.models.memory.budget",
    "Scores": "trainloop.models.fast.scoring",
    "Update": "trainloop.tasks.base",
    "Inference": "trainloop.tasks.base",
    "Config": "trainloop.config.config",
    "Row": "trainloop.data.rows",
    "Data": "trainloop.data.dataset",
    "Examples": "trainloop.data.dataset",
    "DeviceSetup": "trainloop.models.device_setup",
    "Answer": "trainloop.grading.row_metrics",
    "RowMetric": "trainloop.grading.row_metrics",
    "BadRow": "trainloop.errors",
    "DropRow": "trainloop.errors",
    "UsageError": "trainloop.errors",
    "TrainingError": "trainloop.errors",
    "get_expected_lora_num_parameters": "trainloop.models.lora.guard",
    "load_model": "trainloop.toolkit",
    "encode_rows": "trainloop.toolkit",
    "pack_rows": "trainloop.toolkit",
    "summed_loss": "trainloop.toolkit",
    "perplexity": "trainloop.toolkit",
    "export_model": "trainloop.toolkit",
    "Schedule": "trainloop.data.schedule",
    "learning_rate": "trainloop.optim.optimizers",
    "PhaseTimer": "trainloop.monitor.timers",
    "get_number_of_params": "trainloop.models.lora.guard",
}
__all__ = list(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'trainloop' has no attribute {name!r}")
    return getattr(import_module(_PUBLIC[name]), name)
