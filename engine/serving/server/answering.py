"""Sends what a request's jobs produce, whole or as a stream, and cancels them when the client goes."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol

from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from engine.generation.job import Job, Piece
from engine.serving.server.asking import Asked
from engine.serving.server.errors import ApiError, json_response, to_json
from engine.serving.server.service import Service

Document = dict[str, Any]
_QUIET_SECONDS = 10  # then a comment is sent, so that a proxy does not give up on a long prompt
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class AnswerChoice(Protocol):
    """A job in the layout of one route. What it gives are items of `choices`, without their index."""

    job: Job

    def chunks(self, pieces: Sequence[Piece], is_last: bool) -> list[Document]: ...
    def whole(self, pieces: Sequence[Piece]) -> Document: ...


@dataclass(frozen=True)
class Kind:
    id_prefix: str
    whole: str
    chunk: str


class Answer:
    """An ASGI response. Its jobs are submitted when it is sent, and end when it does, however that is."""

    def __init__(self, service: Service, kind: Kind, asked: Asked, choices: Sequence[AnswerChoice]) -> None:
        self._scheduler, self._asked, self._choices = service.scheduler, asked, choices
        self._model = service.file.path
        self._jobs = [choice.job for choice in choices]
        self._head = {
            "id": f"{kind.id_prefix}-{secrets.token_hex(12)}",
            "object": kind.chunk if asked.stream else kind.whole,
            "created": int(time.time()),
            "model": service.name,
        }

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(changed.set)

        for job in self._jobs:
            job.on_done = wake
            if self._asked.stream:
                job.on_piece = wake
        self._scheduler.submit(self._jobs)
        answer = self._stream(changed, send) if self._asked.stream else self._whole(changed, scope, receive, send)
        sending, leaving = asyncio.create_task(answer), asyncio.create_task(_disconnection(receive))
        try:
            await asyncio.wait([sending, leaving], return_when=asyncio.FIRST_COMPLETED)
            if sending.done():
                sending.result()
        finally:
            sending.cancel()
            leaving.cancel()
            for job in self._jobs:
                self._scheduler.cancel(job)

    def _check(self) -> None:
        if error := next((job.error for job in self._jobs if job.error), None):
            raise ApiError.failure(error, self._model)

    def _usage(self) -> Document:
        """A prompt counts once, however many choices it has."""
        prompts = self._jobs[:: self._asked.choices]
        read, written = sum(len(job.prompt) for job in prompts), sum(job.generated_tokens for job in self._jobs)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(job.cached_tokens for job in prompts)},
        }

    async def _whole(self, changed: asyncio.Event, scope: Scope, receive: Receive, send: Send) -> None:
        while not all(job.done for job in self._jobs):
            await changed.wait()
            changed.clear()
            self._check()
        self._check()

        def document() -> Document:
            choices = [{"index": i, **choice.whole(list(choice.job.pieces))} for i, choice in enumerate(self._choices)]
            return self._head | {"choices": choices, "usage": self._usage()}

        response = await run_in_threadpool(lambda: json_response(document()))  # log-probabilities can be many
        await response(scope, receive, send)

    async def _stream(self, changed: asyncio.Event, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for documents in self._chunks(changed):
                text = "".join(map(_event, documents)) or ": waiting\n\n"
                await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
            ending = "data: [DONE]\n\n"
        except Exception as error:
            failure = error if isinstance(error, ApiError) else ApiError.failure(error, self._model)
            ending = _event(failure.document())
        await send({"type": "http.response.body", "body": ending.encode()})

    async def _chunks(self, changed: asyncio.Event) -> AsyncIterator[list[Document]]:
        """All that is ready, each time that some is, and nothing after a quiet while."""
        head = self._head | ({"usage": None} if self._asked.stream_usage else {})
        unfinished = dict(enumerate(self._choices))
        while unfinished:
            try:
                async with asyncio.timeout(_QUIET_SECONDS):
                    await changed.wait()
            except TimeoutError:
                yield []
                continue
            changed.clear()
            documents = []
            for index, choice in list(unfinished.items()):
                job, is_last = choice.job, choice.job.done  # read first: a job that is done adds no pieces
                self._check()
                pieces = [job.pieces.popleft() for _ in range(len(job.pieces))]
                if pieces or is_last:
                    documents += [head | {"choices": [{"index": index, **c}]} for c in choice.chunks(pieces, is_last)]
                if is_last:
                    del unfinished[index]
            if documents:
                yield documents
        if self._asked.stream_usage:
            yield [head | {"choices": [], "usage": self._usage()}]


def _event(document: Document) -> str:
    return f"data: {to_json(document)}\n\n"


async def _disconnection(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
