"""Which task a model's files say that it does, and the starter and transformers class for each."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..common.loading import sentence_modules
from ..common.source import Source
from ..common.sources import Plan
from ..errors import Failure

CHAT, FEATURES, SPEECH = "text-generation", "feature-extraction", "automatic-speech-recognition"
CLASSIFY, ZERO_SHOT = "text-classification", "zero-shot-classification"
RANK, ANSWER = "text-ranking", "question-answering"
SUMMARIZE, TRANSLATE, TEXT_TO_TEXT = "summarization", "translation", "text2text-generation"
SEQ2SEQ = (SUMMARIZE, TRANSLATE, TEXT_TO_TEXT)
ASKED_OF_MEDIA = ("blip", "layoutlm", "lxmert", "tapas", "vilt", "visual_bert")  # Or of tables. By `model_type`.
RERANKERS_NAME = re.compile(r"rerank|cross-?encoder", re.IGNORECASE)
# The original T5 was trained on its prefixes. Its fine-tunes only inherit them in config.json.
SUMMARIZERS_NAME = re.compile(r"summar|^(google-t5/)?t5-(small|base|large|3b|11b)$", re.IGNORECASE)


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
        ("QuestionAnswering", "QuestionAnsweringSimple"),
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
        None,  # Another model would not know its languages.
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
    return any(RERANKERS_NAME.search(_name(part)) for part in plan.parts)


def is_summarizer(plan: Plan) -> bool:
    """Of an encoder-decoder such as T5 or mBART, whose files do not say what it was trained for."""
    return bool(SUMMARIZERS_NAME.search(_name(plan.parts[-1])))


def require_runnable_modules(plan: Plan, task: str | None) -> None:
    """What sentence-transformers saved must run as it was saved. An adapter may make a classifier of an embedder."""
    source = sentence_modules.last_with_modules(plan.parts)
    embeds = task in sentence_modules.TASKS[sentence_modules.EMBEDDER]
    classifies = task in sentence_modules.TASKS[sentence_modules.CROSS_ENCODER]
    if source and (embeds or (classifies and source is plan.parts[-1])):
        sentence_modules.require_runnable(source, task)


def example_languages(plan: Plan) -> dict[str, str]:
    """A request's languages, in this model's own codes. Empty where it has one pair."""
    config = plan.base.read_json("config.json")
    pairs = [key for key in config.get("task_specific_params") or () if key.startswith(f"{TRANSLATE}_")]
    kind = config.get("model_type")
    if kind == "marian":
        targets = [token.strip("<>") for token in plan.tokenizer.optional_json("vocab.json") if token.startswith(">>")]
        return {"tgt_lang": targets[0]} if len(targets) > 1 else {}
    if len(pairs) == 1:
        return {}
    if kind == "mbart":
        return {"src_lang": "en_XX", "tgt_lang": "de_DE"}
    if kind == "m2m_100" and "vocab.json" not in plan.tokenizer.files:  # NLLB.
        return {"src_lang": "eng_Latn", "tgt_lang": "deu_Latn"}
    return {"src_lang": "en", "tgt_lang": "de"} if pairs or kind == "m2m_100" else {}


def _name(part: Source) -> str:
    return Path(part.location).name if part.local else part.location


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
    if name == ANSWER and config.get("model_type", "").startswith(ASKED_OF_MEDIA):
        return None
    if name in SEQ2SEQ:
        return _only_saved_task(config) or name
    if adapter.get("task_type") == "SEQ_2_SEQ_LM" and name != SPEECH:  # The base may have been saved with no head.
        return TEXT_TO_TEXT
    if name == FEATURES and "vocab_size" not in config:
        return None  # A bare model for images or sound.
    if name == FEATURES and config.get("model_type") == "encoder-decoder":
        return None  # Its class is named like a bare encoder, but it writes text.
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
