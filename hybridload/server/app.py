"""The HTTP server: its routes, its socket, its start and its shutdown."""

import asyncio
import socket
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from hybridload.errors import DeviceLostError, UnavailableError
from hybridload.server.access import Access, Guard
from hybridload.server.apis import (
    anthropic_messages,
    chat_completions,
    completions,
    embeddings,
    responses,
    tokenization,
)
from hybridload.server.connections import Connection, Connections, StalledReaders
from hybridload.server.endpoints import Endpoints
from hybridload.server.failures import ApiError, json_response, wrong_route
from hybridload.server.metrics import Metrics
from hybridload.server.model_pool import ModelPool, ModelState
from hybridload.server.parameters import Document

# Seconds after a signal: replies may finish until the first, and clients may read them until the second.
# Docker kills a process after ten.
_TO_FINISH, _TO_READ = 2, 6
_BACKLOG = 2048  # connections that the system holds until we accept them


async def _failure(request: Request, error: Any) -> Any:
    """Gives Starlette an error's answer, which it calls as it would a response."""
    if isinstance(error, DeviceLostError):
        error = ApiError(503, str(error))
    return (wrong_route(error) if isinstance(error, HTTPException) else error).answer


def _card(state: ModelState, created: float) -> Document:
    """A model's description, with the fields of both APIs, and llama-server's `status`."""
    name, context = state.listing.name, state.context
    openai = {"object": "model", "created": int(created), "owned_by": "hybridload", "max_model_len": context}
    anthropic = {"type": "model", "created_at": time.strftime("%FT%TZ", time.gmtime(created)), "display_name": name}
    return {
        "id": name,
        **openai,
        **anthropic,
        "lifecycle": "active",
        "max_input_tokens": context,
        "max_tokens": context,
        "status": {"value": "loaded" if state.loaded else "unloaded"},
    }


def _application(pool: ModelPool, access: Access) -> Starlette:
    started, metrics = time.time(), Metrics(pool)
    endpoints = Endpoints(pool, metrics)

    async def health(request: Request) -> Response:
        pool.check_devices()
        return json_response({"status": "ok", "requests": pool.requests})

    async def hello(request: Request) -> Response:
        """Answers Claude Code's check, as it starts, that the server can be reached."""
        return json_response({"message": "hello"})

    async def list_models(request: Request) -> Response:
        cards = [_card(state, started) for state in pool.states.values()]
        return json_response({"object": "list", "data": cards, "has_more": False})

    async def get_model(request: Request) -> Response:
        return json_response(_card(pool.states[pool.catalogue.named(request.path_params["name"])], started))

    posts = {
        "/v1/chat/completions": endpoints.generating(chat_completions.read),
        "/v1/completions": endpoints.generating(completions.read),
        "/v1/responses": endpoints.generating(responses.read),
        "/v1/responses/input_tokens": endpoints.counting(responses.count_tokens),
        "/v1/messages": endpoints.generating(anthropic_messages.read),
        "/v1/messages/count_tokens": endpoints.counting(anthropic_messages.count_tokens),
        "/v1/embeddings": endpoints.computing(embeddings.read_embeddings),
        **dict.fromkeys(("/v1/rerank", "/v2/rerank", "/rerank"), endpoints.computing(embeddings.read_rerank)),
        "/tokenize": endpoints.counting(tokenization.tokenize),
        "/detokenize": endpoints.counting(tokenization.detokenize),
    }
    routes = [
        *(Route(path, endpoint, methods=["POST"]) for path, endpoint in posts.items()),
        Route("/v1/models", list_models),
        Route("/v1/models/{name:path}", get_model),
        Route("/health", health),
        Route("/api/hello", hello),
        Route("/metrics", metrics.page),
    ]
    # Outside the guard, since a browser's first question carries no key.
    cors = Middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["GET", "POST"], allow_headers=["*"])
    return Starlette(
        routes=routes,
        middleware=[*([cors] if access.origins else []), Middleware(Guard, access)],
        exception_handlers=dict.fromkeys((ApiError, HTTPException, DeviceLostError), _failure),
    )


def listen(host: str, port: int) -> socket.socket:
    """Opens the socket that the server will accept connections on."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host.strip("[]"), port), family=family, backlog=_BACKLOG)
    except (OSError, TypeError) as error:  # the second is for a name that cannot be encoded
        message = f"Cannot listen on {host}, port {port}: {error}. Choose another --port or --host."
        raise UnavailableError(message, host=host, port=port) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
    return listener


def base_url(listener: socket.socket) -> str:
    """The URL to give to OpenAI's clients."""
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


class Server(uvicorn.Server):
    """Serves a pool's models with uvicorn, under our own limits on connections, until a signal ends it."""

    def __init__(self, pool: ModelPool, access: Access, on_start: Callable[[], None]) -> None:
        self._pool, self._on_start = pool, on_start
        self._stalled = StalledReaders()
        config = uvicorn.Config(
            _application(pool, access),
            lifespan="off",
            ws="none",
            loop="asyncio:SelectorEventLoop",  # Windows' default logs a traceback for a client that hangs up
            log_config=None,
            log_level="warning",
            access_log=False,
            server_header=False,
            timeout_graceful_shutdown=_TO_READ + 1,
        )
        super().__init__(config)
        self._connections = Connections(self.server_state.connections)

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        def new_connection() -> Connection:
            protocol: Connection = self.config.http_protocol_class
            return protocol(config=self.config, server_state=self.server_state, app_state={})

        await super().startup(sockets=[])
        self._accepting = [
            asyncio.create_task(self._connections.accept(each, new_connection)) for each in sockets or []
        ]
        self._loading = asyncio.create_task(self._pool.run())
        self._on_start()

    async def on_tick(self, counter: int) -> bool:
        if self._loading.done():
            self._loading.result()  # its failure ends the server, whose requests would otherwise wait for ever
        self._connections.drop_idle()
        self._stalled.cut_off(connection.transport for connection in self.server_state.connections)
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Begins the shutdown. uvicorn's own would raise the signal again, and so exit with a failure."""
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        loop = asyncio.get_running_loop()
        loop.call_later(_TO_FINISH, self._pool.end_requests)
        loop.call_later(_TO_READ, self._hang_up)
        for task in self._accepting:
            task.cancel()
        await asyncio.gather(*self._accepting, return_exceptions=True)
        await super().shutdown(sockets)
        self._loading.cancel()

    def _hang_up(self) -> None:
        """Drops the clients that are left. uvicorn would cancel their tasks, with a traceback each."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
