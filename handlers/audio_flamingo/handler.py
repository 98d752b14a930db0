"""Describes and answers questions about sound, speech and music, with NVIDIA's Audio Flamingo 3.

**The model's licence is non-commercial.** Read it on the model's page before you deploy.

- `inputs` is `{audio_base64, prompt}`, or the body is a raw sound file and the rest is in the query string.
- A sound is a WAV, FLAC, MP3, Ogg, WebM or M4A file of any rate, as base64 or a data URL. Links are never opened.
- Single mode is the base model, trained on up to 150 s. Think mode adds the think adapter, trained on up to 600 s, and
  asks the model to reason first. For long sound without the reasoning, send `reason: false` in think mode.
- A request for a mode that is switched off gets the other, with a warning.
"""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

sys.path.insert(0, str(Path(__file__).parent))  # hf-serve does not do this for us.

from common.endpoint import GENERATION_REPLY, Endpoint, Reply
from common.env import ModelSettings
from common.fields import field
from common.media import MediaSettings
from common.request import GenerationRequest

DEFAULT_PROMPT = "Please describe the audio in detail."


@dataclass(kw_only=True)
class Settings(MediaSettings, ModelSettings):
    max_audio_seconds: float = field(600.0, "Longest sound. The processor's own limit, 600 s, applies too.", gt=0)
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
            raise ValueError("AF3_NV_LOAD_THINK and AF3_NV_LOAD_SINGLE are both off, so no mode is left. Turn one on.")


@dataclass(kw_only=True)
class Request(GenerationRequest):
    ignored: ClassVar = ("sample_rate", "model_id")

    audio_base64: Any = field(help="The sound file, as base64.", media="audio", bare=True)
    prompt: str = field(DEFAULT_PROMPT, "The question. A blank one means the default.")
    think_mode: bool | None = field(None, "True for think mode, false for single. Unset: `AF3_NV_DEFAULT_MODE`.")
    reason: bool = field(True, "In think mode, ask the model to reason before it answers.")
    truncate: bool = field(False, "Cut a sound that is over the limit, instead of refusing it.")
    max_new_tokens: int = 2048
    temperature: float = 0.2

    def __post_init__(self) -> None:
        self.prompt = self.prompt.strip() or DEFAULT_PROMPT


class EndpointHandler(Endpoint):
    settings_type = Settings
    request_type = Request
    reply_keys: ClassVar = {
        "generated_text": "The answer, without the prompt.",
        "mode": "`think` or `single`: the mode that answered.",
        **GENERATION_REPLY,
    }

    def load(self, settings: Settings) -> None:
        from model import AudioFlamingo

        self.model = AudioFlamingo(self.manifest, self.path, settings)

    def prepare(self, request: Request) -> Any:
        return self.model.prepare(request)

    def predict(self, task: Any) -> Reply:
        return self.model.answer(task)
