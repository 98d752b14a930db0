import pytest

from handlerkit.local import LocalEndpoint, RequestFailed, StartFailed
from handlerkit.workspace import Handler
from support import cli, write_files

FAILING = {
    "runtime.lock": "# format: 1\n",
    "examples/1.json": '{"inputs": {}}',
    "parts.py": "def fail():\n    return 1 / 0\n",
    "handler.py": """
        import parts
        from common.endpoint import Endpoint

        class EndpointHandler(Endpoint):
            def load(self, settings):
                pass

            def predict(self, request):
                parts.fail()
    """,
}


@pytest.mark.parametrize("runtime", ["host", "private"])
def test_a_traceback_names_the_authors_files(tmp_path, runtime):
    folder = write_files(tmp_path / "my handler", FAILING)
    done = cli("run", folder, env={"HANDLER_RUNTIME": runtime, "HANDLER_CACHE": str(tmp_path / "cache")})
    assert f'File "{folder}/parts.py", line 2' in done.stderr
    assert f'File "{folder}/handler.py"' in done.stderr
    assert "handlerkit-my handler-" not in done.stderr


def test_a_failed_start_names_the_authors_file(tmp_path, capfd):
    write_files(tmp_path, {"handler.py": "raise OSError(__file__)"})
    with pytest.raises(StartFailed) as raised:
        LocalEndpoint(Handler(tmp_path))
    file = tmp_path / "handler.py"
    assert raised.value.problem.endswith(f"{file} (OSError at {file}:1)")
    assert f'File "{tmp_path}/handler.py", line 1' in capfd.readouterr().err


def test_a_closed_endpoint_starts_no_new_process(tmp_path):
    write_files(tmp_path, {"handler.py": "EndpointHandler = lambda path: lambda data: 1"})
    with LocalEndpoint(Handler(tmp_path)) as endpoint:
        pid = endpoint.child.pid
    with pytest.raises(RequestFailed):
        endpoint({"inputs": 1})
    assert endpoint.child.pid == pid
