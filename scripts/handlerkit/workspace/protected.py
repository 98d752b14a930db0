"""The files that a push leaves alone unless told otherwise, and which of them make up a model.

All are known by name, in any folder and any case.
"""

import posixpath
import re
import unicodedata
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from functools import cache
from pathlib import PurePosixPath

CARD, HIDDEN, WEIGHTS, ADAPTER = "a model card", "a hidden file", "a weights file", "an adapter file"
TOKENIZER, PROCESSOR, CONFIGURATION = "a tokenizer file", "a processor file", "a model's configuration"
IN_MODEL_FOLDER = "in one of the model's folders"
LFS_ABOVE_BYTES = 10 * 2**20

# fmt: off
PROTECTED = {
    CARD: ("readme", "readme.*", "model_card.*", "modelcard.*"),
    WEIGHTS: (
        "*.safetensors", "*.bin", "*.pt", "*.pth", "*.ckpt", "*.ckpt.*", "*.gguf", "*.ggml", "*.h5", "*.hdf5",
        "*.keras", "*.msgpack", "*.ot", "*.onnx", "*.onnx_data", "*.onnx.data", "*.ort", "*.pb", "*.tflite",
        "*.mlmodel", "*.nemo", "*.engine", "*.pte", "*.pdparams", "*.npy", "*.npz", "*.pkl", "*.pickle", "*.joblib",
        "*.skops", "*.dduf", "*.index", "*.index.json", "*.index.*.json", "*.data-?????-of-?????", "openvino_*",
        "pytorch_model*", "model.*", "model-*", "model_*.json", "model_*.yaml", "consolidated.*", "weights.*",
    ),
    ADAPTER: ("adapter_*", "adapter.*"),
    TOKENIZER: (
        "tokenizer*", "*_tokenizer.*", "*.model", "*.spm", "*.tiktoken", "*.vocab", "*.bpe", "bpe.codes", "vocab*",
        "*.vocab.*", "*_vocab.*", "*-vocab.*", "*_vocabulary.*", "merges.txt", "tokens.txt", "dict.txt", "tekken.json",
        "added_tokens.*", "special_tokens_map.*", "normalizer.json", "chat_template*",
    ),
    PROCESSOR: ("*processor_config.*", "feature_extractor*"),
    CONFIGURATION: (
        "config.json", "config.y*ml", "*_config.json", "config_*.json", "params.json", "modules.json",
        "hyperparams.yaml", "trainer_state.json",
    ),
}
# A handler's own `model.py` or `vocab.py` is just code. These are the names that `trust_remote_code` models use.
MODEL_CODE = (
    "modeling_*", "modelling_*", "configuration_*", "tokenization_*", "processing_*", "image_processing_*",
    "video_processing_*", "feature_extraction_*",
)
MODEL_FOLDERS = ("additional_chat_templates", "checkpoint-[0-9]*", "*.mlpackage", "*.mlmodelc")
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


@cache  # A plan asks about each path many times.
def protection(path: str) -> str | None:
    """What kind of protected file this is, to complete "it is ..."; None for a file that a push may own."""
    *folders, name = parts = fold(path).split("/")
    if any(part.startswith(".") for part in parts):
        return HIDDEN
    if any(matches(folder, MODEL_FOLDERS) for folder in folders):
        return IN_MODEL_FOLDER
    name = name.rstrip(". ")  # Windows drops these, so the name would stand for the protected one there.
    if name.endswith(".py"):
        return "named like a model's own code" if matches(name, MODEL_CODE) else None
    for kind, patterns in PROTECTED.items():
        if matches(name, patterns):
            return kind
    return None


def is_plain_path(path: str) -> bool:
    """Whether the client, the Hub and every file system will all take this path for the same one file."""
    odd = re.search(r"[\x00-\x1f\x7f\\\ud800-\udfff]", path)
    return not odd and all(part and part == part.strip().rstrip(".") for part in path.split("/"))


def fold(path: str) -> str:
    """Paths that fold alike are one file on macOS or Windows."""
    return unicodedata.normalize("NFC", path).casefold()


def matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def model_folders(paths: Iterable[str]) -> set[str]:
    """The folders in which these paths hold a model or an adapter."""
    return {posixpath.dirname(fold(path)) for path in paths if _is_named(path, (*MAIN_WEIGHTS, MODULES))}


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


def is_part(path: str) -> bool:
    """Whether it is one of the files that are saved together, and must not be mixed with another model's."""
    return _is_named(path, (*MAIN_WEIGHTS, *MAIN_CONFIGS)) or protection(path) in (TOKENIZER, PROCESSOR)


def makes_the_model(path: str) -> bool:
    return is_part(path) or _is_named(path, TENSOR_FILES)


def go_together(new: list[str], other: str) -> bool:
    """Whether `other` must change with the new files. An adapter may join its base, and says nothing about that."""
    is_the_bases = is_part(other) and not _is_an_adapters(other)
    return any(not (is_the_bases and _is_an_adapters(path)) for path in new)


def may_be_private(path: str, folders: Collection[str]) -> bool:
    """People keep a `db_config.json` or a `token.pickle` out of git for what it holds, and weights for their size."""
    if protection(path) != CONFIGURATION:
        return is_data(path)
    alone_at_the_top = "/" not in path and "" not in folders
    return alone_at_the_top or not _is_named(path, LIBRARY_CONFIGS)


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


def _is_an_adapters(path: str) -> bool:
    return protection(path) == ADAPTER or posixpath.basename(path).startswith("adapter_")


def _is_named(path: str, patterns: tuple[str, ...]) -> bool:
    name = posixpath.basename(fold(path))
    return not name.endswith(".py") and matches(name, patterns)
