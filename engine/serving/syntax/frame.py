"""The graph of a whole reply: reasoning, then content or a JSON document, then calls."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from engine.serving.lexicon import FIRST_SPECIAL, Lexicon, as_symbols
from engine.serving.schemas.matcher import SchemaMatcher
from engine.serving.syntax import values
from engine.serving.syntax.reading import MARKUP, Edge, Node, Part, Place
from engine.serving.syntax.syntaxes import Reasoning, Syntax

_GAPS = ("", "\n", "\n\n")


@dataclass(frozen=True)
class ReplyPlan:
    """What one reply may hold."""

    syntax: Syntax
    tools: Mapping[str, SchemaMatcher]  # those that it may call
    must_call: bool
    is_parallel: bool
    bars_calls: bool
    first_number: int  # of its calls, among the conversation's
    document: SchemaMatcher | None
    reasoning: Reasoning | None
    is_reasoning: bool  # whether the prompt has opened it

    @property
    def is_constrained(self) -> bool:
        return self.must_call or self.document is not None


class _LazyNode(Node):
    """Its moves are made when it is reached, since there is no limit to the number of calls."""

    def __init__(self, moves: Callable[[], Iterable[Edge]]) -> None:
        self._make = moves

    @cached_property
    def _moves(self) -> list[Edge]:
        return list(self._make())

    def moves(self, text: str) -> list[Edge]:
        return self._moves


class _End(Node):
    is_open = may_stop = True


class _Prose(Node):
    """Any text. A special token that has no meaning here is shown by its spelling."""

    is_open = is_prose = True

    def __init__(self, lexicon: Lexicon, exits: list[Edge], barred: frozenset[int], may_stop: bool) -> None:
        self._lexicon, self._exits, self._barred, self.may_stop = lexicon, exits, barred, may_stop

    def moves(self, text: str) -> list[Edge]:
        return self._exits

    def eat(self, symbol: str, text: str) -> tuple[Node, str] | None:
        if symbol >= FIRST_SPECIAL and self._lexicon.token(symbol) in self._barred:
            return None
        return self, self._lexicon.spelling(symbol)

    def tokens(self, text: str) -> tuple[np.ndarray, None]:
        mask = np.ones(len(self._lexicon), bool)
        mask[list(self._barred)] = False
        return mask, None


END = _End()


class Frame:
    def __init__(self, lexicon: Lexicon, plan: ReplyPlan) -> None:
        self._lexicon, self._plan = lexicon, plan
        ends = {lexicon.special[spelling] for spelling in plan.syntax.ends if spelling in lexicon.special}
        self.stop_ids = lexicon.tokenizer.stop_ids | ends
        triggers = [lexicon.special.get(trigger) for trigger in plan.syntax.triggers if plan.bars_calls]
        self.barred_ids = frozenset(token for token in triggers if token is not None)
        self._first_calls = self._parts()
        self._document = Part("content", plan.document)
        # Without the newline, a model that writes one before it stops could only go on to another call.
        self._end = self._either(("", "\n"), END)
        self.reasoning: Node | None = None
        self.start = Place(self._start())

    @property
    def owed(self) -> Part | None:
        """The part that the request itself settles, so that a reply has it however early it is cut."""
        if self._plan.must_call:
            return next(iter(self._first_calls.values())) if len(self._first_calls) == 1 else None
        return self._document if self._plan.document else None

    def _start(self) -> Node:
        plan = self._plan
        if plan.reasoning is None:
            return self._body(("",) if plan.is_constrained else _GAPS)
        closing = self._move(plan.reasoning.closing, self._body(_GAPS), commits=True)
        self.reasoning = self._prose([closing], may_stop=not plan.is_constrained)
        thought = Edge("", self.reasoning, begins=Part("reasoning_content"))
        if plan.is_reasoning:
            return _LazyNode(lambda: [thought])
        gaps = ("",) if plan.reasoning.aside else _GAPS[:2]
        opening = plan.reasoning.opening
        openings = [thought._replace(symbols=self._lexicon.literal(gap + opening), commits=True) for gap in gaps]
        return _LazyNode(lambda: [Edge("", self._body(gaps)), *openings])

    def _body(self, gaps: tuple[str, ...]) -> Node:
        plan, moves = self._plan, []
        answers, aside = (plan.reasoning.answers, plan.reasoning.aside) if plan.reasoning else (("",), "")
        gaps = ("",) if aside else gaps
        calls = self._calls() if plan.tools else []
        if plan.document and not plan.must_call:
            value = values.document(plan.document, _LazyNode(lambda: [Edge("", END, begins=MARKUP)]))
            document = _LazyNode(lambda: [Edge("", value, begins=self._document)])
            moves += [self._move(gap + answer, document) for gap in gaps for answer in answers]
        elif not plan.must_call:
            content = self._prose(calls if plan.syntax.follows_text else [], may_stop=True)
            moves += [self._move(answer, content, begins=Part("content")) for answer in answers[:1]]
            if aside and plan.reasoning and calls:
                closing = self._move(plan.reasoning.closing, _LazyNode(lambda: calls), commits=True)
                moves.append(self._move(aside, self._prose([closing], may_stop=True), begins=Part("content")))
            elif plan.syntax.follows_text:
                calls = []
        moves += [call._replace(symbols=gap + call.symbols) for gap in gaps for call in calls]
        return _LazyNode(lambda: moves)

    def _calls(self) -> list[Edge]:
        syntax = self._plan.syntax
        opened = self._either(syntax.openings, self._call(self._plan.first_number, self._first_calls))
        # A document may begin as a call does, and stays a rival until they differ.
        return [self._move(trigger, opened, commits=self._plan.document is None) for trigger in syntax.triggers]

    def _call(self, number: int, parts: dict[str, Part]) -> Node:
        plan, syntax = self._plan, self._plan.syntax

        def following() -> Iterable[Edge]:
            yield Edge("", self._either(syntax.closings, self._end))
            if plan.is_parallel and syntax.betweens:
                yield Edge("", self._either(syntax.betweens, self._call(number + 1, self._parts())))

        def numbered(text: str) -> str:
            return syntax.numbered(self._lexicon.literal(text), number)

        rest = _LazyNode(following)
        tail = _LazyNode(lambda: [Edge(numbered(text), rest) for text in syntax.tails])
        after = _LazyNode(lambda: [Edge("", tail, begins=MARKUP)])

        def named(ending: str) -> Node:
            return _LazyNode(
                lambda: (
                    Edge(
                        as_symbols(name) + ending, values.arguments(matcher, syntax.notation, after), begins=parts[name]
                    )
                    for name, matcher in plan.tools.items()
                )
            )

        halves = [head.split("$name") for head in syntax.heads]
        return _LazyNode(lambda: (self._move(before, named(numbered(ending))) for before, ending in halves))

    def _parts(self) -> dict[str, Part]:
        return {name: Part("tool_calls", matcher, name) for name, matcher in self._plan.tools.items()}

    def _prose(self, exits: list[Edge], *, may_stop: bool) -> Node:
        return _Prose(self._lexicon, exits, self.stop_ids | self.barred_ids, may_stop)

    def _either(self, spellings: Iterable[str], node: Node) -> Node:
        return _LazyNode(lambda: [self._move(spelling, node) for spelling in spellings])

    def _move(self, text: str, node: Node, *, commits: bool = False, begins: Part | None = None) -> Edge:
        return Edge(self._lexicon.literal(text), node, commits=commits, begins=begins)
