"""The routes, and how their answers are sent."""

import asyncio
import json
import logging
import secrets
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from itertools import islice
from typing import Any, TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.responses import JSONResponse, Response, StreamingResponse
from pydantic import Field
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from blt.errors import BLTError
from blt.serving.bodies import Body, Ids, Limits
from blt.serving.chat import ChatReply, ChatRequest
from blt.serving.completions import BOS_NAME, EOS_NAME, CompletionRequest, Reply, TextReply, bytes_of, ids_of
from blt.serving.embeddings import EmbeddingReply, EmbeddingRequest
from blt.serving.worker import Job, Piece, Worker

log = logging.getLogger(__name__)


T = TypeVar("T")
_SLICE_SECONDS = 0.005
B = TypeVar("B", bound=Body)
# By the reason for which a choice has ended early.
_FAILURES = {
    "error": (500, "Generation failed. The server's log has the cause."),
    "cancelled": (503, "The server is shutting down."),
}
# Less than this is too little work to keep others waiting: of a body, of a piece, and of an answer's log-probabilities.
_SMALL_BODY_BYTES, _FEW_BYTES, _FEW_ENTRIES = 2**14, 16, 20_000


class Pacer:
    """One for all clients, so that their number does not matter."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._rested_at = 0.0  # In the loop's own processor time.

    async def between_parts(self) -> None:
        """For long work that comes in short parts."""
        async with self._turn:
            if time.thread_time() > self._rested_at + _SLICE_SECONDS:
                await self._rest(_SLICE_SECONDS)

    async def run(self, work: Callable[[], T]) -> T:
        """For work that cannot be split. The loop then rests for twice as long."""
        async with self._turn:
            start = time.thread_time()
            try:
                return work()
            finally:
                await self._rest(2 * (time.thread_time() - start))

    async def _rest(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        self._rested_at = time.thread_time()


class _Text(Body):
    prompt: str = Field(description="a text")

    takes_anything = True


class _Ids(Body):
    tokens: Ids = Field(description="a list of ids")

    takes_anything = True


class Service:
    def __init__(self, worker: Worker, name: str, limits: Limits, api_key: str | None = None) -> None:
        self.worker, self.name, self.limits, self.api_key = worker, name, limits, api_key
        self.created = int(time.time())
        self.jobs: set[Job] = set()  # Those that are open.
        self.pacer = Pacer()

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
        keyed.post("/v1/embeddings")(self.embeddings)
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
        state = {
            "status": "ok" if is_alive else "failed",
            "running": engine.running,
            "queued": self.worker.queued,
        }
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
        read = partial(asked.completions, self.limits)
        # A constraint may take a second to fail.
        completions = (
            await asyncio.to_thread(read) if asked.regex or asked.choices or asked.response_format else read()
        )
        for each in completions:
            self.worker.engine.check(each)
        job = Job(completions, bool(asked.stream), bool(asked.echo))
        return _Answer(self, job, TextReply(asked, job.completions, self.name))

    async def chat(self, request: Request) -> Response:
        asked = await self._body(request, ChatRequest)
        await self.model(asked.model or self.name)
        model = self.worker.engine.model
        # A template may take seconds to fail.
        completions = await asyncio.to_thread(asked.completions, model, self.worker.patcher, self.limits)
        lead = await asyncio.to_thread(asked.lead, model, completions)
        job = Job(completions, bool(asked.stream), echoes=False)
        return _Answer(self, job, ChatReply(asked, completions, self.name, lead))

    async def embeddings(self, request: Request) -> Response:
        asked = await self._body(request, EmbeddingRequest)
        await self.model(asked.model or self.name)
        texts = asked.texts(self.worker.engine.model, self.limits)
        return _Answer(
            self, Job([], streams=False, echoes=False, texts=texts), EmbeddingReply(asked, texts, self.name)
        )

    def end_requests(self) -> int:
        """Each gets an error as its last word. Returns how many there were."""
        for job in self.jobs:
            self.worker.cancel(job)
            while not job.pieces.empty():
                job.pieces.get_nowait()
            job.pieces.put_nowait(Piece(0, "", finish_reason="cancelled"))
        return len(self.jobs)

    @contextmanager
    def serving(self, job: Job) -> Iterator[None]:
        """However the request ends, its rows are freed."""
        if len(self.jobs) >= self.worker.engine.rows + self.limits.max_queue:
            raise HTTPException(503, "The server's queue is full. Try again shortly.", {"Retry-After": "1"})
        self.jobs.add(job)
        self.worker.submit(job)
        try:
            yield
        finally:
            self.jobs.remove(job)
            self.worker.cancel(job)

    async def _body(self, request: Request, shape: type[B]) -> B:
        # Any web page can make a browser post other types to this machine.
        if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
            raise HTTPException(415, "Send the body with Content-Type: application/json.")
        most, data = self.limits.max_body_bytes, bytearray()
        too_large = HTTPException(413, f"A request's body can have at most {most:,} bytes.")
        if int(request.headers.get("content-length", 0)) > most:
            raise too_large
        seconds, clock = self.limits.max_stall_seconds, asyncio.get_running_loop().time
        try:
            async with asyncio.timeout(seconds) as deadline:
                async for part in request.stream():
                    data += part
                    if len(data) > most:
                        raise too_large
                    deadline.reschedule(clock() + seconds)
        except TimeoutError:
            raise HTTPException(
                408, f"No more of the body came for {seconds:g} seconds.", {"Connection": "close"}
            ) from None
        read = partial(shape.of, bytes(data))
        return read() if len(data) < _SMALL_BODY_BYTES else await self.pacer.run(read)


class _Answer(Response):
    """Generates for as long as the client is there to hear it."""

    def __init__(self, service: Service, job: Job, reply: Reply | EmbeddingReply) -> None:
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
        if self.job.streams and isinstance(self.reply, Reply):
            await StreamingResponse(self._events(self.reply), media_type="text/event-stream").stream_response(
                send
            )
            return
        entries = 0
        async for piece in self._pieces():
            if failure := _FAILURES.get(str(piece.finish_reason)):
                await JSONResponse(_error(failure[1], failure[0]), failure[0])(scope, receive, send)
                return
            self.reply.add(piece)
            entries += len(piece.log_probs) + sum(map(len, piece.top_log_probs)) + len(piece.embedding)
        if entries < _FEW_ENTRIES:
            await JSONResponse(self.reply.whole())(scope, receive, send)
        else:
            await StreamingResponse(self._in_slices(), media_type="application/json").stream_response(send)

    async def _pieces(self) -> AsyncIterator[Piece]:
        left, count = len(self.job.completions or self.job.texts), 0
        while left:
            piece = await self.job.pieces.get()
            left -= piece.finish_reason is not None
            yield piece
            if len(piece.log_probs) > _FEW_BYTES:
                await self.service.pacer.between_parts()
            elif (count := count + 1) % _FEW_BYTES == 0:
                await asyncio.sleep(0)  # Pieces that are ready would never let another request in.

    async def _in_slices(self) -> AsyncIterator[str]:
        parts = _json_parts(self.reply.whole())
        while text := "".join(islice(parts, 8)):
            yield text
            await self.service.pacer.between_parts()

    async def _events(self, reply: Reply) -> AsyncIterator[str]:
        async for piece in self._pieces():
            if failure := _FAILURES.get(str(piece.finish_reason)):
                yield _event(_error(failure[1], failure[0]))
                return
            yield _event(reply.chunk(piece))
        if (options := reply.request.stream_options) and options.include_usage:
            yield _event(reply.last_chunk())
        yield "data: [DONE]\n\n"


def _json_parts(value: Any) -> Iterator[str]:
    """One call to `json.dumps` would keep every other thread waiting until it ends."""
    if isinstance(value, dict) and value:
        for index, (key, item) in enumerate(value.items()):
            yield f"{',' if index else '{'}{json.dumps(key)}:"
            yield from _json_parts(item)
        yield "}"
    elif isinstance(value, list) and value:
        are_large = isinstance(value[0], dict) and "index" in value[0]
        for start in range(0, len(value), 1 if are_large else 64):
            yield "," if start else "["
            yield from (
                _json_parts(value[start]) if are_large else [json.dumps(value[start : start + 64])[1:-1]]
            )
        yield "]"
    else:
        yield json.dumps(value)


def _event(value: object) -> str:
    return f"data: {json.dumps(value)}\n\n"


def _error(message: str, status: int) -> dict[str, Any]:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


async def _refusal(_: Request, error: Exception) -> Response:
    if isinstance(error, HTTPException):
        return JSONResponse(_error(error.detail, error.status_code), error.status_code, error.headers)
    return JSONResponse(_error(str(error), 400), 400)
