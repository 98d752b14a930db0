"""The bundle's own server around a handler of this process, on a real socket."""

import json
import socket
import threading
from contextlib import contextmanager
from functools import cached_property
from urllib.parse import urlsplit

import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families

from common.server import options
from common.server.app import create_app
from common.server.run import HttpServer
from common.server.service import Service

from .serving import eventually


def openai_client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)


class OwnServer:
    def __init__(self, service, url, client):
        self.service, self.url, self.client = service, url, client

    @cached_property
    def openai(self):
        return openai_client(self.url)

    def post(self, inputs, **more):
        return self.client.post("/", json={"inputs": inputs, **more})

    def send_only(self, body):
        """A connection that has sent a request, and reads nothing."""
        data = json.dumps(body).encode()
        head = f"POST / HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
        connection = socket.create_connection(("127.0.0.1", urlsplit(self.url).port))
        connection.sendall(head.encode() + b"\r\n\r\n" + data)
        return connection

    def await_load(self, waiting, running):
        eventually(lambda: self.service.load() == (waiting, running))

    def metrics(self):
        """Each sample's value, by its name and its labels' values."""
        families = text_string_to_metric_families(self.client.get("/metrics").text)
        return {(each.name, *each.labels.values()): each.value for family in families for each in family.samples}


@contextmanager
def own_server(handler, *, max_body_bytes=options.MAX_BODY_BYTES, **settings):
    """With None for a handler, it is still loading."""
    service = Service("test", options.ServerSettings(**settings), max_body_bytes=max_body_bytes)
    if handler is not None:
        service.open(handler)
    server = HttpServer(service, create_app(service))
    server.config.timeout_graceful_shutdown = 1
    with options.listen("127.0.0.1", 0) as listener:
        url = options.url(listener)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            with httpx2.Client(base_url=url, timeout=60, verify=False) as client:  # Loading certificates is slow.
                yield OwnServer(service, url, client)
        finally:
            server.should_exit = True
            thread.join()


def read_events(lines):
    """Each server-sent event's name (None if it has none) and data."""
    name = None
    for line in lines:
        if line.startswith("event: "):
            name = line.removeprefix("event: ")
        elif line.startswith("data: "):
            yield name, json.loads(line.removeprefix("data: "))
            name = None
