"""A live call as a handler's `live` method sees it: the events that it reads, and those that it yields."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import ClassVar, Literal

from .errors import Refusal
from .request import Request

__all__ = [
    "RATE",
    "Call",
    "Cancel",
    "Clear",
    "Commit",
    "Conversation",
    "Incoming",
    "Message",
    "Outgoing",
    "Respond",
    "Sound",
    "SpeechStarted",
    "SpeechStopped",
    "ToolCall",
    "ToolResult",
    "Transcript",
    "Transcription",
    "TurnEnded",
    "Words",
]

RATE = 24_000
BYTES_A_SECOND = 2 * RATE


@dataclass(kw_only=True)
class Conversation(Request):
    """The settings of a call in which the model answers. Subclasses declare those that they honour, with defaults."""

    takes_messages: ClassVar[bool] = False  # Whether `live` reads a `Message`. If not, the server refuses one.


@dataclass(kw_only=True)
class Transcription(Request):
    """As `Conversation`, for a call in which the model only writes down what it hears."""


@dataclass(frozen=True)
class Sound:
    """The caller's or the model's: whole 16-bit little-endian samples, mono, at `RATE`. `common.pcm` converts them."""

    pcm: bytes

    def __post_init__(self) -> None:
        if not isinstance(self.pcm, bytes) or len(self.pcm) % 2:
            raise TypeError("Sound takes bytes, two for each sample. Make one with common.pcm.Encoder.")

    @property
    def seconds(self) -> float:
        return len(self.pcm) / BYTES_A_SECOND


@dataclass(frozen=True)
class Commit:
    """The caller says that its utterance ends here."""


@dataclass(frozen=True)
class Clear:
    """The caller takes back the sound of its unfinished utterance."""


@dataclass(frozen=True)
class Respond:
    """The caller asks for a turn now, and may send no more sound until it has had one."""


@dataclass(frozen=True)
class Cancel:
    """The caller wants no more of this turn. The server drops its sound and words, up to `TurnEnded`."""


@dataclass(frozen=True)
class Message:
    """Text that the caller adds to the conversation."""

    text: str
    role: Literal["user", "system", "assistant"] = "user"


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # A JSON object.


@dataclass(frozen=True)
class ToolResult:
    call: ToolCall  # The very one that was yielded. Each is answered at most once.
    output: str


@dataclass(frozen=True)
class SpeechStarted:
    """The caller began an utterance."""

    at: float  # Seconds into all the sound that the caller has sent.


@dataclass(frozen=True)
class SpeechStopped:
    """The caller ended its utterance."""

    at: float


@dataclass(frozen=True)
class Transcript:
    """The caller's words, of the utterance that was last started or committed."""

    text: str  # All of the utterance if `final`, and else what follows the pieces so far.
    final: bool = True


@dataclass(frozen=True)
class Words:
    """The next piece of what the model says."""

    text: str


@dataclass(frozen=True)
class TurnEnded:
    """The model has finished. Its turn began with its first `Sound` or `Words`."""


Incoming = Conversation | Transcription | Sound | Commit | Clear | Respond | Cancel | Message | ToolResult
# A `Refusal` that is yielded turns down the event last read, and the call goes on. One that is raised ends the call.
Outgoing = Sound | Words | ToolCall | TurnEnded | SpeechStarted | SpeechStopped | Transcript | Refusal


class Call(Iterator[Incoming]):
    """The caller's events, of which the first is the settings. Iterating waits for each, and stops with the call.

    A test makes one from a list: `handler.live(Call([Conversation(), Sound(pcm), Commit()]))`.
    """

    def __init__(self, events: Iterable[Incoming] = ()) -> None:
        self._events = iter(events)
        self._is_over = False

    def __next__(self) -> Incoming:
        event = self.poll()
        if event is None:
            self._is_over = True
            raise StopIteration
        return event

    def poll(self, seconds: float = 0.0) -> Incoming | None:
        """The next event if it comes within `seconds`, for a model that works on while the caller sends nothing."""
        return next(self._events, None)

    @property
    def is_over(self) -> bool:
        """No event will ever come, which `poll` alone does not tell."""
        return self._is_over

    @property
    def waiting_seconds(self) -> float:
        """Of sound that has come and is not yet read. It grows while the handler is slower than speech."""
        return 0.0
