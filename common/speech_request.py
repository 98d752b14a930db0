"""The settings and request fields of the transcriber. `handler.py` imports this, so it needs no package."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from .env import ModelSettings
from .fields import field
from .live import Transcription
from .media import MediaSettings
from .request import Request

__all__ = ["SpeechRequest", "SpeechSession", "SpeechSettings"]


@dataclass(kw_only=True)
class SpeechSettings(MediaSettings, ModelSettings):
    """Settings of a handler that answers with `Transcriber`."""

    batch_size: int = field(8, "Most clips, of up to 30 s each, that go through the model together.", ge=1)
    max_audio_seconds: float = field(1800.0, "Longest sound.", gt=0)


@dataclass(kw_only=True)
class WhisperOptions:
    language: str | None = None
    task: Literal["transcribe", "translate"] | None = None
    num_beams: int = field(1, ge=1, le=10)


@dataclass(kw_only=True)
class _Prompted(Request):
    prompt: str = field("", "For Whisper: names to spell right, or the text that came before. Up to 223 tokens.")
    truncate: bool = field(False, "Read only the end of a prompt that is too long. False refuses it.", env="TRUNCATE")


@dataclass(kw_only=True)
class SpeechRequest(_Prompted):
    """What `Transcriber` honours, with the names that `InferenceClient.automatic_speech_recognition` sends."""

    refuses_stream: ClassVar[bool] = True

    audio: Any = field(help="The sound file.", media="audio", bare=True)
    return_timestamps: bool | Literal["word"] = field(
        False, "True times each phrase, or each word if the model knows no phrases. `word` times each word."
    )
    details: bool = field(False, "Add the sound's `duration` in seconds, and its `language` if the model tells.")
    vad_filter: bool = field(
        True, "Hear only where a voice detector finds speech. Turn it off for singing.", env="VAD_FILTER"
    )
    generation_parameters: WhisperOptions | None = field(
        None,
        "For Whisper: `language` (such as `fr` or `pt-BR`; unset: detected), `task` (`transcribe` or `translate`) "
        "and `num_beams` (1).",
        aliases=("generate_kwargs",),
    )


@dataclass(kw_only=True)
class SpeechSession(_Prompted, Transcription):
    """What `transcribe_live` honours. The server fills these from the `session` of OpenAI's Realtime API."""

    # Clients send these unasked. A `semantic_vad` is taken as a `server_vad`, and Whisper is best on unfiltered sound.
    ignored: ClassVar[tuple[str, ...]] = ("eagerness", "noise_reduction")

    language: str | None = field(None, "For Whisper, such as `fr` or `pt-BR`. Unset: detected in each utterance.")
    detect_turns: bool = field(True, "A pause ends an utterance. If false, only a commit does.")
    threshold: float = field(0.35, "The voice detector's probability above which a sound is speech.", ge=0, le=1)
    prefix_padding_ms: int = field(500, "How much of the sound before the speech is heard with it.", ge=0, le=10_000)
    silence_duration_ms: int = field(500, "How long a pause ends an utterance.", ge=0)
