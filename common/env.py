"""Environment variables, as people type them into the dashboard."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from .errors import Fault
from .fields import REQUIRED, Spec, field, specs

__all__ = ["DecoderSettings", "EncoderSettings", "EngineSettings", "ModelSettings", "Settings", "hub_token", "read"]

T = TypeVar("T")

_secret_names: set[str] = set()  # For the whole process, as its variables and its log are.


@dataclass(kw_only=True)
class Settings:
    """What every handler reads at start-up. A field's variable is its name in capitals."""

    handler_runtime: Literal["auto", "host", "private"] = field(
        "auto",
        "`host` loads in the server's process, `private` installs `runtime.lock`; `auto` picks `host` if it fits.",
    )
    handler_cache: str | None = field(
        None, "Folder for the private runtime. Unset: the user's cache, else a temp folder."
    )
    request_time_limit: float = field(300.0, "Seconds after which a request's generation is ended.", gt=0, le=86_400)
    max_text_chars: int = field(1_000_000, "Most characters of text in one item.", ge=1)
    max_batch_items: int = field(256, "Most items in one batch.", ge=1)


@dataclass(kw_only=True)
class ModelSettings(Settings):
    """Settings of a handler that loads a model and generates with it."""

    base_model: str | None = field(
        None, "A Hub id, `id@revision` or a folder. Unset: the weights in this repo, else the manifest's default."
    )
    tokenizer: str | None = field(
        None, "Written like `BASE_MODEL`. Unset: the manifest's, else the one with the weights."
    )
    adapter_base_model: str | None = field(
        None, "When `BASE_MODEL` is an adapter: its base, in place of the one it names."
    )
    max_new_tokens_limit: int = field(8192, "Highest `max_new_tokens` that a request may ask for.", ge=1)


@dataclass(kw_only=True)
class EngineSettings(ModelSettings):
    """Settings of a handler that generates through a scheduler."""

    max_batch_tokens: int = field(16_384, "Most tokens, read and written, that the model holds at once.", ge=1)
    prefix_cache_tokens: int = field(
        8192, "Tokens of earlier prompts to keep, so that one that starts alike is read sooner. 0 is off.", ge=0
    )
    drafts: bool | None = field(
        None, "Guess tokens from the prompt, and verify them in one pass. Unset: on where the text stays the same."
    )
    cuda_graphs: bool = field(False, "Decode with CUDA graphs, which reserve `MAX_BATCH_TOKENS` of cache.")


@dataclass(kw_only=True)
class _GraphSettings(ModelSettings):
    engine: Literal["auto", "torch"] = field("auto", "`auto` is ONNX Runtime where it can run the model, else torch.")
    precision: Literal["exact", "int8"] = field(
        "exact", "On ONNX Runtime. `exact` writes what torch does in float32; `int8` is faster, and rounds."
    )


@dataclass(kw_only=True)
class DecoderSettings(_GraphSettings, EngineSettings):
    """Settings of a handler whose model reads text alone, so that ONNX Runtime may run it."""


@dataclass(kw_only=True)
class EncoderSettings(_GraphSettings):
    """Settings of a handler whose model reads a text in one pass, so that ONNX Runtime may run it."""

    batch_size: int = field(32, "Most texts that go through the model together.", ge=1)


def read(name: str, environ: Mapping[str, str] = os.environ) -> str | None:
    """A variable without surrounding spaces and quotes; None if that leaves nothing."""
    value = environ.get(name, "").strip()
    if len(value) >= 2 and value[0] + value[-1] in ('""', "''", "\u201c\u201d", "\u2018\u2019"):
        value = value[1:-1].strip()
    return value or None


def hub_token(environ: Mapping[str, str] = os.environ) -> str | None:
    return read("HF_TOKEN", environ) or read("HF_READ_TOKEN", environ)


def load_settings(cls: type[T], environ: Mapping[str, str] = os.environ) -> T:
    values = {}
    for spec in specs(cls):
        value = read_setting(spec, environ)
        if value is not spec.default:  # The class makes each instance its own default list.
            values[spec.name] = value
    return cls(**values)


def read_setting(spec: Spec, environ: Mapping[str, str] = os.environ) -> Any:
    for name in spec.names:
        text = read(name.upper(), environ)
        if text:
            return _parse_variable(spec, name.upper(), text)
    if spec.default is REQUIRED:
        raise Fault(f"The variable {spec.name.upper()} is not set.", f"Set it: {spec.help}")
    return spec.default


def _parse_variable(spec: Spec, variable: str, text: str) -> Any:
    try:
        return spec.parse(text, f"The variable {variable}")
    except Fault as error:
        raise bad_variable(spec, variable, error) from None


def bad_variable(spec: Spec, variable: str, cause: Fault) -> Fault:
    """Not a Refusal, since no request is at fault."""
    if spec.secret or is_secret(variable):
        return Fault(
            f"The variable {variable} is invalid. It is a secret, so it is not shown.", f"Mend it: {spec.help}"
        )
    return Fault(cause.problem, cause.fix)


def mark_secret(names: Iterable[str]) -> None:
    _secret_names.update(names)


def is_secret(name: str) -> bool:
    return name in _secret_names


def secret_values() -> list[str]:
    values = [read(name) for name in _secret_names]
    return [value for value in values if value]
