"""The fields that the two completion routes share."""

import math
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from engine.generation.job import Job, JobSettings, Writer
from engine.generation.penalties import Penalties
from engine.sampling import Sampling
from engine.serving.server.errors import ApiError
from engine.serving.server.fields import Fields
from engine.serving.server.service import Service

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
        caches_prompt = fields.flag("cache_prompt", True)
        asked = cls(choices, stream, stream_usage, _stop(fields), ignore_eos, caches_prompt, sampling, penalties)
        fields.finish(_INERT, _NEUTRAL | {"best_of": choices})
        return asked

    def jobs(self, service: Service, writers: Sequence[Writer], max_tokens: int, **others: Any) -> list[Job]:
        """A prompt's choices are consecutive, and take consecutive seeds."""
        jobs = []
        for index, writer in enumerate(writers):
            sampling = replace(self.sampling, seed=(self.sampling.seed + index % self.choices) % _SEEDS)
            settings = JobSettings(max_tokens, sampling, self.penalties, caches_prompt=self.caches_prompt, **others)
            jobs.append(Job(writer, settings, service.tokenizer.suppressed_ids))
        return jobs


def most_tokens(fields: Fields, least: int) -> int | None:
    """Under any of its names. -1 is llama.cpp's word for no limit."""
    given = set()
    for name in ("max_tokens", "max_completion_tokens", "n_predict"):
        if (value := fields.whole(name, -1, MOST_TOKENS)) is None:
            continue
        if 0 <= value < least:
            raise fields.wrong(name, f"at least {least}, or -1 for no limit", value)
        given.add(MOST_TOKENS if value == -1 else value)
    if len(given - {MOST_TOKENS}) > 1:
        raise ApiError("max_tokens, max_completion_tokens and n_predict differ. Give one of them.", "max_tokens")
    return min(given, default=None)


def _sampling(fields: Fields) -> Sampling:
    seed, top_k = fields.whole("seed", -_SEEDS // 2, _SEEDS - 1), fields.whole("top_k", -1, MOST_TOKENS)
    top_p = fields.number("top_p", 1, 0, 1)
    return Sampling(
        temperature=fields.number("temperature", 1, 0, 2),
        top_k=max(0, top_k or 0) if top_p else 1,  # a share of 0 leaves the best token
        top_p=top_p or 1.0,
        seed=secrets.randbelow(_SEEDS) if seed is None or seed == -1 else seed % _SEEDS,
        min_p=fields.number("min_p", 0, 0, 1),
        typical_p=fields.number("typical_p", 1, 0, 1) or math.ulp(0),  # a share of 0 leaves one token
    )


def _penalties(fields: Fields, vocabulary: int, barred: Iterable[int]) -> Penalties:
    given = fields.mapping("logit_bias")
    biases, bias = Fields(given, "logit_bias."), {}
    for key in given:
        if not (key.isascii() and key.isdigit() and len(key) < 10 and int(key) < vocabulary):
            raise fields.wrong("logit_bias", f"keyed by token ids from 0 to {vocabulary - 1}", key)
        bias[int(key)] = biases.number(key, 0, -100, 100)
    repetition, window = _repetition(fields)
    return Penalties(
        presence=fields.number("presence_penalty", 0, -2, 2),
        frequency=fields.number("frequency_penalty", 0, -2, 2),
        repetition=repetition,
        repetition_window=window,
        bias=bias | dict.fromkeys(barred, -math.inf),
    )


def _repetition(fields: Fields) -> tuple[float, int | None]:
    """The penalty and its window. llama.cpp's differs from that of `transformers` only in having one."""
    whole, recent = (fields.number(name, 1, 0.01, 100) for name in ("repetition_penalty", "repeat_penalty"))
    if 1 not in (whole, recent) and whole != recent:
        raise ApiError("repetition_penalty and repeat_penalty differ. Give one of them.", "repeat_penalty")
    window = fields.whole("repeat_last_n", -1, MOST_TOKENS)
    if window is None and recent != 1:
        window = _USUAL_REPEAT_WINDOW
    return whole if recent == 1 else recent, None if window == -1 else window


def _stop(fields: Fields) -> list[str]:
    given = fields.take("stop", [])
    strings = [given] if isinstance(given, str) else given
    if not isinstance(strings, list) or not all(isinstance(string, str) for string in strings):
        raise fields.wrong("stop", "a string or a list of strings", given)
    if len(strings) > _MOST_STOPS or any(len(string) > _LONGEST_STOP for string in strings):
        raise ApiError(f"stop takes up to {_MOST_STOPS} strings of up to {_LONGEST_STOP:,} characters.", "stop")
    return [string for string in strings if string]
