"""The routes, and the way of a request to them."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from typing import Any

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp

from engine.serving.server import tokenising
from engine.serving.server.access import Access, Checked
from engine.serving.server.chat import chat_completions
from engine.serving.server.completions import completions
from engine.serving.server.errors import ApiError, json_response
from engine.serving.server.fields import read_object
from engine.serving.server.service import Service
from surgery.support.console import human_bytes
from surgery.support.errors import SurgeryError

MOST_BODY_BYTES = 32 << 20
_BODY_SECONDS = 60
_LARGE_BODY_BYTES, _MOST_LARGE_BODIES = 1 << 20, 4  # at a time. Others wait, unread, so memory does not grow with them.


def application(service: Service, access: Access) -> ASGIApp:
    large_bodies = asyncio.Semaphore(_MOST_LARGE_BODIES)

    def posted(path: str, prepare: Callable[[Service, dict[str, Any]], ASGIApp], most_ids: int = 0) -> Route:
        async def endpoint(request: Request) -> Any:
            async with AsyncExitStack() as held:
                body = await _body(request, lambda: held.enter_async_context(large_bodies))
                return await run_in_threadpool(lambda: prepare(service, read_object(body, most_ids)))

        return Route(path, endpoint, methods=["POST"])

    def shown(path: str, describe: Callable[..., Any]) -> Route:
        async def endpoint(request: Request) -> Response:
            return json_response(describe(**request.path_params))

        return Route(path, endpoint)

    def health() -> dict[str, Any]:
        free, waiting = service.scheduler.load()
        return {"status": "ok", "slots": service.scheduler.parallel, "slots_free": free, "waiting": waiting}

    def model(name: str) -> dict[str, Any]:
        if name != service.name:
            raise ApiError(f"this server has only {service.name}.", "model", "model_not_found", 404)
        return service.description()

    routes = [
        posted("/v1/chat/completions", chat_completions),
        posted("/v1/completions", completions, min(service.most_choices * service.context, tokenising.MOST_CHARACTERS)),
        posted("/tokenize", tokenising.tokenize),
        posted("/detokenize", tokenising.detokenize, tokenising.MOST_CHARACTERS),
        shown("/tokenizer_info", lambda: tokenising.tokenizer_info(service)),
        shown("/v1/models", lambda: {"object": "list", "data": [service.description()]}),
        shown("/v1/models/{name}", model),
        shown("/health", health),
    ]
    middleware = [
        Middleware(Checked, access.check_source),
        # Between the two checks, since a browser asks for leave without the key.
        Middleware(CORSMiddleware, allow_origins=access.origins, allow_methods=["GET", "POST"], allow_headers=["*"]),
        Middleware(Checked, access.check_key),
    ]
    handlers = dict.fromkeys((SurgeryError, HTTPException, ClientDisconnect, Exception), _error_response)
    return Starlette(routes=routes, middleware=middleware, exception_handlers=handlers)


async def _body(request: Request, wait_for_room: Callable[[], Awaitable[None]]) -> bytes:
    def check_size(size: int) -> None:
        if size > MOST_BODY_BYTES:
            raise ApiError(f"the body is over {human_bytes(MOST_BODY_BYTES)}.", code="request_too_large", status=413)

    check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for part in request.stream():
                check_size(len(body) + len(part))
                if len(body) <= _LARGE_BODY_BYTES < len(body) + len(part):
                    await wait_for_room()
                body += part
    except TimeoutError:
        raise ApiError(f"the body did not arrive within {_BODY_SECONDS} s.", status=408) from None
    return bytes(body)


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        message = f"{request.method} {request.url.path[:100]} is not one of this server's routes."
        response = ApiError(message, code="unknown_url", status=error.status_code).response()
        response.headers.update(error.headers or {})
        return response
    if isinstance(error, ClientDisconnect):
        return ApiError("the body was cut short.").response()
    if isinstance(error, SurgeryError):
        return ApiError.refusal(error).response()
    # Starlette raises it again after this, and uvicorn logs it.
    return ApiError.unexplained(error).response()
