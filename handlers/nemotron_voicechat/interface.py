"""What the handler reads at start-up, and what a request may hold."""

from dataclasses import dataclass
from typing import Any, Literal

from common.errors import Refusal
from common.fields import field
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
    max_context_frames: int = field(8192, "Most prompt tokens and frames in one exchange, all rounds together.", ge=16)
    max_new_tokens_limit: int = field(8192, "Highest `max_new_tokens` that a request may ask for.", ge=1)
    continuation_key: str | None = field(
        None, "Signs continuations, so that clients cannot forge one. Every replica needs the same.", secret=True
    )


@dataclass(kw_only=True)
class Request(GenerationRequest):
    audio_base64: Any = field(help="The caller's speech: a sound file, as base64.", media="audio", bare=True)
    instructions: str | None = field(None, "The system prompt. Unset: NVIDIA's, which has the model greet the caller.")
    tools: list[dict[str, Any]] | None = field(None, "Functions that the model may call, in the OpenAI form.")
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
