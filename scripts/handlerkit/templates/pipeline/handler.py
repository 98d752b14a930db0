"""Does the task that `task` in endpoint.toml names, for the `InferenceClient` method of that name.

A list in `inputs` is a batch, and gives a list of these replies:

- text-classification: `[{label, score}]`, best first, in an outer list even for one text.
- zero-shot-classification and image-classification: `[{label, score}]`, best first.
- token-classification: `[{entity_group, score, word, start, end}]`, where `word` is `text[start:end]`.
- question-answering: `{answer, score, start, end}`, or a list of those if `top_k` is over 1.
- object-detection: `[{label, score, box}]`.
"""

import sys
from pathlib import Path
from typing import Any

sys.path.insert(0, str(Path(__file__).parent))  # hf-serve does not do this for us.

from common.endpoint import Endpoint
from common.request import Request
from interface import READS_TEXT, REQUESTS, TASK, Settings


class EndpointHandler(Endpoint[Settings, Request, Any]):
    request_type = REQUESTS[TASK]
    adds_warnings = False
    concurrent = READS_TEXT  # Requests take turns at the model. Keep nothing of one request on `self`.
    gathers = True  # Else the items of any requests may share a `predict_batch`.
    always_list = TASK == "text-classification"  # The client takes the first of a list.
    warms_up = True

    def load(self, settings: Settings) -> None:
        from model import Pipeline  # Here, since torch and transformers may be only in the private runtime.

        self.model = Pipeline(self.manifest, self.path, settings)

    def prepare(self, request: Request) -> Any:
        return self.model.prepare(request)

    def predict_batch(self, items: list[Any]) -> list[Any]:
        return self.model.answer(items)
