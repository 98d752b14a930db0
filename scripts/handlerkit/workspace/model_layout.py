"""Which protected files make up a model, and which a trainer left beside it, known by their names and folders."""

import posixpath
from collections.abc import Collection, Iterable
from pathlib import PurePosixPath

from .protected import IN_MODEL_FOLDER, PROCESSOR, TOKENIZER, fold, matches, protection

# fmt: off
MAIN_WEIGHTS = (  # The names under which the libraries look for a model.
    "model*.safetensors", "pytorch_model*", "diffusion_pytorch_model*", "tf_model*", "flax_model*", "consolidated.*",
    "adapter_model*", "model.bin", "model.onnx", "*-of-?????.*", "*.index.json",
)
MODULES = "modules.json"
MODULE_CONFIGS = (  # Those of sentence-transformers.
    MODULES, "config_sentence_transformers.json", "sentence_*_config.json", "router_config.json", "cnn_config.json",
    "lstm_config.json", "wordembedding_config.json", "whitespacetokenizer_config.json", "phrasetokenizer_config.json",
)
MAIN_CONFIGS = ("config.json", "adapter_config.json", *MODULE_CONFIGS)
LIBRARY_CONFIGS = (
    *MAIN_CONFIGS, "generation_config.json", "params.json", "scheduler_config.json", "quantize_config.json",
    "quantization_config.json",
)
TRAINER_STATE = (
    "optimizer*", "scheduler.pt", "scheduler.bin", "scaler.pt", "rng_state*", "random_states_*", "*optim_states.pt",
    "training_args.bin", "trainer_state.json",
)
# fmt: on
TRAINER_FOLDERS = ("checkpoint-[0-9]*", "tmp-checkpoint-[0-9]*", "global_step[0-9]*", "runs", "wandb", "mlruns")
TRAINER_LOGS = ("events.out.tfevents.*",)
MODULE_FOLDERS = ("[0-9]_*", "[0-9][0-9]_*", "*_[0-9]_*")  # Such as 1_Pooling, and a Router's query_0_Transformer.
TENSOR_FILES = ("*.safetensors", "*.bin", "*.pt", "*.pth")
DATA_SUFFIXES = (".pkl", ".pickle", ".joblib", ".npy", ".npz")


def model_folders(paths: Iterable[str]) -> set[str]:
    """The folders in which these paths hold a model or an adapter."""
    return {posixpath.dirname(fold(path)) for path in paths if is_main_weights(path) or _is_named(path, (MODULES,))}


def home(path: str, paths: Collection[str]) -> str:
    """The folder of the model that a file is part of. A sentence-transformers model spans its modules' folders."""
    folder = top = posixpath.dirname(path)
    while matches(posixpath.basename(top), MODULE_FOLDERS):
        top = posixpath.dirname(top)
        if posixpath.join(top, MODULES) in paths:
            return top
    return folder


def lies_with_a_model(path: str, folders: Collection[str]) -> bool:
    """Whether a protected file is where a model's would be: at the repo's top, or under one of `folders`."""
    kind = protection(path)
    if kind is None:
        return False
    if "/" not in path or kind == IN_MODEL_FOLDER or trainer_output(path):
        return True
    parents = PurePosixPath(fold(path)).parents[:-1]
    return any(str(parent) in folders or matches(parent.name, MODULE_FOLDERS) for parent in parents)


def is_main_weights(path: str) -> bool:
    return _is_named(path, MAIN_WEIGHTS)


def is_part(path: str) -> bool:
    """Whether it is one of the files that are saved together, and that are wrong with those of another model."""
    return _is_named(path, (*MAIN_WEIGHTS, *MAIN_CONFIGS)) or protection(path) in (TOKENIZER, PROCESSOR)


def holds_tensors(path: str) -> bool:
    return _is_named(path, TENSOR_FILES)


def is_library_config(path: str) -> bool:
    return _is_named(path, LIBRARY_CONFIGS)


def is_data(path: str) -> bool:
    """Whether it is in a format that holds a handler's tables more often than a model."""
    return fold(path).endswith(DATA_SUFFIXES) and not _is_named(path, ("model*", "weights*"))


def trainer_output(path: str, in_use: Collection[str] = ()) -> str | None:
    """The folder or file to name, if this is a trainer's clutter. `in_use` are the folders that the manifest loads."""
    folder = posixpath.dirname(path)
    is_log = matches(posixpath.basename(path), TRAINER_LOGS)
    if not (is_log or protection(path)):
        return None
    if folder not in in_use:
        for parent in reversed(PurePosixPath(path).parents):
            if matches(fold(parent.name), TRAINER_FOLDERS):
                return f"{parent}/"
    if is_log or _is_named(path, TRAINER_STATE):
        return path
    return None


def _is_named(path: str, patterns: tuple[str, ...]) -> bool:
    name = posixpath.basename(fold(path))
    return not name.endswith(".py") and matches(name, patterns)
