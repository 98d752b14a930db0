"""The frame loop: every 80 ms the LLM hears a frame and writes a text id and a function id, and the voice follows."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers import DynamicCache

from channel_projector import Samples, SpecialIds
from common.generation.sampling import penalize, pick
from common.request import GenerationRequest

from .config import VoiceConfig
from .hearing import Ear, Hearing
from .recogniser import Dictation
from .speech import Speech, Voice
from .vocabulary import Vocabulary

PROMPT_BLOCK = 512  # Tokens prefilled in one call, which bounds the memory that a long prompt takes.
PATIENCE_FRAMES = 25  # Two seconds.


@dataclass
class Floor:
    """Tells when an exchange is over. The model is full-duplex, so it may finish a turn while the caller speaks."""

    ids: SpecialIds
    frame: int = -1
    in_call: bool = False
    call_ended: bool = False  # At this very frame.
    speaking_since: int | None = None
    last_turn: tuple[int, int] | None = None  # The frames at which it began and ended.

    def advance(self, text_id: int, function_id: int, *, is_word: bool) -> None:
        self.frame += 1
        self.call_ended = self.in_call and function_id == self.ids.end_of_call
        if function_id == self.ids.start_of_call:
            self.in_call = True
        elif self.call_ended:
            self.in_call = False
        if self.speaking_since is None and (is_word or text_id == self.ids.bos):
            self.speaking_since = self.frame
        elif self.speaking_since is not None and text_id == self.ids.eos:
            self.last_turn = (self.speaking_since, self.frame)
            self.speaking_since = None

    def answered(self, input_ends: int, result_ends: int = 0) -> bool:
        """Whether the model has answered. The arguments are the first frames after all input and after a result.

        A turn that began after the input is the answer. One that began earlier may be the answer to a recording that
        ends in silence, or only a greeting, so it counts once no other has followed for a while.
        """
        if self.in_call or self.speaking_since is not None or self.last_turn is None:
            return False
        began, ended = self.last_turn
        if ended < result_ends:
            return False
        return began >= input_ends or self.frame >= max(ended, input_ends) + PATIENCE_FRAMES


@dataclass(frozen=True)
class Parts:
    """The loaded model. Exchanges only read it."""

    config: VoiceConfig
    vocabulary: Vocabulary
    hearing: Hearing
    stt: Any  # The LLM, its embeddings and its two heads, and any recogniser.
    voice: Voice

    @property
    def transcribes(self) -> bool:
        return hasattr(self.stt, "rnnt_joint")


@dataclass(frozen=True)
class Frame:
    index: int
    text_id: int
    function_id: int
    given: bool  # The ids are a replay's or a tool result's, and not the model's choice.
    is_cancelled: bool  # It belongs to a turn that the caller wants no more of.
    transcript: str  # What it adds to the caller's words.
    speech: Samples  # Empty if the exchange does not speak.


class Exchange:
    """One conversation's state. It takes sound and tool results at any time, and keeps no frame but the latest."""

    @torch.inference_mode()
    def __init__(
        self, parts: Parts, request: GenerationRequest, prompt: Sequence[int], seed: int, *, speak: bool = True
    ) -> None:
        self.parts = parts
        self.request = request
        self.prompt = prompt
        self.seed = seed
        self.ids = parts.vocabulary.ids
        self.device = parts.stt.lm_head.weight.device
        self.ear = Ear(parts.hearing)
        self.floor = Floor(self.ids)
        self.frames = 0  # Made so far.
        self._dictation = Dictation(parts.stt.rnnt_decoder, parts.stt.rnnt_joint) if parts.transcribes else None
        self._cache = DynamicCache(config=parts.stt.llm.config)
        self._speech = Speech(parts.voice, seed) if speak else None
        self._has_read_prompt = False
        self._last_ids = (self.ids.pad, self.ids.pad)
        self._words: set[int] = set()
        self._sound_ends = self._result_ends = 0
        self._is_cancelled = False
        self._replaying: deque[tuple[int, int]] = deque()
        self._result: deque[int] = deque()

    @property
    def input_ends(self) -> int:
        """The first frame after all the sound and results so far."""
        return max(self._sound_ends, self._result_ends)

    @property
    def length(self) -> int:
        """The positions that the LLM will hold once the queued results are in."""
        return len(self.prompt) + self.frames + len(self._result)

    def hear(self, samples: Samples) -> None:
        self.ear.feed(samples)
        self._sound_ends = self.parts.hearing.count_frames(self.ear.samples)

    def replay(self, text_ids: Sequence[int], function_ids: Sequence[int]) -> None:
        """Queue an earlier request's frames. They take the same steps again, so the state is bit-identical."""
        self._replaying.extend(zip(text_ids, function_ids, strict=True))

    def answer(self, result: Sequence[int]) -> None:
        """Queue a tool's result. It takes a frame for each id, after any call that the model is writing."""
        self._result.extend(result)
        self._result_ends = self.frames + len(self._replaying) + len(self._result)

    def cancel_turn(self) -> None:
        """If the model is speaking, its next choice is the eos."""
        self._is_cancelled = self.floor.speaking_since is not None

    def has_answered(self) -> bool:
        return not self._result and self.floor.answered(self.input_ends, self._result_ends)

    def is_out_of_time(self) -> bool:
        return time.monotonic() >= self.request.deadline

    @torch.inference_mode()
    def read_prompt(self) -> None:
        """Only once, and only until the deadline. Its tokens stand in for audio, with both channels at pad."""
        if self._has_read_prompt:
            return
        self._has_read_prompt = True
        for block in torch.tensor(self.prompt, device=self.device).split(PROMPT_BLOCK):
            if self.is_out_of_time():
                return
            self._think(self.parts.stt.embed_tokens(block), self.ids.pad, self.ids.pad)
        for _ in self.prompt[1:]:  # NeMo also steps the speech model through the prompt, from its second token.
            if self._speech is None or self.is_out_of_time():
                return
            self._speech.skip(self.ids.pad)

    @torch.inference_mode()
    def step(self) -> Frame:
        """Make the next frame. Where its sound has not come, the model hears silence."""
        self.read_prompt()
        encoded = self.ear.encode()
        transcript = self._dictation.write(encoded) if self._dictation else ""
        hidden = self._think(self.parts.hearing.perception.proj(encoded[None]), *self._last_ids)
        given = self._given_ids()
        text_id, function_id = self._last_ids = given or self._choose_ids(hidden)
        is_word = self.parts.vocabulary.is_word(text_id)
        if is_word:
            self._words.add(text_id)
        self.floor.advance(text_id, function_id, is_word=is_word)
        speech = self._speech.say(text_id) if self._speech else np.empty(0, np.float32)
        frame = Frame(self.frames, text_id, function_id, given is not None, self._is_cancelled, transcript, speech)
        if text_id == self.ids.eos:
            self._is_cancelled = False
        self.frames += 1
        return frame

    def _given_ids(self) -> tuple[int, int] | None:
        if self._replaying:
            return self._replaying.popleft()
        if not self._result or self.floor.in_call:
            return None
        self._result_ends = self.frames + len(self._result)  # A call may have held it up.
        return self.ids.pad, self._result.popleft()

    def _choose_ids(self, hidden: torch.Tensor) -> tuple[int, int]:
        text_id = self.ids.eos if self._is_cancelled else self._choose_text(hidden)
        return text_id, int(self.parts.stt.function_head(hidden).argmax())

    def _think(self, heard: torch.Tensor, text_id: int, function_id: int) -> torch.Tensor:
        stt, weight = self.parts.stt, self.parts.config.channel_weight
        text, function = stt.embed_tokens.weight[text_id], stt.embed_tokens.weight[function_id]
        fused = weight("user") * heard.to(text.dtype) + weight("text") * text + weight("function") * function
        return stt.llm(inputs_embeds=fused[None], past_key_values=self._cache, use_cache=True).last_hidden_state[:, -1]

    def _choose_text(self, hidden: torch.Tensor) -> int:
        scores = self.parts.stt.lm_head(hidden)[0].float()
        for role in ("pad", "bos", "eos"):
            boost = self.parts.config.boost(role)
            if boost:
                scores[getattr(self.ids, role)] += boost
        # Not on the pad, or the model could never fall silent.
        penalize(scores, self._words, self.request.repetition_penalty)
        # Seeded anew each frame, so that replayed frames need no draws.
        generator = torch.Generator(self.device).manual_seed(hash((self.seed, self.frames)))
        token = pick(scores, self.request, generator)
        if token is None:
            return self.ids.pad
        return token
