"""The routes."""

import asyncio
import json
import secrets
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import BaseModel, ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from blt.errors import BLTError
from blt.inference.chatting import template_of
from blt.serving.chat import ChatReply, ChatRequest
from blt.serving.protocol import (
    BOS_NAME,
    EOS_NAME,
    CompletionRequest,
    Ids,
    Limits,
    Reply,
    TextReply,
    bytes_of,
    ids_of,
)
from blt.serving.worker import Job, Piece, Worker

Body = TypeVar("Body", bound=BaseModel)

_FAILED = "Generation failed. The server's log has the cause."


class _Text(BaseModel):
    prompt: str


class _Ids(BaseModel):
    tokens: Ids


class Service:
    def __init__(self, worker: Worker, name: str, limits: Limits, api_key: str | None = None) -> None:
        self.worker, self.name, self.limits, self.api_key = worker, name, limits, api_key
        self.created = int(time.time())
        self.choices = 0  # Of the requests that are open.

    def app(self) -> FastAPI:
        @asynccontextmanager
        async def lifespan(_: FastAPI) -> AsyncIterator[None]:
            with self.worker.running():
                yield

        handlers: Any = dict.fromkeys((HTTPException, BLTError, ClientDisconnect), _refusal)
        app = FastAPI(lifespan=lifespan, exception_handlers=handlers, openapi_url=None)
        app.get("/health")(self.health)
        keyed = APIRouter(dependencies=[Depends(self.check_key)])
        keyed.get("/v1/models")(self.models)
        keyed.get("/v1/models/{name:path}")(self.model)
        keyed.post("/v1/completions")(self.completions)
        keyed.post("/v1/chat/completions")(self.chat)
        # As vLLM has them, since lm-evaluation-harness asks a server for its tokenizer in that way.
        keyed.get("/tokenizer_info")(self.tokenizer_info)
        keyed.post("/tokenize")(self.tokenize)
        keyed.post("/detokenize")(self.detokenize)
        app.include_router(keyed)
        return app

    async def check_key(self, request: Request) -> None:
        given = request.headers.get("authorization", "").encode("latin-1")
        if self.api_key and not secrets.compare_digest(given, f"Bearer {self.api_key}".encode()):
            raise HTTPException(401, "The API key is missing or wrong.", {"WWW-Authenticate": "Bearer"})

    async def health(self) -> Response:
        engine, is_alive = self.worker.engine, self.worker.is_alive
        state = {"status": "ok" if is_alive else "failed", "running": engine.running, "queued": engine.queued}
        return JSONResponse(state, 200 if is_alive else 503)

    async def models(self) -> dict[str, Any]:
        return {"object": "list", "data": [await self.model(self.name)]}

    async def model(self, name: str) -> dict[str, Any]:
        if name != self.name:
            raise HTTPException(404, f"There is no such model. This server has {self.name!r}.")
        return {"id": name, "object": "model", "created": self.created, "owned_by": "blt"}

    async def tokenizer_info(self) -> dict[str, Any]:
        return {"bos_token": BOS_NAME, "eos_token": EOS_NAME}

    async def tokenize(self, request: Request) -> Response:
        return JSONResponse({"tokens": ids_of((await self._body(request, _Text)).prompt)})

    async def detokenize(self, request: Request) -> dict[str, Any]:
        return {"prompt": bytes_of((await self._body(request, _Ids)).tokens).decode(errors="replace")}

    async def completions(self, request: Request) -> Response:
        asked = await self._body(request, CompletionRequest)
        await self.model(asked.model or self.name)
        job = Job(asked.completions(self.limits), bool(asked.stream), bool(asked.echo))
        return _Answer(self, job, TextReply(asked, job.completions, self.name))

    async def chat(self, request: Request) -> Response:
        asked = await self._body(request, ChatRequest)
        await self.model(asked.model or self.name)
        template = template_of(self.worker.engine.model)
        job = Job(asked.completions(template, self.limits), bool(asked.stream), echoes=False)
        return _Answer(self, job, ChatReply(asked, job.completions, self.name, template.reply_lead))

    @contextmanager
    def serving(self, job: Job) -> Iterator[None]:
        """However the request ends, its rows are freed."""
        size, room = len(job.completions), self.worker.engine.rows + self.limits.max_queue
        if size > room:
            raise BLTError(f"A request can ask this server for at most {room} choices.")
        if self.choices + size > room:
            raise HTTPException(503, "The server's queue is full. Try again shortly.", {"Retry-After": "1"})
        self.choices += size
        self.worker.submit(job)
        try:
            yield
        finally:
            self.choices -= size
            self.worker.cancel(job)

    async def _body(self, request: Request, shape: type[Body]) -> Body:
        # Any web page can make a browser post other types to this machine.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise HTTPException(415, "Send the body with Content-Type: application/json.")
        most, data = self.limits.max_body_bytes, bytearray()
        too_large = HTTPException(413, f"A request's body can have at most {most:,} bytes.")
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large
        async for part in request.stream():
            data += part
            if len(data) > most:
                raise too_large
        try:
            return shape.model_validate_json(data)
        except ValidationError as error:
            first = error.errors()[0]
            raise BLTError(
                f"{str(first['loc'][0])[:80] if first['loc'] else 'The body'}: {first['msg']}"
            ) from None


class _Answer(Response):
    """Generates for as long as the client is there to hear it."""

    def __init__(self, service: Service, job: Job, reply: Reply) -> None:
        super().__init__()
        self.service, self.job, self.reply = service, job, reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        with self.service.serving(self.job):
            tasks = [asyncio.create_task(each) for each in (self._answer(scope, receive, send), hang_up())]
            try:
                done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            finally:
                for task in tasks:
                    task.cancel()
        done.pop().result()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.job.streams:
            await StreamingResponse(self._events(), media_type="text/event-stream").stream_response(send)
            return
        pieces = [each async for each in self._pieces()]
        failed = any(each.finish_reason == "error" for each in pieces)
        answer = JSONResponse(_error(_FAILED, 500), 500) if failed else JSONResponse(self.reply.whole(pieces))
        await answer(scope, receive, send)

    async def _pieces(self) -> AsyncIterator[Piece]:
        left = len(self.job.completions)
        while left:
            piece = await self.job.pieces.get()
            left -= piece.finish_reason is not None
            yield piece

    async def _events(self) -> AsyncIterator[str]:
        async for piece in self._pieces():
            if piece.finish_reason == "error":
                yield _event(_error(_FAILED, 500))
                return
            yield _event(self.reply.chunk(piece))
        if (options := self.reply.request.stream_options) and options.include_usage:
            yield _event(self.reply.last_chunk())
        yield "data: [DONE]\n\n"


def _event(value: object) -> str:
    return f"data: {json.dumps(value)}\n\n"


def _error(message: str, status: int) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


async def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse(_error(error.detail, error.status_code), error.status_code, error.headers)
    return JSONResponse(_error(str(error), 400), 400)
