"""From what a reading agrees on to OpenAI's deltas, and to the message that they add up to."""

import codecs
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, TypedDict

from engine.generation.job import Delta
from engine.serving.lexicon import as_symbols, as_text
from engine.serving.replies.stops import Stops
from engine.serving.schemas.closing import Closed, How
from engine.serving.schemas.outline import Outline
from engine.serving.schemas.validation import is_valid
from engine.serving.syntax.reading import Part, Written

Reason = Literal["unnamed", "incomplete", "unclosed", "invalid"]


class Change(TypedDict):
    call: int | None  # an index into the message's calls, or None for its content
    pointer: str
    how: How


class Withheld(TypedDict):
    name: str | None  # None for the content, and for a call whose name was not settled
    reason: Reason


class Incomplete(TypedDict):
    values: list[Change]
    withheld: list[Withheld]
    reasoning_cut: NotRequired[bool]


@dataclass
class _Progress:
    """How much of one part has gone out."""

    sent: int = 0
    has_begun: bool = False
    spaces: str = ""  # held, since they are dropped if another part follows
    outline: Outline = field(default_factory=Outline)
    decoder: codecs.IncrementalDecoder = field(default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace"))


class Transcript:
    def __init__(self, stop: Sequence[str], *, withholds: bool, may_call: bool) -> None:
        self.calls: list[dict[str, Any]] = []
        self.incomplete = Incomplete(values=[], withheld=[])
        self.stopped_at: int | None = None  # where a stop string begins in the content's document
        self._stop, self._stops = stop, Stops(stop)
        self._withholds, self._may_call = withholds, may_call
        self._texts: dict[str, list[str]] = {"content": [], "reasoning_content": []}
        self._deltas: list[Delta] = []
        self._whole = 0  # parts that are done with
        self._given = 0  # how much of the first of the others the client wrote
        self._has_reasoned = False
        self._progress = _Progress()

    @property
    def has_stopped(self) -> bool:
        return self._stops.matched or self.stopped_at is not None

    def update(self, written: Sequence[Written], *, is_last: bool = False) -> None:
        """`is_last` ends any text. A document that is not whole waits for `end_document`."""
        for part, text, is_whole in written[self._whole :]:
            if part.matcher:
                self._document(part, text, is_whole)
            elif part.field:
                self._prose(part, text, ends=is_whole or is_last, is_followed=is_whole)
            if self.has_stopped or not (is_whole or (is_last and not part.matcher)):
                return
            self._whole, self._given, self._progress = self._whole + 1, 0, _Progress()

    def skip(self, written: Sequence[Written]) -> None:
        """Go on from what the client wrote itself, none of which is sent back."""
        self._whole, self._given = len(written) - 1, len(written[-1].text)
        self._progress = _Progress(sent=self._given, has_begun=bool(self._given))

    def end_document(self, part: Part, written: str, closed: Closed | None) -> None:
        """`closed` is what was `written`, with a valid ending."""
        assert part.matcher
        is_kept = closed is not None and closed.text.startswith(written[: self._progress.sent])
        if not part.name and closed != Closed(written, {}) and (self._withholds or (closed and not is_kept)):
            self._send(part, written)
            self.incomplete["values"].append(Change(call=None, pointer="", how="cut"))
            return
        if closed is None:
            self.withhold(part.name, "unclosed")
        elif closed.changes and self._withholds and part.name:
            self.withhold(part.name, "incomplete")
        elif not is_valid(part.matcher.schema, as_text(closed.text)):
            self.withhold(part.name, "invalid")
        else:
            self._send(part, closed.text)
            call = len(self.calls) - 1 if part.name else None
            self.incomplete["values"] += [Change(call=call, pointer=at, how=how) for at, how in closed.changes.items()]
            return
        if part.name and self._progress.has_begun:
            self.calls.pop()

    def withhold(self, name: str, reason: Reason) -> None:
        self.incomplete["withheld"].append(Withheld(name=name or None, reason=reason))

    def take_deltas(self) -> list[Delta]:
        deltas, self._deltas = self._deltas, []
        return deltas

    def message(self) -> dict[str, Any]:
        content, reasoning = ("".join(self._texts[name]) for name in ("content", "reasoning_content"))
        message: dict[str, Any] = {"role": "assistant", "content": content or (None if self.calls else "")}
        if reasoning:
            message["reasoning_content"] = reasoning
        return message | ({"tool_calls": self.calls} if self.calls else {})

    def _prose(self, part: Part, symbols: str, *, ends: bool, is_followed: bool) -> None:
        progress, is_content = self._progress, part.field == "content"
        self._has_reasoned |= not is_content
        text = progress.decoder.decode(symbols[progress.sent :].encode("latin-1"), ends)
        progress.sent = len(symbols)
        if self._has_reasoned and not progress.has_begun:
            text = text.lstrip("\n" if is_content else None)
        progress.has_begun |= bool(text)
        if is_content:
            text = self._stops.push(text) + (self._stops.flush() if ends else "")
        text, progress.spaces = progress.spaces + text, ""
        is_final = (ends and not is_followed) or self._stops.matched
        if not is_content or (self._may_call and not is_final):
            text, progress.spaces = text.rstrip(), text[len(text.rstrip()) :]
        self._add(part.field, text)

    def _document(self, part: Part, text: str, is_whole: bool) -> None:
        assert part.matcher
        stops = () if part.name else self._stop
        if found := [at for string in stops if (at := text.find(as_symbols(string), self._given)) >= 0]:
            self.stopped_at = min(found)
        elif is_whole:
            self.end_document(part, text, Closed(text, {}))
        elif part.matcher.always_closes and not (self._withholds if part.name else stops):
            outline = self._progress.outline
            outline.feed(text[len(outline.text) :])
            self._send(part, text[: outline.firm])

    def _send(self, part: Part, symbols: str) -> None:
        progress = self._progress
        text = progress.decoder.decode(symbols[progress.sent :].encode("latin-1"))
        progress.sent = max(progress.sent, len(symbols))
        if not part.name:
            self._add("content", text)
            return
        if not progress.has_begun:
            call = {"id": f"call_{secrets.token_hex(12)}", "type": "function"}
            function = {"name": part.name, "arguments": ""}
            self._deltas.append({"tool_calls": [{"index": len(self.calls), **call, "function": dict(function)}]})
            self.calls.append(call | {"function": function})
            progress.has_begun = True
        if text:
            self.calls[-1]["function"]["arguments"] += text
            self._deltas.append({"tool_calls": [{"index": len(self.calls) - 1, "function": {"arguments": text}}]})

    def _add(self, name: str, text: str) -> None:
        if text:
            self._texts[name].append(text)
            self._deltas.append({name: text})
