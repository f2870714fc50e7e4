"""A multiple-choice test on the user's own questions, put to parent and child alike.

A model's answer is the choice with the highest log-probability for each of its characters, as the text that follows
the question.
"""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import numpy as np

from ablation.corpus.documents import MAX_BYTES
from ablation.corpus.files import json_records
from ablation.probes.paired import RatedPrompt, paired_accuracy, rate
from engine.network import UNCUT, Network, Variant
from engine.tokenizer import Tokenizer
from surgery.provenance.results import Hashed, TaskResult
from surgery.support.errors import SurgeryError

_EXAMPLE = '{"question": "2 + 2 =", "choices": ["3", "4"], "answer": 1}'
_ADVICE = f"Write each question on a line such as {_EXAMPLE}."
_OTHER_TABLES = (".csv", ".tsv", ".parquet", ".xlsx", ".xls")
_BACKGROUND_FIELDS = ("context", "passage", "paragraph", "article", "story")


@dataclass(frozen=True)
class _Question:
    text: str
    choices: list[str]
    answer: int


class Task:
    """Making one reads the file, and checks that the models can take every question."""

    def __init__(self, path: Path, tokenizer: Tokenizer, networks: Sequence[Network]) -> None:
        if not path.is_file():
            raise SurgeryError(f"the task {path} is not a file. Give JSON Lines such as {_EXAMPLE}.")
        if path.stat().st_size > MAX_BYTES:
            raise SurgeryError(f"the task {path} is over the limit of {MAX_BYTES >> 20} MiB. Give fewer questions.")
        self._name = path.name
        self._questions: list[_Question] = []
        self._prompts: list[RatedPrompt] = []
        for place, record in _records(path):
            question = _question(place, record)
            prompts = _prompts(place, question, tokenizer)
            for network in networks:
                network.check_length(max(len(prompt.ids) for prompt in prompts), place)
            self._questions.append(question)
            self._prompts += prompts
        if not self._questions:
            raise SurgeryError(f"the task {path} has no questions. Give JSON Lines such as {_EXAMPLE}.")

    @property
    def record(self) -> Hashed:
        questions = json.dumps(list(map(astuple, self._questions)))
        return {"name": self._name, "sha256": hashlib.sha256(questions.encode()).hexdigest()}

    def run(self, parent: Network, child: Network, variant: Variant = UNCUT) -> TaskResult:
        right = self.right(parent, child, variant)
        return {**self.record, "questions": len(right), **paired_accuracy(right)}

    def right(self, parent: Network | None, child: Network, variant: Variant = UNCUT) -> np.ndarray:
        """bool [questions, 2], the parent first."""
        longest = max(len(prompt.ids) for prompt in self._prompts)
        ratings = iter(rate(parent, child, self._prompts, longest, "Answering questions", variant))
        right = []
        for question in self._questions:
            scores = np.array([next(ratings).logprobs / len(choice) for choice in question.choices])
            right.append(scores[question.answer] > np.delete(scores, question.answer, 0).max(0))
        return np.array(right)


def _records(path: Path) -> list[tuple[str, Any]]:
    try:
        return list(json_records(path, _ADVICE))
    except SurgeryError:
        if path.suffix.lower() not in _OTHER_TABLES:
            raise
    raise SurgeryError(f"the task {path} is not JSON Lines. Write each question on a line such as {_EXAMPLE}.")


def _question(place: str, record: Any) -> _Question:
    fields = record if isinstance(record, dict) else {}
    text, choices, answer = fields.get("question", fields.get("prompt")), fields.get("choices"), fields.get("answer")
    if not isinstance(text, str) or not text.strip() or not isinstance(choices, list) or answer is None:
        raise SurgeryError(f"{place} needs a question, its choices and the answer, such as {_EXAMPLE}.")
    for name in _BACKGROUND_FIELDS:
        if isinstance(background := fields.get(name), str) and background.strip() not in text:
            raise SurgeryError(f"{place} has a {name!r}, which no model would see. Put it at the question's start.")
    if len(choices) < 2 or not all(isinstance(choice, str) and choice.strip() for choice in choices):
        raise SurgeryError(f"{place} needs two or more choices, each of them text in quotes.")
    choices = [choice.strip() for choice in choices]
    if len(named := _named_choices(answer, choices)) != 1:
        problem = "could mean two of its choices" if named else "is none of its choices"
        raise SurgeryError(
            f"{place} has the answer {json.dumps(answer)[:40]}, which {problem}. Give its index, from 0 to "
            f"{len(choices) - 1}, without quotes."
        )
    index = named.pop()
    if choices.count(choices[index]) > 1:
        raise SurgeryError(f"{place} has its right answer twice among its choices. Remove one.")
    return _Question(text.rstrip(" "), choices, index)


def _named_choices(answer: Any, choices: list[str]) -> set[int]:
    """What an answer can mean: an index from 0, a choice's text, or its letter."""
    if isinstance(answer, str):
        letters = dict(zip(ascii_uppercase, range(len(choices)), strict=False))
        by_text = {index for index, choice in enumerate(choices) if choice == answer.strip()}
        return by_text | {index for letter, index in letters.items() if letter == answer.strip().upper()}
    return {int(answer)} if type(answer) in (int, float) and answer in range(len(choices)) else set()


def _prompts(place: str, question: _Question, tokenizer: Tokenizer) -> list[RatedPrompt]:
    """Each choice is tokenised with the question, and rated from the first token in which any choice differs."""
    stem = tokenizer.encode(question.text, add_eos=False)
    separator = "" if question.text[-1].isspace() else " "
    texts = [tokenizer.encode(question.text + separator + choice, add_eos=False) for choice in question.choices]
    shortest = min(len(stem), *(len(ids) - 1 for ids in texts))
    shared = next((i for i in range(shortest) if any(ids[i] != stem[i] for ids in texts)), shortest)
    if shared < 1:
        raise SurgeryError(f"{place} has too short a question: no token comes before its choices. Make it longer.")
    return [RatedPrompt(ids, [range(shared, len(ids))]) for ids in texts]
