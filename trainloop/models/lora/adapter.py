"""Reads a LoRA config, fits it to the model, and injects the adapter under the guard."""

import copy
import dataclasses
import json
import logging
import re
import warnings
from pathlib import Path
from typing import Any

import peft
import torch
from transformers.pytorch_utils import Conv1D

from trainloop.compat import import_bitsandbytes_offline
from trainloop.config.defaults import rank_for_experts
from trainloop.config.files import find_lora_config, is_default_lora, read_json_object
from trainloop.errors import UsageError, abridge, describe_size, suggest
from trainloop.models.loading import name_of
from trainloop.models.lora.guard import (
    LoraPlan,
    check_injection,
    check_options,
    find_targets,
    has_suffix,
    plan_lora,
    tied_embeddings,
)
from trainloop.models.lora.saved import SavedAdapter
from trainloop.models.parts import tower_pattern
from trainloop.models.quantisation import packable_experts, with_expert_shapes
from trainloop.models.tokens import Vocabulary

logger = logging.getLogger(__name__)

Options = dict[str, Any]
_MAMBA_FAMILIES = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")


def read_lora_options(
    given: str | Options | None, skeleton: Any, adapter: SavedAdapter | None = None, overrides: Options | None = None
) -> Options:
    """The user's options. Without any, the default, less what peft refuses on this model."""
    if adapter is not None:
        saved = without_dropout_on_experts(adapter.options | {"base_model_name_or_path": None}, skeleton)
        if given not in (None, saved) or overrides:
            raise UsageError("--init-adapter brings its own LoRA config. Drop --lora-config, --lora-r and their like.")
        given = saved
    if isinstance(given, dict):
        options = given
    else:
        path = find_lora_config(given)
        is_packaged = path.is_absolute() and path != Path(given or "").expanduser()
        logger.info("LoRA config: %s.", f"the packaged {path.name}" if is_packaged else path)
        options = read_json_object(path)
    options = options | (overrides or {})
    known = [declared.name for declared in dataclasses.fields(peft.LoraConfig)]
    for name in options:
        if name not in known:
            raise UsageError(f"The LoRA config has an unknown option {name!r}.{suggest(name, known)}")
    for name, upper in [("lora_alpha", float("inf")), ("lora_dropout", 1)]:
        value = options.get(name, 0)
        if type(value) not in (int, float) or not 0 <= value < upper:
            raise UsageError(f"{name} in the LoRA config is {value!r}. Give a number from 0 to below {upper}.")
    check_options(options)
    # An empty block would switch on a variant of LoRA that the guard does not know.
    if variants := [name for name, value in options.items() if value == {} and name.endswith("_config")]:
        defaults = vars(peft.LoraConfig())
        options = options | {name: defaults[name] for name in variants if defaults[name] is None}
    if given is not None:
        return options
    if is_default_lora(None) and "r" not in (overrides or {}):  # a user may have edited ./lora_configs/lora.json
        options = _with_rank_for_experts(options, skeleton)
    return _without_refused_parts(options, skeleton)


def _with_rank_for_experts(options: Options, skeleton: Any) -> Options:
    """For all layers, since servers such as vLLM scale a whole adapter by one alpha / rank."""
    shapes = [skeleton.get_parameter(name).shape for name in find_targets(skeleton, options).parameters]
    experts = max((shape[0] for shape in shapes if len(shape) == 3), default=1)
    rank = rank_for_experts(options["r"], experts)
    if rank != options["r"]:
        logger.info("The default --lora-r is %d, for %d experts in a layer, which each get an adapter.", rank, experts)
    return options | {"r": rank}


def without_dropout_on_experts(options: Options, skeleton: Any) -> Options:
    if not options.get("lora_dropout"):
        return options
    check_options(options)
    if not find_targets(skeleton, options).parameters:
        return options
    logger.info("LoRA dropout is left out: peft does not support it on this model's fused experts.")
    return options | {"lora_dropout": 0.0}


