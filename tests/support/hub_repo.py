"""A repo on the loopback Hub: commits, refs, and git's rules for ignored and LFS files."""

import hashlib
import itertools
import textwrap
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pathspec import GitIgnoreSpec

LFS_PATTERNS = (
    "*.bin",
    "*.ckpt",
    "*.gz",
    "*.h5",
    "*.model",
    "*.npy",
    "*.onnx",
    "*.pkl",
    "*.pt",
    "*.safetensors",
    "*.zip",
)
GITATTRIBUTES = "".join(f"{pattern} filter=lfs diff=lfs merge=lfs -text\n" for pattern in LFS_PATTERNS)
LFS_ABOVE_BYTES = 10 * 2**20
_serial = itertools.count()


@dataclass(frozen=True)
class Blob:
    data: bytes
    lfs: bool = False

    @cached_property
    def sha256(self):
        return hashlib.sha256(self.data).hexdigest()

    @property
    def stored(self):
        """What git holds: the bytes, or an LFS pointer to them."""
        if not self.lfs:
            return self.data
        return f"version https://git-lfs.github.com/spec/v1\noid sha256:{self.sha256}\nsize {len(self.data)}\n".encode()

    @cached_property
    def oid(self):
        return hashlib.sha1(b"blob %d\0%s" % (len(self.stored), self.stored)).hexdigest()

    @property
    def etag(self):
        return self.sha256 if self.lfs else self.oid


@dataclass(frozen=True)
class Commit:
    sha: str
    parent: "Commit | None"
    tree: dict  # Path -> Blob.
    title: str
    description: str = ""

    @property
    def files(self):
        return {path: blob.data for path, blob in self.tree.items()}

    @property
    def history(self):
        """This commit and its ancestors, newest first."""
        return [self, *(self.parent.history if self.parent else [])]

    @property
    def changed(self):
        before = self.parent.tree if self.parent else {}
        return {path for path in before.keys() | self.tree.keys() if before.get(path) != self.tree.get(path)}

    def ignores(self, path):
        return GitIgnoreSpec.from_lines(self._lines(".gitignore")).match_file(path)

    def routes_to_lfs(self, path, size, sample):
        patterns = [line.split()[0] for line in self._lines(".gitattributes") if "filter=lfs" in line]
        return size > LFS_ABOVE_BYTES or b"\0" in sample[:512] or GitIgnoreSpec.from_lines(patterns).match_file(path)

    def _lines(self, path):
        return self.tree[path].data.decode().splitlines() if path in self.tree else []


class Repo:
    def __init__(self, repo_id, *, private=False, gated=False):
        self.id, self.private, self.gated = repo_id, private, gated
        self.granted = set()  # Users who may read it although it is gated.
        self.commits, self.refs, self.pull_requests = {}, {}, []
        self.record("main", None, {".gitattributes": Blob(GITATTRIBUTES.encode())}, "initial commit")

    @property
    def head(self):
        return self.refs["main"]

    @property
    def files(self):
        return self.head.files

    def at(self, revision):
        """The commit that a ref, a hash or the start of one names; None if there is none."""
        matches = (commit for sha, commit in self.commits.items() if len(revision) >= 5 and sha.startswith(revision))
        return self.refs.get(revision) or next(matches, None)

    def commit(self, files, title="Edit on the Hub", *, lfs=(), ref="main"):
        """Change files, as someone else would. `files` is a folder, or maps paths to bytes, text or None to delete."""
        if isinstance(files, Path):
            files = {
                each.relative_to(files).as_posix(): each.read_bytes() for each in files.rglob("*") if each.is_file()
            }
        parent = self.refs.get(ref, self.head)
        tree = dict(parent.tree)
        for path, content in files.items():
            if content is None:
                del tree[path]
                continue
            data = content if isinstance(content, bytes) else textwrap.dedent(content).encode()
            tree[path] = Blob(data, path in lfs or parent.routes_to_lfs(path, len(data), data))
        return self.record(ref, parent, tree, title)

    def record(self, ref, parent, tree, title, description=""):
        sha = hashlib.sha1(f"{self.id} {next(_serial)} {title}".encode()).hexdigest()
        self.commits[sha] = self.refs[ref] = Commit(sha, parent, tree, title, description)
        return self.commits[sha]

    def merge(self, number):
        request = self.pull_requests[number - 1]
        request["status"] = "merged"
        proposed = self.refs[f"refs/pr/{number}"]
        return self.commit({path: proposed.files.get(path) for path in proposed.changed}, request["title"])
