"""A request, checked against the model and its limits before any frame is run."""

import dataclasses
import functools
import hashlib
import secrets
from dataclasses import dataclass

from channel_projector import Samples
from common.audio import decode_audio
from common.errors import Refusal
from common.media import Decoded, media_bytes
from common.request import GenerationRequest
from interface import Request, Settings

from . import tool_protocol
from .continuation import Continuation
from .frame_loop import Parts
from .vocabulary import Vocabulary

USUAL_TOOLS = 5
SEEDS = 2**64
OWN_TEXT_CHARS = len(tool_protocol.INSTRUCTIONS + tool_protocol.TOOL_PROMPT)  # Not counted against the client.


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
    vocabulary = parts.vocabulary
    file = media_bytes(request.audio_base64, "audio_base64", settings.max_media_bytes)
    digest = hashlib.sha256(file).hexdigest()[:32]
    if request.continuation:
        state = _resumed_state(request, digest, fingerprint, vocabulary.size, settings.continuation_key)
    else:
        state = _new_state(request, digest, fingerprint)

    prompt = encode_prompt(state.instructions, state.tools, request, vocabulary, settings)
    check_time = functools.partial(request.require_time, "Reading tool_results")
    responses = tool_protocol.tool_responses(request.tool_results or [], state.call_ids, check_time)
    result = encode_texts(responses, "tool_results", request, vocabulary, settings)

    def decode(warnings: list[str]) -> Samples:
        return decode_audio(
            request.audio_base64,
            parts.hearing.sample_rate,
            label="audio_base64",
            max_seconds=settings.max_audio_seconds,
            max_bytes=settings.max_media_bytes,
            too_long="Send a shorter recording.",
            warnings=warnings,
            check_time=lambda: request.require_time("Decoding audio_base64", "Send less sound."),
        )

    sound = decode(request.warnings)
    input_frames = max(parts.hearing.count_frames(len(sound)), len(state.text_ids) + len(result))
    context = context_frames(parts, settings)
    room = context - len(prompt) - input_frames
    if room < 0:
        timeline = "the audio and tool_results take" if result else "the audio takes"
        raise Refusal(
            f"instructions and tools take {len(prompt):,} tokens, and {timeline} {input_frames:,} frames; "
            f"together the limit is {context:,} (MAX_CONTEXT_FRAMES).",
            "Send less.",
        )
    frame_limit = input_frames + _silent_frames(request, parts, room)
    return Task(request, state, Decoded(sound, sound.nbytes, lambda: decode([])), prompt, result, frame_limit)


def context_frames(parts: Parts, settings: Settings) -> int:
    return int(min(settings.max_context_frames, parts.stt.llm.config.max_position_embeddings))


def choose_seed(request: GenerationRequest) -> int:
    if request.seed is not None:
        return request.seed % SEEDS
    if request.temperature:
        return secrets.randbelow(SEEDS)
    return 0  # The voice always samples, and a greedy request should still be repeatable.


def choose_instructions(sent: str | None) -> str:
    return _unless_blank(sent) or tool_protocol.INSTRUCTIONS


def encode_prompt(
    instructions: str,
    tools: list[tool_protocol.Tool],
    request: GenerationRequest,
    vocabulary: Vocabulary,
    settings: Settings,
) -> list[int]:
    text = tool_protocol.system_prompt(instructions, tools)
    words = encode_texts([text], "instructions and tools", request, vocabulary, settings)
    return [vocabulary.ids.bos, *words, vocabulary.ids.eos]


def encode_texts(
    texts: list[str], label: str, request: GenerationRequest, vocabulary: Vocabulary, settings: Settings
) -> list[int]:
    """The parser counts only strings, but numbers and empty lists are text for the model too."""
    size = sum(len(text) for text in texts)
    if size > settings.max_text_chars + OWN_TEXT_CHARS:
        raise Refusal(
            f"{label} make {size:,} characters of text; the limit is {settings.max_text_chars:,} (MAX_TEXT_CHARS).",
            "Send less.",
        )
    ids = []
    for text in texts:
        request.require_time(f"Reading {label}")
        if vocabulary.is_far_over(text, settings.max_context_frames):
            problem = f"{label} take over {settings.max_context_frames:,} tokens (MAX_CONTEXT_FRAMES)."
            raise Refusal(problem, "Send less.", kind="too-long")
        ids += vocabulary.encode(text)
    return ids


def _silent_frames(request: Request, parts: Parts, room: int) -> int:
    hearing = parts.hearing
    wanted = round(request.max_reply_seconds * hearing.sample_rate) // hearing.frame_samples
    if wanted <= room:
        return wanted
    seconds = room * hearing.frame_samples / hearing.sample_rate
    request.warnings.append(f"Cut max_reply_seconds to {seconds:g}, which is what the model's context has left.")
    return room


def _new_state(request: Request, audio: str, model: str) -> Continuation:
    tools = _read_tools(request, request.tools or [])
    if len(tools) > USUAL_TOOLS:
        request.warnings.append(
            f"tools has {len(tools)} entries. This model is usually served with {USUAL_TOOLS} at most."
        )
    return Continuation(
        model=model,
        audio=audio,
        instructions=choose_instructions(request.instructions),
        tools=tools,
        seed=choose_seed(request),
        text_ids=[],
        function_ids=[],
        call_ids=[],
    )


def _resumed_state(request: Request, audio: str, model: str, vocab_size: int, key: str | None) -> Continuation:
    assert request.continuation
    tools = None
    if request.tools is not None:
        tools = _read_tools(request, request.tools)
    state = Continuation.decode(request.continuation, key)
    instructions = _unless_blank(request.instructions)
    state.require_match(model=model, vocab_size=vocab_size, audio=audio, instructions=instructions, tools=tools)
    if request.seed is not None and request.seed % SEEDS != state.seed:
        request.warnings.append("Ignored seed: an exchange keeps the one that it began with.")
    return dataclasses.replace(state, tools=_read_tools(request, state.tools), seed=state.seed % SEEDS)


def _unless_blank(text: str | None) -> str | None:
    if text and text.strip():
        return text
    return None


def _read_tools(request: Request, tools: list[tool_protocol.Tool]) -> list[tool_protocol.Tool]:
    return tool_protocol.read_tools(tools, lambda: request.require_time("Reading tools", "Send fewer."))
