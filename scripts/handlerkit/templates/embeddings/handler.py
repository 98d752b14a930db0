"""Embeds text with sentence-transformers, for `InferenceClient.feature_extraction` and `sentence_similarity`.

- A text in `inputs` gives its vector, as a list of numbers.
- `{source_sentence, sentences}` gives a list of scores, one a sentence, by the model's own measure of similarity.
- A list of either is a batch.
- A text that the model cannot read whole is refused, unless `truncate` asks for a cut.
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

sys.path.insert(0, str(Path(__file__).parent))  # hf-serve does not do this for us.

from common.endpoint import Endpoint
from interface import Request, Settings

if TYPE_CHECKING:
    from common.embedder import Texts


class EndpointHandler(Endpoint[Settings, Request, "Texts"]):
    adds_warnings = False
    gathers = True  # The items of any requests may share a `predict_batch`.

    def load(self, settings: Settings) -> None:
        from model import Encoder  # Here, since torch and transformers may be only in the private runtime.

        self.model = Encoder(self.manifest, self.path, settings)

    def prepare(self, request: Request) -> "Texts":
        return self.model.prepare(request)

    def predict_batch(self, items: list["Texts"]) -> list[Any]:
        return self.model.answer(items)

    def embedding_inputs(self, text: str) -> dict[str, Any]:
        """Turns on OpenAI's /v1/embeddings, whose vectors have length 1."""
        return {"text": text, "normalize": True, "details": True}
