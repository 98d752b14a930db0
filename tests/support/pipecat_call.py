"""One call from a pipecat pipeline. It runs in pipecat's own environment, and prints what came out of the pipeline.

Its input is the sound. Its arguments are the URL, `transcription` or `conversation`, who finds the turns (`client` or
`server`), and the words to wait for.
"""

import asyncio
import contextlib
import json
import sys

from pipecat.adapters.schemas.function_schema import FunctionSchema
from pipecat.adapters.schemas.tools_schema import ToolsSchema
from pipecat.frames import frames
from pipecat.observers.base_observer import BaseObserver
from pipecat.pipeline.pipeline import Pipeline
from pipecat.pipeline.worker import PipelineParams, PipelineWorker
from pipecat.processors.aggregators.llm_context import LLMContext
from pipecat.processors.aggregators.llm_response_universal import LLMContextAggregatorPair
from pipecat.services.openai.realtime import events
from pipecat.services.openai.realtime.llm import OpenAIRealtimeLLMService
from pipecat.services.openai.stt import OpenAIRealtimeSTTService
from pipecat.workers.runner import WorkerRunner

RATE, PIECE_BYTES = 24_000, 960
url, kind, turns, awaited = sys.argv[1:]
seen = {"heard": [], "said": "", "sound": 0, "tools": [], "errors": []}
is_done = asyncio.Event()


class Watch(BaseObserver):
    async def on_push_frame(self, pushed):
        frame = pushed.frame
        if not isinstance(pushed.source, OpenAIRealtimeLLMService | OpenAIRealtimeSTTService):
            return
        if isinstance(frame, frames.TranscriptionFrame):
            seen["heard"].append(frame.text)
        elif isinstance(frame, frames.TTSTextFrame):
            seen["said"] += frame.text
        elif isinstance(frame, frames.TTSAudioRawFrame):
            seen["sound"] += len(frame.audio)
        elif isinstance(frame, frames.ErrorFrame):
            seen["errors"].append(frame.error)
        if seen["errors"] or awaited in " ".join([*seen["heard"], seen["said"]]):
            is_done.set()


async def answer_tool(call):
    seen["tools"].append(call.arguments)
    await call.result_callback({"result": 37})


def transcriber():
    detection = None if turns == "server" else False
    return [OpenAIRealtimeSTTService(api_key="unused", base_url=url, turn_detection=detection)]


def talker():
    detection = events.SemanticTurnDetection() if turns == "server" else False
    heard = events.AudioInput(transcription=events.InputAudioTranscription(), turn_detection=detection)
    session = events.SessionProperties(audio=events.AudioConfiguration(input=heard))
    settings = OpenAIRealtimeLLMService.Settings(system_instruction="Hi", session_properties=session)
    model = OpenAIRealtimeLLMService(api_key="unused", base_url=url, settings=settings)
    model.register_function("f", answer_tool)
    tool = FunctionSchema(name="f", description="A number.", properties={"max": {"type": "integer"}}, required=[])
    context = LLMContext([{"role": "user", "content": "Hello"}], ToolsSchema([tool]))
    user, assistant = LLMContextAggregatorPair(context)
    return [user, model, assistant]


async def speak(worker, _):
    if kind == "conversation":
        await worker.queue_frame(frames.LLMRunFrame())
    sound = sys.stdin.buffer.read()
    for at in range(0, len(sound), PIECE_BYTES):
        await worker.queue_frame(frames.InputAudioRawFrame(sound[at : at + PIECE_BYTES], RATE, 1))
        await asyncio.sleep(0.02)
    if turns == "client":
        await worker.queue_frames([frames.VADUserStoppedSpeakingFrame(), frames.UserStoppedSpeakingFrame()])
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(is_done.wait(), 90)
    await worker.queue_frame(frames.EndFrame())


async def main():
    steps = talker() if kind == "conversation" else transcriber()
    params = PipelineParams(audio_in_sample_rate=RATE)
    worker = PipelineWorker(Pipeline(steps), params=params, observers=[Watch()], enable_rtvi=False)
    worker.add_event_handler("on_pipeline_started", speak)
    runner = WorkerRunner()
    await runner.add_workers(worker)
    await runner.run()
    print(json.dumps(seen))


asyncio.run(main())
