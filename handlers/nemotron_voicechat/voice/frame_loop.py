"""The frame loop: every 80 ms the LLM hears a frame and writes a text id and a function id, and the voice follows."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from transformers import DynamicCache

from channel_projector import Samples, SpecialIds
from common.generation.sampling import penalize, pick
from common.request import GenerationRequest

from .config import VoiceConfig
from .hearing import Hearing
from .speech import Speech, Voice
from .vocabulary import Vocabulary

PROMPT_BLOCK = 512  # Tokens prefilled in one call, which bounds the memory that a long prompt takes.

Stop = Literal["turn", "call", "frame_limit", "token_limit", "time_limit"]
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
    stt: Any  # The LLM, its embeddings and its two heads.
    voice: Voice


class Exchange:
    """One conversation's state. `run` goes on to the next stop, and after a call `answer` queues the result."""

    @torch.inference_mode()
    def __init__(
        self, parts: Parts, request: GenerationRequest, prompt: Sequence[int], sound: Samples, seed: int, *, speak: bool
    ) -> None:
        self.parts = parts
        self.request = request
        self.prompt = prompt
        self.seed = seed
        self.ids = parts.vocabulary.ids
        self.device = parts.stt.lm_head.weight.device
        self.text_ids: list[int] = []
        self.function_ids: list[int] = []
        self.audio: list[Samples] = []  # One item a frame, if it speaks.
        self.written = 0  # Words and tokens of calls, leaving out those replayed.
        self._heard = parts.hearing.frames(sound)
        self._recording_ends = parts.hearing.count_frames(len(sound))
        self._cache = DynamicCache(config=parts.stt.llm.config)
        self._speech = Speech(parts.voice, seed) if speak else None
        self._floor = Floor(self.ids)
        self._words: set[int] = set()
        self._result_ends = 0
        self._replaying: deque[tuple[int, int]] = deque()
        self._result: deque[int] = deque()

    def replay(self, text_ids: Sequence[int], function_ids: Sequence[int]) -> None:
        """Queue an earlier request's frames. They take the same steps again, so the state is bit-identical."""
        self._replaying.extend(zip(text_ids, function_ids, strict=True))

    def answer(self, result: Sequence[int]) -> None:
        self._result.extend(result)
        self._result_ends = len(self.text_ids) + len(self._replaying) + len(self._result)

    def run(self, frame_limit: int) -> Stop:
        stop = None
        while stop is None:
            stop = self.advance(frame_limit)
        return stop

    @torch.inference_mode()
    def advance(self, frame_limit: int) -> Stop | None:
        """Make the next frame, if there is room and time for it. None means that the exchange goes on."""
        if not self.text_ids:
            self._prefill()
        if len(self.text_ids) >= frame_limit:
            return "frame_limit"
        if self._out_of_time():
            return "time_limit"
        given = bool(self._replaying or self._result)
        self._step()
        if given:
            return None
        if self._floor.call_ended:
            return "call"
        if self._floor.answered(max(self._recording_ends, self._result_ends), self._result_ends):
            return "turn"
        if self.written >= self.request.max_new_tokens:
            return "token_limit"
        return None

    def _prefill(self) -> None:
        """The prompt's tokens stand in for audio, with both channels at pad."""
        for block in torch.tensor(self.prompt, device=self.device).split(PROMPT_BLOCK):
            if self._out_of_time():
                return
            self._think(self.parts.stt.embed_tokens(block), self.ids.pad, self.ids.pad)
        for _ in self.prompt[1:]:  # NeMo also steps the speech model through the prompt, from its second token.
            if self._speech is None or self._out_of_time():
                return
            self._speech.skip(self.ids.pad)

    def _step(self) -> None:
        last_text, last_function = self.ids.pad, self.ids.pad
        if self.text_ids:
            last_text, last_function = self.text_ids[-1], self.function_ids[-1]
        hidden = self._think(next(self._heard)[None], last_text, last_function)
        if self._replaying:
            text_id, function_id = self._replaying.popleft()
        elif self._result:
            text_id, function_id = self.ids.pad, self._result.popleft()
        else:
            text_id = self._choose_text(hidden)
            function_id = int(self.parts.stt.function_head(hidden).argmax())
            if self._is_word(text_id):
                self.written += 1
            if self._floor.in_call and self._is_word(function_id):
                self.written += 1
        if self._is_word(text_id):
            self._words.add(text_id)
        self._floor.advance(text_id, function_id, is_word=self._is_word(text_id))
        self.text_ids.append(text_id)
        self.function_ids.append(function_id)
        if self._speech:
            self.audio.append(self._speech.say(text_id))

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
        generator = torch.Generator(self.device).manual_seed(hash((self.seed, len(self.text_ids))))
        token = pick(scores, self.request, generator)
        if token is None:
            return self.ids.pad
        return token

    def _is_word(self, token: int) -> bool:
        return bool(self.parts.vocabulary.token_bytes(token))

    def _out_of_time(self) -> bool:
        return time.monotonic() >= self.request.deadline
