"""A folder or a Hub repo that holds model files, and `models.lock`, which pins each repo to a commit."""

import dataclasses
import glob
import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

from . import env, machine
from .errors import Fault, require_format
from .fields import BOOLEANS
from .files import read_text

__all__ = ["Source", "SourceError"]

log = logging.getLogger("handlerkit")

HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\S+))?", re.ASCII)
TYPED_ID = re.compile(r"(model|dataset|space)s/([^/@]+/[^/@]+(?:@.+)?)")  # As in the Hub's addresses.
CONFIGS = ("config.json", "adapter_config.json")
SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.spm")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece*.model", "vocab.*")
CHECKPOINT = re.compile(r"checkpoint-(\d+)")
MODELS_LOCK = "models.lock"
LOCK_FORMAT = 1
COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")

# Kinds of error.
MISSING_FILE = "missing-file"
BAD_FILE = "bad-file"
PIN_VANISHED = "pin-vanished"

Pins = Mapping[str, str]  # A commit for each name, such as `owner/model`, `owner/model@v2` or `datasets/owner/data`.

# Every name that this process has looked up. From it `lock` learns what a stack reads, even one that fails halfway.
looked_up: set[str] = set()


class SourceError(Fault):
    def __init__(self, source: "Source", problem: str, fix: str = "", *, kind: str | None = None) -> None:
        super().__init__(f"{source.role} ({source}) {problem}", fix, kind=kind)
        self.source = source


class Unreachable(SourceError):
    """The Hub gave no answer, so nothing is known about the repo."""

    kind = "unreachable"


