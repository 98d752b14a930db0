import json
from urllib.parse import quote

import pytest

from handlerkit.redact import redact


@pytest.mark.parametrize("secret", ["plain123", 'a "b" \\ c\'', "රහස🔑", "-----KEY-----\r\nabc+/=\n-----END-----"])
@pytest.mark.parametrize("quoted", [str, repr, ascii, json.dumps, quote, lambda text: json.dumps(ascii(text))])
def test_a_secret_is_hidden_however_it_is_quoted(secret, quoted):
    assert redact(f"got {quoted(secret)} here", [secret]).translate(dict.fromkeys(b"'\"\\")) == "got *** here"
