"""One reply, from its first token to its end."""

from collections.abc import Generator, Sequence
from typing import Any

import numpy as np

from engine.generation.job import Delta
from engine.serving.lexicon import Lexicon
from engine.serving.replies.settling import Settler, reach
from engine.serving.replies.transcript import Incomplete, Transcript
from engine.serving.schemas import closing
from engine.serving.syntax import reading
from engine.serving.syntax.frame import END, Frame, ReplyPlan
from engine.serving.syntax.reading import Part, Place, Written
from surgery.support.errors import SurgeryError

_Asking = Generator[list[int], np.ndarray | None, None]


class Reply:
    """Made by `Chat.begin`. Whoever runs the model does this:

    ```
    while not reply.finished and there is budget:
        send(reply.take(sample(reply.mask(logits))))
    while ids := reply.close():
        reply.settle(the logits after ids, or None if there is no room for them)
    send(reply.last_deltas())
    ```
    """

    def __init__(
        self,
        lexicon: Lexicon,
        plan: ReplyPlan,
        prompt: list[int],
        boundaries: list[int],
        notes: tuple[str, ...],
        *,
        stop: Sequence[str],
        withholds: bool,
        max_tokens: int | None,
    ) -> None:
        self.prompt, self.boundaries, self.notes = prompt, boundaries, notes
        self.finished = False
        self._lexicon, self._plan, self._withholds = lexicon, plan, withholds
        self._frame = Frame(lexicon, plan)
        self._transcript = Transcript(stop, withholds=withholds, may_call=bool(plan.tools))
        self._reasoning_left = max_tokens // 2 if max_tokens is not None and plan.is_constrained else None
        self._unfed: list[int] = []
        self._asking: _Asking | None = None
        self._wanted: list[int] = []
        self._go_to([self._frame.start])

    @property
    def finish_reason(self) -> str:
        """A document that a stop string cut ends as if the budget had, so clients get the same warning."""
        if not self.finished or self._transcript.stopped_at is not None:
            return "length"
        return "tool_calls" if self._transcript.calls else "stop"

    @property
    def incomplete(self) -> Incomplete | None:
        """What was cut, filled in or withheld, once the reply is closed."""
        return self._transcript.incomplete if any(self._transcript.incomplete.values()) else None

    @property
    def loosened(self) -> list[dict[str, Any]]:
        """The schemas that the masks do not hold the model to in full. The content's has no name."""
        matchers = [*self._plan.tools.items(), (None, self._plan.document)]
        return [
            {"name": name, "keywords": matcher.loosened} for name, matcher in matchers if matcher and matcher.loosened
        ]

    def go_on_from(self, symbols: str, field: str) -> None:
        """Call it first, with the beginning of the reply that the prompt ends in."""
        ahead = reading.expand(reading.advance(self._places, symbols))
        if not (place := next((place for place in ahead if place.part.field == field and not place.due), None)):
            raise SurgeryError(
                "the message to continue does not begin the reply that tool_choice or response_format asks for, or "
                "holds a call. Change it, or leave out continue_final_message."
            )
        self._go_to([place])
        self._transcript.skip(reading.agreed([place]))

    def mask(self, logits: np.ndarray) -> np.ndarray:
        """float32 [vocabulary], with -inf for each token that cannot come next. `logits` is left as it is."""
        frame, size = self._frame, len(self._lexicon)
        stopping = [place for place in self._ahead if place.node.may_stop and not place.due]
        if any(place.node.is_prose for place in stopping) and not frame.barred_ids and len(logits) == size:
            return logits
        allowed = np.zeros(len(logits), bool)
        allowed[:size] = reading.allowed(self._lexicon, self._ahead)
        allowed[list(frame.stop_ids)] |= bool(stopping)
        if not allowed.any():
            raise SurgeryError("the model has no token for what must come next. Use plainer names and values.")
        return np.where(allowed, logits, np.float32(-np.inf))

    def take(self, token: int) -> list[Delta]:
        """Any token that the mask allowed, stop tokens too. Returns the deltas that it makes certain."""
        self._unfed = [token]
        if places := reading.advance(self._places, self._lexicon.symbols(token)):
            if self._reasoning_left:
                self._reasoning_left -= 1
            self._go_to(places)
            self._transcript.update(reading.agreed(self._places))
            is_over = all(place.node is END for place in self._ahead) and any(not place.due for place in self._ahead)
            self.finished = is_over or self._transcript.has_stopped
        elif token in self._frame.stop_ids:
            self.finished = True
        else:
            raise SurgeryError(f"token {token} cannot come next in this reply. Sample from the masked logits.")
        return self._transcript.take_deltas()

    def close(self) -> list[int]:
        """Tokens whose logits `settle` must be given, beginning with the last one taken. Empty once it is closed."""
        if self._asking is None:
            self._asking = self._close()
            self._wanted = next(self._asking, [])
        return self._wanted

    def settle(self, logits: np.ndarray | None) -> None:
        assert self._asking is not None and self._wanted, "no logits were asked for"
        try:
            self._wanted = self._asking.send(logits)
        except StopIteration:
            self._wanted = []

    def last_deltas(self) -> list[Delta]:
        return self._transcript.take_deltas()

    def message(self) -> dict[str, Any]:
        return self._transcript.message()

    def _go_to(self, places: list[Place]) -> None:
        self._places, self._ahead = places, list(reading.expand(places))
        if self._reasoning_left == 0:  # the rest of the budget is for what was asked for
            thinking = [place for place in self._ahead if place.node is self._frame.reasoning]
            if thinking and (others := [place for place in self._ahead if place.node is not self._frame.reasoning]):
                self._ahead = others
                if any(place.part.field == "reasoning_content" for place in others):
                    self._transcript.incomplete["reasoning_cut"] = True
                    self._places = others

    def _close(self) -> _Asking:
        transcript, written = self._transcript, reading.agreed(self._places)
        part, text, is_whole = written[-1]
        if transcript.stopped_at is not None:
            yield from self._close_document(part, text[: transcript.stopped_at], transcript.stopped_at, asks=False)
        if transcript.has_stopped:
            return
        # Markup that was only begun may as well be text.
        ends = (p for p in self._ahead if not p.due and (p.node.may_stop if self.finished else p.node.is_prose))
        if end := next(ends, None):
            written = [Written(other, text, other is not end.part) for other, text in end.parts]
        transcript.update(written, is_last=True)
        if self.finished:
            return
        has_document = any(part.matcher for part, _, _ in written)
        if part.matcher and not is_whole:
            yield from self._close_document(part, self._places[0].text_of(part) or "", len(text))
        elif not has_document and (owed := self._frame.owed) and (found := reach(self._places, owed)):
            yield from self._close_document(owed, found[1].text_of(owed) or "", 0)
        elif (self._plan.must_call and not has_document) or self._is_calling():
            transcript.withhold("", "unnamed")

    def _is_calling(self) -> bool:
        """Whether every way on from here leads to a new call."""
        waiting = list(self._places)
        whole = {part for part, _, is_whole in reading.agreed(waiting) if is_whole}
        while waiting:
            for place in reading.expand([waiting.pop()]):
                if place.part.name and place.part not in whole:
                    continue
                if not place.due:
                    return False
                waiting.append(place._replace(due=""))
        return True

    def _close_document(self, part: Part, text: str, sure: int, *, asks: bool = True) -> _Asking:
        assert part.matcher
        settler = Settler(self._lexicon, self._places, part, self._unfed)
        asks = asks and not self._withholds
        closer = closing.close(part.matcher, text or ("{" if part.name else ""), sure)
        try:
            choice = next(closer)
            while True:
                choice = closer.send((yield from settler.choose(choice)) if asks else None)
        except StopIteration as ended:
            self._transcript.end_document(part, text, ended.value)
