"""OpenAI's routes. Each turns a call into an ordinary request to the handler, and its reply into OpenAI's form."""

from starlette.routing import Route

from . import chat, embeddings, models, transcriptions
from .document import openapi_paths
from .errors import error_body

__all__ = ["ROUTES", "error_body", "openapi_paths"]

ROUTES = [
    Route(models.PATH, models.list_models),
    Route(models.PATH + "/{name:path}", models.show_model),
    Route(chat.PATH, chat.complete, methods=["POST"]),
    Route(embeddings.PATH, embeddings.embed, methods=["POST"]),
    Route(transcriptions.PATH, transcriptions.transcribe, methods=["POST"]),
]
