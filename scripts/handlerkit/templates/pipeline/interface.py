"""What the handler reads at start-up, and what a request may hold for each task. Delete those that you do not serve."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from common.classifier_request import ClassificationRequest, ZeroShotRequest
from common.encoder_request import TaggingRequest
from common.env import EncoderSettings
from common.errors import Fault
from common.fields import field
from common.manifest import Model, load_manifest
from common.media import ImageSettings
from common.reader_request import QuestionRequest
from common.request import Request

TASK = (load_manifest(Path(__file__).parent).model or Model()).task or ""
READS_TEXT = TASK not in ("image-classification", "object-detection")


@dataclass(kw_only=True)
class Settings(ImageSettings, EncoderSettings):
    """Read once, at start-up. Each field that you add here is an environment variable."""

    batch_size: int = field(32 if READS_TEXT else 8, "Most items that go through the model together.", ge=1)


@dataclass(kw_only=True)
class TextClassification(ClassificationRequest):
    """Each field that you add to a request is validated, documented and shown in the playground."""


@dataclass(kw_only=True)
class TokenClassification(TaggingRequest):
    """ENDPOINT.md lists the fields that it inherits."""


@dataclass(kw_only=True)
class ZeroShotClassification(ZeroShotRequest):
    """ENDPOINT.md lists the fields that it inherits."""


@dataclass(kw_only=True)
class QuestionAnswering(QuestionRequest):
    """ENDPOINT.md lists the fields that it inherits."""


@dataclass(kw_only=True)
class ImageRequest(Request):
    refuses_stream = True

    image: Any = field(help="The image.", media="image", bare=True)


@dataclass(kw_only=True)
class ImageClassification(ImageRequest):
    top_k: int = field(5, "How many labels to give.", ge=1)
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = field(
        None, "What turns logits into scores. Unset: what suits the model."
    )


@dataclass(kw_only=True)
class ObjectDetection(ImageRequest):
    threshold: float = field(0.5, "The lowest score to report.", ge=0, le=1)


REQUESTS: dict[str, type[Request]] = {
    "text-classification": TextClassification,
    "token-classification": TokenClassification,
    "zero-shot-classification": ZeroShotClassification,
    "question-answering": QuestionAnswering,
    "image-classification": ImageClassification,
    "object-detection": ObjectDetection,
}
if TASK not in REQUESTS:
    raise Fault(f"model.task is {TASK!r}, but must be one of {', '.join(REQUESTS)}.", "Correct endpoint.toml.")
