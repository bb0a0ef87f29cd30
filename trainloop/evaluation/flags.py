"""The settings that `evaluate` and `compare` use. No others are flags of theirs."""

from trainloop.config.groups import ENCODING_SETTINGS
from trainloop.config.tasks import settings_with

_MODEL = (
    "model_name",
    "revision",
    "trust_remote_code",
    "load_in_4bit",
    "quantize_experts",
    "special_token_path",
    "seed",
)
_ROWS = ("test_path", "keep_seen_test_rows", "max_test_rows", "test_sample", "chat_template", "image_folder")
_FILES = ("sheet", "encoding", "skip_bad_rows", "cache_dir")
_ANSWERS = ("metrics", "num_samples", "max_new_tokens", "num_beams", "tool_timeout", "parallel_tools")
_OF_TASKS = (
    *("with_images", "reference_model", "reward_format", "cut_judged_prompts", "teacher", "label_names"),
    *("multi_label", "pooling", "similarity", "test_corpus_path", "encoder_model"),
)
_HARDWARE = (
    *("num_devices", "mx", "sequence_parallel", "memory_limit", "no_fast_path", "without", "deterministic", "tf32"),
    *("collective_timeout", "eval_batch_size_per_device", "token_budget"),
)
SCORING_SETTINGS = frozenset(
    [
        *(*_MODEL, *_ROWS, *_FILES, *_ANSWERS, *_OF_TASKS, *_HARDWARE),
        *(*ENCODING_SETTINGS, *settings_with("encodes"), *settings_with("defines_score")),
    ]
)
