"""What the handler reads at start-up, and what a request may hold for each task. Delete those that you do not serve."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from common import request
from common.encoder_request import TaggingRequest
from common.env import ModelSettings
from common.errors import Fault, Refusal
from common.fields import field, show
from common.manifest import Model, load_manifest
from common.media import ImageSettings

Function = Literal["sigmoid", "softmax", "none"]


@dataclass(kw_only=True)
class Settings(ImageSettings, ModelSettings):
    """Read once, at start-up. Each field that you add here is an environment variable."""

    batch_size: int = field(8, "Most items that go through the model together.", ge=1)
    max_audio_seconds: float = field(1800.0, "Longest sound.", gt=0)


@dataclass(kw_only=True)
class Request(request.Request):
    refuses_stream = True


@dataclass(kw_only=True)
class TextRequest(Request):
    text: str = field(help="The text.", bare=True)
    truncate: bool = field(False, "Cut a text that the model cannot read whole. False refuses it.", env="TRUNCATE")

    def __post_init__(self) -> None:
        if not self.text.strip():
            raise Refusal("text is blank.", "Send some text in inputs.")


@dataclass(kw_only=True)
class TextClassification(TextRequest):
    text_pair: str | None = field(None, "A second text, such as the passage that a reranker scores against `text`.")
    top_k: int | None = field(None, "How many labels to give. Unset: all.", ge=1)
    function_to_apply: Function | None = field(None, "What turns logits into scores. Unset: what suits the model.")


@dataclass(kw_only=True)
class TokenClassification(TaggingRequest, Request):
    """ENDPOINT.md lists the fields that it inherits."""


@dataclass(kw_only=True)
class ZeroShotClassification(TextRequest):
    candidate_labels: list[str] | str = field(help="The labels, as a list or with commas between them.")
    hypothesis_template: str = field("This example is {}.", "What is tested for each label, which replaces `{}`.")
    multi_label: bool = field(False, "Score each label by itself, so that the scores need not add up to 1.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if "{}" not in self.hypothesis_template:
            raise Refusal(f"hypothesis_template is {show(self.hypothesis_template)}.", "Put {} where the label goes.")
        if not self.labels:
            raise Refusal("candidate_labels is empty.", "Send at least one label.")

    @property
    def labels(self) -> list[str]:
        labels = self.candidate_labels
        if isinstance(labels, str):
            labels = [label.strip() for label in labels.split(",")]
        return [label for label in dict.fromkeys(labels) if label]


@dataclass(kw_only=True)
class ImageRequest(Request):
    image: Any = field(help="The image.", media="image", bare=True)


@dataclass(kw_only=True)
class ImageClassification(ImageRequest):
    top_k: int = field(5, "How many labels to give.", ge=1)
    function_to_apply: Function | None = field(None, "What turns logits into scores. Unset: what suits the model.")


@dataclass(kw_only=True)
class ObjectDetection(ImageRequest):
    threshold: float = field(0.5, "The lowest score to report.", ge=0, le=1)


@dataclass(kw_only=True)
class WhisperOptions:
    language: str | None = None
    task: Literal["transcribe", "translate"] | None = None
    num_beams: int = field(1, ge=1, le=10)


@dataclass(kw_only=True)
class SpeechRecognition(Request):
    audio: Any = field(help="The sound file.", media="audio", bare=True)
    return_timestamps: bool | Literal["word"] = field(
        False, "True times each phrase, or each word if the model knows no phrases. `word` times each word."
    )
    details: bool = field(False, "Add the sound's `duration` in seconds, and its `language` if the model tells.")
    vad_filter: bool = field(
        True, "Hear only where a voice detector finds speech. Turn it off for singing.", env="VAD_FILTER"
    )
    generation_parameters: WhisperOptions | None = field(
        None,
        "For Whisper: `language` (such as `fr` or `pt-BR`; unset: detected), `task` (`transcribe` or `translate`) "
        "and `num_beams` (1).",
        aliases=("generate_kwargs",),
    )


REQUESTS: dict[str, type[Request]] = {
    "text-classification": TextClassification,
    "token-classification": TokenClassification,
    "zero-shot-classification": ZeroShotClassification,
    "image-classification": ImageClassification,
    "object-detection": ObjectDetection,
    "automatic-speech-recognition": SpeechRecognition,
}
TASK = (load_manifest(Path(__file__).parent).model or Model()).task or ""
if TASK not in REQUESTS:
    raise Fault(f"model.task is {TASK!r}, but must be one of {', '.join(REQUESTS)}.", "Correct endpoint.toml.")
