"""The bundle's other files: whether the server would download them, and whether it would admit the examples."""

import json
import posixpath
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path

from ..common.files import decode_text
from ..common.server import rules
from ..container.facts import SKIPPED, SKIPPED_BESIDE_SAFETENSORS
from ..errors import Failure
from ..workspace.expected import expected_faults
from ..workspace.protected import matches
from ..workspace.request_file import parse_requests
from .code.reading import string_literals
from .finding import Finding, Severity
from .subject import Subject

SPARE_WEIGHTS = ("tf_model*", "flax_model*", "rust_model*", "pytorch_model*", "onnx/*", "openvino/*")


def check_file_names(subject: Subject) -> Iterator[Finding]:
    files = subject.bundle.files
    has_safetensors = bool(subject.manifest.stacks) or any(name.endswith("safetensors") for name in files)
    for name in files:
        patterns = [each for each in (*SKIPPED, SKIPPED_BESIDE_SAFETENSORS) if fnmatchcase(name, each)]
        if not patterns:
            continue
        pattern = patterns[0]
        needed = name in subject.graph.reached or _is_named(subject, name)
        if not needed and matches(name, SPARE_WEIGHTS):
            continue
        needed = needed or _may_be_listed(subject, name)
        certain, repo = True, "the repo"
        if pattern == SKIPPED_BESIDE_SAFETENSORS:
            certain, repo = has_safetensors, "a repo that has safetensors"
        severity: Severity = "error" if needed and certain else "warning"
        problem = f"The server leaves out files that match `{pattern}` when it downloads {repo}."
        yield Finding(severity, "skipped-file", name, problem, "Rename it so that the pattern does not match.")


def check_examples(subject: Subject) -> Iterator[Finding]:
    for path in filter(Path.is_file, subject.bundle.handler.examples):
        name = f"examples/{path.name}"
        try:
            lines = parse_requests(decode_text(path.read_bytes(), name), name)
        except (Failure, ValueError) as error:
            yield Finding.of("error", "example", name, error)
            continue
        for line in lines:
            try:
                rules.admit(json.dumps(line.body).encode())
            except ValueError as error:
                yield Finding.of("error", "example", f"{name}:{line.number}", error)
    for name, fault in expected_faults(subject.bundle.handler):
        yield Finding.of("error", "example", name, fault)


def _is_named(subject: Subject, name: str) -> bool:
    return posixpath.basename(name) in map(posixpath.basename, string_literals(subject.reached.values()))


def _may_be_listed(subject: Subject, name: str) -> bool:
    """Whether the code names a data file's folder, or a pattern for it. It would start, and answer without the file."""
    *folders, file = name.split("/")
    if file.endswith(".py"):
        return False
    texts = string_literals(module.tree for module in subject.modules)
    last_parts = {posixpath.basename(text.rstrip("/*")) for text in texts}
    return any(part in folders or (part.startswith("*.") and fnmatchcase(file, part)) for part in last_parts)
