"""The projector's events, as one reply carries them."""

from collections.abc import Iterable

from channel_projector import Event


def condense(events: Iterable[Event]) -> list[Event]:
    """In frame order, with each run of listening as one event that counts its `frames`, and without the audio."""
    kept: list[Event] = []
    for event in sorted(events, key=lambda event: event["frame"]):
        if not event.get("is_listen"):
            kept.append({key: value for key, value in event.items() if key != "audio_data"})
        elif kept and _listens_up_to(kept[-1], event["frame"]):
            kept[-1]["frames"] += 1
        else:
            kept.append(event | {"frames": 1})
    return kept


def _listens_up_to(event: Event, frame: int) -> bool:
    return bool(event.get("is_listen")) and event["frame"] + event["frames"] == frame


def transcript(events: Iterable[Event]) -> str:
    """One line a turn."""
    pieces = []
    for event in events:
        if event.get("end_of_turn"):
            pieces.append("\n")
        else:
            pieces.append(event.get("text", ""))
    lines = [line.strip() for line in "".join(pieces).split("\n")]
    return "\n".join(line for line in lines if line)


def tool_calls(events: Iterable[Event]) -> list[Event]:
    calls = []
    for event in events:
        if event.get("function_call"):
            function = {"name": event["name"], "arguments": event["arguments"]}
            calls.append({"id": event["call_id"], "type": "function", "function": function})
    return calls
