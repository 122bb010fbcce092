"""The server's errors, in the forms of OpenAI's and Anthropic's APIs, and its log of requests."""

import json
import logging
import os
import re
import time
import traceback
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from hybridload.errors import ContextError, HybridLoadError, MachineLostError, OptionError, TemplateError, printable
from hybridload.generation.completion import Completion
from hybridload.generation.reply import Reply

log = logging.getLogger(__name__)

_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_KINDS = {**_KINDS, 404: "not_found_error", 413: "request_too_large", 500: "api_error", 503: "api_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
_FIRST_FOLDER = r"""(?:/|(?:\\\\\?\\)?[A-Za-z]:\\+)[\w.-]{1,50}"""  # after the root, or after a drive
_REST_OF_PATH = r"""[/\\][^\s'"`,;:)]*[^\s'"`,;:).]"""


def log_line(text: str) -> None:
    """Logs one line with the time. A path or a parameter's name in the text cannot forge another."""
    log.info("%s %s", time.strftime("%F %T"), printable(text).replace("\n", "\\n"))


def _log_request(scope: Scope, text: str) -> None:
    client = ":".join(map(str, scope.get("client") or "-"))
    model = f" {scope['model']}" if "model" in scope else ""
    log_line(f"{client} {scope['path']:.80}{model}: {text}")


def log_reply(scope: Scope, reply: Reply) -> None:
    """Logs a finished reply's counts and speeds, but none of its text."""
    stats = reply.stats
    prefill = f"{stats.prompt_tokens:,} prompt tokens ({stats.cached_tokens:,} cached) at {stats.prefill_speed:,.1f}"
    decode = f"{stats.new_tokens:,} new at {stats.decode_speed:,.1f}"
    _log_request(scope, f"{prefill} tokens/s, {decode} tokens/s; {reply.stop_reason}.")


def log_prefill(scope: Scope, completions: Iterable[Completion]) -> None:
    """Logs the progress of the completions that are part of the way through their prompts."""
    for each in completions:
        if 0 < (read := each.computed) < each.prompt_length and not each.is_done:
            share = read / each.prompt_length
            _log_request(scope, f"{read:,} of {each.prompt_length:,} prompt tokens read ({share:.0%}).")


def json_response(document: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """A response with a small JSON document. It is ASCII, as a request's text may hold half a surrogate pair."""
    return Response(json.dumps(document), status, headers, "application/json")


class ApiError(Exception):
    """A refusal or failure with its HTTP status. The log gets the message, or `reason` if that may quote a prompt."""

    def __init__(
        self, status: int, message: str, *, parameter: str | None = None, code: str | None = None, reason: str = ""
    ) -> None:
        super().__init__(message)
        self.status, self.parameter, self.code, self.reason = status, parameter, code, reason or message

    def for_openai(self) -> dict[str, Any]:
        """The error as OpenAI's API writes it."""
        kind = "server_error" if self.status >= 500 else _KINDS.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.parameter, "code": self.code}}

    def for_anthropic(self) -> dict[str, Any]:
        """The error as Anthropic's API writes it."""
        kind = _ANTHROPIC_KINDS.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": str(self)}}

    def log(self, scope: Scope) -> None:
        """Logs the status and the reason."""
        _log_request(scope, f"status {self.status}. {self.reason}")

    async def answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Logs it, and sends it in the shape of the client's API."""
        self.log(scope)
        is_anthropic = scope["path"].startswith("/v1/messages") or b"anthropic-version" in dict(scope["headers"])
        document = self.for_anthropic() if is_anthropic else self.for_openai()
        await json_response(document, self.status, _HEADERS.get(self.status))(scope, receive, send)


def invalid(parameter: str, problem: str) -> ApiError:
    """The error for a parameter with a bad value."""
    return ApiError(400, f"`{parameter:.80}` {problem}", parameter=parameter[:80])


def unsupported(parameter: str, problem: str) -> ApiError:
    """The error for a parameter that asks for a feature that the server lacks."""
    return ApiError(400, f"`{parameter:.80}` {problem}", parameter=parameter[:80], code="unsupported_parameter")


def wrong_route(error: HTTPException) -> ApiError:
    """The error for an unknown path or method, which lists the routes."""
    names = "chat/completions", "completions", "responses", "messages", "embeddings", "rerank", "models"
    routes = ", ".join(f"/v1/{name}" for name in names)
    return ApiError(error.status_code, f"{error.detail}. See {routes}.")


class Explainer:
    """Turns any exception into an `ApiError` that shows no path of this machine."""

    def __init__(self, model_name: str, model_paths: Collection[object]) -> None:
        self._name, self._paths = model_name, model_paths

    def __call__(self, error: Exception, spellings: Mapping[str, str] | None = None) -> ApiError:
        """Explains one exception. `spellings` has the request's own names for the engine's options."""
        if isinstance(error, ApiError):
            return error
        if not isinstance(error, HybridLoadError):  # whose own message may quote a prompt
            frames = "".join(traceback.format_tb(error.__traceback__))
            log.error("A request failed with %s:\n%s", type(error).__name__, frames)
            return ApiError(500, "The server failed on this request. Its log says where.")
        message = self._without_paths(error)
        if isinstance(error, ContextError):
            return ApiError(400, message, code="context_length_exceeded")
        if isinstance(error, MachineLostError):
            return ApiError(503, message, reason=str(error))
        if not (isinstance(error, OptionError | TemplateError) or vars(error).get("option") == "image"):
            return ApiError(500, message, reason=str(error))
        option = getattr(error, "option", "messages" if isinstance(error, TemplateError) else None)
        if (parameter := (spellings or {}).get(option or "", option)) != option:
            message = f"`{parameter}` cannot be used: {message}"
        culprit = f"`{parameter}`" if parameter else "a parameter"
        cause = "The chat template does not take" if isinstance(error, TemplateError) else "The model does not take"
        return ApiError(400, message, parameter=parameter, reason=f"{cause} this value of {culprit}.")

    def _without_paths(self, error: HybridLoadError) -> str:
        """The message without paths. The model's may be relative or have spaces; others are known by their root."""
        paths = {printable(str(each)) for each in (*self._paths, getattr(error, "path", "")) if os.sep in str(each)}
        message = str(error)
        for path in sorted(paths - {os.sep}, key=len, reverse=True):
            message = re.sub(f"{re.escape(path)}({_REST_OF_PATH})?", lambda _: self._name, message)
        return re.sub(
            rf"(?<![\w#/])({_FIRST_FOLDER}){_REST_OF_PATH}",
            lambda match: "a file of the server" if Path(match[1]).is_dir() else match[0],
            message,
        )
