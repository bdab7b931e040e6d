"""The routes."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator
from contextlib import suppress

from fastapi import Depends, FastAPI, Request
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, Response, StreamingResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from fleetx.common.errors import InputError, first_line
from fleetx.common.hashing import key_of
from fleetx.config.resolve import with_options
from fleetx.inference.completions import EncodedPrompt
from fleetx.inference.language_model import LanguageModel
from fleetx.inference.sampling import Sampling
from fleetx.inference.server.replies import ChatReply, CompletionReply, Json
from fleetx.inference.server.requests import (
    MOST_SEQUENCES,
    ApiError,
    ChatParameters,
    CompletionParameters,
    parsed,
)
from fleetx.inference.server.worker import Job, Token, Worker

MOST_BODY_BYTES = 1 << 21
MOST_WAITING = 64  # requests beyond those that are being decoded

Parameters = ChatParameters | CompletionParameters
Events = asyncio.Queue[Token | Exception]


class Service:
    def __init__(self, model: LanguageModel, worker: Worker, api_key: str | None) -> None:
        self._engine, self._worker, self._api_key = model.engine, worker, api_key
        self._defaults = defaults = model.config.generation
        if defaults.decode_strategy == "greedy_search":  # which would refuse an n above 1
            self._defaults = defaults.replace(decode_strategy="sampling", temperature=0.0)
        self._open: set[asyncio.Task[None]] = set()  # one for each request that is not over
        self._most_open = model.config.generation.batch_size + MOST_WAITING
        self._description: Json = {"id": model.engine.name, "object": "model", "owned_by": "fleetx"}
        self._description |= {"created": int(time.time()), "max_model_len": model.engine.positions}

    def app(self) -> FastAPI:
        app, guarded = FastAPI(openapi_url=None), [Depends(self._require_key)]
        app.get("/health")(self._health)
        app.get("/v1/models", dependencies=guarded)(self._models)
        app.get("/v1/models/{name:path}", dependencies=guarded)(self._one_model)
        app.post("/v1/completions", dependencies=guarded)(self._complete)
        app.post("/v1/chat/completions", dependencies=guarded)(self._chat)
        for kind in (ApiError, HTTPException, InputError, ClientDisconnect, Exception):
            app.add_exception_handler(kind, _error_response)
        return app

    async def _health(self) -> Json:
        return {"status": "ok", "requests": len(self._open)}

    async def _models(self) -> Json:
        return {"object": "list", "data": [self._description]}

    async def _one_model(self) -> Json:
        return self._description

    async def _complete(self, request: Request) -> Response:
        return await self._answer(request, parsed(CompletionParameters, await _body(request)))

    async def _chat(self, request: Request) -> Response:
        return await self._answer(request, parsed(ChatParameters, await _body(request)))

    async def _require_key(self, request: Request) -> None:
        scheme, _, given = request.headers.get("authorization", "").partition(" ")
        if self._api_key and not (
            scheme.lower() == "bearer"
            and secrets.compare_digest(given.encode("latin-1"), self._api_key.encode())
        ):
            raise ApiError(401, "the API key is missing or wrong", code="invalid_api_key")

    async def _answer(self, request: Request, given: Parameters) -> Response:
        searches = await run_in_threadpool(self._searches, given)
        if len(self._open) >= self._most_open:
            message = f"{MOST_WAITING} requests are waiting already; try again later"
            raise ApiError(429, message, code="rate_limit_exceeded")
        reply = (ChatReply if isinstance(given, ChatParameters) else CompletionReply)(
            self._engine.name,
            self._engine.tokenizer,
            sum(len(search.prompt) for search in searches),
            given.alternatives is not None,
        )
        tokens = self._start(request, searches, given.alternatives or 0)

        async def stream() -> AsyncIterator[str]:
            try:
                async for token in tokens:
                    reply.add(token)
                    yield "".join(map(_event, reply.chunks(token)))
            except Exception as error:  # the status has been sent
                yield _event(_as_api_error(error).body)
                return
            if given.stream_options.include_usage:
                yield _event(reply.usage_chunk())
            yield "data: [DONE]\n\n"

        if given.stream:
            headers = {"Cache-Control": "no-cache"}
            return StreamingResponse(stream(), headers=headers, media_type="text/event-stream")
        async for token in tokens:
            reply.add(token)
        return JSONResponse(reply.whole())

    def _start(
        self, request: Request, searches: list[Sampling], alternatives: int
    ) -> AsyncIterator[Token]:
        events, sequences = Events(), sum(search.width for search in searches)
        loop = asyncio.get_running_loop()

        def report(event: Token | Exception) -> None:
            with suppress(RuntimeError):  # the server has just stopped
                loop.call_soon_threadsafe(events.put_nowait, event)

        job = Job(searches, alternatives, report)

        async def cancel_when_closed() -> None:
            """A response that is complete counts as a disconnect too."""
            while (await request.receive())["type"] != "http.disconnect":
                pass
            job.is_cancelled = True
            events.put_nowait(ClientDisconnect())

        self._open.add(task := asyncio.create_task(cancel_when_closed()))
        task.add_done_callback(self._open.discard)
        self._worker.submit(job)
        return _tokens(events, sequences)

    def _searches(self, given: Parameters) -> list[Sampling]:
        template, positions = self._engine.template, self._engine.positions
        config = with_options(self._defaults, given.options)
        seed = secrets.randbits(63) if given.seed is None else given.seed
        prompts, searches = self._prompts(given), []
        texts = [prompt.text for prompt in prompts]
        for number, prompt in enumerate(prompts):
            room = positions - len(prompt.ids)
            if room < (given.max_tokens or 1):
                raise ApiError(
                    400,
                    f"the model has {positions:,} positions, but the prompt has "
                    f"{len(prompt.ids):,} tokens, and {given.max_tokens or 1:,} more are wanted",
                    "messages" if prompt.is_chat else "prompt",
                    "context_length_exceeded",
                )
            limit = given.max_tokens or min(room, prompt.wanted_tokens(config))
            key = key_of(seed, "sampling", prompt.text, texts[:number].count(prompt.text))
            searches.append(
                Sampling(prompt.ids, limit, prompt.transcript(template, config), config, key)
            )
        return searches

    def _prompts(self, given: Parameters) -> list[EncodedPrompt]:
        template, size = self._engine.template, self._engine.tokenizer.vocab_size
        if isinstance(given, ChatParameters):
            chat = given.model_dump(include={"messages", "chat_template_kwargs"})
            return [EncodedPrompt.of(chat, template, "messages")]
        if len(given.prompt) * given.n > MOST_SEQUENCES:
            raise ApiError(400, f"a request may have {MOST_SEQUENCES} prompts x n", "prompt")
        if any(not 0 <= x < size for ids in given.prompt if isinstance(ids, list) for x in ids):
            raise ApiError(400, f"a token id lies outside the {size:,} of the vocabulary", "prompt")
        return [
            EncodedPrompt.of(x, template, "prompt") if isinstance(x, str) else EncodedPrompt("", x)
            for x in given.prompt
        ]


async def _tokens(events: Events, sequences: int) -> AsyncIterator[Token]:
    while sequences:
        if isinstance(event := await events.get(), Exception):
            raise event if isinstance(event, ClientDisconnect) else ApiError(500, first_line(event))
        sequences -= event.finish_reason is not None
        yield event


async def _body(request: Request) -> bytes:
    too_large = ApiError(413, f"a request may have {MOST_BODY_BYTES:,} bytes")
    if int(request.headers.get("content-length", 0)) > MOST_BODY_BYTES:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > MOST_BODY_BYTES:
            raise too_large
    return bytes(body)


def _event(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"


def _as_api_error(error: Exception) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, HTTPException):
        return ApiError(error.status_code, error.detail)
    return ApiError(
        400 if isinstance(error, InputError | ClientDisconnect) else 500, first_line(error)
    )


async def _error_response(_: Request, error: Exception) -> Response:
    fault = _as_api_error(error)
    return Response(json.dumps(fault.body), fault.status, media_type="application/json")
