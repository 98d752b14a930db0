"""A pytest plugin, active wherever handlerkit is installed. Its fixture loads a handler's bundle."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .local import LocalEndpoint
    from .workspace import Handler


@pytest.fixture(scope="module")
def load_endpoint(request: pytest.FixtureRequest) -> Iterator[Callable[..., LocalEndpoint]]:
    """`load_endpoint("teapot", demo=True)` gives a `LocalEndpoint`, closed after the module's last test."""
    from .local import LocalEndpoint
    from .workspace import find_handler

    with ExitStack() as cleanup:

        def load(name: str | Path, **options: Any) -> LocalEndpoint:
            return cleanup.enter_context(LocalEndpoint(find_handler(str(name), request.config.rootpath), **options))

        yield load


def require_examples(handler: Handler, endpoint: Callable[[Any], Any]) -> None:
    """Send every example, and fail the test with each that is refused or misses what its reply must contain."""
    from .container.facts import is_returned_error
    from .errors import Failure
    from .workspace.expected import examples_of

    faults = []
    for example in examples_of(handler):
        try:
            reply = endpoint(example.body)
            if reply is None or is_returned_error(reply):
                raise Failure(f"It got {reply}.")
            example.require(reply)
        except Failure as error:
            faults.append(f"{example.place}: {error}")
    if faults:
        pytest.fail("\n".join(faults), pytrace=False)