@dataclass(frozen=True, kw_only=True)
class Source:
    """Nothing is read or downloaded until it is asked for."""

    location: str  # An absolute folder, or a Hub id.
    role: str  # What messages call it, such as "The base model".
    fix: str  # What messages tell the user to set, such as "BASE_MODEL".
    revision: str | None = None
    subfolder: str = ""
    repo_type: str = "model"
    token: str | None = dataclasses.field(default=None, repr=False)
    offline: bool = False
    pins: Pins = dataclasses.field(default_factory=dict, repr=False, compare=False)

    @classmethod
    def parse(cls, text: str, repo: Path, environ: Mapping[str, str], **details: Any) -> "Source":
        """`text` is a folder, looked for in `repo` and then in the working folder, or else `id[@revision]`.

        A Hub source follows the models.lock in `repo`, unless other `pins` are given.
        """
        for folder in (repo / os.path.expanduser(text), Path(text)):
            if os.path.isdir(folder):
                return cls(location=os.path.abspath(folder), **details)
        if "pins" not in details:
            details["pins"] = read_pins(repo)
        offline = BOOLEANS.get((env.read("HF_HUB_OFFLINE", environ) or "").lower(), False)
        return cls.on_hub(text, token=env.hub_token(environ), offline=offline, **details)

    @classmethod
    def on_hub(cls, text: str, **details: Any) -> "Source":
        """`text` is `id[@revision]`, perhaps after `datasets/` or `spaces/`. Anything else fails when it is read."""
        name = text.removeprefix("https://huggingface.co/")
        typed = TYPED_ID.fullmatch(name)
        if typed:
            details["repo_type"], name = typed.groups()
        match = HUB_ID.fullmatch(name)
        if not match:
            return cls(location=text, **details)
        return cls(location=match[1], revision=match[2], **details)

    def __str__(self) -> str:
        text = self.location
        if self.subfolder:
            text += f"/{self.subfolder}"
        if self.revision:
            text += f"@{self.revision}"
        return text

    @property
    def local(self) -> bool:
        return not HUB_ID.fullmatch(self.location)

    @property
    def pin_name(self) -> str:
        """What models.lock calls it. All the folders of a repo share one commit."""
        name = self.location
        if self.repo_type != "model":
            name = f"{self.repo_type}s/{name}"
        if self.revision:
            name += f"@{self.revision}"
        return name

    @cached_property
    def commit(self) -> str | None:
        """The pinned commit, else the one that `revision` stood for when first asked. Every file comes from it."""
        if self.local:
            return None
        looked_up.add(self.pin_name)
        pin = self.pins.get(self.pin_name)
        try:
            commit = self._snapshot(CONFIGS, pin or self.revision).name
        except SourceError as error:
            served = error.kind in ("not-found", "unknown-revision") and not pin and self.served_commit()
            if not served:
                raise
            commit = self._snapshot(CONFIGS, served).name
        origin = "from" if pin else "not in"
        log.info("%s (%s) is at commit %s, %s %s", self.role, self, commit, origin, MODELS_LOCK)
        return commit

    def served_commit(self) -> str | None:
        """The commit that the revision's files come from. A mirror's listing can name another, which it lacks."""
        import httpx2
        from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

        try:
            url = hf_hub_url(self.location, "config.json", repo_type=self.repo_type, revision=self.revision)
            return get_hf_file_metadata(url, token=self.token).commit_hash
        except errors.RemoteEntryNotFoundError as error:
            return error.response.headers.get("X-Repo-Commit")
        except (OSError, ValueError, httpx2.HTTPError):
            return None

    @cached_property
    def files(self) -> frozenset[str]:
        """The names of the files directly in it."""
        if not self.local and self.commit and not self.offline:
            listed = self._list_on_hub()
            if listed is not None:
                return listed
        # While the Hub is down, what an earlier start downloaded still serves.
        return frozenset(path.name for path in self.fetch([]).glob("*") if path.is_file())

    def matching(self, *patterns: str) -> list[str]:
        return sorted(name for name in self.files if any(fnmatch(name, pattern) for pattern in patterns))

    @property
    def weight_files(self) -> list[str]:
        """A whole model's weights, safetensors if it has them."""
        return self.matching("model.safetensors", "model*-of-*.safetensors") or self.matching("pytorch_model*.bin")

    @property
    def adapter_file(self) -> str | None:
        for name in ("adapter_model.safetensors", "adapter_model.bin"):
            if name in self.files:
                return name
        return None

    @property
    def has_tokenizer(self) -> bool:
        return bool(self.matching(*TOKENIZER_FILES))

    def folder(self, *, weights: bool = False) -> Path:
        """A local folder with the configs, tokenizer and processor, and the model's weights if they are asked for."""
        names = self.matching(*SMALL_FILES)
        if weights:
            names += self.weight_files
        return self.fetch(names)

    def require(self, *names: str) -> None:
        """Raise unless it has these files. None is downloaded."""
        for name in names:
            if name not in self.files:
                fix = f"Add that file, or set {self.fix} to a repo or folder that has it."
                raise self.error(f"has no {name}.", fix, kind=MISSING_FILE)

    def file(self, name: str) -> Path:
        self.require(name)
        return self.fetch([name]) / name

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            table = json.loads(read_text(self.file(name)))
        except json.JSONDecodeError as error:
            problem = f"has a {name} that is not valid JSON: {error}."
            raise self.error(problem, "Correct that line.", kind=BAD_FILE) from None
        if not isinstance(table, dict):
            raise self.error(f"has a {name} that is not a JSON object.", "Save it again.", kind=BAD_FILE)
        return table

    def optional_json(self, name: str) -> dict[str, Any]:
        if name not in self.files:
            return {}
        return self.read_json(name)

    def sha256(self, name: str) -> str:
        with self.file(name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def fetch(self, names: Iterable[str]) -> Path:
        """The local folder, with these files in it."""
        if not self.local:
            return self._snapshot(names, self.commit) / self.subfolder
        if not os.path.isdir(self.location):
            problem = "is neither a folder on this machine nor a Hub id."
            raise self.error(problem, f"Set {self.fix} to one of those.", kind="not-found")
        return Path(self.location, self.subfolder)

    def error(self, problem: str, fix: str = "", *, kind: str | None = None) -> SourceError:
        return SourceError(self, problem, fix, kind=kind)

    def _list_on_hub(self) -> frozenset[str] | None:
        import httpx2
        from huggingface_hub import errors, repo_info

        try:
            info: Any = repo_info(self.location, revision=self.commit, repo_type=self.repo_type, token=self.token)
        except errors.RevisionNotFoundError as error:  # This machine has it cached, but the next one will not.
            raise self._explain(error) from error
        except (OSError, httpx2.HTTPError):
            return None
        paths = [Path(each.rfilename) for each in info.siblings or ()]
        return frozenset(path.name for path in paths if path.parent == Path(self.subfolder))

    def _snapshot(self, names: Iterable[str], revision: str | None) -> Path:
        import httpx2

        patterns = [glob.escape(Path(self.subfolder, name).as_posix()) for name in names]
        try:
            return _download(
                self.location,
                revision=revision,
                repo_type=self.repo_type,
                token=self.token,
                allow_patterns=patterns,
                local_files_only=self.offline,
            )
        except (OSError, ValueError, httpx2.HTTPError) as error:
            raise self._explain(error) from error

    def _explain(self, error: Exception) -> SourceError:
        from huggingface_hub import errors

        if isinstance(error, errors.GatedRepoError):
            return gated_error(self)
        if isinstance(error, errors.RevisionNotFoundError) and self.pin_name in self.pins:
            problem = f"is pinned in {MODELS_LOCK} to the commit {self.pins[self.pin_name]}, which its repo has lost."
            fix = f"Take the newest with `handlerkit lock --update-models`, or set {self.fix} to a copy of that commit."
            return self.error(problem, fix, kind=PIN_VANISHED)
        if isinstance(error, errors.RevisionNotFoundError):
            fix = f"Set {self.fix} to id@revision with one that exists."
            return self.error("has no such revision.", fix, kind="unknown-revision")
        response = getattr(error.__cause__ or error, "response", None)
        refused = getattr(response, "status_code", None) in (401, 403, 404)
        if refused or isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            problem = "is not a folder here, and on the Hub it is private or does not exist."
            return self.error(problem, _access_fix(self), kind="not-found")
        problem = f"could not be downloaded: {first_line(error)[:200]}"
        return Unreachable(self, problem, f"Retry, or set {self.fix} to a folder.")


def require_finished(source: Source) -> None:
    """A run that was stopped, or never called `save_model`, leaves only checkpoints. The last may not be the best."""
    if not source.local or source.weight_files or source.adapter_file:
        return
    steps = {}
    for path in Path(source.location, source.subfolder).glob("checkpoint-*/"):
        match = CHECKPOINT.fullmatch(path.name)
        if match:
            steps[int(match[1])] = path
    if steps:
        problem = f"has no weights of its own, only {len(steps)} checkpoint folder(s)."
        raise source.error(problem, f"Set {source.fix} to one, such as {steps[max(steps)]}.", kind=MISSING_FILE)


def gated_error(source: Source) -> SourceError:
    return source.error("is gated.", f"Accept its terms on the Hub. {_access_fix(source)}", kind="gated")


def first_line(error: Exception) -> str:
    text = str(error).strip() or type(error).__name__
    return text.splitlines()[0]


def _access_fix(source: Source) -> str:
    fix = f"Set HF_READ_TOKEN to a token that may read it, or set {source.fix} to a copy that you can read."
    if source.token:
        fix += " The token in use may not. HF_TOKEN, where it is set, is used in place of HF_READ_TOKEN."
    return fix


def _download(repo: str, **options: Any) -> Path:
    """Into the Hub client's cache, or into ours if that one cannot be written."""
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(repo, **options))
    except OSError as error:
        if error.errno is None:  # The Hub's errors have none.
            raise
    os.environ.setdefault("HF_XET_CACHE", str(machine.cache_folder("xet")))
    return Path(snapshot_download(repo, cache_dir=machine.cache_folder("hub"), **options))


