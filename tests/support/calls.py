"""A caller of /v1/realtime. It is the `openai` client, and holds every event to that package's own types."""

import base64
import json
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import openai
import uv
from openai.types.realtime import RealtimeServerEvent
from pydantic import TypeAdapter
from websockets.exceptions import ConnectionClosed

SERVER_EVENT = TypeAdapter(RealtimeServerEvent)


class Caller:
    def __init__(self, connection):
        self.connection, self.socket = connection, connection._connection
        self.events = []

    def send(self, kind, /, **fields):
        self.connection.send({"type": kind, **fields})

    def speak(self, pcm):
        self.connection.input_audio_buffer.append(audio=base64.b64encode(pcm).decode())

    def write(self, text):
        item = {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}
        self.connection.conversation.item.create(item=item)

    def next(self):
        self.events.append(SERVER_EVENT.validate_json(self.socket.recv(timeout=60), strict=True))
        return self.events[-1]

    def until(self, kind):
        """The events up to the next of this kind, which comes last. An error that was not asked for fails."""
        events = [self.next()]
        while events[-1].type != kind:
            assert events[-1].type != "error", events[-1].error
            events.append(self.next())
        return events

    def error(self):
        return self.until("error")[-1].error

    def close_code(self):
        """Reads on until the server closes."""
        try:
            while True:
                self.next()
        except ConnectionClosed as closed:
            return closed.rcvd and closed.rcvd.code


@contextmanager
def calling(url, *, key="unused", headers=None, **query):
    client = openai.OpenAI(websocket_base_url=f"{url.replace('http', 'ws', 1)}/v1", api_key=key)
    with client.realtime.connect(model="any", extra_query=query, extra_headers=headers or {}) as connection:
        yield Caller(connection)


def sound_of(events):
    return b"".join(base64.b64decode(each.delta) for each in events if each.type == "response.output_audio.delta")


def words_of(events):
    return "".join(each.delta for each in events if each.type == "response.output_audio_transcript.delta")


def call_from_pipecat(url, pcm, *, kind, turns, awaited):
    """What came out of its pipeline, once that holds the `awaited` words. uv gives it an environment of its own."""
    command = [uv.find_uv_bin(), "run", "--isolated", "--no-project", "--python", sys.executable]
    command += ["--with", "pipecat-ai[openai]==1.15.0", "python", "-P", Path(__file__).with_name("pipecat_call.py")]
    command += [f"{url.replace('http', 'ws', 1)}/v1/realtime", kind, turns, awaited]
    done = subprocess.run(command, input=pcm, capture_output=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr.decode()
    return json.loads(done.stdout)
