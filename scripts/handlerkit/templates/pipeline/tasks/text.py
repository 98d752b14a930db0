"""The tasks that read text."""

from typing import Any

from common import tagger
from common.classifier import ZeroShotPipeline, saved_activation
from common.errors import Fault, Refusal
from common.literal import LiteralText, clip
from common.one_pass import fit_tokenizer, require_fit
from common.stack import Stack
from interface import Settings, TextClassification, TextRequest, TokenClassification, ZeroShotClassification
from tasks import Item, Task


class TextTask(Task):
    def __init__(self, stack: Stack, settings: Settings, **parts: Any) -> None:
        fit_tokenizer(stack.tokenizer, stack.model)
        super().__init__(stack, settings, tokenizer=stack.tokenizer, **parts)
        self.tokenizer = stack.tokenizer
        self.limit = stack.tokenizer.model_max_length
        self.escape = LiteralText(stack.tokenizer).escape  # So that `[SEP]` in a text is only text.

    def count(self, *texts: str) -> int:
        """The tokens of a text or a pair, with those that the tokenizer puts around them."""
        return len(self.tokenizer(*texts, verbose=False)["input_ids"])

    def clip(self, text: str) -> str:
        """Without what is far past the limit, which the tokenizer would read only to cut it."""
        return clip(self.tokenizer, text, self.limit, from_end=self.tokenizer.truncation_side == "left")

    def measure(self, request: TextRequest, label: str, *texts: str) -> tuple[list[str], int]:
        """The texts for the pipeline, and their tokens."""
        clipped = [self.clip(text) for text in texts]
        if clipped != list(texts):
            label = f"a part of {label}"
        tokens = self.count(*clipped)
        require_fit(request, label, tokens, self.limit, truncate=request.truncate)
        return clipped, tokens


class Classifier(TextTask):
    def __init__(self, stack: Stack, settings: Settings) -> None:
        super().__init__(stack, settings)
        self.activation = saved_activation(stack)

    def sample(self) -> TextClassification:
        return TextClassification(text="Hello.")

    def prepare(self, request: TextClassification) -> Item:
        label, texts = "the text", {"text": self.escape(request.text)}
        if request.text_pair is not None:
            label, texts["text_pair"] = "the pair", self.escape(request.text_pair)
        function = request.function_to_apply or self.activation
        options = {"top_k": request.top_k, "function_to_apply": function, "truncation": True}
        clipped, tokens = self.measure(request, label, *texts.values())
        inputs = dict(zip(texts, clipped, strict=True))
        return Item(request, lambda: inputs, options, tokens)


class Tagger(tagger.Tagger):
    def __init__(self, stack: Stack, settings: Settings) -> None:
        super().__init__(stack, settings.batch_size)

    def sample(self) -> TokenClassification:
        return TokenClassification(text="Hello.")


class ZeroShotClassifier(TextTask):
    def __init__(self, stack: Stack, settings: Settings) -> None:
        super().__init__(stack, settings, pipeline_class=ZeroShotPipeline)
        if self.pipeline.entailment_id < 0:
            problem = f"The model's labels are {list(stack.model.config.label2id)[:5]}, and none is `entailment`."
            raise Fault(problem, "Use an NLI model, or name its labels in config.json.", kind="no-entailment")

    def sample(self) -> ZeroShotClassification:
        return ZeroShotClassification(text="Hello.", candidate_labels=["a greeting"])

    def prepare(self, request: ZeroShotClassification) -> Item:
        text, hypotheses = self.escape(request.text), list(self._hypotheses(request))
        longest = max(map(self.clip, hypotheses), key=self.count)
        if self.count(longest) > self.limit // 2:
            problem = f"A label has over {self.limit // 2:,} tokens in its template, which is the limit."
            raise Refusal(problem, "Shorten candidate_labels or hypothesis_template.", kind="too-long")
        options = {"candidate_labels": hypotheses, "hypothesis_template": "{}", "multi_label": request.multi_label}
        (text, _), tokens = self.measure(request, "the text, with the longest label in its template,", text, longest)
        return Item(request, lambda: text, options, tokens)

    def reply(self, item: Item, output: Any) -> Any:
        labels = self._hypotheses(item.request)
        ranked = zip(output["labels"], output["scores"], strict=True)
        return [{"label": labels[hypothesis], "score": score} for hypothesis, score in ranked]

    def _hypotheses(self, request: ZeroShotClassification) -> dict[str, str]:
        """Each hypothesis and its label. The pipeline would give the template to `str.format`, braces and all."""
        labels, most = request.labels, self.settings.max_batch_items
        if len(labels) > most:
            problem = f"candidate_labels has {len(labels):,} labels; the limit is {most:,} (MAX_BATCH_ITEMS)."
            raise Refusal(problem, "Send fewer.", kind="too-large")
        characters, most = len(labels) * len(request.hypothesis_template), self.settings.max_text_chars
        if characters > most:
            problem = f"hypothesis_template makes {characters:,} characters; the limit is {most:,} (MAX_TEXT_CHARS)."
            raise Refusal(problem, "Shorten it, or send fewer candidate_labels.", kind="too-large")
        return {self.escape(request.hypothesis_template.replace("{}", label, 1)): label for label in labels}
