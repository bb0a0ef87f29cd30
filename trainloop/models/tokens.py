"""Adds tokens to a tokenizer, and rows for them to a model."""

import hashlib
import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from transformers import AddedToken

from trainloop.config.files import read_json_object
from trainloop.data.text.tokens import USER_TOKENS
from trainloop.errors import UsageError
from trainloop.models.device_setup import DeviceSetup, full_shape
from trainloop.models.loading import Source, quiet_transformers

logger = logging.getLogger(__name__)

_SAMPLE = "Hello world"


@dataclass
class Vocabulary:
    tokenizer: Any
    trained_ids: list[int]  # their rows train even under LoRA
    pieces: dict[int, list[int]]  # for each new token, how its text was tokenised before
    unlearned_ids: list[int] = field(default_factory=list)  # those of `trained_ids` that nobody listed

    def fingerprint(self) -> str:
        tokenizer = self.tokenizer
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else sorted(tokenizer.get_vocab().items())
        parts = [type(tokenizer).__name__, rules, tokenizer.eos_token_id, tokenizer.encode(_SAMPLE)]
        parts += [tokenizer.special_tokens_map, tokenizer.chat_template, tokenizer.init_kwargs.get(USER_TOKENS)]
        return hashlib.sha256(repr(parts).encode()).hexdigest()


def read_tokens(path: str | None) -> list[str]:
    if path is None:
        return []
    tokens = read_json_object(Path(path).expanduser()).get("tokens")
    if not isinstance(tokens, list) or not all(isinstance(token, str) and token.strip() for token in tokens):
        raise UsageError(f'{path} must look like {{"tokens": ["<START>", "<END>"]}}, with no blank token.')
    return tokens


def load_vocabulary(source: Source, tokens: list[str], adapter_folder: Path | None = None) -> Vocabulary:
    """An adapter's tokenizer passes on its added tokens, under the same ids, and its chat template."""
    if adapter_folder is not None:
        saved, known = source.tokenizer(adapter_folder), source.tokenizer().get_vocab()
        inherited = [
            token.content for _, token in sorted(saved.added_tokens_decoder.items()) if token.content not in known
        ]
        vocabulary = load_vocabulary(source, inherited + tokens)
        vocabulary.tokenizer.chat_template = saved.chat_template
        options = vocabulary.tokenizer.init_kwargs
        options[USER_TOKENS] = sorted({*options[USER_TOKENS], *saved.init_kwargs[USER_TOKENS]})
        return vocabulary
    tokens = list(dict.fromkeys(tokens))
    vocabulary = _extend(source.tokenizer(), tokens)
    if vocabulary.pieces and _disturbances(vocabulary):
        # Without legacy=True, SentencePiece drops the word-start mark from the text after an added token.
        legacy = _extend(source.tokenizer(legacy=True), tokens)
        if not _disturbances(legacy):
            logger.info("The tokenizer is loaded with legacy=True, so that added tokens leave later text unchanged.")
            legacy.tokenizer.init_kwargs["legacy"] = True  # or it would not be saved
            return legacy
        for disturbance in _disturbances(vocabulary):
            logger.warning("%s", disturbance)
    return vocabulary


def _extend(tokenizer: Any, tokens: list[str]) -> Vocabulary:
    known, already_whole = tokenizer.get_vocab(), tokenizer.get_added_vocab()
    before = {token: tokenizer.encode(token, add_special_tokens=False) for token in tokens if token not in known}
    to_add = [AddedToken(token, special=True, normalized=False) for token in tokens if token not in already_whole]
    tokenizer.add_tokens(to_add, special_tokens=True)
    tokenizer.init_kwargs[USER_TOKENS] = sorted({*tokenizer.init_kwargs.get(USER_TOKENS, []), *tokens})
    ids = {token: tokenizer.convert_tokens_to_ids(token) for token in tokens}
    for token, token_id in ids.items():
        if (encoded := tokenizer.encode(token, add_special_tokens=False)) != [token_id]:
            split = tokenizer.convert_ids_to_tokens(encoded)
            raise UsageError(f"The tokenizer still splits the added token {token!r} into {split}. Choose another.")
    return Vocabulary(tokenizer, sorted(ids.values()), {ids[token]: pieces for token, pieces in before.items()})


def _disturbances(vocabulary: Vocabulary) -> list[str]:
    tokenizer = vocabulary.tokenizer
    alone = tokenizer.tokenize(_SAMPLE)
    after = {token: tokenizer.tokenize(token + _SAMPLE)[1:] for token in map(tokenizer.decode, vocabulary.pieces)}
    return [
        f"The added token {token} changes how the text after it is tokenised: {pieces} instead of {alone}."
        for token, pieces in after.items()
        if pieces != alone
    ]


def grow_embeddings(model: Any, vocabulary: Vocabulary) -> None:
    """Only ever grow: many models have spare rows beyond their tokenizer."""
    if max(vocabulary.trained_ids, default=0) >= full_shape(model.get_input_embeddings().weight)[0]:
        with quiet_transformers():
            model.resize_token_embeddings(len(vocabulary.tokenizer), mean_resizing=False)


@torch.no_grad()
def add_token_rows(model: Any, vocabulary: Vocabulary, setup: DeviceSetup) -> None:
    """Start each new token as the mean of its old pieces: distinct from the others, and the same on any engine."""
    old_rows = full_shape(model.get_input_embeddings().weight)[0]
    grow_embeddings(model, vocabulary)
    if not vocabulary.trained_ids:
        return
    for layer in filter(None, [model.get_input_embeddings(), model.get_output_embeddings()]):
        with setup.gathered(layer.parameters()):
            # As transformers fills them when it loads an adapter onto the untouched base.
            for tensor in layer.parameters():
                tensor[old_rows:] = tensor[:old_rows].mean(0, dtype=torch.float32)
            for token_id, pieces in vocabulary.pieces.items():
                layer.weight[token_id] = layer.weight[pieces].mean(0, dtype=torch.float32)


@torch.no_grad()
def untrained_tokens(model: Any, tokenizer: Any, candidates: list[int], setup: DeviceSetup) -> list[int]:
    """Those of `candidates` whose embedding is nearly zero, or a near copy of another special token's."""
    embedding = model.get_input_embeddings()
    size = full_shape(embedding.weight)[0]  # a text model's tokenizer may know an image token that it has no row for
    special = sorted(token for token in {*tokenizer.added_tokens_decoder, *candidates} if token < size)
    with setup.gathered(embedding.parameters()):
        rows, typical_norm = embedding.weight[special].float(), embedding.weight[:4096].float().norm(dim=1).median()
    directions = torch.nn.functional.normalize(rows, dim=1)
    similarity = (directions @ directions.T).fill_diagonal_(0).amax(1)
    untrained = (rows.norm(dim=1) < 0.01 * typical_norm) | (similarity > 0.999)
    return [i for i, flagged in zip(special, untrained, strict=True) if flagged and i in candidates]
