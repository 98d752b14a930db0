"""Summarises, translates or rewrites a text, with an encoder-decoder such as T5, BART, Marian or NLLB.

- `inputs` is the text. A list of texts is a batch. The reply is always a list.
- `InferenceClient(URL).summarization(text)` and `.translation(text, src_lang=..., tgt_lang=...)` work.
- The prefix, the beams and the lengths are the checkpoint's, unless the request sets them.
- A text that the model cannot read whole is refused, unless `truncation` asks for a cut.
- On the bundle's own server it also streams. A beam search sends its text in one piece, at the end.
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

sys.path.insert(0, str(Path(__file__).parent))  # hf-serve does not do this for us.

from common.endpoint import GENERATION_REPLY, Endpoint, Pieces, Reply
from common.seq2seq_request import SEQ2SEQ_REPLY
from interface import Request, Settings

if TYPE_CHECKING:
    from common.seq2seq import Task


class EndpointHandler(Endpoint[Settings, Request, "Task"]):
    reply_keys: ClassVar = {**SEQ2SEQ_REPLY, **GENERATION_REPLY}
    always_list = True  # As clients expect.
    concurrent = True  # Requests share the model. Keep nothing of one request on `self`.
    warms_up = True

    def load(self, settings: Settings) -> None:
        from model import Writer  # Here, since torch and transformers may be only in the private runtime.

        self.model = Writer(self.manifest, self.path, settings)

    def prepare(self, request: Request) -> "Task":
        return self.model.prepare(request)

    def predict_batch(self, tasks: list["Task"]) -> list[Reply]:
        return self.model.write(tasks)

    def stream(self, task: "Task") -> Pieces:
        return self.model.stream(task)
