"""/v1/completions."""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np

from engine.generation.job import Delta, Job, Piece, TokenRating
from engine.generation.reuse import boundaries
from engine.serving.replies.stops import Stops
from engine.serving.server.answering import Answer, Document, Kind
from engine.serving.server.asking import MOST_TOP_LOGPROBS, Asked, GenerationBody, most_tokens
from engine.serving.server.errors import ApiError
from engine.serving.server.fields import check_token_ids, whole, wrong
from engine.serving.server.service import Service, finite
from engine.tokenizer import Tokenizer

_KIND = Kind("cmpl", "text_completion", "text_completion")
_USUAL_TOKENS = 16  # OpenAI's default


class _CompletionBody(GenerationBody):
    prompt: Any
    echo: bool = False
    logprobs: Annotated[int | None, whole(0, MOST_TOP_LOGPROBS)] = None
    add_special_tokens: bool = True
    parse_special: bool = True


def completions(service: Service, document: Document) -> Answer:
    body = _CompletionBody.read(document)
    prompts, echo, top = _prompts(body.prompt), body.echo, body.logprobs
    max_tokens, asked = most_tokens(body, 0), Asked.of(body, service)
    if (count := len(prompts) * asked.choices) > service.most_choices:
        raise ApiError(
            f"the request has {count:,} sequences, and the server holds {service.most_choices:,}. Send fewer at once, "
            "or start it with a larger --queue.",
            "prompt",
        )
    service.scheduler.check_room(count)

    choices = []
    for prompt in prompts:
        if isinstance(prompt, str):
            service.check_characters(len(prompt), "prompt")
            ids = service.encode(prompt, add_bos=body.add_special_tokens, parse_special=body.parse_special)
        else:
            ids = prompt
        budget = service.budget(len(ids), max_tokens, "prompt")
        budget = min(budget, _USUAL_TOKENS) if max_tokens is None else budget
        check_token_ids("prompt", ids, service.vocabulary)
        writers = [_Continuation(service.tokenizer, ids, asked.stop) for _ in range(asked.choices)]
        jobs = asked.jobs(service, writers, budget, top_logprobs=top, rates_prompt=echo and top is not None)
        choices += [_TextChoice(service, job, prompt if echo else None) for job in jobs]
    return Answer(service, _KIND, asked, choices)


def _prompts(given: Any) -> list[Any]:
    if isinstance(given, str):
        return [given]
    if not isinstance(given, list) or not given:
        raise wrong("prompt", "a string, token ids, or a list of either", given)
    return given if isinstance(given[0], str | list) and all(isinstance(p, str | list) for p in given) else [given]


class _Continuation:
    """The `Writer` of a plain continuation."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stop: Sequence[str]) -> None:
        self.prompt, self.boundaries, self.finished = prompt, boundaries(tokenizer, prompt), False
        self._stop_ids, self._decoder, self._stops = tokenizer.stop_ids, tokenizer.decoder(), Stops(stop)

    def mask(self, logits: np.ndarray) -> np.ndarray:
        return logits

    def take(self, token: int) -> list[Delta]:
        text = "" if token in self._stop_ids else self._stops.push(self._decoder.push(token))
        self.finished = token in self._stop_ids or self._stops.matched
        return [{"content": text}] if text else []

    def close(self) -> list[int]:
        return []

    def settle(self, logits: np.ndarray | None) -> None:
        """It asks for no logits."""

    def last_deltas(self) -> list[Delta]:
        text = self._stops.push(self._decoder.finish()) + self._stops.flush()
        return [{"content": text}] if text else []


class _TextChoice:
    def __init__(self, service: Service, job: Job, echoed: str | list[int] | None) -> None:
        self._service, self.job, self._echoed = service, job, echoed
        self._offset, self._decoder = 0, service.tokenizer.decoder()  # of the next token, in the text that is returned

    def chunks(self, pieces: Sequence[Piece], is_last: bool) -> list[Document]:
        groups = [[piece] for piece in pieces]
        return [self._part(group, False) for group in groups] + ([self._part([], True)] if is_last else [])

    def whole(self, pieces: Sequence[Piece]) -> Document:
        return self._part(pieces, True)

    def _part(self, pieces: Sequence[Piece], is_last: bool) -> Document:
        """The first has the echo too."""
        job, text = self.job, "".join(delta["content"] for piece in pieces for delta in piece.deltas)
        logprobs: Document = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        if (echoed := self._echoed) is not None:
            self._echoed, spelt = None, self._service.tokenizer.decode(job.prompt)
            shown = echoed if isinstance(echoed, str) else spelt
            text = shown + text
            if job.settings.rates_prompt:
                self._offset = len(shown) - len(spelt)  # a BOS or a space that the tokenizer added is not shown
                for token, rating in zip(job.prompt, [None, *job.prompt_ratings], strict=True):
                    self._add(logprobs, token, rating)
        for piece in pieces:
            if piece.rating:
                self._add(logprobs, piece.rating.token, piece.rating)
        return {
            "text": text,
            "logprobs": None if job.settings.top_logprobs is None else logprobs,
            "finish_reason": ("stop" if job.writer.finished else "length") if is_last else None,
        }

    def _add(self, logprobs: Document, token: int, rating: TokenRating | None) -> None:
        """The map holds the token itself too, as OpenAI's does. Of two tokens with one spelling it has the likelier."""
        top: dict[str, float] = {}
        for other, logprob in [*rating.top, (token, rating.logprob)] if rating else []:
            top.setdefault(self._service.spelling(other), finite(logprob))
        logprobs["tokens"].append(self._service.spelling(token))
        logprobs["token_logprobs"].append(rating and finite(rating.logprob))
        logprobs["top_logprobs"].append(rating and top)
        logprobs["text_offset"].append(max(0, self._offset))
        self._offset += len(self._decoder.push(token))
