"""Live calls under `serve`."""

import signal

import pytest
from websockets.exceptions import InvalidStatus

from support import ROOT
from support.calls import calling, words_of
from support.serving import eventually, serving

pytestmark = pytest.mark.slow

SOURCE = (ROOT / "tests/support/live_handlers.py").read_text()


def test_calls_follow_a_reload_and_end_cleanly_at_sigterm(tmp_path):
    with serving(tmp_path, "--server", "handlerkit", "--reload", files={"handler.py": SOURCE}) as server:
        for foreign in ({"Origin": "http://page.test"}, {"Origin": "null"}):
            with pytest.raises(InvalidStatus, match="403"), calling(server.url, headers=foreign):
                pass
        (tmp_path / "handler.py").write_text(SOURCE.replace("Goodbye.", "Farewell."))
        eventually(lambda: server.log.count("Ready in") == 2)

        def is_answered():
            with calling(server.url) as caller:
                return caller.next().type == "session.created"

        eventually(is_answered)
        with calling(server.url) as caller:
            caller.until("session.created")
            server.process.send_signal(signal.SIGTERM)
            assert caller.close_code() == 1001
        assert (words_of(caller.events), caller.events[-1].error.code) == ("Farewell.", "stopping")
        assert server.process.wait(60) == 0
        assert "GET /v1/realtime 101 stopped" in server.log and "Traceback" not in server.log


def test_the_platforms_server_names_the_one_that_can(tmp_path):
    with serving(tmp_path, files={"handler.py": SOURCE}) as server, calling(server.url) as caller:
        assert "--server handlerkit" in caller.error().message
