"""Failures, as the OpenAI API reports them."""

import json
import logging
import traceback
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response

from hybridload.errors import ContextError, HybridLoadError, OptionError, TemplateError

log = logging.getLogger(__name__)

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


def json_response(document: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """In ASCII, as a request's text may hold half a surrogate pair, which UTF-8 cannot."""
    return Response(json.dumps(document), status, headers, "application/json")


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, parameter: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.parameter, self.code = status, parameter, code

    def document(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _KINDS.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.parameter, "code": self.code}}

    def response(self) -> Response:
        return json_response(self.document(), self.status, _HEADERS.get(self.status))


def invalid(parameter: str, problem: str) -> ApiError:
    return ApiError(400, f"`{parameter}` {problem}", parameter=parameter)


def as_api_error(error: Exception) -> ApiError:
    match error:
        case ApiError():
            return error
        case HTTPException():
            return ApiError(
                error.status_code, f"{error.detail}. See /v1/chat/completions, /v1/completions, /v1/models."
            )
        case ContextError():
            return ApiError(400, str(error), code="context_length_exceeded")
        case OptionError():
            return ApiError(400, str(error), parameter=getattr(error, "option", None))
        case TemplateError():
            return ApiError(400, str(error), parameter="messages")
        case HybridLoadError():
            log.error("%s", error)
            return ApiError(500, str(error))
    # Without the exception's own message, which may quote a prompt.
    log.error("A request failed with %s:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return ApiError(500, "The server failed on this request. Its log says where.")
