"""`run` starts a handler in another working folder, as the platform does, and says where its packages differ."""

import json
from importlib.metadata import version

import pytest

from support import cli, write_files

HANDLER = """\
import os
class EndpointHandler:
    def __init__(self, path):
        self.text = open({name}).read()
    def __call__(self, data):
        return self.text
{more}
"""


def run(folder, name, more="", files=None, **variables):
    files = {"handler.py": HANDLER.format(name=name, more=more), "data/a.txt": "inside", **(files or {})}
    return cli("run", ".", "-", cwd=write_files(folder / "mine", files), stdin='{"inputs": 1}', env=variables)


@pytest.mark.parametrize(
    ("name", "fix"), [("data/a.txt", "os.path.join(path, 'data/a.txt')"), ("/repository/data/a.txt", "on the platform")]
)
def test_a_path_that_does_not_work_here_is_explained(tmp_path, name, fix):
    result = run(tmp_path, repr(name))
    assert result.returncode == 1 and fix in result.stderr


@pytest.mark.parametrize(("folder", "text"), [("../beside", "outside"), ("data", "inside"), ("./data/", "inside")])
def test_a_relative_path_in_a_variable_still_leads_where_it_did(tmp_path, folder, text):
    write_files(tmp_path, {"beside/a.txt": "outside"})
    assert json.loads(run(tmp_path, "os.environ['FOLDER'] + '/a.txt'", FOLDER=folder).stdout) == text
    assert (tmp_path / "beside/a.txt").is_file()


@pytest.mark.parametrize(
    ("more", "requirements", "there"),
    [
        ("def later(): import transformers", "", "4.51.3"),
        ("def later(): import transformers", "transformers==4.57.6", "4.57.6"),
        ("import json", "", None),
    ],
)
def test_one_line_names_the_imported_packages_that_differ(tmp_path, more, requirements, there):
    log = run(tmp_path, "path + '/data/a.txt'", more, {"requirements.txt": requirements}).stderr
    line = f"transformers is {version('transformers')} here and {there} on the endpoint. `handlerkit rehearse`"
    assert (log.count("\n"), line in log) == ((1, True) if there else (0, False))
