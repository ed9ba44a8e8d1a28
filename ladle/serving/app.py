"""The server's routes, who may use them, and how much they may send."""

import asyncio
import hmac
import json
import re
import time
from collections.abc import Callable
from contextlib import aclosing
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Request, Response
from pydantic import Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import PlainTextResponse
from starlette.types import Receive, Scope, Send

from libs.errors import UserError
from libs.generation.api.bodies import ApiError, Body, ChatBody, CompletionBody
from libs.generation.api.endpoint import Call, Endpoint

MAX_BODY_BYTES = 8 * 2**20
MAX_SEQUENCES = 4096
"""The most answers that may be running or waiting, for all clients together."""
MAX_ADAPTERS = 4

_LOOPBACK_HOST = re.compile(r"(localhost|127(\.\d+){3}|\[::1\])(:\d+)?", re.IGNORECASE)


class _UnloadBody(Body):
    lora_name: Annotated[str, Field(min_length=1, max_length=256)]


class _LoadBody(_UnloadBody):
    lora_path: Annotated[str, Field(pattern=r"^[^\x00]+$", max_length=4096)]
    load_inplace: bool = False


def build_app(base: Endpoint, key: str | None, load_adapter: Callable[[str, str], Endpoint] | None) -> FastAPI:
    """Without `load_adapter(name, path)`, clients cannot load adapters."""

    async def admit(request: Request) -> None:
        _require_trust(request, key)

    app = FastAPI(openapi_url=None, dependencies=[Depends(admit)])
    for kind in (UserError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, lambda request, error: _error_response(error))
    adapters: dict[str, Endpoint] = {}
    running: dict[int, int] = {}  # The number of sequences of each call.
    started, loading = int(time.time()), asyncio.Lock()

    def endpoint_for(name: str | None) -> Endpoint:
        if name in (None, base.name) or not load_adapter:  # With only one model, no name can be mistaken.
            return base
        if name not in adapters:
            raise ApiError("There is no model of that name. See /v1/models.", "model", "model_not_found", 404)
        return adapters[name]

    def describe(endpoint: Endpoint) -> dict[str, Any]:
        model = {"id": endpoint.name, "object": "model", "created": started, "owned_by": "ladle"}
        return model | {"max_model_len": endpoint.context_length}

    @app.get("/health")
    async def health() -> Response:
        return _json({"sequences": sum(running.values())})

    @app.get("/v1/models")
    async def models() -> Response:
        return _json({"object": "list", "data": [describe(each) for each in (base, *adapters.values())]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        return _json(describe(endpoint_for(name)))

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        body = CompletionBody.parse(await _read(request))
        return _Answer(await asyncio.to_thread(endpoint_for(body.model).complete, body), running)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body = ChatBody.parse(await _read(request))
        return _Answer(await asyncio.to_thread(endpoint_for(body.model).chat, body), running)

    @app.post("/v1/load_lora_adapter")
    async def load(request: Request) -> Response:
        if not load_adapter:
            raise ApiError("This server loads no adapters. To allow it, start it with --adapter_dir.", status=403)
        body = _LoadBody.parse(await _read(request))
        async with loading:
            name = body.lora_name
            if name == base.name or (name in adapters and not body.load_inplace):
                raise ApiError("That name has already been loaded. To replace an adapter, set load_inplace.")
            if len(adapters.keys() - {name}) >= MAX_ADAPTERS:
                raise ApiError(f"{MAX_ADAPTERS} adapters are loaded. Unload one with /v1/unload_lora_adapter.")
            adapters[name] = await asyncio.to_thread(load_adapter, name, body.lora_path)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' added successfully.")

    @app.post("/v1/unload_lora_adapter")
    async def unload(request: Request) -> Response:
        if not adapters.pop(name := _UnloadBody.parse(await _read(request)).lora_name, None):
            raise ApiError("No adapter of that name is loaded.", "lora_name", "model_not_found", 404)
        return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")

    return app


def _require_trust(request: Request, key: str | None) -> None:
    """Any web page can make the user's browser send requests to loopback. The browser then says where it is from."""
    headers, host = request.headers, request.headers.get("host", "")
    is_own = headers.get("origin", f"http://{host}").partition("://")[2] == host
    if not is_own or headers.get("sec-fetch-site") in ("cross-site", "same-site"):
        raise ApiError("Requests from web pages are refused.", status=403)
    # By DNS rebinding, a page's own name can come to mean this machine. The request still carries that name.
    if not (key or _LOOPBACK_HOST.fullmatch(host)):
        raise ApiError("A server without a key answers only to localhost or a loopback address.", status=403)
    if key and not hmac.compare_digest(headers.get("authorization", "").encode(), f"Bearer {key}".encode()):
        raise ApiError("The API key is missing or wrong.", code="invalid_api_key", status=401)


async def _read(request: Request) -> bytes:
    too_large = ApiError(f"The body is over the limit of {MAX_BODY_BYTES // 2**20} MiB.", status=413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > MAX_BODY_BYTES:
            raise too_large
    return bytes(body)


def _json(content: dict[str, Any], status: int = 200) -> Response:
    return Response(json.dumps(content), status, media_type="application/json")


def _error_response(error: BaseException) -> Response:
    if isinstance(error, HTTPException):
        error = ApiError(f"{error.detail}.", status=error.status_code)
    elif not isinstance(error, UserError):
        error = ApiError("The server failed. Its log says why.", status=500)
    refusal = error if isinstance(error, ApiError) else ApiError(str(error))
    return _json(refusal.body(), refusal.status)


class _Answer(Response):
    """Generates the response to `call`, and gives up as soon as the client has gone, even if it is still waiting."""

    def __init__(self, call: Call, running: dict[int, int]) -> None:
        super().__init__()
        self._call, self._running = call, running

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if sum(self._running.values()) + len(self._call.choices) > MAX_SEQUENCES:
            raise ApiError(f"Over {MAX_SEQUENCES:,} answers would be waiting. Try again later.", status=429)
        self._running[id(self)] = len(self._call.choices)
        work = asyncio.create_task(self._stream(send) if self._call.body.stream else self._whole(scope, receive, send))
        gone = asyncio.ensure_future(receive())  # The body has been read, so only a disconnect can follow.
        try:
            await asyncio.wait([work, gone], return_when=asyncio.FIRST_COMPLETED)
        finally:
            del self._running[id(self)]
            gone.cancel()
            work.cancel()
        if work.done():
            work.result()

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        await _json(await self._call.response())(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        async def event(data: bytes, is_last: bool = False) -> None:
            await send({"type": "http.response.body", "body": b"data: %b\n\n" % data, "more_body": not is_last})

        headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        try:
            async with aclosing(self._call.chunks()) as chunks:
                async for chunk in chunks:
                    await event(json.dumps(chunk).encode())
        except Exception as error:  # The status has been sent, so the error becomes the last event.
            await event(bytes(_error_response(error).body), is_last=True)
            raise
        await event(b"[DONE]", is_last=True)
