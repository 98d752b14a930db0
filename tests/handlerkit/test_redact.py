import contextlib
import io
import json
from urllib.parse import quote

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from handlerkit import output
from handlerkit.redact import CONTROL, redact, remember


@pytest.mark.parametrize("secret", ["plain123", 'a "b" \\ c\'', "රහස🔑", "-----KEY-----\r\nabc+/=\n-----END-----"])
@pytest.mark.parametrize("quoted", [str, repr, ascii, json.dumps, quote, lambda text: json.dumps(ascii(text))])
def test_a_secret_is_hidden_however_it_is_quoted(secret, quoted):
    assert redact(f"got {quoted(secret)} here", [secret]).translate(dict.fromkeys(b"'\"\\")) == "got *** here"


KEY = "-----BEGIN RSA PRIVATE KEY-----\n" + "aB3+" * 16


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        (f"a\\nhf_{'aB3d' * 9} b", "a\\nhf_*** b"),
        (f"ghp_{'aB3d' * 9} github_pat_{'aB3_' * 20}", "*** ***"),
        ("https://me:p@ss@host/a@b", "https://***@host/a@b"),
        ("https://t0ken@host", "https://***@host"),
        (f"{KEY}\n-----END RSA PRIVATE KEY-----!", "-----BEGIN RSA PRIVATE KEY-----***-----END RSA PRIVATE KEY-----!"),
        (KEY, "-----BEGIN RSA PRIVATE KEY-----***"),
        ('+DB_PASSWORD: str = "a \\" b"  # c', '+DB_PASSWORD: str = "***"  # c'),
        ("{'api_key': 'abc', 'b': 'c'}", "{'api_key': '***', 'b': 'c'}"),
        ('secret = """abc"""', 'secret = """***"""'),
        ("\x1b]0;a\x07\x9b2J\r\u202e", "\\x1b]0;a\\x07\\x9b2J\\r\\u202e"),
    ],
)
@pytest.mark.parametrize("show", [output.result, output.note, lambda text: output.table([[text]])])
def test_all_output_is_redacted(capsys, show, text, shown):
    show(text)
    assert "".join(capsys.readouterr()) == f"{shown}\n"


@pytest.mark.parametrize(
    "text",
    [
        "ප්‍රශ්න\t👩‍💻\n",
        "ssh://git@host/a https://u:${PASSWORD}@host https://host?to=a@b",
        'pad_token = "<pad>"; token = os.environ["TOKEN"]; max_tokens = "5"; input("password: ")',
    ],
)
def test_other_text_stays(text):
    assert redact(text) == text


def test_a_remembered_secret_is_hidden_and_columns_stay_aligned(capsys, monkeypatch):
    monkeypatch.setattr("handlerkit.redact._known", set())
    remember("open sesame", None, "", "1")
    output.table([["open+sesame", "1"], ["a", "2"]])
    assert capsys.readouterr().out == "***  1\na    2\n"


@given(st.text())
@example(f"\x1b[2J\x9b2J\\\x7f\u202e hf_{'aB3d' * 9} password = 'a'")
def test_a_reply_keeps_its_value_and_has_no_raw_controls(text):
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        output.json_result({text: [text]})
    assert json.loads(printed.getvalue()) == {text: [text]}
    assert not CONTROL.search(printed.getvalue())


@pytest.mark.parametrize(
    "unit", ["\\", "%20", "\\u0dbb", " ", "://a:", "token='\\", "-----BEGIN PRIVATE KEY-----", "{"]
)
def test_long_repeats_are_passed_over(unit):
    """A pattern that backtracks would not finish."""
    text = "a" + unit * (300_000 // len(unit))
    assert redact(text, ["රහස රහස රහස!", "a b c", "!\\\\!"]).startswith("a")
