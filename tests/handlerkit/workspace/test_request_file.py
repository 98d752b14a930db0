"""Request files that Python's JSON decoder gives up on."""

import pytest

from handlerkit.errors import Failure
from handlerkit.workspace.request_file import parse_requests


@pytest.mark.parametrize("value", ["1" * 5000, "[" * 100_000], ids=["long number", "deep nesting"])
def test_the_error_names_the_line(value):
    with pytest.raises(Failure, match=r"in\.jsonl, line 2"):
        parse_requests(f'{{"inputs": 1}}\n{{"inputs": {value}}}', "in.jsonl")
