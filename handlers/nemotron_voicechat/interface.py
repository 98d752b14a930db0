"""What the handler reads at start-up, and what a request or a live call may set."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from common.errors import Refusal
from common.fields import field
from common.live import Conversation
from common.media import MediaSettings
from common.request import GenerationRequest


@dataclass(kw_only=True)
class Settings(MediaSettings):
    base_model: str | None = field(
        None, "A Hub id, `id@revision` or a folder. Unset: the weights in this repo, else the manifest's default."
    )
    llm_repo: str | None = field(
        None, "A Hub id or folder with the LLM's config and tokenizer. Unset: the one that the checkpoint names."
    )
    llm_dtype: Literal["bfloat16", "float32"] | None = field(None, "Replaces the manifest's `dtype` for the LLM.")
    max_audio_seconds: float = field(120.0, "Longest recording. Training went up to two minutes.", gt=0, le=600)
    max_context_frames: int = field(
        8192, "Most prompt tokens and frames in one call, or in all rounds together.", ge=16
    )
    max_new_tokens_limit: int = field(8192, "Highest `max_new_tokens` that a request may ask for.", ge=1)
    continuation_key: str | None = field(
        None, "Signs continuations, so that clients cannot forge one. Every replica needs the same.", secret=True
    )


@dataclass(kw_only=True)
class Prompted(GenerationRequest):
    instructions: str | None = field(None, "The system prompt. Unset: NVIDIA's, which has the model greet the caller.")
    tools: list[dict[str, Any]] | None = field(None, "Functions that the model may call, in the OpenAI form.")


@dataclass(kw_only=True)
class Session(Prompted, Conversation):
    takes_messages = True
    # The model has one voice, takes its own turns, and transcribes with no hints.
    ignored = (
        *("voice", "noise_reduction"),
        *("threshold", "prefix_padding_ms", "silence_duration_ms", "eagerness"),
        *("language", "languages", "prompt", "keywords"),
    )

    detect_turns: bool = field(True, "Whether a pause ends the caller's utterance. If not, the client commits it.")
    max_new_tokens: int = dataclasses.field(default=0, init=False)  # Not a setting: only the context bounds a call.


@dataclass(kw_only=True)
class Request(Prompted):
    audio_base64: Any = field(help="The caller's speech: a sound file, as base64.", media="audio", bare=True)
    modalities: list[Literal["text", "audio"]] = field(["text", "audio"], "What to return. `text` alone is faster.")
    response_format: Literal["wav", "pcm", "flac", "mp3"] = field("wav", "Mono. `pcm` is bare 16-bit little-endian.")
    max_reply_seconds: float = field(30.0, "Most silence to add after the recording or a tool result.", ge=0, le=600)
    speed: float = field(1.0, "The tempo of the speech. The pitch stays.", ge=0.25, le=4)
    continuation: str | None = field(None, "From the reply that made a tool call, unchanged.")
    tool_results: list[dict[str, Any]] | None = field(None, 'One `{"call_id": ..., "output": ...}` for each call.')
    max_new_tokens: int = 2048

    def __post_init__(self) -> None:
        self.modalities = list(dict.fromkeys(self.modalities))  # It is searched for every event.
        if not self.modalities:
            raise Refusal("modalities is [].", 'Send "text", "audio" or both.')
        if self.continuation and not self.tool_results:
            raise Refusal("tool_results is missing.", 'A continuation needs [{"call_id": ..., "output": ...}].')
        if self.tool_results and not self.continuation:
            raise Refusal("continuation is missing.", "Send tool_results with the one from the reply that called.")
