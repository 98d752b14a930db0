"""A pytest plugin, active wherever handlerkit is installed. Its fixture loads a handler's bundle."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from .local import LocalEndpoint


@pytest.fixture(scope="module")
def load_endpoint(request: pytest.FixtureRequest) -> Iterator[Callable[..., LocalEndpoint]]:
    """`load_endpoint("teapot", demo=True)` gives a `LocalEndpoint`, closed after the module's last test."""
    from .local import LocalEndpoint
    from .workspace import find_handler

    with ExitStack() as cleanup:

        def load(name: str | Path, **options: Any) -> LocalEndpoint:
            return cleanup.enter_context(LocalEndpoint(find_handler(str(name), request.config.rootpath), **options))

        yield load
