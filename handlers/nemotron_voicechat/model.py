"""Loads VoiceChat, runs an exchange and writes its reply."""

import dataclasses
import logging
import warnings
from collections.abc import Generator
from pathlib import Path

import numpy as np
import torch
from omegaconf.errors import OmegaConfBaseException

from channel_projector import Event
from common.endpoint import Reply
from common.errors import Refusal
from common.manifest import Manifest, Model
from common.request import GenerationRequest
from interface import Request, Settings
from voice.checkpoint import Network
from voice.config import VoiceConfig
from voice.encoding import encode_audio
from voice.events import EventFeed, condense, tool_calls, transcript
from voice.frame_loop import Exchange, Parts, Stop
from voice.hearing import Hearing
from voice.sources import checkpoint_source, llm_source
from voice.speech import Voice
from voice.task import Task, prepare_task
from voice.vocabulary import Vocabulary

log = logging.getLogger("handlerkit")

FINISH_REASONS = {"turn": "stop", "call": "tool_calls", "frame_limit": "length", "token_limit": "length"}
CUT_BY = {"frame_limit": "max_reply_seconds", "token_limit": "max_new_tokens", "time_limit": "REQUEST_TIME_LIMIT"}


class VoiceChat:
    def __init__(self, manifest: Manifest, repo: Path, settings: Settings) -> None:
        # NeMo asks for float32 autocast in every frame, which on a CPU does nothing and says so.
        warnings.filterwarnings("ignore", "In CPU autocast")
        checkpoint = checkpoint_source(manifest, repo, settings.base_model)
        config = VoiceConfig.parse(checkpoint.read_json("config.json"))
        llm = llm_source(checkpoint, repo, settings.llm_repo)
        device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
        llm_dtype = _llm_dtype(manifest, settings)
        log.info("Loading %s on %s, with its LLM (%s) in %s", checkpoint, device, llm, llm_dtype)

        # All that can be checked without the weights comes before their download.
        rows = llm.read_json("config.json").get("vocab_size", 0)
        vocabulary = Vocabulary(llm.file("tokenizer.json"), config.stt, rows)
        try:
            network = Network(config, llm)
        except (AttributeError, KeyError, TypeError, OmegaConfBaseException) as error:
            cause = " ".join(str(error).split())[:300]
            raise checkpoint.error(
                f"has a config.json that NeMo cannot build: {cause}.", "Correct that key."
            ) from error
        hearing = Hearing(network.stt_model.perception)
        self.fingerprint = network.load(checkpoint.file("model.safetensors"), device, llm_dtype)
        self.parts = Parts(config, vocabulary, hearing, network.stt_model, Voice(network.tts_model, config.speaker))
        self.settings = settings
        self._warm_up()

    def prepare(self, request: Request) -> Task:
        return prepare_task(request, self.parts, self.fingerprint, self.settings)

    def respond(self, task: Task) -> Reply:
        exchange = self._begin(task)
        return self.reply(task, exchange, exchange.run(task.frame_limit))

    def stream(self, task: Task) -> Generator[Event, None, Reply]:
        """Each frame's events as soon as it is made, and then what `respond` gives."""
        _require_seamless(task.request)
        exchange = self._begin(task)
        feed = EventFeed(task, exchange, with_audio=True)
        stop = None
        while stop is None:
            stop = exchange.advance(task.frame_limit)
            yield from feed.take(stop)
        return self.reply(task, exchange, stop)

    def reply(self, task: Task, exchange: Exchange, stop: Stop) -> Reply:
        """The reply covers only the frames after those in the task's continuation."""
        request = task.request
        first = len(task.state.text_ids)
        if stop == "time_limit" and len(exchange.text_ids) <= first:
            problem = "REQUEST_TIME_LIMIT passed before the first frame of the reply."
            raise Refusal(problem, "Send less, or raise that limit.", kind="time-limit")
        rate = self.parts.voice.sample_rate
        events = condense(EventFeed(task, exchange, with_audio=False).take(stop))
        calls = tool_calls(events)
        notes = [event["error"] for event in events if "error" in event]
        if stop in CUT_BY:
            notes.append(f"The exchange reached {CUT_BY[stop]} before the model had finished.")
        audio = continuation = None
        if "audio" in request.modalities:
            samples = np.concatenate([np.empty(0, np.float32), *exchange.audio[first:]])
            audio = encode_audio(samples, rate, request.response_format, request.speed)
        finish_reason = FINISH_REASONS.get(stop, stop)
        if stop == "call" and not calls:
            finish_reason = "invalid_tool_call"
        if stop == "call" and calls:
            continuation = dataclasses.replace(
                task.state,
                text_ids=exchange.text_ids,
                function_ids=exchange.function_ids,
                call_ids=[call["id"] for call in calls],
            ).encode(self.settings.continuation_key)
        return {
            "generated_text": transcript(events),
            "audio_base64": audio,
            "audio_format": request.response_format,
            "sample_rate_hz": rate,
            "tool_calls": calls,
            "continuation": continuation,
            "events": events,
            "finish_reason": finish_reason,
            "usage": {
                "prompt_tokens": len(task.prompt),
                "completion_tokens": exchange.written,
                "first_frame": first,
                "frames": len(exchange.text_ids[first:]),
            },
            "warnings": notes,
        }

    def _begin(self, task: Task) -> Exchange:
        request, state = task.request, task.state
        speak = "audio" in request.modalities
        exchange = Exchange(self.parts, request, task.prompt, task.sound.get(), state.seed, speak=speak)
        if task.result:
            exchange.replay(state.text_ids, state.function_ids)
            exchange.answer(task.result)
        return exchange

    def _warm_up(self) -> None:
        """Parts that load but do not work together should stop start-up, not the first request."""
        ids = self.parts.vocabulary.ids
        silence = np.zeros(self.parts.hearing.frame_samples, np.float32)
        exchange = Exchange(self.parts, GenerationRequest(), [ids.bos, ids.eos], silence, seed=0, speak=True)
        exchange.run(frame_limit=2)


def _require_seamless(request: Request) -> None:
    """Each frame is encoded by itself. An MP3 encoder would pad it, and a change of tempo needs its neighbours."""
    if "audio" not in request.modalities:
        return
    if request.response_format == "mp3":
        problem = "response_format is 'mp3', which would leave a gap after each streamed frame."
        raise Refusal(problem, "Ask for pcm, wav or flac, or do not stream.", kind="no-stream")
    if request.speed != 1:
        problem = f"speed is {request.speed:g}, but streamed frames keep their own tempo."
        raise Refusal(problem, "Change the tempo in the player, or do not stream.", kind="no-stream")


def _llm_dtype(manifest: Manifest, settings: Settings) -> torch.dtype:
    name = settings.llm_dtype or (manifest.model or Model()).dtype
    if name == "float32":
        return torch.float32
    return torch.bfloat16
