"""Uploads an export to the Hugging Face hub. Of a repository's files, only those of its model are ever replaced."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.utils import HFValidationError, validate_repo_id

from trainloop.checkpoint.atomic import explaining_write_errors
from trainloop.config.files import read_json_object
from trainloop.errors import TrainingError, UsageError, abridge, describe
from trainloop.exports.card import CARD, is_unedited_card
from trainloop.exports.exported import Export
from trainloop.exports.merging import merge
from trainloop.models.integrity import EXPORT_RECORD, read_record
from trainloop.models.lora.saved import CONFIG
from trainloop.monitor.events import to_json

logger = logging.getLogger(__name__)

CARD_BESIDE_A_README = "trainloop-card.md"
# What loaders look for. One that finds a stale file of these beside the new ones may take it.
_OF_A_MODEL = (
    *("model*.safetensors", "model*.index.json", "pytorch_model*", "consolidated*.safetensors", "params.json"),
    *("adapter_model.*", CONFIG, "config.json", "generation_config.json", "hypernetwork.*", EXPORT_RECORD),
    *("tokenizer.json", "tokenizer.model*", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("vocab.json", "vocab.txt", "merges.txt", "spiece.model", "sentencepiece.bpe.model", "tekken.json"),
    *("chat_template.jinja", "chat_template.json", "*processor_config.json"),
    *("modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"),
)

Files = dict[str, Path | bytes]  # by their names in the repository


@dataclass
class Destination:
    repo: str
    is_public: bool
    overwrite: bool


def upload(export: Export, destination: Destination, merges: bool) -> list[str]:
    """Returns what has happened, in sentences."""
    try:
        validate_repo_id(destination.repo)
    except HFValidationError as error:
        raise UsageError(f"--repo {destination.repo} is no name on the hub. Write it as owner/model. {error}") from None
    if not export.record:
        raise UsageError(f"trainloop did not export {export.name}, so it has no model card. Use `hf upload`.")
    if export.checkpoint and "chat" not in export.record:
        raise UsageError("Only the run's own export has this task's whole model card. Give the run's folder.")
    if not (merges and export.adapter):
        return _commit(_files_to_publish(export.folder), export, destination)
    export.require_language_model("export --merge")
    with TemporaryDirectory(prefix="trainloop-merged-") as scratch:
        with explaining_write_errors(Path(scratch), then="export again, perhaps with TMPDIR set to a larger disk"):
            merge(export).save(Path(scratch))
        return _commit(_files_to_publish(Path(scratch)), export, destination)


def _files_to_publish(folder: Path) -> Files:
    """Those that trainloop wrote. None of them names a local path."""
    record = read_record(folder)
    names = [name for name in record.get("files", []) if (folder / name).is_file()]
    for name in filter(lambda name: _names_a_local_model(folder / name), names.copy()):
        subfolder = PurePosixPath(name).parent.name
        if not subfolder:
            fix = "Add --merge to upload the whole model." if name == CONFIG else "Train on a model from the hub."
            raise UsageError(f"{folder / name} names a model by its folder here, which nobody else could load. {fix}")
        names = [other for other in names if not other.startswith(f"{subfolder}/")]  # the model is whole without it

    files: Files = {name: folder / name for name in [*names, EXPORT_RECORD]}
    if names != record.get("files"):
        checksums = {name: value for name, value in record.get("checksums", {}).items() if name in names}
        files[EXPORT_RECORD] = to_json(record | {"files": names, "checksums": checksums}, indent=2).encode()
    return files


def _names_a_local_model(file: Path) -> bool:
    if file.name not in (CONFIG, "hypernetwork.json"):
        return False
    content = read_json_object(file)
    models = [content.get("base_model_name_or_path"), content.get("base_model")]
    models.append(content.get("settings", {}).get("encoder_model"))
    return any(Path(model).is_absolute() for model in models if model)


def _commit(files: Files, export: Export, destination: Destination) -> list[str]:
    api, sentences = HfApi(), []
    with _explaining_failures(destination.repo):
        url = api.create_repo(destination.repo, private=not destination.is_public, exist_ok=True)
        repo, existing = url.repo_id, api.model_info(url.repo_id)
        if not destination.is_public and not existing.private:
            raise UsageError(f"{repo} exists, and is public. Add --public, or choose another --repo.")
        present = [file.rfilename for file in existing.siblings or []]

        if CARD in present and CARD in files:
            readme = Path(api.hf_hub_download(repo, CARD, revision=existing.sha))
            if not is_unedited_card(readme.read_text(encoding="utf-8", errors="replace")):
                files[CARD_BESIDE_A_README] = files.pop(CARD)
                sentences.append(f"The repository's own {CARD} stays. The model card is {CARD_BESIDE_A_README}.")
        replaced = [name for name in present if name in files]
        stale = [name for name in present if name not in files and _is_of_a_model(name)]
        if (replaced or stale) and not destination.overwrite:
            raise UsageError(
                f"{repo} already holds a model. Add --overwrite to replace {abridge(sorted(replaced + stale), 30)}, "
                "or choose another --repo."
            )

        if system_prompt := export.settings.get("system_prompt"):
            logger.warning("The run's system prompt is published with the model: %r", system_prompt)
        additions = [CommitOperationAdd(name, content) for name, content in files.items()]
        api.create_commit(
            repo,
            [*additions, *map(CommitOperationDelete, stale)],
            commit_message="Upload a model trained with trainloop",
            parent_commit=existing.sha,  # fails if the repository has changed since it was listed
        )
    for what, names in {"Replaced": replaced, "Removed": stale}.items():
        if names:
            sentences.append(f"{what}: {', '.join(sorted(names))}.")
    return [*sentences, f"Uploaded to {url} ({'private' if existing.private else 'public'})."]


def _is_of_a_model(name: str) -> bool:
    return "/" not in name and any(fnmatchcase(name, pattern) for pattern in _OF_A_MODEL)


@contextmanager
def _explaining_failures(repo: str) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except Exception as error:  # its HTTP library has classes of its own
        advice = "Check the network, and log in with `hf auth login` and a token that may write there."
        raise TrainingError(f"Cannot upload to {repo}. {advice} The cause: {describe(error)}") from None
