"""Failures as llama-server's error objects."""

import logging
from typing import Any

from pyllama.errors import BusyError, ContextOverflowError, PyllamaError, RequestError

logger = logging.getLogger(__name__)


class NotFoundError(RequestError):
    """No such route."""


class TooLargeError(RequestError):
    """The body is past its limit."""


class UnavailableError(PyllamaError):
    """The model is still loading, has failed, or is being shut down."""


_KINDS: list[tuple[type[Exception], int, str]] = [  # the first match counts
    (NotFoundError, 404, "not_found_error"),
    (TooLargeError, 413, "invalid_request_error"),
    (ContextOverflowError, 400, "exceed_context_size_error"),
    (RequestError, 400, "invalid_request_error"),
    (BusyError, 503, "unavailable_error"),
    (UnavailableError, 503, "unavailable_error"),
    (Exception, 500, "server_error"),
]


def report(error: Exception) -> dict[str, Any]:
    """What the client is told. A fault of the server's own is logged too, and a bug's details go only to the log."""
    status, kind = next((status, kind) for base, status, kind in _KINDS if isinstance(error, base))
    expected = isinstance(error, PyllamaError)
    if status == 500:
        logger.error("a request failed: %s", error, exc_info=None if expected else error)
    message = str(error) if expected else "the server met an unexpected fault; its log has the details"
    details = {"code": status, "message": message, "type": kind}
    if isinstance(error, ContextOverflowError):
        details |= {"n_prompt_tokens": error.prompt_tokens, "n_ctx": error.context}
    return details
