"""Talk with NVIDIA's full-duplex VoiceChat model: speech in; speech, text and tool calls out.

- On the bundle's own server, `/v1/realtime` holds a live call, in which the model listens while it speaks.
- A request is one exchange, from a recording.
- The model hears and speaks in 80 ms frames. The reply's audio starts when the recording starts, so it is silent while
  the model listens. Silence is added after the recording until the model has answered.
- After a tool call, send the same audio with the `continuation` and `tool_results`, to any replica. That reply holds
  only the frames that follow.
- `temperature`, `top_p` and `repetition_penalty` act on the spoken words. Tool calls are always greedy.
- On the bundle's own server, `"stream": true` sends each frame's events, with their audio, as the frame is made.
"""

import sys
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

sys.path.insert(0, str(Path(__file__).parent))  # hf-serve does not do this for us.

from common.endpoint import Endpoint, Reply
from common.live import Call, Outgoing
from common.manifest import Manifest
from interface import Request, Session, Settings

if TYPE_CHECKING:
    from common.source import Source
    from voice.task import Task


class EndpointHandler(Endpoint[Settings, Request, "Task"]):
    session_type = Session
    max_calls = 1  # Calls would take turns frame by frame, so each would slow the others.
    reply_keys: ClassVar = {
        "generated_text": "What the model said, one line a turn. Empty if `modalities` leaves text out.",
        "input_transcript": "What the caller said, in all rounds so far. Null if the checkpoint has no recogniser.",
        "audio_base64": "The model's side of the call, frame by frame. Null if `modalities` leaves audio out.",
        "audio_format": "The `response_format`.",
        "sample_rate_hz": "The audio's rate.",
        "tool_calls": "In the OpenAI form: `id`, `type`, and `function` with `name` and `arguments`.",
        "continuation": "When `finish_reason` is `tool_calls`: send it back with `tool_results`. Otherwise null.",
        "events": "Listening, words, speech and calls, in the order of their `frame`.",
        "finish_reason": "`stop` (a finished turn), `tool_calls`, `invalid_tool_call`, `length` or `time_limit`.",
        "usage": "`prompt_tokens`, `completion_tokens` (words and calls), and this reply's `first_frame` and `frames`.",
    }

    @staticmethod
    def other_sources(manifest: Manifest, repo: Path, settings: Settings) -> list["Source"]:
        """What `handlerkit lock` pins besides the checkpoint."""
        from voice.sources import checkpoint_source, llm_source

        checkpoint = checkpoint_source(manifest, repo, settings.base_model)
        return [llm_source(checkpoint, repo, settings.llm_repo)]

    def load(self, settings: Settings) -> None:
        from model import VoiceChat

        self.model = VoiceChat(self.manifest, self.path, settings)

    def prepare(self, request: Request) -> "Task":
        return self.model.prepare(request)

    def predict(self, task: "Task") -> Reply:
        return self.model.respond(task)

    def stream(self, task: "Task") -> Generator[dict[str, Any], None, Reply]:
        return self.model.stream(task)

    def live(self, call: Call) -> Iterator[Outgoing]:
        return self.model.live(call)
