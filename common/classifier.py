"""What transformers' text-classification pipelines would get wrong about a stack's model."""

from typing import Any

import transformers

from .loading import sentence_modules
from .stack import Stack

__all__ = ["ZeroShotPipeline", "saved_activation"]


class ZeroShotPipeline(transformers.ZeroShotClassificationPipeline):
    """Finds the contradiction logit by its label. transformers takes the first, or the last if entailment is first."""

    def postprocess(self, model_outputs: Any, multi_label: bool = False) -> Any:
        taken = -1 if self.entailment_id == 0 else 0
        for label, index in self.model.config.label2id.items():
            if label.lower().startswith("contra"):
                for output in model_outputs:
                    output["logits"][..., taken] = output["logits"][..., index]
        return super().postprocess(model_outputs, multi_label)


def saved_activation(stack: Stack) -> str | None:
    """The `function_to_apply` of a classifier that sentence-transformers saved. One that needs more is refused."""
    source = sentence_modules.last_with_modules(stack.plan.parts)
    if stack.model.config.num_labels > 1 and source is not stack.plan.parts[-1]:
        return None  # A classifier that was trained from a reranker has that one's activation left in its config.
    source = source or stack.plan.base
    sentence_modules.require_runnable(source, "text-classification")
    return sentence_modules.saved_activation(source)
