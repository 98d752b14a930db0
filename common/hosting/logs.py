"""What an `Endpoint` writes to the log, which holds no secret and nothing of a request's content."""

import contextlib
import logging
import platform
import re
import traceback
from collections.abc import Iterator
from importlib import metadata
from typing import Any

from ..errors import Refusal
from ..fields import Spec

log = logging.getLogger("handlerkit")


@contextlib.contextmanager
def log_failure() -> Iterator[None]:
    try:
        yield
    except Refusal:
        raise
    except ValueError as error:
        log.error("A ValueError refused the request. If that is meant, raise Refusal.\n%s", _trace(error))
        raise
    except Exception:
        log.exception("The request failed")  # The platform's server logs no traceback.
        raise


def log_warnings(warnings: list[str], field_names: list[str]) -> None:
    """Each up to its first quoted value, which may be the request's. Of the rest, only fields' names are kept."""
    lines = []
    for warning in warnings:
        line, *quoted = re.split(r"""(?<!\w)(?=['"])""", warning, maxsplit=1)
        if quoted:
            line += "..."
            line += "".join(f" (see {name})" for name in field_names if repr(name) in quoted[0])
        lines.append(line)
    for line in dict.fromkeys(lines):
        log.warning("%s", line)


def _trace(error: BaseException) -> str:
    """The traceback, and those that led to it, without the messages: they may quote the request."""
    chain = [error]
    while True:
        earlier = chain[-1].__cause__ or chain[-1].__context__
        if earlier is None or earlier in chain:
            break
        chain.append(earlier)
    lines = []
    for each in reversed(chain):
        lines.append("Traceback (most recent call last):\n")
        lines += traceback.format_tb(each.__traceback__)
        lines.append(f"{type(each).__name__}\n")
    return "".join(lines).rstrip()


def assignment(variable: str, spec: Spec, value: Any) -> str:
    if spec.secret:
        return f"{variable}=***"
    return f"{variable}={value!r}"


def enable_logging() -> None:
    log.setLevel(logging.INFO)
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
        log.addHandler(handler)


def versions(requirements: list[str]) -> str:
    found = [f"Python {platform.python_version()}"]
    names = [re.split(r"[^\w.-]", text.strip())[0] for text in requirements]
    for name in dict.fromkeys(names):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return ", ".join(found)
