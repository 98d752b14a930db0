"""Which task a model's files say that it does, and the starter and transformers class for each."""

from dataclasses import dataclass
from typing import Any

from ..common.loading import sentence_modules
from ..common.sources import Plan
from ..errors import Failure

CHAT, FEATURES, SPEECH = "text-generation", "feature-extraction", "automatic-speech-recognition"
CLASSIFY, ZERO_SHOT = "text-classification", "zero-shot-classification"


@dataclass(frozen=True)
class Task:
    name: str
    starter: str  # A folder of templates/.
    auto_class: str
    stand_in: str | None  # A small public model of that class, for `--demo`.
    endings: tuple[str, ...] = ()  # Of the architectures in a config.json that mean this task.


TASKS = [
    Task(CHAT, "starter", "AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct", ("CausalLM", "LMHeadModel")),
    Task(
        CLASSIFY,
        "pipeline",
        "AutoModelForSequenceClassification",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        ("SequenceClassification",),
    ),
    Task(ZERO_SHOT, "pipeline", "AutoModelForSequenceClassification", None),
    Task(
        "token-classification",
        "pipeline",
        "AutoModelForTokenClassification",
        "dslim/bert-base-NER",
        ("TokenClassification",),
    ),
    Task(
        SPEECH,
        "pipeline",
        "AutoModelForSpeechSeq2Seq",
        "openai/whisper-tiny",
        ("WhisperForConditionalGeneration", "MoonshineForConditionalGeneration"),
    ),
    Task(SPEECH, "pipeline", "AutoModelForCTC", "facebook/wav2vec2-base-960h", ("ForCTC",)),
    Task(
        "image-classification",
        "pipeline",
        "AutoModelForImageClassification",
        "microsoft/resnet-50",
        ("ImageClassification", "ImageClassificationWithTeacher"),
    ),
    Task("object-detection", "pipeline", "AutoModelForObjectDetection", None, ("ObjectDetection",)),
    Task(FEATURES, "embeddings", "AutoModel", "sentence-transformers/all-MiniLM-L6-v2", ("Model", "MaskedLM")),
    Task(FEATURES, "embeddings", "AutoModelForTextEncoding", None, ("T5EncoderModel",)),
    Task("sentence-similarity", "embeddings", "AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
]
TASK_NAMES = list(dict.fromkeys(task.name for task in TASKS))
PEFT_TASKS = {
    "CAUSAL_LM": CHAT,
    "SEQ_CLS": CLASSIFY,
    "TOKEN_CLS": "token-classification",
    "FEATURE_EXTRACTION": FEATURES,
}


def pick_task(config: dict[str, Any], *, adapter: dict[str, Any], has_modules: bool, chosen: str | None = None) -> Task:
    """`config` is the base's, `adapter` the top adapter's, and `has_modules` whether sentence-transformers saved it."""
    architecture = _architecture(config, adapter)
    by_ending = [task for task in TASKS if architecture.endswith(task.endings)]
    by_ending.sort(key=lambda task: "Model" in task.endings)  # That ending fits others' architectures too.
    name = chosen or _implied_name(config, adapter, has_modules, by_ending)
    if name is None:
        raise _unknown(architecture, config)
    return next(task for task in [*by_ending, *TASKS] if task.name == name)


def require_runnable_modules(plan: Plan, task: str | None) -> None:
    """What sentence-transformers saved must run as it was saved. An adapter may make a classifier of an embedder."""
    source = sentence_modules.last_with_modules(plan.parts)
    embeds = task in sentence_modules.TASKS[sentence_modules.EMBEDDER]
    classifies = task in sentence_modules.TASKS[sentence_modules.CROSS_ENCODER]
    if source and (embeds or (classifies and source is plan.parts[-1])):
        sentence_modules.require_runnable(source, task)


def _architecture(config: dict[str, Any], adapter: dict[str, Any]) -> str:
    trained_as = (adapter.get("auto_mapping") or {}).get("base_model_class")  # PEFT writes it when there is no task.
    return str(trained_as or (config.get("architectures") or [""])[0])


def _implied_name(
    config: dict[str, Any], adapter: dict[str, Any], has_modules: bool, by_ending: list[Task]
) -> str | None:
    if adapter.get("task_type") in PEFT_TASKS:
        return PEFT_TASKS[adapter["task_type"]]
    name = by_ending[0].name if by_ending else None
    if name == CLASSIFY:  # sentence-transformers saves its rerankers with modules too.
        labels = [str(label).lower() for label in (config.get("id2label") or {}).values()]
        return ZERO_SHOT if any(label.startswith("entail") for label in labels) else CLASSIFY
    if has_modules:
        return FEATURES
    if name == FEATURES and "vocab_size" not in config:
        return None  # A bare model for images or sound.
    return name


def _unknown(architecture: str, config: dict[str, Any]) -> Failure:
    fix = f"If it does one of these, say which with --task: {', '.join(TASK_NAMES)}."
    if "vision_config" in config:
        fix += " For questions about images, use --from vision_chat, and set its `base`."
    elif config.get("is_encoder_decoder"):
        fix += " For a T5, use --from teapot, and set its `base`."
    model = architecture or "a model that names no architecture"
    return Failure(f"No starter is known to suit {model}.", fix, kind="unknown-task")
