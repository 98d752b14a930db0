"""What the handler reads at start-up, and what a request may hold."""

from dataclasses import dataclass
from typing import Literal

from common.env import DecoderSettings
from common.errors import Fault, Refusal
from common.fields import field, show
from common.request import GenerationRequest
from mcq.prompt import PLACEHOLDER, TEMPLATE


@dataclass(kw_only=True)
class Settings(DecoderSettings):
    base_model: str | None = field(
        None, "A Hub id, `id@revision` or a folder. Unset: the weights in this repo, else the base that SinLlama names."
    )
    sinllama_repo: str | None = field(
        None, "The SinLlama adapter, written like `BASE_MODEL`; `none` if the base holds it. Unset: the manifest's."
    )
    mcq_adapter: str | None = field(None, "The MCQ adapter, written like `SINLLAMA_REPO`. Unset: the one in this repo.")
    prompt_template: str = field(TEMPLATE, "The prompt, with `{passage}` for the passage and `\\n` for a line break.")

    def __post_init__(self) -> None:
        self.prompt_template = self.prompt_template.replace("\\n", "\n")
        if PLACEHOLDER not in self.prompt_template:
            raise Fault(f"The variable PROMPT_TEMPLATE is {show(self.prompt_template)}.", f"Put {PLACEHOLDER} in it.")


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
            raise Refusal("inputs (the passage) is blank.", "Send the text to ask about.")