def read_pins(folder: Path) -> dict[str, str]:
    """There are none without the file."""
    path = folder / MODELS_LOCK
    if not path.is_file():
        return {}
    return parse_pins(read_text(path))


def parse_pins(text: str) -> dict[str, str]:
    try:
        table = json.loads(text)
    except json.JSONDecodeError as error:
        raise _damaged(f"is not valid JSON: {error}") from None
    if not isinstance(table, dict) or not isinstance(table.get("format"), int):
        raise _damaged("has no format number")
    require_format(MODELS_LOCK, table["format"], LOCK_FORMAT)
    commits = table.get("commits")
    if not isinstance(commits, dict):
        raise _damaged("has no table of commits")
    for name, commit in commits.items():
        if not isinstance(commit, str) or not COMMIT.fullmatch(commit):
            raise _damaged(f"pins {name} to {commit!r}, which is not a commit's whole hash")
    return commits


def render_pins(pins: Pins) -> str:
    return json.dumps({"format": LOCK_FORMAT, "commits": dict(sorted(pins.items()))}, indent=2) + "\n"


def _damaged(problem: str) -> Fault:
    fix = "Restore it from git, or delete it and run `handlerkit lock` to pin today's commits."
    return Fault(f"{MODELS_LOCK} {problem}.", fix, kind="bad-models-lock")
