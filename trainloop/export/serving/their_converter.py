"""Converts any family with llama.cpp's own script, and then gives the result the run's template, tokens and stops."""

import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf

from trainloop.checkpoint.atomic import ASIDE
from trainloop.errors import TrainingError, UsageError
from trainloop.export.exported import Export
from trainloop.export.merging import Standalone
from trainloop.export.serving import gguf_model, gguf_vocabulary
from trainloop.export.serving.prompting import Prompting
from trainloop.models.loading import Source

SENTENCEPIECE = "tokenizer.model"
_WRITTEN_ANEW = ("GGUF.", gguf.Keys.General.ARCHITECTURE, gguf.Keys.Tokenizer.CHAT_TEMPLATE)


def write_gguf(script: Path, merged: Standalone, prompting: Prompting, name: str, path: Path) -> None:
    with TemporaryDirectory(dir=path.parent.parent, prefix=f"{ASIDE}converter-") as scratch:
        model, converted = Path(scratch, "model"), Path(scratch, "converted.gguf")
        model.mkdir()
        merged.save(model)
        (model / "README.md").unlink(missing_ok=True)  # the script would copy the card's fields
        if file := _sentencepiece_file(merged.export):
            shutil.copyfile(file, model / SENTENCEPIECE)

        flags = ["--outfile", str(converted), "--outtype", "f16", "--model-name", name]
        words = [sys.executable, str(script), str(model), *flags]
        done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if done.returncode or not converted.is_file():
            last_lines = "\n".join(done.stderr.strip().splitlines()[-3:])
            raise TrainingError(
                f"{script} has failed, so nothing was written:\n{last_lines}\n"
                "Install what it lacks into this Python, or update llama.cpp if it does not know the model."
            )
        shutil.rmtree(model)
        _copy_with_prompting(converted, path, prompting, gguf_model.unsupported_window(merged.model.config))


def _sentencepiece_file(export: Export) -> Path | None:
    """The script needs it for some families, and transformers no longer saves it."""
    with suppress(UsageError):
        return export.source.find_file(SENTENCEPIECE) or Source(
            export.started_from(), export.trust_remote_code, revision=export.revision
        ).find_file(SENTENCEPIECE)
    return None


def _copy_with_prompting(source: Path, target: Path, prompting: Prompting, context: int | None) -> None:
    reader = gguf.GGUFReader(source)
    fields = reader.fields
    architecture = fields[gguf.Keys.General.ARCHITECTURE].contents()
    writer = gguf.GGUFWriter(target, architecture)
    tokens, kinds = (fields[key].contents() for key in (gguf.Keys.Tokenizer.LIST, gguf.Keys.Tokenizer.TOKEN_TYPE))
    gguf_vocabulary.write_prompting(writer, prompting, tokens, kinds)
    if context:
        writer.add_context_length(context)

    for name, field in fields.items():
        if not (name in writer.kv_data[0] or name.startswith(_WRITTEN_ANEW)):
            item_type = field.types[-1] if field.types[0] == gguf.GGUFValueType.ARRAY else None
            writer.add_key_value(name, field.contents(), field.types[0], sub_type=item_type)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    gguf_model.finish(writer)
