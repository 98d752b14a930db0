"""An endpoint's URL, and the part of it that a token belongs to."""

import httpx2

from ..errors import UsageError


def parse_url(text: str) -> httpx2.URL:
    try:
        url = httpx2.URL(text.strip())
        if url.scheme in ("http", "https") and url.host:
            return url
    except httpx2.InvalidURL:
        pass
    raise UsageError(f"{text!r} is not an endpoint's URL.", "Write it as https://host, or http://127.0.0.1:8000.")


def origin(url: httpx2.URL) -> str:
    return f"{url.scheme}://{url.netloc.decode()}"
