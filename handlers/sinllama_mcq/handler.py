"""Writes a Sinhala multiple-choice question about a passage, with Llama, SinLlama and an MCQ adapter.

- `inputs` is the passage, or a list of passages, which are written as one batch. The reply is always a flat list.
- A question is valid when it has four distinct, non-empty options and an answer among them. Only its layout is
  normalised: the question, then `A)` to `D)` and `නිවැරදි පිළිතුර:`, each on its own line. Nothing is repaired.
- The grammar guarantees that form within `max_new_tokens`, but not that the question is a good one. If it has to end a
  question or an option early, `warnings` says so.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

sys.path.insert(0, str(Path(__file__).parent))  # hf-serve does not do this for us.

from common.endpoint import GENERATION_REPLY, Endpoint, Reply
from common.env import ModelSettings
from common.fields import field, show
from common.request import GenerationRequest
from mcq_prompt import PLACEHOLDER, TEMPLATE


@dataclass(kw_only=True)
class Settings(ModelSettings):
    base_model: str | None = field(
        None, "A Hub id, `id@revision` or a folder. Unset: the weights in this repo, else the base that SinLlama names."
    )
    sinllama_repo: str | None = field(
        None, "The SinLlama adapter, written like `BASE_MODEL`; `none` if the base holds it. Unset: the manifest's."
    )
    mcq_adapter: str | None = field(None, "The MCQ adapter, written like `SINLLAMA_REPO`. Unset: the one in this repo.")
    prompt_template: str = field(TEMPLATE, "The prompt, with `{passage}` for the passage and `\\n` for a line break.")
    max_batch_tokens: int = field(16_384, "Most tokens, read and written, that the model holds at once.", ge=1)
    cuda_graphs: bool = field(False, "Decode with CUDA graphs; 1 GiB more for Llama-3-8B. Not yet tried on a GPU.")

    def __post_init__(self) -> None:
        self.prompt_template = self.prompt_template.replace("\\n", "\n")
        if PLACEHOLDER not in self.prompt_template:
            raise ValueError(f"The variable PROMPT_TEMPLATE is {show(self.prompt_template)}. Put {PLACEHOLDER} in it.")


@dataclass(kw_only=True)
class Request(GenerationRequest):
    passage: str = field(help="The text to ask about.", bare=True)
    constrain: Literal["retry", "always", "never"] = field(
        "retry", "When to write under the grammar. `retry` does so after an invalid first attempt.", env="CONSTRAIN"
    )
    max_new_tokens: int = 300
    temperature: float = 0.7
    repetition_penalty: float = 1.1

    def __post_init__(self) -> None:
        self.passage = self.passage.strip()
        if not self.passage:
            raise ValueError("inputs (the passage) is blank. Send the text to ask about.")


class EndpointHandler(Endpoint):
    settings_type = Settings
    request_type = Request
    always_list = True
    reply_keys: ClassVar = {
        "generated_text": "`mcq` when valid, else the model's trimmed output.",
        "mcq": "The normalised text, or null.",
        "valid": "Whether the model wrote a whole question.",
        "question": "The question alone, or null.",
        "options": "The texts of options A to D as a list, or null.",
        "answer": "The letter of the right option, or null.",
        "reason": "Only when invalid: what is wrong with the output.",
        "constrained": "Whether this output was written under the grammar.",
        **GENERATION_REPLY,
    }

    def load(self, settings: Settings) -> None:
        from model import QuestionWriter

        self.model = QuestionWriter(self.manifest, self.path, settings)

    def prepare(self, request: Request) -> Any:
        return self.model.prepare(request)

    def predict_batch(self, tasks: list[Any]) -> list[Reply]:
        return self.model.write(tasks)
