"""A request, checked against the model and its limits before any frame is run."""

import dataclasses
import hashlib
import secrets
from dataclasses import dataclass

from channel_projector import Samples
from common.audio import decode_audio
from common.media import Decoded, media_bytes
from interface import Request, Settings

from . import tool_protocol
from .continuation import Continuation
from .frame_loop import Parts

USUAL_TOOLS = 5
SEEDS = 2**64


@dataclass(frozen=True)
class Task:
    request: Request
    state: Continuation  # Without frames, if the exchange is new.
    sound: Decoded[Samples]
    prompt: list[int]
    result: list[int]  # The tool results, to be forced onto the function channel.
    frame_limit: int

    @property
    def request_id(self) -> str:
        """The same in every round of an exchange, on any replica."""
        identity = repr((self.state.audio, self.prompt, self.state.seed))
        return f"req_{hashlib.sha256(identity.encode()).hexdigest()[:24]}"


def prepare_task(request: Request, parts: Parts, fingerprint: str, settings: Settings) -> Task:
    vocabulary, hearing = parts.vocabulary, parts.hearing
    file = media_bytes(request.audio_base64, "audio_base64", settings.max_media_bytes)
    state = _state(request, hashlib.sha256(file).hexdigest()[:32], fingerprint, vocabulary.size, settings)
    text = tool_protocol.system_prompt(state.instructions, state.tools)
    prompt = [vocabulary.ids.bos, *vocabulary.encode(text), vocabulary.ids.eos]
    responses = tool_protocol.tool_responses(request.tool_results or [], state.call_ids)
    result = [token for response in responses for token in vocabulary.encode(response)]

    def decode(warnings: list[str] | None = None) -> Samples:
        return decode_audio(
            request.audio_base64,
            hearing.sample_rate,
            label="audio_base64",
            max_seconds=settings.max_audio_seconds,
            max_bytes=settings.max_media_bytes,
            too_long="Send a shorter recording.",
            warnings=warnings,
        )

    sound = decode(request.warnings)
    input_frames = max(hearing.count_frames(len(sound)), len(state.text_ids) + len(result))
    context = min(settings.max_context_frames, parts.stt.llm.config.max_position_embeddings)
    if (room := context - len(prompt) - input_frames) < 0:
        timeline = "the audio and tool_results take" if result else "the audio takes"
        raise ValueError(
            f"instructions and tools take {len(prompt):,} tokens, and {timeline} {input_frames:,} frames; "
            f"together the limit is {context:,} (MAX_CONTEXT_FRAMES). Send less."
        )
    silence = round(request.max_reply_seconds * hearing.sample_rate) // hearing.frame_samples
    if silence > room:
        seconds = room * hearing.frame_samples / hearing.sample_rate
        request.warnings.append(f"Cut max_reply_seconds to {seconds:g}, which is what the model's context has left.")
    return Task(request, state, Decoded(sound, sound.nbytes, decode), prompt, result, input_frames + min(silence, room))


def _state(request: Request, audio: str, model: str, vocab_size: int, settings: Settings) -> Continuation:
    instructions = request.instructions if request.instructions and request.instructions.strip() else None
    tools = None if request.tools is None else tool_protocol.read_tools(request.tools)
    seed = None if request.seed is None else request.seed % SEEDS
    if request.continuation:
        state = Continuation.decode(request.continuation, settings.continuation_key)
        state.require_match(model=model, vocab_size=vocab_size, audio=audio, instructions=instructions, tools=tools)
        if seed not in (None, state.seed):
            request.warnings.append("Ignored seed: an exchange keeps the one that it began with.")
        return dataclasses.replace(state, tools=tool_protocol.read_tools(state.tools), seed=state.seed % SEEDS)

    if tools and len(tools) > USUAL_TOOLS:
        request.warnings.append(
            f"tools has {len(tools)} entries. This model is usually served with {USUAL_TOOLS} at most."
        )
    if seed is None:  # The voice always samples, and a greedy request should still be repeatable.
        seed = secrets.randbelow(SEEDS) if request.temperature else 0
    return Continuation(
        model=model,
        audio=audio,
        instructions=instructions or tool_protocol.INSTRUCTIONS,
        tools=tools or [],
        seed=seed,
        text_ids=[],
        function_ids=[],
        call_ids=[],
    )