def _without_refused_parts(options: Options, skeleton: Any) -> Options:
    options, targets = dict(without_dropout_on_experts(options, skeleton)), find_targets(skeleton, options)
    if skeleton.config.model_type in _MAMBA_FAMILIES and any(has_suffix(n, ["out_proj"]) for n in targets.modules):
        logger.info("LoRA leaves out out_proj: peft does not support it in Mamba layers.")
        options["exclude_modules"] = [*(options.get("exclude_modules") or []), "out_proj"]
    # Llama 4's is a linear layer that returns a pair.
    if routers := {name.rpartition(".")[2] for name in targets.modules if "Router" in _class_of(skeleton, name)}:
        logger.info("LoRA leaves out the routers: peft does not support this model's.")
        options["exclude_modules"] = [*(options.get("exclude_modules") or []), *sorted(routers)]
    if not targets.parameters and (stacks := packable_experts(skeleton)):
        names = sorted({name.rpartition(".")[2] for name, each in skeleton.named_parameters() if each in set(stacks)})
        logger.info("LoRA leaves out the fused experts. To adapt them, set target_parameters to %s.", json.dumps(names))
    return options


def _class_of(model: Any, name: str) -> str:
    return type(model.get_submodule(name)).__name__


def without_towers(options: Options, skeleton: Any) -> Options:
    """Names such as q_proj also occur in a tower, which text never reaches."""
    towers = tower_pattern(skeleton)
    if towers is None:
        return options
    excluded = options.get("exclude_modules") or []
    patterns = [excluded] if isinstance(excluded, str) else [rf"(.*\.)?{re.escape(name)}" for name in excluded]
    return options | {"exclude_modules": "|".join([towers, *patterns])}


