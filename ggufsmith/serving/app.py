"""HTTP: routes, guards, streams and errors."""

import asyncio
import hmac
import ipaddress
import json
import logging
import queue
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import Any, get_type_hints
from urllib.parse import urlsplit

from pydantic import ValidationError
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from ggufsmith.core.errors import InputError, blame
from ggufsmith.serving import native, openai
from ggufsmith.serving.engine import QUEUE_LIMIT, Abandoned, Call, Engine, Json
from ggufsmith.serving.events import Event, Events

log = logging.getLogger(__name__)

BODY_LIMIT = 4 << 20
BODY_SECONDS = 60

Endpoint = Callable[[Engine, Any, Call], Json | None]

_ENDPOINTS: dict[str, Endpoint] = {
    "/v1/chat/completions": openai.chat_completions,
    "/v1/completions": openai.completions,
    "/v1/embeddings": openai.embeddings,
    "/v1/rerank": openai.rerank,
    "/completion": native.completion,
    "/infill": native.infill,
    "/tokenize": native.tokenize,
    "/detokenize": native.detokenize,
}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error", 500: "server_error"}


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def application(engine: Engine, api_key: str | None) -> Starlette:
    model = {"id": engine.name, "object": "model", "created": int(time.time()), "owned_by": "ggufsmith"}

    async def health(request: Request) -> Response:
        return JSONResponse({"status": "ok"})

    async def models(request: Request) -> Response:
        _admit(request, api_key)
        return JSONResponse(model if request.path_params else {"object": "list", "data": [model]})

    def handler(endpoint: Endpoint) -> Callable[[Request], Awaitable[Response]]:
        form = get_type_hints(endpoint)["request"]

        async def handle(request: Request) -> Response:
            _admit(request, api_key)
            return await _respond(
                request, engine, partial(endpoint, engine, form.model_validate_json(await _body(request)))
            )

        return handle

    async def refuse(request: Request, error: Exception) -> Response:
        status, content = _error(error)
        return JSONResponse(content, status)

    routes = [Route("/health", health), Route("/v1/models", models), Route("/v1/models/{name:path}", models)]
    routes += [Route(path, handler(endpoint), methods=["POST"]) for path, endpoint in _ENDPOINTS.items()]
    expected = (HTTPException, InputError, ValidationError, Abandoned, ClientDisconnect, Exception)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(expected, refuse))


def _admit(request: Request, api_key: str | None) -> None:
    """Without a key, a web page must not reach the server through its visitor's browser."""
    if api_key:
        given = request.headers.get("authorization", "").removeprefix("Bearer ") or request.headers.get("x-api-key", "")
        if not hmac.compare_digest(given.encode("latin-1"), api_key.encode()):
            raise HTTPException(401, "the API key is missing or wrong")
        return
    for address in (f"//{request.headers.get('host', 'localhost')}", request.headers.get("origin", "//localhost")):
        with blame("the address", ValueError):
            if not is_loopback(urlsplit(address).hostname or ""):
                raise HTTPException(403, "without an API key, only loopback hosts and origins are served")


async def _body(request: Request) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > BODY_LIMIT:
                    raise HTTPException(413, f"a body may hold {BODY_LIMIT} bytes")
    except TimeoutError:
        raise HTTPException(408, f"a body must arrive within {BODY_SECONDS} seconds") from None
    return bytes(body).removeprefix(b"\xef\xbb\xbf")


async def _respond(request: Request, engine: Engine, work: Callable[[Call], Json | None]) -> Response:
    """The status waits for the first event, so that a stream's early errors are ordinary ones."""
    events = Events()
    call = Call(work, events.send)
    try:
        engine.submit(call)
    except queue.Full:
        raise HTTPException(429, f"{QUEUE_LIMIT} requests are already waiting") from None

    async def watch() -> None:
        try:
            while (await request.receive())["type"] != "http.disconnect":
                pass
        finally:
            call.abandoned = True

    async def stream(event: Event) -> AsyncIterator[str]:
        try:
            while isinstance(event, dict):
                yield f"data: {json.dumps(event)}\n\n"
                await events.rest()
                event = await events.take()
            if isinstance(event, Exception):
                yield f"data: {json.dumps(_error(event)[1])}\n\n"
            elif request.url.path.startswith("/v1/"):
                yield "data: [DONE]\n\n"
        finally:
            watcher.cancel()

    watcher = asyncio.create_task(watch())
    if isinstance(first := await events.take(), dict):
        return StreamingResponse(stream(first), media_type="text/event-stream", headers={"cache-control": "no-cache"})
    watcher.cancel()
    if isinstance(first, Exception):
        raise first
    return JSONResponse(first.result)


def _error(error: Exception) -> tuple[int, Json]:
    """In OpenAI's shape."""
    status = 400
    message = str(error)
    parameter = None
    if isinstance(error, HTTPException):
        status = error.status_code
        message = error.detail
    elif isinstance(error, ValidationError):
        first = error.errors()[0]
        parameter = str(first["loc"][0]) if first["loc"] else None
        message = f"{parameter or 'the body'}: {first['msg']}"
    elif not isinstance(error, InputError | Abandoned | ClientDisconnect):
        log.error("a request failed", exc_info=error)
        status = 500
        message = "the server failed; its log says why"
    kind = _ERROR_TYPES.get(status, "invalid_request_error")
    return status, {
        "error": {"message": message.encode(errors="replace").decode(), "type": kind, "param": parameter, "code": None}
    }
