"""What an `Endpoint` writes to the log, which holds no secret and nothing of a request's content."""

import contextlib
import logging
import platform
import re
import traceback
from collections.abc import Iterator, Mapping
from importlib import metadata
from typing import Any

from .. import env, machine
from ..errors import Explained, Fault, Refusal, out_of_gpu_memory
from ..fields import Spec, specs
from ..manifest import Manifest

log = logging.getLogger("handlerkit")

PLATFORM_LOG = "huggingface_inference_toolkit"
HIDDEN = "***"
# A secret that was typed into the dashboard is in no manifest, so only its name tells.
SOUNDS_SECRET = re.compile(r"(^|_)(KEY|TOKEN|SECRET|PASSWORD|CREDENTIALS)$")
SHORTEST_SOUGHT = 8  # Characters. A shorter secret would also be found inside other words.


def enable_logging() -> None:
    log.setLevel(logging.INFO)
    log.addFilter(_without_secrets)
    logging.getLogger(PLATFORM_LOG).addFilter(_without_message)
    if not log.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
        log.addHandler(handler)


def mark_secrets(manifest: Manifest, settings_type: type) -> None:
    for deploy in manifest.deploys:
        env.mark_secret(deploy.secrets)
    for spec in specs(settings_type):
        if spec.secret:
            env.mark_secret(name.upper() for name in spec.names)


@contextlib.contextmanager
def hiding_secrets() -> Iterator[None]:
    """An error's message goes to the log or to the client, and a library may have put a key or a URL in it."""
    try:
        yield
    except Refusal:
        raise
    except Exception as error:
        messages = "\n".join(map(str, _chain(error)))
        if _hide(messages) == messages:
            raise
        hidden: Exception = RuntimeError(f"{type(error).__name__}: {_hide(str(error))}")
        if isinstance(error, Explained):
            hidden = Fault(_hide(error.problem), _hide(error.fix), kind=error.kind)
        raise hidden.with_traceback(error.__traceback__) from None


@contextlib.contextmanager
def log_failure() -> Iterator[None]:
    with hiding_secrets():
        try:
            yield
        except Refusal:
            raise
        except ValueError as error:
            log.error("A ValueError refused the request. If that is meant, raise Refusal.\n%s", _trace(error))
            raise
        except Exception as error:
            if machine.is_out_of_gpu_memory(error):
                log.warning("The GPU ran out of memory.\n%s", _trace(error))
                traceback.clear_frames(error.__traceback__)  # They hold the tensors.
                raise out_of_gpu_memory() from None
            log_bug(error)  # The platform's server logs no traceback.
            raise


def log_bug(error: BaseException) -> None:
    log.error("The request failed. Only the client gets the message, which may quote the request.\n%s", _trace(error))


def effective_settings(settings: env.Settings, request_type: type, defaults: Mapping[str, Any]) -> str:
    """Every variable and its value. `defaults` are those of the request's fields that a variable has replaced."""
    shown = []
    for spec in specs(type(settings)):
        shown.append(_assignment([name.upper() for name in spec.names], spec, getattr(settings, spec.name)))
    for spec in specs(request_type):
        if spec.env:
            shown.append(_assignment([spec.env], spec, defaults.get(spec.name, spec.default)))
    return ", ".join(shown)


def versions(requirements: list[str]) -> str:
    found = [f"Python {platform.python_version()}"]
    names = [re.split(r"[^\w.-]", text.strip())[0] for text in requirements]
    for name in dict.fromkeys(names):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found.append(f"{name} {metadata.version(name)}")
    return ", ".join(found)


def _assignment(variables: list[str], spec: Spec, value: Any) -> str:
    """`variables` are the names under which the value may have been given."""
    is_secret = spec.secret or any(map(env.is_secret, variables))
    if is_secret or (value and SOUNDS_SECRET.search(variables[0])):
        return f"{variables[0]}={HIDDEN}"
    return f"{variables[0]}={value!r}"


def _chain(error: BaseException) -> list[BaseException]:
    """The error, and those that led to it."""
    chain = [error]
    while True:
        earlier = chain[-1].__cause__ or chain[-1].__context__
        if earlier is None or earlier in chain:
            return chain
        chain.append(earlier)


def _trace(error: BaseException) -> str:
    """The tracebacks without their messages."""
    lines = []
    for each in reversed(_chain(error)):
        lines.append("Traceback (most recent call last):\n")
        lines += traceback.format_tb(each.__traceback__)
        lines.append(f"{type(each).__name__}\n")
    return "".join(lines).rstrip()


def _hide(text: str) -> str:
    for secret in sorted(env.secret_values(), key=len, reverse=True):
        if len(secret) >= SHORTEST_SOUGHT:
            text = text.replace(secret, HIDDEN)
    return text


def _without_secrets(record: logging.LogRecord) -> bool:
    record.msg, record.args = _hide(record.getMessage()), None
    return True


def _without_message(record: logging.LogRecord) -> bool:
    """The platform's server logs each error that it sends."""
    if isinstance(record.msg, BaseException):
        record.msg = f"Answered with an error: {type(record.msg).__name__}"
    return True
