"""Ranks documents for a query, with a cross encoder.

- `inputs` is `{query, texts}`, and the reply is `[{index, score}]`, best first. A list of these is a batch.
- A document that the model cannot read whole has the score of its best window.
- On the bundle's own server it also answers TEI's, Jina's and Cohere's clients.
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

sys.path.insert(0, str(Path(__file__).parent))  # hf-serve does not do this for us.

from common.endpoint import Endpoint, Operation
from interface import Request, Settings

if TYPE_CHECKING:
    from common.reranker import Query


class EndpointHandler(Endpoint[Settings, Request, "Query"]):
    adds_warnings = False
    concurrent = True  # Requests take turns at the model. Keep nothing of one request on `self`.
    warms_up = True

    def load(self, settings: Settings) -> None:
        from model import Ranker  # Here, since torch and transformers may be only in the private runtime.

        self.model = Ranker(self.manifest, self.path, settings)

    def prepare(self, request: Request) -> "Query":
        return self.model.prepare(request)

    def predict_batch(self, queries: list["Query"]) -> list[Any]:
        return self.model.answer(queries)

    def api_operations(self) -> dict[str, Operation]:
        """Turns on /rerank, /v1/rerank and /v2/rerank. They go through `prepare`, and shape their own replies."""
        return self.model.reranker.operations(Request, self.prepare)
