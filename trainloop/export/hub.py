"""Uploads an export to the Hugging Face hub."""

from pathlib import Path
from tempfile import TemporaryDirectory

from huggingface_hub import HfApi
from huggingface_hub.utils import HFValidationError, validate_repo_id

from trainloop.checkpoint.atomic import explaining_write_errors
from trainloop.errors import TrainingError, UsageError, describe
from trainloop.export.exported import Export
from trainloop.export.merging import merge
from trainloop.models.integrity import EXPORT_RECORD


def upload(export: Export, repo: str, is_public: bool, merges: bool) -> str:
    """Returns the repository's address. Only the files that trainloop wrote go up."""
    try:
        validate_repo_id(repo)
    except HFValidationError as error:
        raise UsageError(f"--repo {repo} is no name on the hub. Write it as owner/model. {error}") from None
    if not export.record:
        raise UsageError(f"trainloop did not export {export.name}, so it has no model card. Use `hf upload`.")
    if export.checkpoint and "chat" not in export.record:
        raise UsageError("Only the run's own export has this task's whole model card. Give the run's folder.")
    if not (merges and export.adapter):
        if export.adapter and Path(str(export.adapter.options.get("base_model_name_or_path"))).is_absolute():
            raise UsageError(
                "The adapter's base model is a folder here, which nobody else could load. "
                "Add --merge to upload the whole model."
            )
        return _upload_files(export.folder, [*export.record.get("files", []), EXPORT_RECORD], repo, is_public)
    export.require_language_model("export --merge")
    with TemporaryDirectory(prefix="trainloop-merged-") as scratch:
        with explaining_write_errors(Path(scratch), then="export again, perhaps with TMPDIR set to a larger disk"):
            merge(export).save(Path(scratch))
        return _upload_files(Path(scratch), [path.name for path in Path(scratch).iterdir()], repo, is_public)


def _upload_files(folder: Path, names: list[str], repo: str, is_public: bool) -> str:
    api = HfApi()
    try:
        url = api.create_repo(repo, private=not is_public, exist_ok=True)
        existing = api.model_info(url.repo_id)
        if not is_public and not existing.private:
            raise UsageError(f"{url.repo_id} exists, and is public. Add --public, or choose another --repo.")
        # A loader that finds both an adapter and a whole model may take the stale one.
        stale = ["*.safetensors", "*.safetensors.index.json", "adapter_config.json", "config.json"]
        api.upload_folder(
            repo_id=url.repo_id,
            folder_path=folder,
            allow_patterns=names,
            delete_patterns=stale,
            commit_message="Upload a model trained with trainloop",
        )
    except UsageError:
        raise
    except Exception as error:  # its HTTP library has classes of its own
        advice = "Check the network, and log in with `hf auth login` and a token that may write there."
        raise TrainingError(f"Cannot upload to {repo}. {advice} The cause: {describe(error)}") from None
    return f"{url} ({'private' if existing.private else 'public'})"
