"""Refusals and failures in OpenAI's shape."""

import json
import re
import traceback
from pathlib import Path
from typing import Any

from starlette.responses import Response

from engine.generation.scheduler import QueueFullError
from surgery.support.console import say
from surgery.support.errors import SurgeryError

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    429: {"retry-after": "1"},
    500: {"x-should-retry": "false"},  # or OpenAI's clients send the request three times
}
_LONGEST_MESSAGE = 2000  # one may quote the request
_ABSOLUTE_PATH = re.compile(r"""(?:^|[\s'"(=])(?:[/\\]|[A-Za-z]:[/\\])\S""")


def to_json(document: Any) -> str:
    """ASCII, so that no character of a client's or a model's can fail to encode or end a line of a stream."""
    return json.dumps(document, separators=(",", ":"), allow_nan=False)


def json_response(document: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(to_json(document), status, headers, "application/json")


class ApiError(SurgeryError):
    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.param, self.code, self.status = param, code, status

    @classmethod
    def refusal(cls, error: SurgeryError) -> "ApiError":
        """For what was raised before any work began."""
        if isinstance(error, QueueFullError):
            return cls(str(error), code="queue_full", status=429)
        return error if isinstance(error, cls) else cls(str(error))

    @classmethod
    def failure(cls, error: Exception, model: Path) -> "ApiError":
        """For what went wrong with a good request. It is written to stderr, and only there with any path."""
        if isinstance(error, SurgeryError):
            say(f"A request failed: {error}")
            if not _ABSOLUTE_PATH.search(message := str(error).replace(str(model), model.name)):
                return cls(message, status=500)
        else:
            say("A request failed.\n" + "".join(traceback.format_exception(error)).rstrip())
        return cls.unexplained(error)

    @classmethod
    def unexplained(cls, error: Exception) -> "ApiError":
        return cls(f"the server failed with {type(error).__name__}. Its log has the details.", status=500)

    def document(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {
            "error": {"message": str(self)[:_LONGEST_MESSAGE], "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> Response:
        return json_response(self.document(), self.status, _HEADERS.get(self.status))
