"""Embeds text with sentence-transformers, for `InferenceClient.feature_extraction` and `sentence_similarity`.

- A text in `inputs` gives its vector, as a list of numbers.
- `{source_sentence, sentences}` gives a list of scores, one a sentence, by the model's own measure of similarity.
- A list of either is a batch.
- A text that the model cannot read whole is refused, unless `truncate` asks for a cut.
- On the bundle's own server it also answers the `openai` client, and clients of Text Embeddings Inference.
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

sys.path.insert(0, str(Path(__file__).parent))  # hf-serve does not do this for us.

from common.endpoint import Endpoint
from common.manifest import Model
from interface import Request, Settings

if TYPE_CHECKING:
    from common.embedder import Texts


class EndpointHandler(Endpoint[Settings, Request, "Texts"]):
    adds_warnings = False
    concurrent = True  # Requests share the model's passes. Keep nothing of one request on `self`.
    warms_up = True

    def load(self, settings: Settings) -> None:
        # Here, since torch and transformers may be only in the private runtime.
        from common.embedder import Embedder
        from common.stack import load_stack

        self.embedder = Embedder(load_stack(self.manifest.model or Model(), self.path, settings=settings), settings)

    def prepare(self, request: Request) -> "Texts":
        return self.embedder.prepare(request)

    def predict_batch(self, items: list["Texts"]) -> list[Any]:
        return self.embedder.answer(items)

    def embedding_inputs(self, text: str) -> dict[str, Any]:
        """Turns on /v1/embeddings and /embed, whose vectors have length 1. Their texts go through `prepare` too."""
        return {"text": text, "normalize": True, "details": True}
