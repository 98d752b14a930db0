"""The files that a push leaves alone unless it is told otherwise, known by name, in any folder and any case."""

import re
import unicodedata
from fnmatch import fnmatchcase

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
# fmt: on
MODEL_FOLDERS = ("additional_chat_templates", "checkpoint-[0-9]*", "*.mlpackage", "*.mlmodelc")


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