class Lora:
    """An adapter's options and expected size, both settled before any weight is loaded."""

    def __init__(self, options: Options, skeleton: Any, vocabulary: Vocabulary, task_type: str | None) -> None:
        # The first four come with a saved adapter_config.json, and describe another run.
        reset = {"inference_mode": False, "base_model_name_or_path": None, "revision": None, "auto_mapping": None}
        self.options: Options = copy.deepcopy(options) | reset | {"task_type": task_type}
        self.options.pop("runtime_config", None)  # peft wants an object there, and saves none
        self.options.pop("peft_version", None)  # it says how the export's experts are laid out, so peft writes its own
        self.saves_embeddings = False
        plan = plan_lora(skeleton, self.options)
        self._keep_embeddings_tied(skeleton, plan)
        self._train_token_rows(skeleton, vocabulary, plan)
        if any(isinstance(skeleton.get_submodule(name), Conv1D) for name in plan.targets.modules):
            self.options["fan_in_fan_out"] = True
        self.plan = plan_lora(skeleton, self.options)
        self.trains_embeddings = name_of(skeleton, skeleton.get_input_embeddings()) in plan.counts
        self.base_parameters = sum(parameter.numel() for parameter in skeleton.parameters())
        # A dry run without weights, so that a refusal or a mismatch comes before the download.
        with torch.device("meta"):
            adapted = self.inject(copy.deepcopy(skeleton))
        self.skeleton = adapted.get_base_model()
        # Besides what trains, the file may hold whole embeddings, and holds tied ones twice.
        saved = peft.get_peft_model_state_dict(adapted, save_embedding_layers=self.saves_embeddings)
        self.bytes_on_disk = 4 * sum(tensor.numel() for tensor in saved.values())

    @property
    def trained_tokens(self) -> set[int]:
        ids = self.options.get("trainable_token_indices") or []
        return {token for of_layer in ids.values() for token in of_layer} if isinstance(ids, dict) else set(ids)

    def inject(self, model: Any) -> Any:
        with with_expert_shapes(model):
            adapted = _get_peft_model(model, self.options)
        check_injection(adapted.get_base_model(), self.plan)
        return adapted

    def weights_read(self, model: Any) -> list[torch.nn.Parameter]:
        """Those of the base model whose values peft needs: the ones that it copies, and DoRA's starting norms."""
        names = list(self.plan.targets.modules) if self.options.get("use_dora") else []
        copied = self.options.get("modules_to_save") or []
        names += [name for name, _ in model.named_modules() if name.endswith(tuple(copied))]
        return [parameter for name in names for parameter in model.get_submodule(name).parameters()]

    def inject_into_miniature(self, model: Any) -> None:
        """Adapt the same kinds of module in a model with fewer layers, and perhaps without the added tokens."""
        kinds = {re.sub(r"\d+", "N", name) for name in self.plan.targets.modules}
        options = dict(self.options)
        if not self.plan.targets.parameters:
            names = [name for name, _ in model.named_modules() if re.sub(r"\d+", "N", name) in kinds]
            options |= {"target_modules": names, "exclude_modules": None}
        if tokens := options.get("trainable_token_indices"):
            last = [len(model.get_input_embeddings().weight) - 1]
            options["trainable_token_indices"] = dict.fromkeys(tokens, last) if isinstance(tokens, dict) else last
        _get_peft_model(model, options | {"layers_to_transform": None, "layers_pattern": None})

    def describe(self) -> str:
        total = self.plan.total
        matches = ", ".join(f"{pattern} x{count}" for pattern, count in self.plan.targets.matches.items())
        return (
            f"{total:,} trainable parameters, {total / self.base_parameters:.2%} of the model's "
            f"{self.base_parameters:,}; {describe_size(self.bytes_on_disk)} on disk. Matches: {matches}."
        )

    def _keep_embeddings_tied(self, skeleton: Any, plan: LoraPlan) -> None:
        tied = tied_embeddings(skeleton) or ()
        if not any(has_suffix(name, self.options.get("modules_to_save") or []) for name in tied):
            return
        if set(tied) & set(plan.targets.modules):
            raise UsageError(f"{' and '.join(tied)} share one weight, so either save both or adapt them, not a mix.")
        logger.info("%s share one weight, and their trained copy stays shared.", " and ".join(tied))
        # peft looks for the names of Llama's two layers, and ties them under any name once it sees one.
        others = [name for name in self.options["modules_to_save"] if not any(has_suffix(t, [name]) for t in tied)]
        self.options |= {"ensure_weight_tying": True, "modules_to_save": [*others, *tied]}

    def _train_token_rows(self, skeleton: Any, vocabulary: Vocabulary, plan: LoraPlan) -> None:
        if not vocabulary.trained_ids:
            return
        layers = [skeleton.get_input_embeddings(), skeleton.get_output_embeddings()]
        names = [name for layer in layers if (name := name_of(skeleton, layer))]
        tied = tied_embeddings(skeleton)
        adapted = [name for name in names if name in plan.targets.modules]
        covered = adapted + [name for name in names if has_suffix(name, self.options.get("modules_to_save") or [])]
        # An adapted layer learns the new rows through its factors, on top of starting values that must be saved.
        self.saves_embeddings = bool(adapted and vocabulary.pieces)
        if tied and covered:
            if len(adapted) == 1 and not self.options.get("ensure_weight_tying"):
                tokens = abridge(vocabulary.tokenizer.convert_ids_to_tokens(vocabulary.trained_ids))
                (other,) = set(tied) - set(adapted)
                logger.warning("The tokens %s train only in %s. Target %s too.", tokens, adapted[0], other)
            return
        given = self.options.get("trainable_token_indices") or {}
        if not isinstance(given, dict):
            given = {names[0]: given}
        rows = {}
        needing_rows = names[:1] if tied else [name for name in names if name not in covered]
        for name in needing_rows:
            listed = [token for pattern, ids in given.items() if has_suffix(name, [pattern]) for token in ids]
            rows[name] = sorted({*listed, *vocabulary.trained_ids})
        others = {key: ids for key, ids in given.items() if not any(has_suffix(name, [key]) for name in names)}
        self.options["trainable_token_indices"] = rows | others or None


def _get_peft_model(model: Any, options: Options) -> Any:
    import_bitsandbytes_offline()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message=".*(ensure_weight_tying|fan_in_fan_out)")  # both settled above
            return peft.get_peft_model(model, peft.LoraConfig(**copy.deepcopy(options)))
    except (ValueError, TypeError) as error:
        raise UsageError(f"peft refuses the LoRA config for this model: {error}") from None
