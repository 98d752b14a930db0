"""The tasks that read text."""

from typing import Any

from common.errors import Fault, Refusal
from common.literal import LiteralText
from common.one_pass import fit_tokenizer, require_fit
from common.stack import Stack
from interface import Settings, TextClassification, TextRequest, TokenClassification, ZeroShotClassification
from tasks import Job, Task


class TextTask(Task):
    def __init__(self, stack: Stack, settings: Settings) -> None:
        fit_tokenizer(stack.tokenizer, stack.model)
        super().__init__(stack, settings, tokenizer=stack.tokenizer)
        self.tokenizer = stack.tokenizer
        self.limit = stack.tokenizer.model_max_length
        self.escape = LiteralText(stack.tokenizer).escape  # So that `[SEP]` in a text is only text.

    def count(self, *texts: str) -> int:
        """The tokens of a text or a pair, with those that the tokenizer puts around them."""
        return len(self.tokenizer(*texts, verbose=False)["input_ids"])

    def measure(self, request: TextRequest, *texts: str) -> int:
        tokens = self.count(*texts)
        require_fit(request, "the text", tokens, self.limit, truncate=request.truncate)
        return tokens


class Classifier(TextTask):
    def sample(self) -> TextClassification:
        return TextClassification(text="Hello.")

    def prepare(self, request: TextClassification) -> Job:
        texts = {"text": self.escape(request.text)}
        if request.text_pair is not None:
            texts["text_pair"] = self.escape(request.text_pair)
        options = {"top_k": request.top_k, "function_to_apply": request.function_to_apply, "truncation": True}
        return Job(request, lambda: texts, options, self.measure(request, *texts.values()))


class Tagger(TextTask):
    def __init__(self, stack: Stack, settings: Settings) -> None:
        super().__init__(stack, settings)
        self.tokenizer.split_special_tokens = True  # In place of `escape`, which would move the offsets.

    def sample(self) -> TokenClassification:
        return TokenClassification(text="Hello.")

    def prepare(self, request: TokenClassification) -> Job:
        strategy = request.aggregation_strategy
        options: dict[str, Any] = {"aggregation_strategy": strategy, "ignore_labels": request.ignore_labels}
        if strategy == "none" or not self.tokenizer.is_fast:  # The pipeline cannot join windows then.
            return Job(request, lambda: request.text, options, self.measure(request, request.text))
        options["stride"] = self._stride(request.stride)
        return Job(request, lambda: request.text, options, self.count(request.text))

    def _stride(self, asked: int | None) -> int:
        if asked is None:
            return self.limit // 4
        if asked > self.limit // 2:
            raise Refusal(f"stride is {asked}, but must be at most {self.limit // 2}, half a window.", "Lower it.")
        return asked


class ZeroShotClassifier(TextTask):
    def __init__(self, stack: Stack, settings: Settings) -> None:
        super().__init__(stack, settings)
        if self.pipeline.entailment_id < 0:
            problem = f"The model's labels are {list(stack.model.config.label2id)[:5]}, and none is `entailment`."
            raise Fault(problem, "Use an NLI model, or name its labels in config.json.", kind="no-entailment")

    def sample(self) -> ZeroShotClassification:
        return ZeroShotClassification(text="Hello.", candidate_labels=["a greeting"])

    def prepare(self, request: ZeroShotClassification) -> Job:
        text, hypotheses = self.escape(request.text), list(self._hypotheses(request))
        longest = max(hypotheses, key=self.count)
        if self.count(longest) > self.limit // 2:
            problem = f"A label has {self.count(longest):,} tokens in its template; the limit is {self.limit // 2:,}."
            raise Refusal(problem, "Shorten candidate_labels or hypothesis_template.", kind="too-long")
        options = {"candidate_labels": hypotheses, "hypothesis_template": "{}", "multi_label": request.multi_label}
        return Job(request, lambda: text, options, self.measure(request, text, longest))

    def reply(self, job: Job, output: Any) -> Any:
        labels = self._hypotheses(job.request)
        ranked = zip(output["labels"], output["scores"], strict=True)
        return [{"label": labels[hypothesis], "score": score} for hypothesis, score in ranked]

    def _hypotheses(self, request: ZeroShotClassification) -> dict[str, str]:
        """Each hypothesis and its label. The pipeline would give the template to `str.format`, braces and all."""
        labels, most = request.labels, self.settings.max_batch_items
        if len(labels) > most:
            problem = f"candidate_labels has {len(labels):,} labels; the limit is {most:,} (MAX_BATCH_ITEMS)."
            raise Refusal(problem, "Send fewer.", kind="too-large")
        return {self.escape(request.hypothesis_template.replace("{}", label, 1)): label for label in labels}
