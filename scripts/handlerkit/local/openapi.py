"""An OpenAPI 3.1 document for a handler under the platform's server."""

from collections.abc import Mapping
from typing import Any

from .. import __version__
from ..common.server.openapi import Schema as Schema
from ..common.server.openapi import platform_document


def openapi_document(name: str, summary: str, interface: Schema | None, examples: Mapping[str, Any]) -> Schema:
    return platform_document(name, summary, interface, examples, __version__)
