import pytest

from handlerkit.errors import Failure
from handlerkit.workspace.outputs import is_unchanged
from support import write_files

FORMAT_1 = "# format: 1\nba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad  out.jsonl\n"


def output(folder, content, record=FORMAT_1):
    return write_files(folder, {"out.jsonl": content, ".handlerkit-outputs/out.jsonl.sha256": record}) / "out.jsonl"


def test_a_stored_record_tells_its_file_from_an_edited_one(tmp_path):
    assert is_unchanged(output(tmp_path, "abc"))
    assert not is_unchanged(output(tmp_path, "abd"))
    assert not is_unchanged(output(tmp_path, "abc", "damaged"))


def test_a_newer_record_is_refused_by_name(tmp_path):
    with pytest.raises(Failure, match="format 2"):
        is_unchanged(output(tmp_path, "abc", FORMAT_1.replace("1", "2", 1)))
