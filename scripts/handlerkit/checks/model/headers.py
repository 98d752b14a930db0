"""Tensors' names and shapes from safetensors headers, and a tokenizer's vocabulary. No weights are read."""

import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ...common.files import read_text
from ...common.source import Source, Unreachable
from .own_repo import OwnRepo

Shapes = dict[str, tuple[int, ...]]
MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
DAMAGED = "has a {} that is cut short, is a Git LFS pointer, or is not safetensors. Get it again."


def read_shapes(source: Source, names: Iterable[str], own: OwnRepo) -> Shapes:
    def read(name: str) -> Shapes:
        if source.local or source.offline:
            path = source.file(name)
            remote = own.placeholders.get(path)
            return _on_hub(remote, name, remote.revision) if remote else _on_disk(source, path)
        return _on_hub(source, name, source.commit)

    with ThreadPoolExecutor(16) as pool:
        return {key: shape for shapes in pool.map(read, names) for key, shape in shapes.items()}


def read_vocab(source: Source) -> dict[str, int] | None:
    """Each token and its id, with the added ones. None for a kind of tokenizer file that is not read here."""
    try:
        if (vocab := _stored_vocab(source)) is None:
            return None
        if "added_tokens.json" in source.files:
            vocab = source.read_json("added_tokens.json") | vocab
        config = source.read_json("tokenizer_config.json") if "tokenizer_config.json" in source.files else {}
        added = config.get("added_tokens_decoder") or {}
        vocab = {token["content"]: int(index) for index, token in added.items()} | vocab
        for role in ("bos", "eos", "unk", "pad"):  # transformers gives a new id to one that the vocabulary lacks.
            token = config.get(f"{role}_token")
            if text := token.get("content") if isinstance(token, dict) else token:
                vocab.setdefault(text, max(vocab.values(), default=-1) + 1)
        return {token: int(index) for token, index in vocab.items()}
    except (KeyError, TypeError, AttributeError, IndexError):
        raise source.error("has tokenizer files that hold no vocabulary. Save the tokenizer again.") from None


def read_pieces(source: Source, name: str) -> list[str]:
    from sentencepiece import SentencePieceProcessor

    try:
        model = SentencePieceProcessor(model_proto=source.file(name).read_bytes())
    except RuntimeError:
        raise source.error(f"has a {name} that is damaged or is a Git LFS pointer. Get it again.") from None
    return [model.id_to_piece(index) for index in range(model.get_piece_size())]


def _stored_vocab(source: Source) -> dict[str, Any] | None:
    if "tokenizer.json" in source.files:
        table = source.read_json("tokenizer.json")
        stored = table["model"]["vocab"]
        vocab = stored if isinstance(stored, dict) else {entry[0]: index for index, entry in enumerate(stored)}
        return vocab | {token["content"]: token["id"] for token in table.get("added_tokens") or ()}
    if "vocab.json" in source.files:
        return source.read_json("vocab.json")
    if "vocab.txt" in source.files:
        return {token: index for index, token in enumerate(read_text(source.file("vocab.txt")).split("\n")) if token}
    if "spiece.model" in source.files:
        return {piece: index for index, piece in enumerate(read_pieces(source, "spiece.model"))}
    return None


def _on_disk(source: Source, path: Path) -> Shapes:
    with path.open("rb") as file:
        size = int.from_bytes(file.read(8), "little")
        header = file.read(size) if size <= MAX_HEADER_BYTES else b""
    try:
        tensors = {key: entry for key, entry in json.loads(header).items() if key != "__metadata__"}
        end = max((entry["data_offsets"][1] for entry in tensors.values()), default=0)
        if 8 + size + end == path.stat().st_size:
            return {key: tuple(entry["shape"]) for key, entry in tensors.items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        pass
    raise source.error(DAMAGED.format(path.name))


def _on_hub(source: Source, name: str, commit: str | None) -> Shapes:
    import httpx2
    from huggingface_hub import errors, parse_safetensors_file_metadata

    path = Path(source.subfolder, name).as_posix()
    try:
        header = parse_safetensors_file_metadata(
            source.location, path, repo_type=source.repo_type, revision=commit, token=source.token
        )
    except errors.SafetensorsParsingError:
        raise source.error(DAMAGED.format(name)) from None
    except errors.GatedRepoError:
        raise source.error("is gated. Accept its terms on the Hub, and set HF_TOKEN to your token.") from None
    except (OSError, httpx2.HTTPError) as error:
        cause = (str(error) or type(error).__name__).splitlines()[0]
        raise Unreachable(source, f"has a {name} whose header could not be read ({cause}). Retry.") from error
    return {key: tuple(tensor.shape) for key, tensor in header.tensors.items()}
