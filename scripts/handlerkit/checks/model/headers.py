"""Tensors' names and shapes from safetensors headers, and a tokenizer's vocabulary. No weights are read."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ...common import vocab
from ...common.source import BAD_FILE, Source, SourceError, Unreachable, first_line, gated_error

Shapes = dict[str, tuple[int, ...]]
MAX_HEADER_BYTES = 100_000_000  # The format's own limit.


def read_shapes(source: Source, names: Iterable[str], placeholders: Mapping[Path, Source]) -> Shapes:
    """`placeholders` are empty local files, each with the Hub source that has the real one."""
    shapes: Shapes = {}
    with ThreadPoolExecutor(16) as pool:
        for in_file in pool.map(lambda name: _read_header(source, name, placeholders), names):
            shapes |= in_file
    return shapes


def read_vocab(source: Source) -> dict[str, int] | None:
    """Each token and its id, with the added ones. None for a kind of tokenizer file that is not read here."""
    try:
        stored = vocab.stored_vocab(source)
        if stored is None and "spiece.model" in source.files:
            stored = {piece: index for index, piece in enumerate(read_pieces(source, "spiece.model"))}
        if stored is None:
            return None
        return {token: int(index) for token, index in _with_added_tokens(source, stored).items()}
    except vocab.MALFORMED:
        problem = "has tokenizer files that hold no vocabulary."
        raise source.error(problem, "Save the tokenizer again.", kind=BAD_FILE) from None


def read_pieces(source: Source, name: str) -> list[str]:
    from sentencepiece import SentencePieceProcessor

    try:
        model = SentencePieceProcessor(model_proto=source.file(name).read_bytes())
    except RuntimeError:
        problem = f"has a {name} that is damaged or is a Git LFS pointer."
        raise source.error(problem, "Get it again.", kind=BAD_FILE) from None
    return [model.id_to_piece(index) for index in range(model.get_piece_size())]


def _with_added_tokens(source: Source, stored: dict[str, Any]) -> dict[str, Any]:
    tokens = vocab.added_tokens(source) | stored
    for role in ("bos", "eos", "unk", "pad"):
        token = vocab.special_token(source, role)
        if token and token not in tokens:  # transformers gives it a new id.
            tokens[token] = max(tokens.values(), default=-1) + 1
    return tokens


def _read_header(source: Source, name: str, placeholders: Mapping[Path, Source]) -> Shapes:
    if not source.local and not source.offline:
        return _on_hub(source, name, source.commit)
    path = source.file(name)
    if path in placeholders:
        remote = placeholders[path]
        return _on_hub(remote, name, remote.revision)
    return _on_disk(source, path)


def _on_disk(source: Source, path: Path) -> Shapes:
    from huggingface_hub import errors, parse_local_safetensors_file_metadata

    with path.open("rb") as file:
        header_size = int.from_bytes(file.read(8), "little")
    if header_size > MAX_HEADER_BYTES:
        raise _damaged(source, path.name)
    try:
        tensors = parse_local_safetensors_file_metadata(path).tensors
        # The parser reads the header alone, so it passes a file that is cut after it.
        data_size = max((tensor.data_offsets[1] for tensor in tensors.values()), default=0)
    except (errors.SafetensorsParsingError, AttributeError, TypeError, IndexError):  # Or JSON that is no header.
        raise _damaged(source, path.name) from None
    if path.stat().st_size != 8 + header_size + data_size:
        raise _damaged(source, path.name)
    return {key: tuple(tensor.shape) for key, tensor in tensors.items()}


def _on_hub(source: Source, name: str, commit: str | None) -> Shapes:
    import httpx2
    from huggingface_hub import errors, parse_safetensors_file_metadata

    path = Path(source.subfolder, name).as_posix()
    try:
        header = parse_safetensors_file_metadata(
            source.location, path, repo_type=source.repo_type, revision=commit, token=source.token
        )
    except errors.SafetensorsParsingError:
        raise _damaged(source, name) from None
    except errors.GatedRepoError:
        raise gated_error(source) from None
    except (OSError, httpx2.HTTPError) as error:
        problem = f"has a {name} whose header could not be read ({first_line(error)})."
        raise Unreachable(source, problem, "Retry.") from error
    return {key: tuple(tensor.shape) for key, tensor in header.tensors.items()}


def _damaged(source: Source, name: str) -> SourceError:
    problem = f"has a {name} that is cut short, is a Git LFS pointer, or is not safetensors."
    return source.error(problem, "Get it again.", kind=BAD_FILE)
