"""A Hub repo at one commit: its files, known by their hashes."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, field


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

    def entry(self, data: bytes) -> RemoteFile:
        """How this repo would list a file with these bytes."""
        algorithm = "sha256" if len(self.commit or "") == 64 else "sha1"
        return RemoteFile(hashlib.new(algorithm, b"blob %d\0%s" % (len(data), data)).hexdigest(), len(data))


def differing(one: Mapping[str, RemoteFile], other: Mapping[str, RemoteFile]) -> list[str]:
    pairs = {(path, file.digest) for path, file in one.items()}
    other_pairs = {(path, file.digest) for path, file in other.items()}
    return sorted({path for path, _ in pairs ^ other_pairs})
