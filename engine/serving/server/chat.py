"""/v1/chat/completions."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from engine.generation.chat.conversation import REASONING_FIELDS
from engine.generation.job import Job, Piece, TokenRating
from engine.serving.replies.reply import Reply
from engine.serving.server.answering import Answer, Document, Kind
from engine.serving.server.asking import MOST_TOP_LOGPROBS, Asked, GenerationBody, most_tokens
from engine.serving.server.errors import ApiError
from engine.serving.server.fields import whole
from engine.serving.server.service import Service, finite
from surgery.support.validation import Spec, Wanted

_KIND = Kind("chatcmpl", "chat.completion", "chat.completion.chunk")
_NOT_LAID_OUT = (*REASONING_FIELDS, "image_url", "input_audio", "file")  # dropped by templates, or refused by name
_DEEPEST = 32


class _ChatBody(GenerationBody):
    messages: Annotated[list[Any], Spec(min_length=1), Wanted("a list of one or more messages")]
    tools: Any = None  # `Chat` reads these five
    tool_choice: Any = None
    parallel_tool_calls: Any = None
    response_format: Any = None
    continue_final_message: Any = None
    add_generation_prompt: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    reasoning_effort: str = ""
    withhold_incomplete: bool | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, whole(0, MOST_TOP_LOGPROBS)] = 0


def chat_completions(service: Service, document: Document) -> Answer:
    body = _ChatBody.read(document)
    max_tokens, asked = most_tokens(body, 1), Asked.of(body, service)
    if body.reasoning_effort:
        body.chat_template_kwargs["reasoning_effort"] = body.reasoning_effort
    withhold = service.withhold_incomplete if body.withhold_incomplete is None else body.withhold_incomplete
    if body.top_logprobs and not body.logprobs:
        raise ApiError("top_logprobs needs logprobs to be true.", "top_logprobs")
    if body.ignore_eos and (body.tools or body.response_format):
        raise ApiError(
            "ignore_eos cannot go with tools or response_format, which say where a reply ends.", "ignore_eos"
        )
    service.check_characters(_characters([body.messages, body.tools]), "messages")
    service.scheduler.check_room(asked.choices)

    replies: list[Reply] = []
    for _ in range(asked.choices):
        reply = service.chat.begin(
            body.messages,
            tools=body.tools,
            tool_choice=body.tool_choice,
            parallel_tool_calls=body.parallel_tool_calls,
            response_format=body.response_format,
            continue_final_message=body.continue_final_message,
            add_generation_prompt=body.add_generation_prompt,
            stop=asked.stop,
            template_options=body.chat_template_kwargs,
            withhold_incomplete=withhold,
            max_tokens=max_tokens,
            context=service.context,
        )
        budget = service.budget(len(reply.prompt), max_tokens, "messages")
        replies.append(reply)
    service.warn_once([*replies[0].notes, *map(_loosening, replies[0].loosened)])
    jobs = asked.jobs(service, replies, budget, top_logprobs=body.top_logprobs if body.logprobs else None)
    return Answer(service, _KIND, asked, [_ChatChoice(service, *pair) for pair in zip(jobs, replies, strict=True)])


def _loosening(loosened: Document) -> str:
    name, keywords = loosened["name"], loosened["keywords"]
    return (
        f"the model is not held to {'any' if keywords == ['*'] else 'the ' + ' and '.join(keywords)} of the schema of "
        f"{'response_format' if name is None else repr(name)}. What it writes is checked once it is whole."
    )


def _characters(value: Any, depth: int = 0) -> int:
    """Of the strings that a prompt will hold, in a request's messages and tools."""
    if isinstance(value, dict):
        value = [item for name, item in value.items() if name not in _NOT_LAID_OUT]
    if isinstance(value, list) and depth < _DEEPEST:
        return len(value) + sum(_characters(item, depth + 1) for item in value)
    return len(value) if isinstance(value, str) else 0


class _ChatChoice:
    def __init__(self, service: Service, job: Job, reply: Reply) -> None:
        self._service, self.job, self._reply = service, job, reply
        self._has_begun = False

    def chunks(self, pieces: Sequence[Piece], is_last: bool) -> list[Document]:
        chunks = [] if self._has_begun else [_chunk({"role": "assistant", "content": ""})]
        self._has_begun = True
        for piece in pieces:
            logprobs = self._logprobs([piece])
            if piece.deltas or (logprobs and logprobs["content"]):
                first, *others = piece.deltas or [{}]
                chunks += [_chunk(first) | {"logprobs": logprobs}, *map(_chunk, others)]
        return [*chunks, _chunk({}) | self._ending()] if is_last else chunks

    def whole(self, pieces: Sequence[Piece]) -> Document:
        return {"message": self._reply.message(), "logprobs": self._logprobs(pieces), **self._ending()}

    def _ending(self) -> Document:
        notes = {"incomplete": self._reply.incomplete, "loosened": self._reply.loosened}
        return {"finish_reason": self._reply.finish_reason} | {name: note for name, note in notes.items() if note}

    def _logprobs(self, pieces: Sequence[Piece]) -> Document | None:
        """As OpenAI does, it leaves out the token that ends the turn."""
        if self.job.settings.top_logprobs is None:
            return None
        ratings = (piece.rating for piece in pieces if piece.rating)
        return {"content": [self._rated(r) for r in ratings if r.token not in self._service.tokenizer.stop_ids]}

    def _rated(self, rating: TokenRating) -> Document:
        return self._token(rating.token, rating.logprob) | {"top_logprobs": [self._token(*pair) for pair in rating.top]}

    def _token(self, token: int, logprob: float) -> Document:
        piece = self._service.tokenizer.piece(token)
        return {"token": self._service.spelling(token), "logprob": finite(logprob), "bytes": list(piece)}


def _chunk(delta: Document) -> Document:
    return {"delta": delta, "logprobs": None, "finish_reason": None}
