"""Images and sounds: `--image`, `--audio`, and files or folders that are the input, so that nobody types base64."""

import base64
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from .. import output
from ..common.hosting.worker import SOUND_SIGNATURES
from ..common.server import rules
from ..errors import Failure, RequestFailed, UsageError
from ..workspace.request_file import Line
from .fields import Fields, types_of

KINDS = {
    "image": (".png", ".jpg", ".jpeg", ".jfif", ".webp", ".gif", ".bmp", ".tif", ".tiff", ".avif", ".heic", ".heif"),
    "audio": (".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".webm", ".m4a", ".aif", ".aiff"),
}
# Where files go when the handler's own fields cannot be known: the field for one file, and that for several.
USUAL_FIELDS: dict[str, dict[str, Any]] = {
    "image": {"image": {}, "images": {"type": "array"}},
    "audio": {"audio_base64": {}},
}
SIGNATURES = {
    rb"\x89PNG": "image/png",
    rb"\xff\xd8\xff": "image/jpeg",
    rb"GIF8": "image/gif",
    rb"RIFF....WEBP": "image/webp",
    **SOUND_SIGNATURES,
}
NO_BODY: Any = ...  # The request is the file itself. Unlike `object()`, this is still itself after pickling.


def kind_of(path: Path) -> str | None:
    """By its name, so that a damaged file gets an error line and is not passed over."""
    for kind, suffixes in KINDS.items():
        if path.suffix.lower() in suffixes:
            return kind
    return None


def is_media(path: Path) -> bool:
    return path.is_dir() or kind_of(path) is not None


def media_files(paths: Sequence[Path]) -> Iterator[Path]:
    for path in paths:
        if not path.exists():
            raise UsageError(f"There is no {path}.", "Give the path of a file or a folder.")
        if not is_media(path):
            problem = f"{path} is not an image or a sound, and only those can be given several at a time."
            raise UsageError(problem, "Give one file of requests. To add a field to each, use --set NAME=VALUE.")
        if path.is_dir():
            yield from _in_folder(path)
        else:
            yield path


def _in_folder(folder: Path) -> Iterator[Path]:
    found = others = 0
    for path in _visible_files(folder):
        if kind_of(path):
            found += 1
            yield path
        else:
            others += 1
    if not found:
        suffixes = " ".join(KINDS["image"] + KINDS["audio"])
        raise UsageError(f"{folder} holds no image or sound.", f"Their names must end in one of {suffixes}.")
    if others:
        output.note(f"Files in {folder} that are neither images nor sounds, and were left out: {others:,}.")


def _visible_files(folder: Path) -> Iterator[Path]:
    """In the order of their names. The hidden ones include the `._photo.jpg` that macOS puts beside each."""
    for name in sorted(os.listdir(folder)):
        path = folder / name
        if name.startswith("."):
            continue
        if path.is_dir() and not path.is_symlink():
            yield from _visible_files(path)
        else:
            yield path


def content_type(data: bytes) -> str | None:
    for signature, name in SIGNATURES.items():
        if re.match(signature, data, re.DOTALL):
            return name
    return None


class Attachments:
    """The files that go into every request, in place of any media of their kind that it has."""

    def __init__(self, target: Fields, files: dict[str, list[bytes]]) -> None:
        self._target = target
        self.files = files  # By kind.
        self._fields: dict[str, Any] = {}
        self._replaced: set[str] = set()
        for kind, contents in files.items():
            self._place(kind, [base64.b64encode(data).decode() for data in contents])
        self._digest = hashlib.sha256(json.dumps(self._fields).encode()).digest()

    @classmethod
    def read(cls, target: Fields, images: list[Path], audio: list[Path]) -> Self:
        given = {"image": images, "audio": audio}
        return cls(target, {kind: list(map(_read, paths)) for kind, paths in given.items() if paths})

    def body_for(self, path: Path) -> Any:
        """The body of a line that is one media file. Raises if the handler has no place for it."""
        kind = kind_of(path)
        assert kind
        if kind in self.files:
            raise UsageError(f"--{kind} and {path} would fill the same field.", f"Leave out --{kind}.")
        self._fields_for(kind, f"Leave out {path}.")
        return self.empty_body(1 + len(self.files))

    def encode(self, *lines: Line) -> tuple[bytes, str]:
        """The bytes to post, and their content type. Several lines make a batch."""
        if lines[0].body is NO_BODY:
            [(kind, [data])] = self._with(lines[0].file).files.items()
            return data, content_type(data) or f"{kind}/x-{kind}"
        bodies = [self._with(line.file)._attach(line.body) for line in lines]
        body = bodies[0]
        if len(bodies) > 1:
            shared = {name: value for each in bodies for name, value in each.items()}
            body = shared | {"inputs": [each["inputs"] for each in bodies]}
        return json.dumps(body).encode(), rules.JSON

    def fingerprint(self, line: Line) -> str:
        """Equal for requests that say the same, however their file was laid out."""
        try:
            digest = self._with(line.file)._digest
        except RequestFailed:
            return "unreadable"  # Its line will fail, and never be journalled.
        text = "" if line.body is NO_BODY else json.dumps(line.body)
        return hashlib.sha256(digest + text.encode()).hexdigest()[:32]

    def _with(self, path: Path | None) -> "Attachments":
        if path is None:
            return self
        return Attachments(self._target, self.files | {str(kind_of(path)): [_read(path, RequestFailed)]})

    def empty_body(self, file_count: int) -> Any:
        if file_count == 1 and not self._target.declared:
            return NO_BODY
        return {"inputs": {}}

    def _fields_for(self, kind: str, fix: str) -> dict[str, Any]:
        declared = self._target.declared
        if not declared:
            return USUAL_FIELDS[kind]
        fields = {name: field for name, field in declared.items() if field.get("x-media") == kind}
        if not fields:  # It may take base64 as plain text, and decode that itself.
            fields = {name: declared[name] for name in USUAL_FIELDS[kind] if name in declared}
        if not fields:
            raise UsageError(f"The handler declares no {kind} field.", fix)
        return fields

    def _place(self, kind: str, values: list[str]) -> None:
        fields = self._fields_for(kind, f"Leave out --{kind}.")
        single = [name for name, field in fields.items() if types_of(field) != {"array"}]
        several = [name for name, field in fields.items() if "array" in types_of(field)]
        if len(values) == 1 and single:
            self._fields[single[0]] = values[0]
        elif several:
            self._fields[several[0]] = values
        else:
            raise UsageError(f"--{kind} was given {len(values)} times, but a request takes one such file.", "Give one.")
        for name, field in fields.items():
            self._replaced.update([name, *field.get("x-aliases", [])])

    def _attach(self, body: Any) -> Any:
        if not self._fields or not isinstance(body, dict):  # The server refuses any other body, and says why.
            return body
        body = _without(body, self._replaced)
        if isinstance(body.get("parameters"), dict):
            body["parameters"] = _without(body["parameters"], self._replaced)
        inputs = body.get("inputs")
        if inputs is None:
            inputs = {}
        is_batch = isinstance(inputs, list)
        items = [self._attach_to_item(item) for item in (inputs if is_batch else [inputs])]
        body["inputs"] = items if is_batch else items[0]
        if not all(isinstance(item, dict) for item in items):
            body |= self._fields  # Bare text has no place for them, but the top level serves every item.
        return body

    def _attach_to_item(self, item: Any) -> Any:
        if isinstance(item, dict):
            return _without(item, self._replaced) | self._fields
        media_type = isinstance(item, str) and content_type(decode_base64(item))
        if media_type:
            kind = media_type.partition("/")[0]
            return self._fields if kind in self.files else item
        # Where a bare `inputs` would be taken for the file, text beside a file can only be the question.
        declared = self._target.declared or {}
        if any(declared.get(name, {}).get("x-bare") for name in self._replaced):
            for name in ("text", "prompt"):
                if name in declared:
                    return {name: item} | self._fields
        return item


def decode_base64(text: str) -> bytes:
    """The bytes of base64 or of a data URL; none if it is neither."""
    try:
        return base64.b64decode(re.sub(r"^data:[^,]*,|\s", "", text), validate=True)
    except ValueError:
        return b""


def _read(path: Path, failure: type[Failure] = UsageError) -> bytes:
    try:
        data = path.expanduser().read_bytes()
    except OSError as error:
        raise failure(f"Cannot read {path}: {error.strerror}.", "Give the path of a file.") from None
    if not data:
        raise failure(f"{path} is empty.", "Give a file that holds an image or audio.")
    return data


def _without(fields: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}
