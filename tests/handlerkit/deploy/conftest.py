import pytest

from handlerkit.call.sender import Sender
from handlerkit.deploy import rollout
from support import write_files
from support.hub import WRITE_TOKEN
from support.tool import in_process

HANDLER = """\
import os


class EndpointHandler:
    def __init__(self, path):
        {start}

    def __call__(self, data):
        {call}
        return {{"version": {version}, "value": os.environ.get(data["inputs"])}}
"""


class Project:
    """A workspace with the handler `my_model`, which answers with its version and the variable that it is asked for."""

    def __init__(self, folder, tool, cloud):
        self.folder, self.tool, self.cloud = folder, tool, cloud

    def write(self, version, manifest="", *, start="pass", call="pass"):
        files = {
            "handler.py": HANDLER.format(version=version, start=start, call=call),
            "endpoint.toml": f'repo = "acme/model"\n{manifest}\n',
            "examples/1-ask.json": '{"inputs": "GREETING"}',
        }
        write_files(self.folder, files)

    def push(self, *arguments, **options):
        self.write(*arguments, **options)
        result = self.tool("push", "--create", "--no-check")
        assert result.code == 0, result.err
        return self.repo.head.sha

    def deploy(self, *flags):
        return self.tool("deploy", "my_model", "--yes", *flags)

    def ship(self, *arguments, **options):
        revision = self.push(*arguments, **options)
        result = self.deploy()
        assert result.code == 0, result.err
        return revision

    def rollback(self, *flags):
        return self.tool("rollback", "my_model", *flags)

    def ask(self, variable="GREETING", at="acme/my-model"):
        with Sender(self.cloud[at].url, token=WRITE_TOKEN, wait=60) as send:
            reply = send({"inputs": variable})
        return reply["version"], reply["value"]

    @property
    def repo(self):
        return self.cloud.hub.repos["acme/model"]

    @property
    def endpoint(self):
        return self.cloud["acme/my-model"]

    @property
    def model(self):
        return self.endpoint.settings["model"]


@pytest.fixture
def project(cloud, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(rollout, "FIRST_POLL", 0.02)
    monkeypatch.setattr(rollout, "LONGEST_POLL", 0.1)
    return Project(tmp_path / "handlers/my_model", in_process(monkeypatch, capsys), cloud)
