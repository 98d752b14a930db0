"""The projector's events, as one reply carries them."""

from collections.abc import Iterable

from channel_projector import Event


def condense(events: Iterable[Event]) -> list[Event]:
    """In frame order, with each run of listening as one event that counts its `frames`, and without the audio."""
    kept: list[Event] = []
    for event in sorted(events, key=lambda event: event["frame"]):
        if not event.get("is_listen"):
            kept.append({key: value for key, value in event.items() if key != "audio_data"})
        elif kept and kept[-1].get("is_listen") and kept[-1]["frame"] + kept[-1]["frames"] == event["frame"]:
            kept[-1]["frames"] += 1
        else:
            kept.append(event | {"frames": 1})
    return kept


def transcript(events: Iterable[Event]) -> str:
    """One line a turn."""
    text = "".join("\n" if event.get("end_of_turn") else event.get("text", "") for event in events)
    return "\n".join(line.strip() for line in text.split("\n") if line.strip())


def tool_calls(events: Iterable[Event]) -> list[Event]:
    return [
        {"id": event["call_id"], "type": "function", "function": {key: event[key] for key in ("name", "arguments")}}
        for event in events
        if event.get("function_call")
    ]
