"""The routes."""

import asyncio
import json
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import anyio
from fastapi import Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from fleetx.common.console import log
from fleetx.common.errors import InputError, counted, first_line
from fleetx.inference.grammar import Grammar
from fleetx.inference.language_model import LanguageModel
from fleetx.inference.server.access import Access
from fleetx.inference.server.planning import Plan, Planner
from fleetx.inference.server.protocol import (
    ApiError,
    ChatParameters,
    CompletionParameters,
    Json,
    Parameters,
)
from fleetx.inference.server.replies import Reply
from fleetx.inference.server.worker import Echo, Job, Token, Worker

MOST_BODY_BYTES = 1 << 21
MOST_BODY_SECONDS = 60.0  # since a request holds its place while it arrives
MOST_WAITING = 64  # requests beyond those that are being decoded


class Exchange:
    """What a request's response waits for: its reply, and then its tokens. Or an error."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self.events: asyncio.Queue[Reply | Token | Echo | ApiError] = asyncio.Queue()

    def report(self, event: Token | Echo | Exception) -> None:
        """For the worker's thread."""
        told = ApiError(500, first_line(event)) if isinstance(event, Exception) else event
        with suppress(RuntimeError):  # the server has just stopped
            self._loop.call_soon_threadsafe(self.events.put_nowait, told)

    async def next(self) -> Any:
        if isinstance(event := await self.events.get(), ApiError):
            raise event
        return event


class Service:
    def __init__(self, model: LanguageModel, worker: Worker, access: Access) -> None:
        self._planner, self._worker, self._access = Planner(model), worker, access
        self._open: set[asyncio.Task[None]] = set()  # one for each request that is not over
        self._most_open = model.config.generation.batch_size + MOST_WAITING
        # Parsing and tokenizing take many times a body's size, so the bodies take turns.
        self._reader = ThreadPoolExecutor(1, "reader")
        self._compiler = ThreadPoolExecutor(2, "compiler")  # so that no body waits for a grammar
        self._description: Json = {"id": model.engine.name, "object": "model", "owned_by": "fleetx"}
        self._description |= {"created": int(time.time()), "max_model_len": model.engine.positions}

    def app(self) -> FastAPI:
        app, guarded = FastAPI(openapi_url=None), [Depends(self._access.require_key)]
        self._access.guard(app)
        app.get("/health")(self._health)
        app.get("/v1/models", dependencies=guarded)(self._models)
        app.get("/v1/models/{name:path}", dependencies=guarded)(self._one_model)
        app.post("/v1/completions", dependencies=guarded)(self._complete)
        app.post("/v1/chat/completions", dependencies=guarded)(self._chat)
        app.add_exception_handler(404, _no_such_route)
        for kind in (ApiError, HTTPException, Exception):
            app.add_exception_handler(kind, _error_response)
        return app

    def break_off(self) -> None:
        """Each open request gets a 503."""
        if self._open:
            log.warning(f"the server stops, and breaks off {counted(len(self._open), 'request')}")
        for task in self._open:
            task.cancel()

    async def _health(self) -> Response:
        fault = self._worker.fault
        state = {"status": "error" if fault else "ok", "requests": len(self._open)}
        return JSONResponse(state, 503 if fault else 200)

    async def _models(self) -> Json:
        return {"object": "list", "data": [self._description]}

    async def _one_model(self) -> Json:
        return self._description

    async def _complete(self, request: Request) -> Response:
        return await self._answer(request, CompletionParameters)

    async def _chat(self, request: Request) -> Response:
        return await self._answer(request, ChatParameters)

    async def _answer(self, request: Request, kind: type[Parameters]) -> Response:
        if len(self._open) >= self._most_open:
            message = f"{MOST_WAITING} requests are waiting already; try again later"
            raise ApiError(429, message, code="rate_limit_exceeded")
        exchange = Exchange()
        self._open.add(task := asyncio.create_task(self._attend(request, kind, exchange)))
        task.add_done_callback(self._open.discard)
        reply: Reply = await exchange.next()
        if reply.stream:
            events, headers = _stream(reply, exchange), {"Cache-Control": "no-cache"}
            return StreamingResponse(events, headers=headers, media_type="text/event-stream")
        while reply.unfinished:
            reply.add(await exchange.next())
        return JSONResponse(reply.whole())

    async def _attend(self, request: Request, kind: type[Parameters], exchange: Exchange) -> None:
        """Holds a request's place, from before its body is read until its client is done."""
        job = None
        try:
            run = asyncio.get_running_loop().run_in_executor
            plan = await run(self._reader, self._planner.plan, kind, await _body(request))
            grammar = await run(self._compiler, plan.compile) if plan.compile else None
            reply, job = await run(self._reader, self._prepare, plan, grammar, exchange)
            del plan  # which holds the request's text
            exchange.events.put_nowait(reply)
            self._worker.submit(job)
            while (await request.receive())["type"] != "http.disconnect":
                pass  # a response that is complete counts as a disconnect too
            raise ClientDisconnect
        except (Exception, asyncio.CancelledError) as error:
            exchange.events.put_nowait(_as_api_error(error))
            if job:
                self._worker.end(job)

    def _prepare(
        self, plan: Plan, grammar: Grammar | None, exchange: Exchange
    ) -> tuple[Reply, Job]:
        given, searches = plan.given, self._planner.searches(plan, grammar)
        echoes = isinstance(given, CompletionParameters) and given.echo
        return plan.reply(searches), Job(searches, given.alternatives, echoes, exchange.report)


async def _stream(reply: Reply, exchange: Exchange) -> AsyncIterator[str]:
    try:
        while reply.unfinished:
            yield "".join(map(_event, reply.chunks(await exchange.next())))
    except ApiError as error:  # the status has been sent
        yield _event(error.body)
        return
    if reply.stream and reply.stream.include_usage:
        yield _event(reply.usage_chunk())
    yield "data: [DONE]\n\n"


async def _body(request: Request) -> bytes:
    too_large = f"a request may have {MOST_BODY_BYTES:,} bytes"
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise ApiError(413, too_large)
    body = bytearray()
    with anyio.move_on_after(MOST_BODY_SECONDS):
        async for chunk in request.stream():
            body += chunk
            if len(body) > MOST_BODY_BYTES:
                raise ApiError(413, too_large)
        return bytes(body)
    raise ApiError(408, f"a request must arrive within {MOST_BODY_SECONDS:.0f} seconds")


def _event(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"


def _as_api_error(error: BaseException) -> ApiError:
    """A new one, without the traceback, whose frames hold the request's text."""
    if isinstance(error, ApiError):
        return ApiError(error.status, str(error), error.param, error.code)
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail)
    if isinstance(error, asyncio.CancelledError):
        return ApiError(503, "the server is shutting down")
    if isinstance(error, InputError | ClientDisconnect):
        return ApiError(400, first_line(error))
    log.error(f"a request failed: {first_line(error)}")
    return ApiError(500, first_line(error))


async def _error_response(_: Request, error: Exception) -> Response:
    fault = _as_api_error(error)
    headers = {"WWW-Authenticate": "Bearer"} if fault.status == 401 else None
    return Response(json.dumps(fault.body), fault.status, headers, "application/json")


async def _no_such_route(request: Request, _: Exception) -> Response:
    """Such as the Responses API, or any route of a client whose base URL lacks its /v1."""
    paths = ", ".join(route.path_format for route in request.app.routes)
    message = f"Not Found: there is no route {request.scope['path']!r:.200}, only {paths}"
    return await _error_response(request, ApiError(404, message, code="unknown_url"))
