"""The fields that the two completion routes share."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import Field

from engine.generation.job import Job, JobSettings, Writer
from engine.generation.penalties import Penalties
from engine.sampling import Sampling
from engine.serving.server.errors import ApiError
from engine.serving.server.fields import Body, number, whole, wrong
from engine.serving.server.service import Service
from surgery.support.validation import Spec, Wanted

MOST_TOKENS = 1 << 31
MOST_TOP_LOGPROBS = 20
_MOST_STOPS, _LONGEST_STOP = 256, 1024  # they are searched for on the thread that serves everyone
_SEEDS = 1 << 64
_USUAL_REPEAT_WINDOW = 64  # llama.cpp's
_INERT = (
    *("user", "metadata", "safety_identifier", "service_tier", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "id_slot", "n_keep"),
    # The settings of samplers that `_NEUTRAL` keeps off.
    *("mirostat_tau", "mirostat_eta", "dynatemp_exponent", "xtc_threshold"),
    *("dry_base", "dry_allowed_length", "dry_penalty_last_n", "dry_sequence_breakers"),
)
# What other servers have and this one lacks, at the value that switches it off. Some clients send them all.
_NEUTRAL = {
    "store": False,
    "suffix": "",
    "grammar": "",
    "modalities": ["text"],
    "min_tokens": 0,
    "min_keep": 0,
    "n_probs": 0,
    "mirostat": 0,
    "dynatemp_range": 0,
    "xtc_probability": 0,
    "dry_multiplier": 0,
    "top_n_sigma": -1,
    "tfs_z": 1,
    "use_beam_search": False,
}


_TokenLimit = Annotated[int | None, whole(-1, MOST_TOKENS)]  # -1 is llama.cpp's word for no limit


class _StreamOptions(Body):
    include_usage: bool = False

    def ignores(self, key: str, value: Any) -> bool:
        return key == "include_obfuscation"


class GenerationBody(Body):
    model: str = ""
    n: Annotated[int, whole(1, MOST_TOKENS)] = 1
    stream: bool = False
    stream_options: dict[str, Any] = Field(default_factory=dict)
    stop: Annotated[str | Annotated[list[str], Spec(fail_fast=True)], Wanted("a string or a list of strings")] = ""
    ignore_eos: bool = False
    cache_prompt: bool = True
    max_tokens: _TokenLimit = None
    max_completion_tokens: _TokenLimit = None
    n_predict: _TokenLimit = None
    seed: Annotated[int, whole(-_SEEDS // 2, _SEEDS - 1)] = -1
    temperature: Annotated[float, number(0, 2)] = 1.0
    top_k: Annotated[int, whole(-1, MOST_TOKENS)] = 0
    top_p: Annotated[float, number(0, 1)] = 1.0
    min_p: Annotated[float, number(0, 1)] = 0.0
    typical_p: Annotated[float, number(0, 1)] = 1.0
    logit_bias: dict[str, Annotated[float, number(-100, 100)] | None] = Field(default_factory=dict, fail_fast=True)
    presence_penalty: Annotated[float, number(-2, 2)] = 0.0
    frequency_penalty: Annotated[float, number(-2, 2)] = 0.0
    repetition_penalty: Annotated[float, number(0.01, 100)] = 1.0
    repeat_penalty: Annotated[float, number(0.01, 100)] = 1.0
    repeat_last_n: _TokenLimit = None

    def ignores(self, key: str, value: Any) -> bool:
        return key in _INERT or value == (self.n if key == "best_of" else _NEUTRAL.get(key))


@dataclass(frozen=True)
class Asked:
    choices: int  # for each prompt
    stream: bool
    stream_usage: bool
    stop: list[str]
    ignore_eos: bool
    caches_prompt: bool
    sampling: Sampling
    penalties: Penalties

    @classmethod
    def of(cls, body: GenerationBody, service: Service) -> "Asked":
        service.note_name(body.model)
        if body.n > service.most_choices:
            raise wrong("n", f"a whole number from 1 to {service.most_choices:,}", body.n)
        usage = _StreamOptions.read(body.stream_options, "stream_options").include_usage
        sampling, penalties = _sampling(body), _penalties(body, service)
        return cls(body.n, body.stream, usage, _stop(body), body.ignore_eos, body.cache_prompt, sampling, penalties)

    def jobs(self, service: Service, writers: Sequence[Writer], max_tokens: int, **others: Any) -> list[Job]:
        """A prompt's choices are consecutive, and take consecutive seeds."""
        jobs = []
        for index, writer in enumerate(writers):
            sampling = replace(self.sampling, seed=(self.sampling.seed + index % self.choices) % _SEEDS)
            settings = JobSettings(max_tokens, sampling, self.penalties, caches_prompt=self.caches_prompt, **others)
            jobs.append(Job(writer, settings, service.tokenizer.suppressed_ids))
        return jobs


def most_tokens(body: GenerationBody, least: int) -> int | None:
    """Under any of its names."""
    given = set()
    for name in ("max_tokens", "max_completion_tokens", "n_predict"):
        if (value := getattr(body, name)) is None:
            continue
        if 0 <= value < least:
            raise wrong(name, f"at least {least}, or -1 for no limit", value)
        given.add(MOST_TOKENS if value == -1 else value)
    if len(given - {MOST_TOKENS}) > 1:
        raise ApiError("max_tokens, max_completion_tokens and n_predict differ. Give one of them.", "max_tokens")
    return min(given, default=None)


def _sampling(body: GenerationBody) -> Sampling:
    return Sampling(
        temperature=body.temperature,
        top_k=max(0, body.top_k) if body.top_p else 1,  # a share of 0 leaves the best token
        top_p=body.top_p or 1.0,
        seed=secrets.randbelow(_SEEDS) if body.seed == -1 else body.seed % _SEEDS,
        min_p=body.min_p,
        typical_p=body.typical_p or math.ulp(0),  # a share of 0 leaves one token
    )


def _penalties(body: GenerationBody, service: Service) -> Penalties:
    bias = {}
    for key, value in body.logit_bias.items():
        if not (key.isascii() and key.isdigit() and len(key) < 10 and int(key) < service.vocabulary):
            raise wrong("logit_bias", f"keyed by token ids from 0 to {service.vocabulary - 1}", key)
        bias[int(key)] = value or 0.0
    if body.ignore_eos:
        bias |= dict.fromkeys(service.tokenizer.stop_ids, -math.inf)
    repetition, window = _repetition(body)
    return Penalties(
        presence=body.presence_penalty,
        frequency=body.frequency_penalty,
        repetition=repetition,
        repetition_window=window,
        bias=bias,
    )


def _repetition(body: GenerationBody) -> tuple[float, int | None]:
    """The penalty and its window. llama.cpp's differs from that of `transformers` only in having one."""
    overall, recent, window = body.repetition_penalty, body.repeat_penalty, body.repeat_last_n
    if 1 not in (overall, recent) and overall != recent:
        raise ApiError("repetition_penalty and repeat_penalty differ. Give one of them.", "repeat_penalty")
    if window is None and recent != 1:
        window = _USUAL_REPEAT_WINDOW
    return overall if recent == 1 else recent, None if window == -1 else window


def _stop(body: GenerationBody) -> list[str]:
    strings = [body.stop] if isinstance(body.stop, str) else body.stop
    if len(strings) > _MOST_STOPS or any(len(string) > _LONGEST_STOP for string in strings):
        raise ApiError(f"stop takes up to {_MOST_STOPS} strings of up to {_LONGEST_STOP:,} characters.", "stop")
    return [string for string in strings if string]
