"""The parts from which to write a loop of one's own. examples/own_loop.py shows them at work.

`Schedule`, `learning_rate` and `PhaseTimer` complete the set. These parts are for one process or DDP.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import Accelerator
from torch import Tensor, nn

from trainloop.checkpoint.exports import exporting_into
from trainloop.config.flags import config_from_dict
from trainloop.config.groups import ENCODING_SETTINGS
from trainloop.config.objects import take_objects
from trainloop.data.dataset import Data, Examples, load_part
from trainloop.data.example import Example
from trainloop.data.packing import MicroBatch, divide_among_ranks
from trainloop.errors import UsageError, suggest
from trainloop.exports.card import export_record
from trainloop.exports.history import history_of_new_run
from trainloop.models.device_setup import DeviceSetup, full_shape
from trainloop.models.memory.budget import Budget
from trainloop.models.memory.model import DEVICE_KINDS
from trainloop.tasks.causal import encoder_of
from trainloop.tasks.lm import LanguageModelling
from trainloop.tasks.metrics import perplexity_of

# Those that say what is loaded and how rows are encoded. The rest are for the user's loop to decide.
_MODEL_SETTINGS = (
    "lora",
    "lora_config",
    "init_adapter",
    "unfreeze",
    "special_token_path",
    "router_aux_loss_coef",
    "trust_remote_code",
    "seed",
    "no_fast_path",
    "without",
    "prompt_field",
    "completion_field",
    "prompt_template",
    "ctx_len",
    "long_rows",
    "chat",
    "system_prompt",
    "chat_template",
    "chat_template_kwargs",
    "chat_date",
    "train_on",
    "text_rows",
    "sheet",
    "encoding",
    "skip_bad_rows",
    "cache_dir",
)


def load_model(model_name: str | Path, *, device: torch.device | str = "cpu", **settings: Any) -> LanguageModelling:
    """A causal language model in fp32, with its adapter under the LoRA guard and its fast path checked.

    The result is a module to train. It has `.tokenizer`, and the transformers or peft model as `.model`.
    """
    for name in settings:
        if name not in _MODEL_SETTINGS:
            known = ", ".join(_MODEL_SETTINGS)
            raise UsageError(f"load_model takes no {name}.{suggest(name, _MODEL_SETTINGS)} It takes: {known}.")
    model = LanguageModelling(config_from_dict(settings | {"model_name": model_name}, required=()))
    model.language_model.load(DeviceSetup(torch.device(device)), data=None)
    return model.to(device).train()


def encode_rows(model: nn.Module, rows: Any) -> Examples:
    """`rows` is a path, or what `train_data=` takes. The result has a length, and `fetch(row_numbers)`."""
    task = _unwrapped(model)
    config = task.config
    if isinstance(rows, str | Path):
        spec = str(rows)
    else:
        objects, settings = take_objects({"train_data": rows})
        config = config.with_objects(objects)
        spec = settings["train_path"]
    examples = Examples([load_part(spec, "train", config, encoder_of(task))])

    data = Data(examples, tests={})
    task.language_model.check_token_ids(data)
    if task.uses_chat(data):
        task.language_model.is_chat = True
    return examples


def pack_rows(
    model: nn.Module, examples: Sequence[Example], accelerator: Accelerator, token_budget: int | None = None
) -> list[MicroBatch]:
    """This rank's micro-batches, given all of an update's examples. Every rank gets equally many, as DDP needs."""
    task = _unwrapped(model)
    if token_budget is None:
        token_budget = DEVICE_KINDS.get(accelerator.device.type, DEVICE_KINDS["cpu"]).largest_budget
    if token_budget < 1 or not examples:
        raise UsageError("pack_rows needs at least one example, and a token_budget of at least 1.")
    budget = Budget(token_budget, token_budget)

    tokens = np.array([example.tokens for example in examples])
    groups_by_rank = []
    for rows in divide_among_ranks(range(len(examples)), tokens, accelerator.num_processes):
        rank_examples = [examples[row] for row in rows]
        groups_by_rank.append(task.split(rank_examples, budget, max_rows=len(rows)) if rows else [])

    micro_batches = [MicroBatch(group) for group in groups_by_rank[accelerator.process_index]]
    while len(micro_batches) < max(map(len, groups_by_rank)):
        micro_batches.append(MicroBatch([examples[int(tokens.argmin())]], is_dummy=True))
    return micro_batches


def summed_loss(model: nn.Module, micro_batch: MicroBatch) -> Tensor:
    """The cross-entropy summed over the scored tokens. Divide it by the `units` of all of the update's examples.

    In training mode it includes the balancing loss of a mixture of experts.
    """
    device = next(model.parameters()).device
    batch = [tokens.to(device) for tokens in _unwrapped(model).collate(micro_batch.examples)]
    sums = model(batch)
    loss = sums["loss"]
    if model.training and "aux_loss" in sums:
        loss = loss + sums["aux_loss"]
    return 0 * loss if micro_batch.is_dummy else loss


@torch.no_grad()
def perplexity(model: nn.Module, examples: Examples, accelerator: Accelerator, batch_size: int = 64) -> float:
    """Over all scored tokens, each counted once. All ranks call it together, and all get the result."""
    was_training = model.training
    model.eval()
    local_loss = torch.zeros((), dtype=torch.float64)
    rows = range(len(examples))
    rows_per_round = batch_size * accelerator.num_processes
    for start in range(0, len(rows), rows_per_round):
        for micro_batch in pack_rows(model, examples.fetch(rows[start : start + rows_per_round]), accelerator):
            local_loss += summed_loss(model, micro_batch).cpu()
    model.train(was_training)
    local_mean = (local_loss / int(examples.units.sum())).to(accelerator.device, torch.float32)
    return perplexity_of(accelerator.reduce(local_mean, "sum").item())


def export_model(model: nn.Module, folder: str | Path) -> None:
    """Write the model or its adapter, and the tokenizer, for plain transformers or peft. Call it on one rank."""
    task = _unwrapped(model)
    weights = {}
    for parameter in task.exported_parameters():
        if type(parameter) is not nn.Parameter or parameter.shape != full_shape(parameter):
            raise UsageError("export_model needs whole weights. For ZeRO-3 or FSDP, use trainloop.train.")
        weights[parameter] = parameter.detach().to("cpu", torch.float32).contiguous()

    # For `trainloop generate` and `evaluate`. How the model was trained is known only to the user's loop.
    record = export_record(task.config, data=None, step=None, results={}) | task.facts()
    record["settings"] = {name: record["settings"][name] for name in (*ENCODING_SETTINGS, "lora_config")}
    record |= history_of_new_run(task.config).to_json()
    with exporting_into(Path(folder).expanduser(), record) as draft:
        task.export(weights, draft)


def _unwrapped(model: nn.Module) -> LanguageModelling:
    """From inside whatever `accelerator.prepare` has put around it."""
    modules = model.modules() if isinstance(model, nn.Module) else []
    for module in modules:
        if isinstance(module, LanguageModelling):
            return module
    raise UsageError(f"The model is a {type(model).__name__}. Give what trainloop.load_model returned.")
