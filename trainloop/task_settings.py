"""The built-in tasks: where each is, the settings that only it reads, and the defaults that it changes."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

from trainloop.settings import setting


@dataclass(kw_only=True)
class TranslationSettings:
    """--task translation"""

    prompt_format: Literal["smugri_mt", "smugri_lid", "raw", "rawlines", "alpaca"] = setting(
        "smugri_mt", "How a row becomes text. The two smugri formats train alike.", encodes=True
    )
    loss_on: Literal["all", "target"] = setting("all", "Score every token, or only the target's.", encodes=True)
    num_beams: int = setting(4, "Beams when translating the test rows; 1 is greedy.", minimum=1, shapes_run=True)


@dataclass(kw_only=True)
class PreferenceSettings:
    """--task grouped-preference and --task dpo"""

    kl_beta: float = setting(0.0, "The pull towards the reference model; 0.1 for dpo.", minimum=0, shapes_run=True)
    reference_model: str | None = setting(None, "The reference. Default: the starting weights, without any adapter.")
    max_prompt_length: int = setting(512, "Longer prompts lose tokens from their start.", minimum=2, encodes=True)
    max_completion_length: int = setting(1024, "Longer answers lose tokens from their end.", minimum=1, encodes=True)
    disable_dropout: bool = setting(True, "Switch off all dropout, LoRA's too.", shapes_run=True)
    drop_flat_groups: bool = setting(False, "Leave out training groups whose rewards are all equal.", shapes_run=True)


@dataclass(kw_only=True)
class LinkSettings:
    """--task link-prediction"""

    pooling: Literal["auto", "cls", "last", "mean"] = setting(
        "auto", "How tokens become one vector. auto is cls for an encoder, last for a decoder.", shapes_run=True
    )
    similarity: Literal["dot", "cosine"] = setting("dot", "The score of two vectors.", shapes_run=True)
    pool_size: int = setting(256, "Test edges whose keys are ranked against each other.", minimum=2, shapes_run=True)
    train_pools: int = setting(0, "Also rank this many pools of training edges at each evaluation.", minimum=0)


@dataclass(kw_only=True)
class PrivacySettings:
    """--task link-prediction --private"""

    private: bool = setting(False, "Train with edge-level differential privacy.", shapes_run=True)
    corpus_path: str | None = setting(None, "The public nodes, as lines of id<TAB>text. Negatives come from it.")
    epsilon: float | None = setting(None, "The privacy budget for the whole run.", minimum=0.02, shapes_run=True)
    noise_multiplier: float | None = setting(None, "Sigma, instead of --epsilon.", minimum=0, shapes_run=True)
    delta: float | None = setting(None, "Default: 1 / the number of training edges.", minimum=1e-12, shapes_run=True)
    negatives: int = setting(8, "Nodes drawn against each edge.", minimum=1, shapes_run=True)
    clip: float = setting(1.0, "The largest norm of one edge's gradient.", minimum=1e-9, shapes_run=True)


@dataclass(kw_only=True)
class ContextSettings:
    """--task context-to-lora"""

    baseline: bool = setting(False, "No hypernetwork: train one LoRA, with the context in the prompt.", encodes=True)
    init_hypernetwork: str | None = setting(None, "Start from this trained hypernetwork, with its sizes and encoder.")
    encoder_model: str | None = setting(None, "The model that reads the context. Default: --model-name.")
    encoder_layers: int | None = setting(
        None, "How many of its layers. Default: a quarter.", minimum=1, shapes_run=True
    )
    latent_size: int = setting(512, "The Perceiver's width.", minimum=1, shapes_run=True)
    n_latent_queries: int = setting(208, "Its number of latents.", minimum=1, shapes_run=True)
    num_blocks: int = setting(8, "Its depth.", minimum=1, shapes_run=True)
    attention_heads: int = setting(16, "Its number of query heads.", minimum=1, shapes_run=True)
    key_value_heads: int = setting(4, "Its number of key and value heads.", minimum=1, shapes_run=True)
    head_size: int = setting(128, "The width of one head.", minimum=1, shapes_run=True)
    use_kl_loss: bool = setting(False, "Learn from the base model that sees the context.", encodes=True)
    l1_coef: float = setting(
        0.0, "Weight of the generated adapter's mean size in the loss.", minimum=0, shapes_run=True
    )
    per_context_loss: bool = setting(False, "Average the loss by question, then by context.", encodes=True)
    repeat_prob: float = setting(0.0, "Share of the contexts that are also to be repeated.", minimum=0, encodes=True)
    add_negative_prompt: bool = setting(False, "Also train each adapter on another row's task.", encodes=True)


TASK_GROUPS = (TranslationSettings, PreferenceSettings, LinkSettings, PrivacySettings, ContextSettings)


@dataclass
class BuiltIn:
    location: str  # inside trainloop.tasks
    groups: tuple[type, ...] = ()
    defaults: dict[str, Any] = field(default_factory=dict)
    unused: tuple[str, ...] = ()  # shared settings that it would ignore, and so refuses


def names_in(*groups: type) -> list[str]:
    return [declared.name for group in groups for declared in fields(group)]


_LM_ONLY = ("prompt_field", "completion_field", "train_on")
TASKS = {
    "lm": BuiltIn("lm:LanguageModelling"),
    "translation": BuiltIn(
        "translation:Translation",
        (TranslationSettings,),
        {"global_batch_size": 1024, "batch_size_per_device": 4, "lr": 1.5e-5, "num_epochs": 4, "warmup_steps": 0}
        | {"save_steps": 100, "num_checkpoints_to_keep": 10, "max_new_tokens": 256},
        _LM_ONLY,
    ),
    "grouped-preference": BuiltIn(
        "preference.grouped:GroupedPreference",
        (PreferenceSettings,),
        {"num_samples": 50, "max_new_tokens": 256},
        (*_LM_ONLY, "stop_perplexity"),
    ),
    "dpo": BuiltIn(
        "preference.dpo:DirectPreference",
        (PreferenceSettings,),
        {"kl_beta": 0.1},
        (*_LM_ONLY, "stop_perplexity", "drop_flat_groups"),
    ),
    "link-prediction": BuiltIn(
        "links.task:LinkPrediction",
        (LinkSettings, PrivacySettings),
        {"global_batch_size": 128, "lr": 1e-5, "lr_scheduler": "cosine", "warmup_ratio": 0.1},
        (*_LM_ONLY, "stop_perplexity", "num_samples", "chat_template", "load_in_4bit", "special_token_path", "compile"),
    ),
    "context-to-lora": BuiltIn(
        "context.task:ContextToLora",
        (ContextSettings,),
        {"lr": 4e-5, "warmup_steps": 100, "lr_scheduler": "cosine", "min_lr": 1e-7, "weight_decay": 0.01}
        | {"max_test_rows": 1000},
        (*_LM_ONLY, "unfreeze", "load_in_4bit", "special_token_path"),
    ),
}
_PRIVATE_DEFAULTS = {"global_batch_size": 64, "lr": 5e-5, "lr_scheduler": "linear", "max_grad_norm": 0.0}


def task_defaults(given: dict[str, Any]) -> dict[str, Any]:
    """The task's defaults, less those that would overrule or contradict what the user has `given`."""
    name = given.get("task", "lm")
    defaults = (TASKS[name].defaults if name in TASKS else {}) | (_PRIVATE_DEFAULTS if given.get("private") else {})
    if given.get("prompt_format") == "raw":
        defaults["text_rows"] = "file"
    uses_lora = any(map(given.get, ("lora", "lora_config", "init_adapter", "load_in_4bit")))
    out_of_place = {
        "global_batch_size": "grad_accum" in given,
        "warmup_ratio": "warmup_steps" in given,
        "num_samples": not (given.get("test_path") or given.get("test_size")),
        "lr": name == "translation" and uses_lora,  # its rate is for full tuning
    }
    return {setting: value for setting, value in defaults.items() if not out_of_place.get(setting)}
