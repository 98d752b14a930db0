"""What the handler reads at start-up, and what a request may hold."""

import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from common.chat_request import ReplyRequest
from common.env import EngineSettings
from common.errors import Fault
from common.fields import field
from common.media import MediaSettings

log = logging.getLogger("handlerkit")

DEFAULT_PROMPT = "Please describe the audio in detail."
LLAVA_CHECKPOINT = "nvidia/audio-flamingo-3"
NATIVE_CHECKPOINT = "nvidia/audio-flamingo-3-hf"


@dataclass(kw_only=True)
class Settings(MediaSettings, EngineSettings):
    max_audio_seconds: float = field(600.0, "Longest sound. The processor's own limit, 600 s, applies too.", gt=0)
    max_message_parts: int = field(10_000, "Most messages and parts of messages, together, in one item.", ge=2)
    think_adapter: str | None = field(None, "Written like `BASE_MODEL`. Unset: the `think` folder of the base.")
    af3_nv_default_mode: Literal["think", "single"] = field("think", "The mode of a request without `think_mode`.")
    af3_nv_load_think: bool = field(True, "Offer think mode. Off, its adapter is not downloaded.")
    af3_nv_load_single: bool = field(True, "Offer single mode.")
    af3_nv_model_repo_id: str | None = field(
        None, "An older name for `BASE_MODEL`. `nvidia/audio-flamingo-3` means its `-hf` checkpoint."
    )
    af3_nv_model_repo_type: Literal["model", "dataset", "space"] | None = field(
        None, "The kind of Hub repo that holds the model. Unset: endpoint.toml's."
    )
    af3_nv_code_repo_id: str | None = field(None, "Ignored: no code is downloaded.")
    af3_nv_code_repo_type: str | None = field(None, "Ignored: no code is downloaded.")

    def __post_init__(self) -> None:
        if not (self.af3_nv_load_think or self.af3_nv_load_single):
            raise Fault("AF3_NV_LOAD_THINK and AF3_NV_LOAD_SINGLE are both off, so no mode is left.", "Turn one on.")
        # The AF3_NV_ variables become the stack's own here, where `check`, `bake` and `lock` see them too.
        if not self.af3_nv_load_think:
            self.think_adapter = "none"
        self.base_variable = "BASE_MODEL"  # The one that messages tell the user to set.
        if not self.base_model and self.af3_nv_model_repo_id:
            self.base_model, self.base_variable = self.af3_nv_model_repo_id, "AF3_NV_MODEL_REPO_ID"
        if self.base_model == LLAVA_CHECKPOINT:
            log.info("%s is in llava's format, so its conversion %s is loaded.", LLAVA_CHECKPOINT, NATIVE_CHECKPOINT)
            self.base_model = f"models/{NATIVE_CHECKPOINT}"
        elif self.base_model and self.af3_nv_model_repo_type and _is_hub_id(self.base_model):
            self.base_model = f"{self.af3_nv_model_repo_type}s/{self.base_model}"


def _is_hub_id(text: str) -> bool:
    is_folder = os.path.isdir(text) or os.path.isdir(Path(__file__).parent / text)
    return not is_folder and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@\S+)?", text) is not None


@dataclass(kw_only=True)
class Request(ReplyRequest):
    ignored: ClassVar = ("sample_rate", "model_id")

    audio_base64: Any = field(None, "The sound file, as base64.", media="audio", bare=True)
    prompt: str = field("", f"The question. Blank, and with no `messages`: `{DEFAULT_PROMPT}`")
    messages: list[Any] | None = field(
        None, "A conversation in the OpenAI chat form, with at most one `input_audio` part.", media="embedded"
    )
    think_mode: bool | None = field(None, "True for think mode, false for single. Unset: `AF3_NV_DEFAULT_MODE`.")
    reason: bool = field(True, "In think mode, ask the model to reason before it answers.")
    truncate: bool = field(False, "Cut a sound that is over the limit, instead of refusing it.")
    max_new_tokens: int = 2048
    temperature: float = 0.2
