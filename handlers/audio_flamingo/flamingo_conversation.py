"""Every form of request as one list of messages, checked before the sound is decoded."""

from common.errors import Refusal
from common.generation.messages import Message, Sound, read_messages
from common.media_messages import join_last_user_message, media_in, require_short_text
from interface import DEFAULT_PROMPT, Request, Settings

REASONING = "Please think and reason about the input audio before you respond."


def read_conversation(request: Request, settings: Settings) -> list[Message]:
    messages = read_messages(request.messages or [], settings.max_message_parts, request.warnings)
    beside = []
    if request.audio_base64 is not None:
        beside.append(Sound(request.audio_base64, "audio_base64"))
    if not messages and not beside:
        fix = 'Send {"inputs": {"audio_base64": BASE64, "prompt": ...}}, or messages.'
        raise Refusal("audio_base64 is missing.", fix, kind="missing")
    join_last_user_message(messages, beside, request.prompt.strip(), DEFAULT_PROMPT)

    sounds = media_in(messages, Sound)
    if len(sounds) > 1:  # The processor pairs each prompt with exactly one.
        raise Refusal(
            f"{sounds[1].label} is a second sound, after {sounds[0].label}, but the model takes one in a conversation.",
            "Start a new conversation for it, or join the two into one file.",
            kind="too-many-sounds",
        )
    if request.messages:
        require_short_text(messages, settings.max_text_chars)
    return messages


def ask_for_reasoning(message: Message) -> None:
    """Once, on a line of its own."""
    text = "".join(part for part in message.parts if isinstance(part, str))
    if not text:
        message.parts.append(REASONING)
    elif REASONING not in text:
        message.parts.append(f"\n{REASONING}")
