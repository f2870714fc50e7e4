"""The fields that the two completion routes share."""

import math
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from engine.generation.job import Job, Settings, Writer
from engine.generation.penalties import Penalties
from engine.generation.sampling import Sampling
from engine.server.errors import ApiError
from engine.server.fields import Fields
from engine.server.service import Service

MOST_TOKENS = 1 << 31
MOST_TOP_LOGPROBS = 20
_MOST_STOPS, _LONGEST_STOP = 256, 1024  # they are searched for on the thread that serves everyone
_SEEDS = 1 << 64
_INERT = (
    *("user", "metadata", "safety_identifier", "service_tier"),
    *("cache_prompt", "prompt_cache_key", "prompt_cache_retention"),
)
# What other servers have and this one lacks, at the value that switches it off. Some clients send them all.
_NEUTRAL = {
    "store": False,
    "suffix": "",
    "modalities": ["text"],
    "min_tokens": 0,
    "repeat_penalty": 1,
    "typical_p": 1,
    "mirostat": 0,
    "use_beam_search": False,
}


@dataclass(frozen=True)
class Asked:
    choices: int  # for each prompt
    stream: bool
    stream_usage: bool
    stop: list[str]
    ignore_eos: bool
    sampling: Sampling
    penalties: Penalties

    @classmethod
    def take(cls, fields: Fields, service: Service) -> "Asked":
        """Call it last: it refuses what is left."""
        service.note_name(fields.text("model", service.name))
        choices = fields.whole("n", 1, service.most_choices) or 1
        stream, options = fields.flag("stream"), Fields(fields.mapping("stream_options"), "stream_options.")
        stream_usage = options.flag("include_usage")
        options.finish(inert=("include_obfuscation",))
        ignore_eos = fields.flag("ignore_eos")
        barred = service.tokenizer.stop_ids if ignore_eos else ()
        sampling, penalties = _sampling(fields), _penalties(fields, service.vocabulary, barred)
        asked = cls(choices, stream, stream_usage, _stop(fields), ignore_eos, sampling, penalties)
        fields.finish(_INERT, _NEUTRAL | {"best_of": choices})
        return asked

    def jobs(self, service: Service, writers: Sequence[Writer], max_tokens: int, **others: Any) -> list[Job]:
        """A prompt's choices are consecutive, and take consecutive seeds."""
        jobs = []
        for index, writer in enumerate(writers):
            sampling = replace(self.sampling, seed=(self.sampling.seed + index % self.choices) % _SEEDS)
            settings = Settings(max_tokens, sampling, self.penalties, **others)
            jobs.append(Job(writer, settings, service.tokenizer.suppressed_ids))
        return jobs


def _sampling(fields: Fields) -> Sampling:
    seed, top_k = fields.whole("seed", -_SEEDS // 2, _SEEDS - 1), fields.whole("top_k", -1, MOST_TOKENS)
    top_p = fields.number("top_p", 1, 0, 1)
    return Sampling(
        temperature=fields.number("temperature", 1, 0, 2),
        top_k=max(0, top_k or 0) if top_p else 1,  # a share of 0 leaves the best token
        top_p=top_p or 1.0,
        seed=secrets.randbelow(_SEEDS) if seed is None else seed % _SEEDS,
        min_p=fields.number("min_p", 0, 0, 1),
    )


def _penalties(fields: Fields, vocabulary: int, barred: Iterable[int]) -> Penalties:
    given = fields.mapping("logit_bias")
    biases, bias = Fields(given, "logit_bias."), {}
    for key in given:
        if not (key.isascii() and key.isdigit() and len(key) < 10 and int(key) < vocabulary):
            raise fields.wrong("logit_bias", f"keyed by token ids from 0 to {vocabulary - 1}", key)
        bias[int(key)] = biases.number(key, 0, -100, 100)
    return Penalties(
        presence=fields.number("presence_penalty", 0, -2, 2),
        frequency=fields.number("frequency_penalty", 0, -2, 2),
        repetition=fields.number("repetition_penalty", 1, 0.01, 100),
        bias=bias | dict.fromkeys(barred, -math.inf),
    )


def _stop(fields: Fields) -> list[str]:
    given = fields.take("stop", [])
    strings = [given] if isinstance(given, str) else given
    if not isinstance(strings, list) or not all(isinstance(string, str) and string for string in strings):
        raise fields.wrong("stop", "a string or a list of strings, none of them empty", given)
    if len(strings) > _MOST_STOPS or any(len(string) > _LONGEST_STOP for string in strings):
        raise ApiError(f"stop takes up to {_MOST_STOPS} strings of up to {_LONGEST_STOP:,} characters.", "stop")
    return strings
