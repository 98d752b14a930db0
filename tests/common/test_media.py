import base64

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common.media import Decoded, media_bytes
from support.media import b64

FORMS = {
    "plain": b64,
    "data URL": lambda data: f"data:image/png;base64,{b64(data)}",
    "a browser's data URL": lambda data: f"data:audio/webm; codecs=opus,vp8;base64,{b64(data)}",
    "data URL with no type": lambda data: f" DATA:;BASE64,{b64(data)}\n",
    "wrapped": lambda data: base64.encodebytes(data).decode(),
    "wrapped, with a BOM and CRLF": lambda data: "\ufeff" + base64.encodebytes(data).decode().replace("\n", "\r\n"),
    "URL-safe": lambda data: base64.urlsafe_b64encode(data).decode(),
    "URL-safe and unpadded": lambda data: base64.urlsafe_b64encode(data).decode().rstrip("="),
    "bytes": bytes,
    "bytearray": bytearray,
}


@pytest.mark.parametrize("form", FORMS)
@given(data=st.binary(min_size=1, max_size=200))
def test_every_form_gives_the_same_bytes_and_meets_the_same_limit(form, data):
    assert media_bytes(FORMS[form](data), "image", len(data)) == data
    with pytest.raises(ValueError, match=rf"image has {len(data)} bytes.*MAX_MEDIA_MB"):
        media_bytes(FORMS[form](data), "image", len(data) - 1)


@pytest.mark.parametrize(
    "text",
    ["https://example.com/a.png", "a.png", "QUJD*", "QUJDR", "QQ==QQ==", "b'QUJD'", "QUJDé", "data:text/plain,QUJD"],
)
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError, match=r"^image is .*not base64"):
        media_bytes(text, "image")


@given(st.text("QUJ-= \n", min_size=1, max_size=16), st.integers(1, 5))
def test_it_makes_no_difference_where_the_blocks_end(text, block):
    def outcome():
        try:
            return media_bytes(text, "image")
        except ValueError as error:
            return str(error)

    whole = outcome()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("common.media.BLOCK_CHARS", block)
        assert outcome() == whole


@pytest.mark.parametrize("value", ["", " \n", b"", "data:image/png;base64,"])
def test_nothing_is_refused(value):
    with pytest.raises(ValueError, match="image is empty"):
        media_bytes(value, "image")


@pytest.mark.parametrize("value", [7, False, ["QUJD"], {"path": "a.png"}])
def test_other_types_are_refused(value):
    with pytest.raises(ValueError, match="must be a file's content"):
        media_bytes(value, "image")


def test_values_beyond_the_budget_are_decoded_again():
    def hold():
        return Decoded("kept", Decoded.budget_bytes // 2, lambda: "again")

    batch = [hold() for _ in range(3)]
    assert [each.get() for each in batch] == ["kept", "kept", "again"]
    del batch
    assert hold().get() == "kept"
