"""Writes a reply to a prompt or a conversation, with a causal language model.

- `inputs` is the prompt, `{prompt, system_prompt}` or `{messages}`. A list of these is a batch.
- A chat model gets the prompt as the user's turn. A model with no chat template continues it.
- `InferenceClient(URL).text_generation(prompt)` works, with `details=True` too.
- On the bundle's own server it also streams, and answers the `openai` client, whose `model` picks an attached adapter.
"""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

sys.path.insert(0, str(Path(__file__).parent))  # hf-serve does not do this for us.

from common.chat_request import CHAT_REPLY
from common.endpoint import GENERATION_REPLY, Endpoint, Operation, Pieces, Reply
from interface import Request, Settings

if TYPE_CHECKING:
    from common.text_chat import Task


class EndpointHandler(Endpoint[Settings, Request, "Task"]):
    reply_keys: ClassVar = {
        "generated_text": "The model's reply, without the prompt.",
        **GENERATION_REPLY,
        **CHAT_REPLY,
    }
    concurrent = True  # Requests share the model's steps. Keep nothing of one request on `self`.

    def load(self, settings: Settings) -> None:
        from model import Writer  # Here, since torch and transformers may be only in the private runtime.

        self.model = Writer(self.manifest, self.path, settings)

    def prepare(self, request: Request) -> "Task":
        return self.model.prepare(request)

    def predict_batch(self, tasks: list["Task"]) -> list[Reply]:
        return self.model.write(tasks)

    def stream(self, task: "Task") -> Pieces:
        return self.model.stream(task)

    def chat_models(self) -> dict[str, dict[str, Any]]:
        """Turns on OpenAI's /v1/chat/completions: each name that `model` may choose, and the fields that it sets."""
        return {name: {"adapter": name} for name in self.model.chat.choices}

    def api_operations(self) -> dict[str, Operation]:
        """Turns on /v1/completions. A raw prompt skips `prepare`, so delete this if that must see every request."""
        return self.model.chat.operations()
