import pytest

from common.errors import Fault
from common.files import decode_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("text", ["", "a", "ab\r\nසිංහල\r"])
def test_text_as_editors_save_it(text, encoding):
    assert decode_text(text.encode(encoding), "a.txt") == text.replace("\r\n", "\n").replace("\r", "\n")


@pytest.mark.parametrize("data", ["café au lait".encode("cp1252"), b"\xff\xfea"])
def test_other_bytes_are_refused_by_name(data):
    with pytest.raises(Fault, match=r"a\.txt") as raised:
        decode_text(data, "a.txt")
    assert raised.value.kind == "not-text" and raised.value.fix
