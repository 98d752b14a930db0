"""Loads VoiceChat, runs an exchange and writes its reply."""

import dataclasses
import logging
import warnings
from collections.abc import Generator, Iterator
from pathlib import Path

import torch
from omegaconf.errors import OmegaConfBaseException

from channel_projector import Event
from common.endpoint import Reply
from common.errors import Refusal
from common.live import Call, Outgoing
from common.manifest import Manifest, Model
from common.request import GenerationRequest
from interface import Request, Settings
from voice.checkpoint import Network
from voice.config import VoiceConfig
from voice.encoding import encode_audio
from voice.events import EventFeed, condense, join_speech, tool_calls, transcript
from voice.frame_loop import Exchange, Parts
from voice.hearing import Hearing
from voice.live_call import LiveCall
from voice.recording import Round, Stop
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
        if not self.parts.transcribes:
            log.warning("The checkpoint has no recogniser, so clients get no transcript and no speech_started.")
        self._warm_up()

    def prepare(self, request: Request) -> Task:
        return prepare_task(request, self.parts, self.fingerprint, self.settings)

    def respond(self, task: Task) -> Reply:
        current = Round(self.parts, task)
        return self._reply(current, current.run())

    def stream(self, task: Task) -> Generator[Event, None, Reply]:
        """Each frame's events as soon as it is made, and then what `respond` gives."""
        _require_seamless(task.request)
        current = Round(self.parts, task)
        feed = EventFeed(current, with_audio=True)
        stop = None
        while stop is None:
            stop = current.advance()
            yield from feed.take(stop)
        return self._reply(current, stop)

    def live(self, call: Call) -> Iterator[Outgoing]:
        return LiveCall(self.parts, self.settings, call).run()

    def _reply(self, current: Round, stop: Stop) -> Reply:
        """The reply covers only the frames after those in the task's continuation."""
        task, request, frames = current.task, current.task.request, current.frames
        first = len(task.state.text_ids)
        if stop == "time_limit" and len(frames) <= first:
            problem = "REQUEST_TIME_LIMIT passed before the first frame of the reply."
            raise Refusal(problem, "Send less, or raise that limit.", kind="time-limit")
        rate = self.parts.voice.sample_rate
        events = condense(EventFeed(current, with_audio=False).take(stop))
        calls = tool_calls(events)
        notes = [event["error"] for event in events if "error" in event]
        if stop in CUT_BY:
            notes.append(f"The exchange reached {CUT_BY[stop]} before the model had finished.")
        audio = continuation = None
        if "audio" in request.modalities:
            audio = encode_audio(join_speech(frames[first:]), rate, request.response_format, request.speed)
        finish_reason = FINISH_REASONS.get(stop, stop)
        if stop == "call" and not calls:
            finish_reason = "invalid_tool_call"
        if stop == "call" and calls:
            continuation = dataclasses.replace(
                task.state,
                text_ids=[frame.text_id for frame in frames],
                function_ids=[frame.function_id for frame in frames],
                call_ids=[call["id"] for call in calls],
            ).encode(self.settings.continuation_key)
        heard = "".join(frame.transcript for frame in frames).strip()
        return {
            "generated_text": transcript(events),
            "input_transcript": heard if self.parts.transcribes else None,
            "audio_base64": audio,
            "audio_format": request.response_format,
            "sample_rate_hz": rate,
            "tool_calls": calls,
            "continuation": continuation,
            "events": events,
            "finish_reason": finish_reason,
            "usage": {
                "prompt_tokens": len(task.prompt),
                "completion_tokens": current.written,
                "first_frame": first,
                "frames": len(frames[first:]),
            },
            "warnings": notes,
        }

    def _warm_up(self) -> None:
        """Parts that load but do not work together should stop start-up, not the first request."""
        ids = self.parts.vocabulary.ids
        exchange = Exchange(self.parts, GenerationRequest(), [ids.bos, ids.eos], seed=0)
        for _ in range(2):
            exchange.step()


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
