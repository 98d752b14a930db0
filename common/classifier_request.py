"""The request fields of the text classifiers. `handler.py` imports this, so it needs no package."""

from dataclasses import dataclass
from typing import ClassVar, Literal

from .errors import Refusal
from .fields import field, show
from .request import Request

__all__ = ["ClassificationRequest", "ZeroShotRequest"]


@dataclass(kw_only=True)
class TextRequest(Request):
    refuses_stream: ClassVar[bool] = True

    text: str = field(help="The text.", bare=True)
    truncate: bool = field(False, "Cut a text that the model cannot read whole. False refuses it.", env="TRUNCATE")

    def __post_init__(self) -> None:
        if not self.text.strip():
            raise Refusal("text is blank.", "Send some text in inputs.")


@dataclass(kw_only=True)
class ClassificationRequest(TextRequest):
    """What `Classifier` honours, with the names that `InferenceClient.text_classification` sends."""

    text_pair: str | None = field(None, "A second text, such as the passage that a reranker scores against `text`.")
    top_k: int | None = field(None, "How many labels to give. Unset: all.", ge=1)
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = field(
        None, "What turns logits into scores. Unset: what suits the model."
    )


@dataclass(kw_only=True)
class ZeroShotRequest(TextRequest):
    """What `ZeroShotClassifier` honours, with the names that `InferenceClient.zero_shot_classification` sends."""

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
