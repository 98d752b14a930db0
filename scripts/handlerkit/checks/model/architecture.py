"""Whether the transformers that would load a model is new enough for its files."""

import ast
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement
from packaging.version import Version

from ...common.source import HUB_ID, Source
from ...container import moves
from ...workspace.imports import running
from ..finding import Finding
from ..packages.requirements import ADOPT, how_to_upgrade
from ..subject import Subject
from .needs import check_saved_quantization, check_torch
from .own_repo import hub_environ, quiet_hub

_LISTS = tomllib.loads(Path(__file__).with_name("model_types.toml").read_text(encoding="utf-8"))
MODEL_TYPES = {Version(version): frozenset(names.split()) for version, names in _LISTS.items()}
# Not `...Model` or `...Config`: parts of older models have since become types of their own.
MODEL_CLASS = re.compile(r"(\w+?)For[A-Z]\w+")


def check_own_model(subject: Subject) -> Iterator[Finding]:
    """For a handler that calls transformers itself: the classes that it imports and the models that it names."""
    imports = [each for each in subject.graph.imports if each.top == "transformers"]
    version = subject.version("transformers")
    for each in imports:
        if each.optional:
            continue
        for name in each.names:
            if class_is_too_new(name, version):
                problem = f"{name} is newer than the runtime's transformers {version}."
                yield _error(each.place, problem, _how_to_get(subject, _model_type_of(name)))
    if imports and not subject.manifest.stacks:
        for place, source in _models(subject):
            yield from _check_named_model(subject, source, place)


def class_is_too_new(name: str, version: Version) -> bool:
    model_type = _model_type_of(name)
    return bool(model_type) and _supports(version, model_type) is False


def model_problems(subject: Subject, source: Source, place: str, *, remote_code: bool) -> Iterator[Finding]:
    config, version = source.read_json("config.json"), subject.version("transformers")
    model_type = str(config.get("model_type") or "")
    supported = _supports(version, model_type)
    yield from check_saved_quantization(subject, config, place)
    may_bring_its_own_code = remote_code and (config.get("auto_map") or not model_type)
    if not supported and may_bring_its_own_code:
        return

    if not model_type:
        problem = "config.json has no model_type, so transformers cannot tell the architecture."
        yield _error(place, problem, "Use the model's checkpoint in transformers' format.")
    elif supported is False:
        yield _error(place, _why_unsupported(config, version), _how_to_get(subject, model_type))
    elif supported is None:
        problem = f"Whether transformers {version} has the architecture {model_type!r} is not on record."
        yield Finding("unchecked", "architecture", place, problem, "Load it once with `handlerkit run`.")

    if supported is not False:
        yield from check_torch(subject, config, place)

    has_new_rope = _only_new_rope(config) or _only_new_rope(config.get("text_config"))
    if version.major < 5 and supported and has_new_rope:
        problem = f"config.json was saved by transformers 5, and {version} would quietly use a wrong rope_theta."
        fix = "Copy rope_theta and any scaling out of rope_parameters, or run on transformers 5 through runtime.lock."
        yield _error(place, problem, fix)

    pickled = any(name.endswith(".bin") for name in source.weight_files)
    if pickled and version.major >= 5 and subject.version("torch") < Version("2.6"):
        problem = f"transformers {version} refuses pytorch_model.bin on torch {subject.version('torch')}."
        yield _error(place, problem, "Save the weights as safetensors.")


def tokenizer_problems(subject: Subject, source: Source, place: str) -> Iterator[Finding]:
    version = subject.version("transformers")
    tokenizer_class = source.optional_json("tokenizer_config.json").get("tokenizer_class")
    if version.major < 5 and tokenizer_class == "TokenizersBackend":
        problem = f"The tokenizer was saved by transformers 5, as a TokenizersBackend, which {version} refuses."
        fix = "Set tokenizer_class to PreTrainedTokenizerFast, or run on transformers 5 through runtime.lock."
        yield _error(place, problem, fix)


