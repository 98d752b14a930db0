"""A Hub repo at one commit, with its files known by their hashes, and local files to compare with them."""

import contextlib
import hashlib
import os
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from huggingface_hub import constants

from .. import output
from ..workspace.protected import LFS_ABOVE_BYTES

POINTER_START = b"version https://git-lfs.github.com/spec/v1\n"
PREUPLOAD_SAMPLE_BYTES = 512
KNOWN_HASHES = "handlerkit/sha256-1"  # Under HF_HOME. The number is the format: entries in another are not found.
SETTLED_SECONDS = 2  # Some file systems keep times no finer, so a second write could go unseen.
ANNOUNCE_ABOVE_BYTES = 2**28


class LargeFile:
    """A local file that is read only when its size does not settle a question."""

    def __init__(self, path: Path) -> None:
        self.path, self.size, self.stamp = path, path.stat().st_size, _stamp(path)

    @property
    def changed(self) -> bool:
        """Whether it was written to, replaced or removed since it was first seen."""
        return not self.path.exists() or _stamp(self.path) != self.stamp

    @cached_property
    def sha256(self) -> str:
        """Remembered between runs, so that a push of code does not read the whole model again."""
        key = hashlib.sha256(repr((self.path, self.stamp)).encode()).hexdigest()
        entry = Path(constants.HF_HOME, KNOWN_HASHES, key)
        with contextlib.suppress(OSError):
            known = entry.read_bytes()
            if len(known) == hashlib.sha256().digest_size:
                return known.hex()

        if self.size > ANNOUNCE_ABOVE_BYTES:
            output.note(f"Hashing {self.path} ({megabytes(self)})")
        settled = time.time() - self.path.stat().st_ctime >= SETTLED_SECONDS
        with self.path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").digest()
        if settled and not self.changed:
            with contextlib.suppress(OSError):  # The next push would only read the file again.
                entry.parent.mkdir(parents=True, exist_ok=True)
                entry.write_bytes(digest)
        return digest.hex()


Content = bytes | LargeFile


def size_of(content: Content) -> int:
    if isinstance(content, LargeFile):
        return content.size
    return len(content)


def megabytes(content: Content) -> str:
    return f"{size_of(content) / 1e6:,.1f} MB"


def sample_of(content: Content) -> bytes:
    """The first bytes, from which the Hub tells text from binary."""
    if isinstance(content, LargeFile):
        with content.path.open("rb") as file:
            return file.read(PREUPLOAD_SAMPLE_BYTES)
    return content[:PREUPLOAD_SAMPLE_BYTES]


def needs_lfs(content: Content) -> bool:
    return size_of(content) > LFS_ABOVE_BYTES


def is_pointer(content: Content) -> bool:
    """Whether it is what a clone without LFS holds in place of the file."""
    return isinstance(content, bytes) and content.startswith(POINTER_START)


@dataclass(frozen=True)
class RemoteFile:
    oid: str  # The git hash of the file, or of its LFS pointer.
    size: int
    lfs_sha256: str | None = None

    @property
    def digest(self) -> str:
        """The hash of the bytes themselves, however an LFS pointer to them is worded."""
        return self.lfs_sha256 or self.oid


@dataclass(frozen=True)
class Snapshot:
    repo: str
    commit: str | None = None  # None for a repo that does not exist yet, or cannot be seen.
    files: Mapping[str, RemoteFile] = field(default_factory=dict)

    def is_in_lfs(self, path: str) -> bool:
        return path in self.files and bool(self.files[path].lfs_sha256)

    def holds(self, path: str, content: Content) -> bool:
        """Whether the repo's file has these bytes, or is what this LFS pointer points to."""
        remote = self.files.get(path)
        if remote is None:
            return False
        if is_pointer(content):
            return self.entry(content).oid == remote.oid
        if size_of(content) != remote.size:
            return False
        return self.entry(content, in_lfs=self.is_in_lfs(path)).digest == remote.digest

    def entry(self, content: Content, *, in_lfs: bool = False) -> RemoteFile:
        """How this repo would list such a file."""
        if in_lfs:
            sha256, size = _sha256(content), size_of(content)
            pointer = POINTER_START + f"oid sha256:{sha256}\nsize {size}\n".encode()
            return RemoteFile(self.entry(pointer).oid, size, sha256)
        data = content.path.read_bytes() if isinstance(content, LargeFile) else content
        algorithm = "sha256" if len(self.commit or "") == 64 else "sha1"
        return RemoteFile(hashlib.new(algorithm, b"blob %d\0%s" % (len(data), data)).hexdigest(), len(data))


def differing(one: Mapping[str, RemoteFile], other: Mapping[str, RemoteFile]) -> list[str]:
    pairs = {(path, file.digest) for path, file in one.items()}
    other_pairs = {(path, file.digest) for path, file in other.items()}
    return sorted({path for path, _ in pairs ^ other_pairs})


def _sha256(content: Content) -> str:
    if isinstance(content, LargeFile):
        return content.sha256
    return hashlib.sha256(content).hexdigest()


def _stamp(path: Path) -> tuple[int, ...]:
    status = os.stat(path)
    # A program that writes to a file can put its mtime back, but not its ctime.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
