"""What sentence-transformers saved beside a model, and whether a stack can run it. `new` asks too, so no torch."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

from ..files import read_text
from ..source import Source, SourceError
from ..vocab import MALFORMED

MODULES = "modules.json"
MODEL_CONFIG = "config_sentence_transformers.json"
TRANSFORMER_CONFIG = "sentence_bert_config.json"
MODULE_CONFIGS = ("router_config.json", "cnn_config.json", "lstm_config.json", "config.json")
MODULE_WEIGHTS = ("model.safetensors", "pytorch_model.bin")
BAD_MODULES = "bad-modules"

EMBEDDER, CROSS_ENCODER = "SentenceTransformer", "CrossEncoder"
TASKS = {
    EMBEDDER: ("feature-extraction", "sentence-similarity"),
    CROSS_ENCODER: ("text-ranking", "text-classification", "zero-shot-classification"),
}
ACTIVATIONS = {"Identity": "none", "Sigmoid": "sigmoid", "Softmax": "softmax"}  # As transformers' pipeline names them.
# The stack loads the config and the tokenizer, so of the options saved for loading them, only these are heeded.
LOADING_OPTIONS = ("config_args", "config_kwargs", "tokenizer_args", "processor_kwargs")
HEEDED_OPTIONS = {"model_max_length", "padding_side", "trust_remote_code"}


@dataclass(frozen=True)
class Module:
    type: str  # The class's full name.
    path: str  # Its folder, from the model's.
    in_router: bool = False

    @property
    def name(self) -> str:
        return self.type.rpartition(".")[2]


def last_with_modules(parts: Sequence[Source]) -> Source | None:
    """The part of a stack whose modules apply."""
    return next((part for part in reversed(parts) if MODULES in part.files), None)


def require_runnable(source: Source, task: str | None = None) -> None:
    """Refuse a model that would not run as it was saved, or that was saved for another `task`."""
    if MODULES not in source.files:
        return
    model_type = source.optional_json(MODEL_CONFIG).get("model_type", EMBEDDER)
    if task and task not in TASKS[EMBEDDER] and model_type != CROSS_ENCODER:
        return  # Its encoder is the base of a head, which reads no module's output.
    if model_type not in TASKS:
        raise _unsupported(source, f"was saved as a {model_type}")
    if task and task not in TASKS[model_type]:
        problem = f"was saved as a {model_type}, which does not do {task}."
        raise source.error(problem, f"Serve it for {TASKS[model_type][0]}.", kind=BAD_MODULES)
    first, *later = read_modules(source)
    if first.name != "Transformer":
        raise _unsupported(source, f"begins with a {first.name} in place of one Transformer")
    if first.path:
        problem = f"has its Transformer in {first.path}/, and not in its top folder."
        raise source.error(problem, "Load it with sentence-transformers, and save it again.", kind=BAD_MODULES)
    for module in later:
        _require_usable(source, module)
    options = source.optional_json(TRANSFORMER_CONFIG)
    unheeded = {name for key in LOADING_OPTIONS for name in options.get(key) or ()} - HEEDED_OPTIONS
    if unheeded:
        problem = f"has {', '.join(sorted(unheeded))} in {TRANSFORMER_CONFIG}, where they would be ignored."
        raise source.error(problem, "Move them to config.json or tokenizer_config.json.", kind=BAD_MODULES)
    if model_type == CROSS_ENCODER:
        _require_plain_classifier(source, later, options)
    elif options.get("transformer_task", "feature-extraction") != "feature-extraction":
        raise _unsupported(source, f"embeds through a {options['transformer_task']} head")


def read_modules(source: Source) -> list[Module]:
    """Every module, in order. Those inside a Router follow it."""
    try:
        entries = json.loads(read_text(source.file(MODULES)))
        first, *later = [_module(source, entry["type"], entry["path"]) for entry in entries]
        return [first, *_with_routes(source, later)]
    except SourceError:
        raise
    except (ValueError, *MALFORMED) as error:
        problem = f"has a {MODULES} or a module's config that cannot be read ({error})."
        raise source.error(problem, "Save the model again.", kind=BAD_MODULES) from error


def module_files(source: Source) -> list[str]:
    """The files of the modules that have folders of their own. They are then under `source.fetch([])`."""
    if MODULES not in source.files:
        return []
    folders = [module.path for module in read_modules(source) if module.path]
    names = [f"{folder}/{name}" for folder in folders for name in (*MODULE_CONFIGS, *MODULE_WEIGHTS)]
    root = source.fetch(names)
    return [name for name in names if (root / name).is_file()]


def saved_activation(source: Source) -> str | None:
    """What a cross encoder applies to its logits. Each release of the library has saved it in another place."""
    config = source.optional_json("config.json")
    saved = (
        source.optional_json(MODEL_CONFIG).get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    if not saved:
        return None
    name = saved.rpartition(".")[2]
    if name not in ACTIVATIONS:
        raise _unsupported(source, f"scores with {saved}")
    return ACTIVATIONS[name]


def _module(source: Source, type: str, path: str, *, in_router: bool = False) -> Module:
    if not type.startswith("sentence_transformers."):
        raise _unsupported(source, f"has the module {type}, whose code is not the library's")
    if Path(path).is_absolute() or ".." in Path(path).parts:
        raise ValueError(f"{path} is outside the model's folder")
    return Module(type, path, in_router)


def _with_routes(source: Source, modules: list[Module]) -> Iterator[Module]:
    for module in modules:
        yield module
        if module.name in ("Router", "Asym"):
            types = _config(source, module)["types"]
            paths = {name: str(PurePosixPath(module.path, name)) for name in types}
            inner = [_module(source, types[name], paths[name], in_router=True) for name in types]
            yield from _with_routes(source, inner)


def _config(source: Source, module: Module) -> dict[str, Any]:
    names = [str(PurePosixPath(module.path, name)) for name in MODULE_CONFIGS]
    root = source.fetch(names)
    for name in names:
        if (root / name).is_file():
            return json.loads(read_text(root / name))
    problem = f"lacks the config of its {module.name}, in {module.path}/."
    raise source.error(problem, "Copy every folder that sentence-transformers saved.", kind=BAD_MODULES)


def _require_usable(source: Source, module: Module) -> None:
    if module.name == "Transformer":
        raise _unsupported(source, f"has a second Transformer, in {module.path}/")
    if module.name == "Normalize":  # Its folder was long left empty, and git drops such folders.
        return
    activation = _config(source, module).get("activation_function", "torch.")
    if not activation.startswith("torch."):  # The library would put tanh in its place.
        raise _unsupported(source, f"has the activation {activation}, whose code is not torch's")


def _require_plain_classifier(source: Source, later: list[Module], options: dict[str, Any]) -> None:
    """A cross encoder runs on transformers' pipeline, which knows only the model and its tokenizer."""
    config = source.optional_json(MODEL_CONFIG)
    extras = [module.name for module in later]
    extras += [key for key in ("processing_kwargs", "max_seq_length", "do_lower_case") if options.get(key)]
    if "message" in options.get("modality_config", {}):
        extras.append("a chat template")
    if config.get("prompts", {}).get(config.get("default_prompt_name")):
        extras.append("a default prompt")
    if extras:
        raise _unsupported(source, f"is a {CROSS_ENCODER} with {', '.join(extras)}")
    saved_activation(source)


def _unsupported(source: Source, fact: str) -> SourceError:
    fix = "Write a handler whose `load` gives the model to sentence-transformers itself."
    return source.error(f"{fact}, so no starter runs it as it was saved.", fix, kind=BAD_MODULES)
