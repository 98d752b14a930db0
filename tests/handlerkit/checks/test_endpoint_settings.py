"""What `check` finds in `[hardware]` and `[deploy]`."""

import pytest

from handlerkit.checks import check_handler
from handlerkit.workspace import Handler
from support import write_files

HANDLER = '''\
"""It mentions API_KEY."""
import own

class EndpointHandler:
    def __init__(self, path): ...
    def __call__(self, data): ...
'''
KEYED = '[deploy]\naccess = "public"\nsecrets = ["API_KEY"]\n'
VLLM = '[deploy]\nserver = "vllm"\n'
DECLARES = "class Settings:\n    api_key: str = ''"
READS = "import os\nKEY = os.environ['API_KEY']"


def errors(folder, manifest, code, own=""):
    write_files(folder, {"handler.py": HANDLER, "own.py": own, "client.py": READS, "endpoint.toml": manifest})
    findings = check_handler(Handler(folder), offline=True)
    return [each.problem for each in findings if (each.severity, each.code) == ("error", code)]


@pytest.mark.parametrize(
    ("manifest", "own", "refused"),
    [
        (KEYED, "", True),
        (KEYED.replace("public", "authenticated"), "", True),
        ('deploy.access = "public"\ndeploy.variables.API_KEY = "k"', "", True),
        (KEYED + 'server = "handlerkit"\n[stages.old]\ndeploy.server = "platform"', "", True),
        (KEYED + 'server = "vllm"', DECLARES, True),
        (KEYED, "class Request:\n    api_key: str = ''", True),
        (KEYED, DECLARES, False),
        (KEYED, READS, False),
        (KEYED + 'server = "handlerkit"', "", False),
        (KEYED.replace("public", "private"), "", False),
    ],
)
def test_a_key_that_nothing_checks(tmp_path, manifest, own, refused):
    assert len(errors(tmp_path, manifest, "key-unchecked", own)) == refused


@pytest.mark.parametrize(("minutes", "refused"), [(14, True), (15, False), (2880, False), (2881, True)])
def test_the_idle_limit_of_a_stage_that_sleeps(tmp_path, minutes, refused):
    manifest = f"[hardware]\nmin_replicas = 1\nscale_to_zero_minutes = {minutes}\n[stages.s]\nhardware.min_replicas = 0"
    assert [each[:12] for each in errors(tmp_path, manifest, "idle-limit")] == ["In stages.s,"] * refused


@pytest.mark.parametrize(
    ("manifest", "refused"),
    [
        ('deploy.args = ["--enforce-eager"]', True),
        (VLLM + 'args = ["--max-model-len 4096"]', True),
        (VLLM + 'args = ["4096"]', True),
        (VLLM + 'args = ["-tp", "two"]', True),
        (VLLM + 'args = ["--api_key=sesame"]', True),
        (VLLM + """args = ["--max-model-len", "4096", '--hf-overrides={"a": 1}']""", False),
        (VLLM + 'args = ["--enforce-eager"]\n[stages.ours]\ndeploy.server = "handlerkit"', False),
    ],
)
def test_args_are_vllms_flags(tmp_path, manifest, refused):
    assert len(errors(tmp_path, manifest, "server-args")) == refused
