"""The settings that `evaluate` and `compare` use. No others are flags of theirs."""

from trainloop.config.groups import ENCODING_SETTINGS
from trainloop.config.tasks import settings_with

BASE = "base"  # as --baseline, the bare model; in the results, the first baseline

_MODEL = ("model_name", "revision", "trust_remote_code", "load_in_4bit", "quantize_experts", "special_token_path")
_ROWS = ("test_path", "keep_seen_test_rows", "max_test_rows", "test_sample", "chat_template", "image_folder")
_FILES = ("sheet", "encoding", "skip_bad_rows", "cache_dir")
_ANSWERS = ("metrics", "num_samples", "max_new_tokens", "seed")
_OF_TASKS = ("with_images", "label_names", "multi_label", "pooling", "similarity", "encoder_model")
_DEVICES = ("num_devices", "mx", "sequence_parallel", "deterministic", "tf32", "collective_timeout")
_MEMORY = ("memory_limit", "no_fast_path", "without", "eval_batch_size_per_device", "token_budget")
SCORING_SETTINGS = frozenset(_MODEL + _ROWS + _FILES + _ANSWERS + _OF_TASKS + _DEVICES + _MEMORY).union(
    ENCODING_SETTINGS, settings_with("encodes"), settings_with("defines_score")
)
