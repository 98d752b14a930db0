"""Whether the transformers that would load a model is new enough for its files."""

import ast
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.version import Version

from ...common.source import HUB_ID, Source
from ..code.import_graph import running
from ..finding import Finding
from ..subject import Subject
from .own_repo import hub_environ, quiet_hub

_LISTS = tomllib.loads(Path(__file__).with_name("model_types.toml").read_text(encoding="utf-8"))
MODEL_TYPES = {Version(version): frozenset(names.split()) for version, names in _LISTS.items()}
# Not `...Model` or `...Config`: parts of older models have since become types of their own.
MODEL_CLASS = re.compile(r"(\w+?)For[A-Z]\w+")
UPGRADE = (
    "Name a transformers that has it under runtime.packages in endpoint.toml, and run `handlerkit lock`. "
    "requirements.txt cannot, since it changes the server's own."
)


def check_own_model(subject: Subject) -> Iterator[Finding]:
    """For a handler that calls transformers itself: the classes that it imports and the models that it names."""
    imports = [each for each in subject.graph.imports if each.top == "transformers"]
    version = subject.version("transformers")
    for each in imports:
        for name in () if each.optional else each.names:
            if class_is_too_new(name, version):
                problem = f"{name} is newer than the runtime's transformers {version}."
                yield Finding("error", "architecture", each.place, problem, UPGRADE)
    if subject.manifest.model or not imports:
        return
    for place, source in _models(subject):
        if not source.local and subject.offline:
            problem = f"{source} was not read, because of --offline."
            yield Finding("unchecked", "architecture", place, problem, "Run the check with the network.")
            continue
        try:
            with quiet_hub():
                if "config.json" in source.files:
                    yield from model_problems(subject, source, place, remote_code=True)
                    yield from tokenizer_problems(subject, source, place)
        except ValueError as error:  # On the Hub, the code may catch this, or have a token that is not set here.
            yield Finding.from_message("error" if source.local else "unchecked", "architecture", place, error)


def class_is_too_new(name: str, version: Version) -> bool:
    """`Qwen3VLForConditionalGeneration` belongs to the type `qwen3_vl`."""
    if not (match := MODEL_CLASS.fullmatch(name)):
        return False
    types = [each for each in MODEL_TYPES[max(MODEL_TYPES)] if _squeezed(each) == _squeezed(match[1])]
    return bool(types) and _supports(version, types[0]) is False


def model_problems(subject: Subject, source: Source, place: str, *, remote_code: bool) -> Iterator[Finding]:
    config, version = source.read_json("config.json"), subject.version("transformers")
    kind = str(config.get("model_type") or "")
    supported = _supports(version, kind)
    if not supported and remote_code and (config.get("auto_map") or not kind):
        return
    if not kind:
        problem = "config.json has no model_type, so transformers cannot tell the architecture."
        yield Finding("error", "architecture", place, problem, "Use the model's checkpoint in transformers' format.")
    elif supported is False:
        saved_by = f" (saved by {config['transformers_version']})" if config.get("transformers_version") else ""
        cause = "needs code from its repo, which is never run by" if config.get("auto_map") else "is newer than"
        problem = f"The architecture {kind!r}{saved_by} {cause} the runtime's transformers {version}."
        yield Finding("error", "architecture", place, problem, UPGRADE)
    elif supported is None:
        problem = f"Whether transformers {version} has the architecture {kind!r} is not on record."
        yield Finding("unchecked", "architecture", place, problem, "Load it once with `handlerkit run`.")
    if version.major < 5 and supported and any(map(_only_new_rope, [config, config.get("text_config")])):
        problem = f"config.json was saved by transformers 5, and {version} would quietly use a wrong rope_theta."
        fix = "Copy rope_theta and any scaling out of rope_parameters, or run on transformers 5 through runtime.lock."
        yield Finding("error", "architecture", place, problem, fix)
    pickled = any(name.endswith(".bin") for name in source.weight_files)
    if pickled and version.major >= 5 and subject.version("torch") < Version("2.6"):
        problem = f"transformers {version} refuses pytorch_model.bin on torch {subject.version('torch')}."
        yield Finding("error", "architecture", place, problem, "Save the weights as safetensors.")


def tokenizer_problems(subject: Subject, source: Source, place: str) -> Iterator[Finding]:
    version = subject.version("transformers")
    config = source.read_json("tokenizer_config.json") if "tokenizer_config.json" in source.files else {}
    if version.major < 5 and config.get("tokenizer_class") == "TokenizersBackend":
        problem = f"The tokenizer was saved by transformers 5, as a TokenizersBackend, which {version} refuses."
        fix = "Set tokenizer_class to PreTrainedTokenizerFast, or run on transformers 5 through runtime.lock."
        yield Finding("error", "architecture", place, problem, fix)


def _supports(version: Version, model_type: str) -> bool | None:
    """None where the releases on record do not settle it."""
    if version in MODEL_TYPES:
        return model_type in MODEL_TYPES[version]
    earlier = [model_type in types for release, types in MODEL_TYPES.items() if release < version]
    later = [model_type in types for release, types in MODEL_TYPES.items() if release > version]
    if any(earlier) and all(later):
        return True
    return False if later and not any(earlier + later) else None


def _models(subject: Subject) -> Iterator[tuple[str, Source]]:
    environ, folder = hub_environ(subject), subject.bundle.handler.folder
    if "config.json" in subject.bundle.files:
        yield "config.json", Source(location=str(folder), role="This repo", fix="its files")
    elif subject.repo:
        yield subject.repo, Source.parse(subject.repo, folder, environ, role="This repo", fix="its files")
    for name, tree in subject.reached.items():
        nodes = list(running(tree))
        values = {ast.unparse(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}
        named: dict[str, int] = {}
        for node in nodes:
            if isinstance(node, ast.Call) and (argument := _model_argument(node)):
                text = getattr(values.get(ast.unparse(argument), argument), "value", None)
                if isinstance(text, str) and "/" in text and HUB_ID.fullmatch(text):
                    named.setdefault(text, node.lineno)
        for text, line in named.items():
            yield f"{name}:{line}", Source.parse(text, folder, environ, role="The model", fix="the name in the code")


def _model_argument(call: ast.Call) -> ast.expr | None:
    function = ast.unparse(call.func)
    if function.endswith(".from_pretrained") and re.match(r"(transformers\.)?Auto(Model|Config)", function):
        return next(iter(call.args), None)
    if function in ("pipeline", "transformers.pipeline"):
        return next((keyword.value for keyword in call.keywords if keyword.arg == "model"), None)
    return None


def _only_new_rope(config: Any) -> bool:
    return isinstance(config, dict) and bool(config.get("rope_parameters")) and "rope_theta" not in config


def _squeezed(name: str) -> str:
    return re.sub(r"[-_]", "", name).lower()