def _check_named_model(subject: Subject, source: Source, place: str) -> Iterator[Finding]:
    if not source.local and subject.offline:
        problem = f"{source} was not read, because of --offline."
        yield Finding("unchecked", "architecture", place, problem, "Run the check with the network.")
        return
    try:
        with quiet_hub():
            if "config.json" in source.files:
                yield from model_problems(subject, source, place, remote_code=True)
                yield from tokenizer_problems(subject, source, place)
    except ValueError as error:  # On the Hub, the code may catch this, or have a token that is not set here.
        yield Finding.of("error" if source.local else "unchecked", "architecture", place, error)


def _error(place: str, problem: str, fix: str) -> Finding:
    return Finding("error", "architecture", place, problem, fix)


def _model_type_of(class_name: str) -> str:
    """`Qwen3VLForConditionalGeneration` belongs to the type `qwen3_vl`. Empty for any other kind of name."""
    match = MODEL_CLASS.fullmatch(class_name)
    if not match:
        return ""
    by_prefix = {_squeezed(model_type): model_type for model_type in MODEL_TYPES[max(MODEL_TYPES)]}
    return by_prefix.get(_squeezed(match[1]), "")


def _how_to_get(subject: Subject, model_type: str) -> str:
    """requirements.txt is advised only if the newest transformers that the server starts on has the architecture."""
    newest = moves.newest_tolerated(Requirement("transformers"))
    if subject.private or (newest and _supports(Version(newest), model_type)):
        return how_to_upgrade(subject, "transformers")
    limit = f"requirements.txt can go no further than transformers {newest}, which lacks it too."
    return f"{limit} For a newer transformers, {ADOPT}."


def _why_unsupported(config: dict[str, Any], version: Version) -> str:
    architecture = f"The architecture {config['model_type']!r}"
    if config.get("transformers_version"):
        architecture += f" (saved by {config['transformers_version']})"
    if config.get("auto_map"):
        return f"{architecture} needs code from its repo, which is never run by the runtime's transformers {version}."
    return f"{architecture} is newer than the runtime's transformers {version}."


def _supports(version: Version, model_type: str) -> bool | None:
    """None where the releases on record do not settle it."""
    if version in MODEL_TYPES:
        return model_type in MODEL_TYPES[version]
    earlier = [model_type in types for release, types in MODEL_TYPES.items() if release < version]
    later = [model_type in types for release, types in MODEL_TYPES.items() if release > version]
    if any(earlier) and all(later):
        return True
    if later and not any(earlier + later):
        return False
    return None


def _models(subject: Subject) -> Iterator[tuple[str, Source]]:
    environ, folder = hub_environ(subject), subject.bundle.handler.folder
    if "config.json" in subject.bundle.files:
        yield "config.json", Source(location=str(folder), role="This repo", fix="its files")
    elif subject.repo:
        yield subject.repo, Source.parse(subject.repo, folder, environ, role="This repo", fix="its files", pins={})
    for name, tree in subject.reached.items():
        for hub_id, line in _hub_ids(tree).items():
            source = Source.parse(hub_id, folder, environ, role="The model", fix="the name in the code", pins={})
            yield f"{name}:{line}", source


def _hub_ids(tree: ast.Module) -> dict[str, int]:
    """The models that a file loads by a literal name, or by a variable that holds one, and the first line of each."""
    nodes = list(running(tree))
    assigned = {ast.unparse(node.targets[0]): node.value for node in nodes if isinstance(node, ast.Assign)}
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    lines: dict[str, int] = {}
    for call in calls:
        argument = _model_argument(call)
        if argument is None:
            continue
        literal = assigned.get(ast.unparse(argument), argument)
        text = getattr(literal, "value", None)
        if isinstance(text, str) and "/" in text and HUB_ID.fullmatch(text):
            lines.setdefault(text, call.lineno)
    return lines


def _model_argument(call: ast.Call) -> ast.expr | None:
    function = ast.unparse(call.func)
    is_auto_class = re.match(r"(transformers\.)?Auto(Model|Config)", function)
    if is_auto_class and function.endswith(".from_pretrained") and call.args:
        return call.args[0]
    if function in ("pipeline", "transformers.pipeline"):
        keywords = {keyword.arg: keyword.value for keyword in call.keywords}
        return keywords.get("model")
    return None


def _only_new_rope(config: Any) -> bool:
    return isinstance(config, dict) and bool(config.get("rope_parameters")) and "rope_theta" not in config


def _squeezed(name: str) -> str:
    return re.sub(r"[-_]", "", name).lower()
