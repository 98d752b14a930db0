"""One place that holds model files: a folder, or a Hub repo at a revision."""

import dataclasses
import glob
import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

from . import env, machine
from .errors import Fault
from .fields import BOOLEANS
from .files import read_text

HUB_ID = re.compile(r"(\w[\w.-]*(?:/\w[\w.-]*)?)(?:@(\S+))?", re.ASCII)
SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.spm")
TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "spiece.model", "sentencepiece*.model", "vocab.*")


class SourceError(Fault):
    def __init__(self, source: "Source", problem: str, fix: str = "", *, kind: str | None = None) -> None:
        super().__init__(f"{source.role} ({source}) {problem}", fix, kind=kind)
        self.source = source


class Unreachable(SourceError):
    """The Hub gave no answer, so nothing is known about the repo."""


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

    @classmethod
    def parse(cls, text: str, repo: Path, environ: Mapping[str, str], **details: Any) -> "Source":
        """`text` is a folder, looked for in `repo` and then in the working folder, or else `id[@revision]`."""
        for folder in (repo / os.path.expanduser(text), Path(text)):
            if os.path.isdir(folder):
                return cls(location=os.path.abspath(folder), **details)
        match = HUB_ID.fullmatch(text.removeprefix("https://huggingface.co/"))
        offline = BOOLEANS.get((env.read("HF_HUB_OFFLINE", environ) or "").lower(), False)
        location, revision = match.groups() if match else (text, None)
        return cls(location=location, revision=revision, token=env.hub_token(environ), offline=offline, **details)

    def __str__(self) -> str:
        return "/".join(filter(None, [self.location, self.subfolder])) + (f"@{self.revision}" if self.revision else "")

    @property
    def local(self) -> bool:
        return not HUB_ID.fullmatch(self.location)

    @cached_property
    def commit(self) -> str | None:
        """The commit that `revision` stood for when first asked. Every file comes from it."""
        return None if self.local else self._snapshot(["config.json", "adapter_config.json"], self.revision).name

    @cached_property
    def files(self) -> frozenset[str]:
        """The names of the files directly in it."""
        if not self.local and self.commit and not self.offline:
            import httpx2
            from huggingface_hub import repo_info

            try:
                info: Any = repo_info(self.location, revision=self.commit, repo_type=self.repo_type, token=self.token)
                paths = [Path(each.rfilename) for each in info.siblings or ()]
                return frozenset(path.name for path in paths if path.parent == Path(self.subfolder))
            except (OSError, httpx2.HTTPError):
                pass  # What an earlier start downloaded still serves.
        return frozenset(path.name for path in self.fetch([]).glob("*") if path.is_file())

    def matching(self, *patterns: str) -> list[str]:
        return sorted(name for name in self.files if any(fnmatch(name, pattern) for pattern in patterns))

    @property
    def weight_files(self) -> list[str]:
        """A whole model's weights, safetensors if it has them."""
        return self.matching("model.safetensors", "model*-of-*.safetensors") or self.matching("pytorch_model*.bin")

    @property
    def adapter_file(self) -> str | None:
        return next((name for name in ("adapter_model.safetensors", "adapter_model.bin") if name in self.files), None)

    @property
    def has_tokenizer(self) -> bool:
        return bool(self.matching(*TOKENIZER_FILES))

    def folder(self, *, weights: bool = False) -> Path:
        """A local folder with the configs, tokenizer and processor, and the model's weights if they are asked for."""
        return self.fetch([*self.matching(*SMALL_FILES), *(self.weight_files if weights else [])])

    def file(self, name: str) -> Path:
        if name not in self.files:
            raise self.error(f"has no {name}. Add that file, or set {self.fix} to a repo or folder that has it.")
        return self.fetch([name]) / name

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            table = json.loads(read_text(self.file(name)))
        except json.JSONDecodeError as error:
            raise self.error(f"has a {name} that is not valid JSON: {error}. Correct that line.") from None
        if not isinstance(table, dict):
            raise self.error(f"has a {name} that is not a JSON object. Save it again.")
        return table

    def sha256(self, name: str) -> str:
        with self.file(name).open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()

    def fetch(self, names: Iterable[str]) -> Path:
        """The local folder, with these files in it."""
        if not self.local:
            return self._snapshot(names, self.commit) / self.subfolder
        if not os.path.isdir(self.location):
            raise self.error(f"is neither a folder on this machine nor a Hub id. Set {self.fix} to one of those.")
        return Path(self.location, self.subfolder)

    def error(self, problem: str, fix: str = "", *, kind: str | None = None) -> SourceError:
        return SourceError(self, problem, fix, kind=kind)

    def _snapshot(self, names: Iterable[str], revision: str | None) -> Path:
        import httpx2
        from huggingface_hub import snapshot_download

        options: dict[str, Any] = {"revision": revision, "repo_type": self.repo_type, "token": self.token}
        options["allow_patterns"] = [glob.escape(Path(self.subfolder, name).as_posix()) for name in names]
        try:
            try:
                return Path(snapshot_download(self.location, local_files_only=self.offline, **options))
            except OSError as error:
                if error.errno is None:  # The Hub's errors have none. The others are a cache that cannot be written.
                    raise
                os.environ.setdefault("HF_XET_CACHE", str(machine.cache_folder("xet")))
                options["cache_dir"] = machine.cache_folder("hub")
                return Path(snapshot_download(self.location, local_files_only=self.offline, **options))
        except (OSError, ValueError, httpx2.HTTPError) as error:
            raise self._explain(error) from error

    def _explain(self, error: Exception) -> SourceError:
        from huggingface_hub import errors

        token = "to a token that" if self.token is None else "to another token, one that"
        fix = f"Set HF_TOKEN {token} may read it, or set {self.fix} to a copy that you can read."
        status = getattr(getattr(error.__cause__ or error, "response", None), "status_code", None)
        if isinstance(error, errors.GatedRepoError):
            return self.error(f"is gated. Accept its terms on the Hub. {fix}")
        if isinstance(error, errors.RevisionNotFoundError):
            return self.error(f"has no such revision. Set {self.fix} to id@revision with one that exists.")
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status in (401, 403, 404):
            return self.error(f"is not a folder here, and on the Hub it is private or does not exist. {fix}")
        cause = str(error).splitlines()[0][:200] if str(error) else type(error).__name__
        return Unreachable(self, f"could not be downloaded: {cause} Retry, or set {self.fix} to a folder.")
