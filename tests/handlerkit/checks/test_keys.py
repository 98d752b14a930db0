"""Well-known kinds of key are found, and what only resembles one is not. Each fake key is made here, at run time."""

import base64
import json
import pickle
import random
import string
import textwrap

import pytest

from handlerkit.redact import redact

LETTERS = string.ascii_letters + string.digits
CAPITALS = string.ascii_uppercase + "234567"
HEX = "0123456789abcdef"


def noise(length, alphabet=LETTERS):
    return "".join(random.Random(length).choices(alphabet, k=length))


KEYS = [
    ("OpenAI", "sk-proj-" + noise(156, LETTERS + "-_")),
    ("OpenAI", "sk-svcacct-" + noise(48)),
    ("OpenAI", "sk-" + noise(48)),
    ("OpenAI", "sk-" + noise(32, HEX)),
    ("Anthropic", "sk-ant-api03-" + noise(95, LETTERS + "-_")),
    ("OpenRouter", "sk-or-v1-" + noise(64, HEX)),
    ("AWS", "AKIA" + noise(16, CAPITALS)),
    ("AWS", "aws_secret_access_key = " + noise(40, LETTERS + "+/")),
    ("Azure", "AccountKey=" + noise(86) + "=="),
    ("Google", "AIzaSy" + noise(33)),
    ("Google", "AIza" + noise(35)),
    ("Google", "GOCSPX-" + noise(28)),
    ("Slack", f"xoxb-{noise(12, string.digits)}-{noise(13, string.digits)}-{noise(24)}"),
    ("Slack", f"https://hooks.slack.com/services/T{noise(8, CAPITALS)}/B{noise(10, CAPITALS)}/{noise(24)}"),
    ("Stripe", "sk_live_" + noise(24)),
    ("GitHub", "ghp_" + noise(36)),
    ("GitLab", "glpat-" + noise(20)),
    ("Hugging Face", "hf_" + noise(34)),
    ("Groq", "gsk_" + noise(52)),
    ("PyPI", "pypi-AgEIcHlwaS5vcmc" + noise(70)),
]


@pytest.mark.parametrize(("provider", "key"), KEYS, ids=range(len(KEYS)))
def test_a_key_is_found_wherever_it_stands_and_never_shown(check, provider, key):
    files = {
        "notes.txt": f"first line\n{key}\n",
        "settings.json": json.dumps({"text": f"a line\n{key}"}),
        "windows.txt": f"KEY={key}\r\n".encode("utf-16"),
    }
    findings = check(f"KEY = {key!r}", files)

    assert {each.place for each in findings} == {"handler.py:1", "notes.txt:2", "settings.json:1", "windows.txt:1"}
    assert all((each.severity, each.code) == ("error", "token") and provider in each.problem for each in findings)
    assert key[-16:] not in str(findings) + redact(f"The key {key} was refused.")


def test_a_key_in_a_pickle_is_found(check):
    key = f"sk-{noise(20)}T3Blbk" + f"FJ{noise(20)}"  # Its length is stored before it, and reads as a digit.
    assert [each.code for each in check(files={"client.pkl": pickle.dumps({"key": key})})] == ["token"]


def test_what_only_resembles_a_key_passes(check):
    data = random.Random(0).randbytes(3_000_000)
    lines = [
        "sk-proj-" + "x" * 40,
        "sk-ant-api03-your-key-goes-here-" + "x" * 30,
        "xoxb-your-token",
        f"pandas/io.py,sha256=a1B2hf_{noise(36)},512",
        "AKIA" + "IOSFODNN7EXAMPLE",
        f"task-{noise(32, HEX)} mask-{noise(48)} risk_live_{noise(24)}",
        "sk-learn-is-a-name-that-many-people-use-for-scikit-learn",
        f"https://bucket.example.invalid/a.png?X-Amz-Credential=AKIA{noise(16, CAPITALS)}%2F20250101",
        "AAAAAKIA" + "A" * 16,  # Near silence, in base64.
    ]
    files = {
        "notes.txt": "\n".join(lines),
        "plain.txt": base64.encodebytes(data),
        "safe.txt": "\n".join(textwrap.wrap(base64.urlsafe_b64encode(data[:300_000]).decode(), 76)),
        "one_line.txt": base64.urlsafe_b64encode(data),
    }
    assert check(files=files) == []
