"""Which task a model's files say that it does, and the starter and transformers class for each."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..common.loading import sentence_modules
from ..common.sources import Plan
from ..errors import Failure

CHAT, FEATURES, SPEECH = "text-generation", "feature-extraction", "automatic-speech-recognition"
CLASSIFY, ZERO_SHOT = "text-classification", "zero-shot-classification"
RANK, ANSWER = "text-ranking", "question-answering"
SUMMARIZE, TRANSLATE, TEXT_TO_TEXT = "summarization", "translation", "text2text-generation"
SEQ2SEQ = (SUMMARIZE, TRANSLATE, TEXT_TO_TEXT)
RERANKERS_NAME = re.compile(r"rerank|cross-?encoder", re.IGNORECASE)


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
    Task(RANK, "rerank", "AutoModelForSequenceClassification", "cross-encoder/ms-marco-MiniLM-L6-v2"),
    Task(
        ANSWER,
        "pipeline",
        "AutoModelForQuestionAnswering",
        "distilbert/distilbert-base-cased-distilled-squad",
        ("QuestionAnswering",),
    ),
    Task(
        SUMMARIZE,
        "seq2seq",
        "AutoModelForSeq2SeqLM",
        "google-t5/t5-small",
        ("BartForConditionalGeneration", "PegasusForConditionalGeneration", "LEDForConditionalGeneration"),
    ),
    Task(
        TRANSLATE,
        "seq2seq",
        "AutoModelForSeq2SeqLM",
        "google-t5/t5-small",
        ("MarianMTModel", "MBartForConditionalGeneration", "M2M100ForConditionalGeneration"),
    ),
    Task(
        TEXT_TO_TEXT,
        "seq2seq",
        "AutoModelForSeq2SeqLM",
        "google/flan-t5-small",
        ("T5ForConditionalGeneration", "T5WithLMHeadModel", "PLBartForConditionalGeneration"),
    ),
    Task(
        "token-classification",
        "pipeline",
        "AutoModelForTokenClassification",
        "dslim/bert-base-NER",
        ("TokenClassification",),
    ),
    Task(
        SPEECH,
        "speech",
        "AutoModelForSpeechSeq2Seq",
        "openai/whisper-tiny",
        ("WhisperForConditionalGeneration", "MoonshineForConditionalGeneration"),
    ),
    Task(SPEECH, "speech", "AutoModelForCTC", "facebook/wav2vec2-base-960h", ("ForCTC",)),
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
    "QUESTION_ANS": ANSWER,
    "FEATURE_EXTRACTION": FEATURES,
}


def pick_task(config: dict[str, Any], *, adapter: dict[str, Any], has_modules: bool, chosen: str | None = None) -> Task:
    """`config` is the base's, `adapter` the top adapter's, and `has_modules` whether sentence-transformers saved it."""
    architecture = _architecture(config, adapter)
    endings = {ending: task for task in TASKS for ending in task.endings if architecture.endswith(ending)}
    by_ending = [endings[ending] for ending in sorted(endings, key=len, reverse=True)]
    name = chosen or _implied_name(config, adapter, has_modules, by_ending)
    if name is None:
        raise _unknown(architecture, config)
    return next(task for task in [*by_ending, *TASKS] if task.name == name)


def is_reranker(plan: Plan) -> bool:
    """Of a classifier with one label. Its weights look like those of any regression, so its files or name must say."""
    top = plan.parts[-1]
    if top.optional_json(sentence_modules.MODEL_CONFIG).get("model_type") == sentence_modules.CROSS_ENCODER:
        return True
    configs = [part.optional_json("config.json") for part in plan.parts]
    if any(config.get("problem_type") for config in configs):  # Trainer writes it, when the model computes the loss.
        return False
    if any("sbert_ce_default_activation_function" in config or "sentence_transformers" in config for config in configs):
        return True
    names = [Path(part.location).name if part.local else part.location for part in plan.parts]
    return any(map(RERANKERS_NAME.search, names))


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
    if name in SEQ2SEQ:
        return _only_saved_task(config) or name
    if adapter.get("task_type") == "SEQ_2_SEQ_LM" and name != SPEECH:  # The base may have been saved with no head.
        return TEXT_TO_TEXT
    if name == FEATURES and "vocab_size" not in config:
        return None  # A bare model for images or sound.
    return name


def _only_saved_task(config: dict[str, Any]) -> str | None:
    """T5 has settings for several tasks, and its fine-tunes inherit them all."""
    saved = {key.partition("_")[0] for key in config.get("task_specific_params") or ()} & {SUMMARIZE, TRANSLATE}
    return saved.pop() if len(saved) == 1 else None


def _unknown(architecture: str, config: dict[str, Any]) -> Failure:
    fix = f"If it does one of these, say which with --task: {', '.join(TASK_NAMES)}."
    if "vision_config" in config:
        fix += " For questions about images, use --from vision_chat, and set its `base`."
    model = architecture or "a model that names no architecture"
    return Failure(f"No starter is known to suit {model}.", fix, kind="unknown-task")
