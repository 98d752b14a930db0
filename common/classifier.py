"""Labels a text or a pair: with the model's own labels, or with any that a request names."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .classifier_request import ClassificationRequest, TextRequest, ZeroShotRequest
from .engines.windows import Reading, Window, WindowRunner, cut, softmax
from .env import EncoderSettings
from .errors import Fault, Refusal
from .loading import sentence_modules
from .one_pass import require_fit
from .stack import Stack

__all__ = ["Classifier", "ZeroShotClassifier"]

ACTIVATIONS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "none": lambda logits: logits,
    "sigmoid": lambda logits: np.exp(-np.logaddexp(0, -logits)),  # In this form it cannot overflow.
    "softmax": softmax,
}

Labels = list[dict[str, Any]]


class _SequenceModel:
    def __init__(self, stack: Stack, settings: EncoderSettings) -> None:
        self._runner = WindowRunner(stack, settings)
        self._from_end = stack.tokenizer.truncation_side == "left"

    def answer(self, items: list[Reading]) -> list[Labels]:
        """For each item `{label, score}`, best first."""
        return self._runner.answer(items)

    def _measure(self, request: TextRequest, label: str, texts: list[str], beside: int) -> list[np.ndarray]:
        """The texts' ids. Unless a cut is asked for, they must fit in a window with `beside` other tokens."""
        parts = [self._runner.encode_part(request, text, from_end=self._from_end) for text in texts]
        if not all(is_whole for _, is_whole in parts):
            label = f"a part of {label}"
        tokens = beside + sum(len(ids) for ids, _ in parts)
        require_fit(request, label, tokens, self._runner.limit, truncate=request.truncate)
        return [ids for ids, _ in parts]

    def _cut(self, ids: np.ndarray, most: int) -> np.ndarray:
        return cut(ids, most, from_end=self._from_end).copy()  # A view would keep what was cut off in memory.


class Classifier(_SequenceModel):
    """Runs a sequence classifier. Several threads may use it at once."""

    def __init__(self, stack: Stack, settings: EncoderSettings) -> None:
        super().__init__(stack, settings)
        config = stack.model.config
        self.labels = [config.id2label[index] for index in range(config.num_labels)]
        self._activation = saved_activation(stack) or _usual_activation(config)
        self.answer([self.prepare(ClassificationRequest(text="Hello."))])  # A model that cannot stops the start.

    def prepare(self, request: ClassificationRequest) -> Reading:
        """Measure an item, or refuse it."""
        label, texts, frame = "the text", [request.text], self._runner.single
        if request.text_pair:
            label, texts, frame = "the pair", [request.text, request.text_pair], self._runner.pair
        ids = self._measure(request, label, texts, frame.size)
        shares = _shares([len(each) for each in ids], self._runner.limit - frame.size)
        window = Window(request, frame, list(map(self._cut, ids, shares)))
        return Reading([window], functools.partial(self._reply, request))

    def _reply(self, request: ClassificationRequest, logits: list[np.ndarray]) -> Labels:
        scores = ACTIVATIONS[request.function_to_apply or self._activation](logits[0])
        return _ranked(self.labels, scores)[: request.top_k]


class ZeroShotClassifier(_SequenceModel):
    """Asks an NLI model whether the text entails each label's hypothesis. Several threads may use it at once."""

    def __init__(self, stack: Stack, settings: EncoderSettings) -> None:
        labels = stack.model.config.label2id
        entailment = _label_id(labels, "entail")
        if entailment is None:
            problem = f"The model's labels are {list(labels)[:5]}, and none is `entailment`."
            raise Fault(problem, "Use an NLI model, or name its labels in config.json.", kind="no-entailment")
        contradiction = _label_id(labels, "contra")
        if contradiction is None:
            contradiction = -1 if entailment == 0 else 0
        super().__init__(stack, settings)
        self._settings, self._entailment, self._contradiction = settings, entailment, contradiction
        self.answer([self.prepare(ZeroShotRequest(text="Hello.", candidate_labels="a", hypothesis_template="{}"))])

    def prepare(self, request: ZeroShotRequest) -> Reading:
        """Measure an item, or refuse it."""
        frame, hypotheses = self._runner.pair, self._hypotheses(request)
        label = "the text, with the longest label in its template,"
        [ids] = self._measure(request, label, [request.text], frame.size + max(map(len, hypotheses)))
        room = self._runner.limit - frame.size
        ids = self._cut(ids, room)
        windows = [
            Window(request, frame, [cut(ids, room - len(hypothesis), from_end=self._from_end), hypothesis])
            for hypothesis in hypotheses
        ]
        return Reading(windows, functools.partial(self._reply, request))

    def _hypotheses(self, request: ZeroShotRequest) -> list[np.ndarray]:
        labels, most = request.labels, self._settings.max_batch_items
        if len(labels) > most:
            problem = f"candidate_labels has {len(labels):,} labels; the limit is {most:,} (MAX_BATCH_ITEMS)."
            raise Refusal(problem, "Send fewer.", kind="too-large")
        characters, most = len(labels) * len(request.hypothesis_template), self._settings.max_text_chars
        if characters > most:
            problem = f"hypothesis_template makes {characters:,} characters; the limit is {most:,} (MAX_TEXT_CHARS)."
            raise Refusal(problem, "Shorten it, or send fewer candidate_labels.", kind="too-large")
        hypotheses, most = [], self._runner.limit // 2
        for label in labels:
            ids, _ = self._runner.encode_part(request, request.hypothesis_template.replace("{}", label, 1))
            if len(ids) > most:
                problem = f"A label has over {most:,} tokens in its template, which is the limit."
                raise Refusal(problem, "Shorten candidate_labels or hypothesis_template.", kind="too-long")
            hypotheses.append(ids)
        return hypotheses

    def _reply(self, request: ZeroShotRequest, by_label: list[np.ndarray]) -> Labels:
        logits = np.stack(by_label)
        if request.multi_label or len(logits) == 1:
            scores = softmax(logits[:, [self._contradiction, self._entailment]])[:, 1]
        else:
            scores = softmax(logits[:, self._entailment])
        return _ranked(request.labels, scores)


def saved_activation(stack: Stack) -> str | None:
    """The `function_to_apply` of a classifier that sentence-transformers saved. One that needs more is refused."""
    source = sentence_modules.last_with_modules(stack.plan.parts)
    if stack.model.config.num_labels > 1 and source is not stack.plan.parts[-1]:
        return None  # A classifier that was trained from a reranker has that one's activation left in its config.
    source = source or stack.plan.base
    sentence_modules.require_runnable(source, "text-classification")
    return sentence_modules.saved_activation(source)


def _usual_activation(config: Any) -> str:
    if config.problem_type == "regression":
        return "none"
    if config.problem_type == "multi_label_classification" or config.num_labels == 1:
        return "sigmoid"
    return "softmax"


def _shares(lengths: list[int], room: int) -> list[int]:
    """The tokens that each text may keep. Of a pair the longer is cut first, as a tokenizer does it."""
    if len(lengths) == 1:
        return [room]
    first, second = lengths
    shorter = min(first, second, room // 2)
    return [shorter, room - shorter] if first <= second else [room - shorter, shorter]


def _label_id(labels: dict[str, int], opening: str) -> int | None:
    return next((index for label, index in labels.items() if label.lower().startswith(opening)), None)


def _ranked(labels: Sequence[str], scores: np.ndarray) -> Labels:
    return [{"label": labels[index], "score": scores[index].item()} for index in np.argsort(-scores, kind="stable")]
