"""Jobs that are served together get, bit for bit, what each would get alone and with nothing cached."""

import numpy as np
import pytest

import engine
from engine.generation import scheduler as scheduling
from engine.generation.penalties import Penaliser, Penalties
from engine.generation.scheduler import QueueFullError
from engine.generation.slots import MARGIN
from surgery.support.errors import SurgeryError
from tests.engine.scheduling import alone, finish, job, scheduler_of
from tests.support.tiny import VOCABULARY

TEXT = np.random.default_rng(16).integers(0, VOCABULARY, 400).tolist()
# One of each kind of cache, and of each operation that could mix rows.
MODELS = {
    "plain": ("llama", {"tensor_type": "Q4_0", "blocks": 2}, "f32"),
    "quantised cache": ("qwen3", {"width": 128, "blocks": 1, "tensor_type": "Q4_0"}, "q4_0"),
    "experts": ("granitemoe", {"tensor_type": "Q4_0", "blocks": 2}, "f16"),
    "shared windows": ("gemma4-e", {"blocks": 6}, "f32"),
    "long windows": ("gemma4", {"blocks": 2, "keys": {"attention.sliding_window": 70}}, "f32"),
    "latent": ("deepseek2", {"blocks": 2}, "f32"),
    "delta net": ("qwen35", {}, "f32"),
    "Mamba-2": ("granitehybrid", {}, "f32"),
    "convolution": ("lfm2", {}, "f32"),
}


@pytest.fixture(params=MODELS)
def each_kind(request, tiny):
    variant, options, kv_type = MODELS[request.param]
    return engine.load(tiny(variant, **options)), kv_type


@pytest.fixture
def model(tiny):
    return engine.load(tiny("llama", tensor_type="Q4_0", blocks=2))


def test_a_job_gets_the_same_bits_whoever_is_served_and_whatever_is_cached(each_kind, monkeypatch):
    monkeypatch.setattr(scheduling, "_ROWS_BESIDE_DECODERS", 23)
    monkeypatch.setattr(scheduling, "_RECORDED_ROWS", 0)
    (model, kv_type), rng, jobs = each_kind, np.random.default_rng(0), []
    scheduler = scheduler_of(model, kv_type=kv_type)

    for turn in range(16):
        earlier = jobs[-rng.integers(1, min(4, turn) + 1)] if jobs else job(TEXT[:60], 0)
        start = earlier.prompt + earlier.writer.tokens  # continued, repeated or cut short, in turn
        start = start[: (None, len(earlier.prompt), rng.integers(1, len(start) + 1))[turn % 3]]
        more = rng.integers(0, VOCABULARY, rng.integers(1, 40) * (turn % 3 != 1)).tolist()
        jobs.append(job((start + more)[:200], int(rng.integers(1, 12)), rates_prompt=turn == 9))
        scheduler.submit(jobs[-1:])
        for _ in range(rng.integers(0, 5)):
            scheduler.step()
        if turn % 5 == 2:
            scheduler.cancel(jobs[-1])
    finish(scheduler)

    assert sum(served.cached_tokens >= MARGIN for served in jobs) >= 5
    assert max(map(len, scheduler._steps)) > 1
    for served in jobs:
        assert served.cancelled or len(served.writer.logits) == served.settings.max_tokens
        if served.writer.logits and not served.settings.rates_prompt:
            np.testing.assert_array_equal(served.writer.logits, alone(model, served, kv_type=kv_type))


def test_a_next_turn_and_a_shared_opening_are_not_read_again(each_kind):
    model, kv_type = each_kind
    scheduler, opening = scheduler_of(model, kv_type=kv_type), TEXT[:90]

    def served(prompt):
        return finish(scheduler, job(prompt, 3))[0]

    first = served(opening + TEXT[100:140])
    served(opening + TEXT[200:230])
    third = served(opening + TEXT[300:330])
    turn = served(first.prompt[:-2] + first.writer.tokens + TEXT[150:160])  # the template's opening of a reply has gone

    assert (first.cached_tokens, third.cached_tokens) == (0, len(opening))
    assert turn.cached_tokens >= len(first.prompt) - MARGIN
    for reused in (third, turn):
        np.testing.assert_array_equal(reused.writer.logits, alone(model, reused, kv_type=kv_type))


def test_how_near_a_guess_is_changes_nothing_that_the_scheduler_does(each_kind):
    model, kv_type = each_kind

    def observed(right):
        scheduler, secret = scheduler_of(model, parallel=2, kv_type=kv_type), TEXT[:120]
        guess = secret[:right] + [(token + 1) % VOCABULARY for token in secret[right:]]
        own, other, *guesses = (job(ids, 2, boundaries=[40, 120]) for ids in (TEXT[200:320], secret, guess, guess))
        finish(scheduler, own)
        scheduler.submit([other, guesses[0]])
        rounds = 0
        while scheduler.load() != (2, 0):
            scheduler.step()
            rounds += 1
        finish(scheduler, guesses[1])
        return rounds, [served.cached_tokens for served in guesses], [slot.held for slot in scheduler._slots]

    assert observed(41) == observed(80) == observed(119)


def test_equal_prompts_share_their_reading(model, monkeypatch):
    monkeypatch.setattr(scheduling, "_ROWS_ALONE", 64)

    jobs = finish(scheduler_of(model), *(job(TEXT[:200], 2) for _ in range(3)))

    assert sum(200 - served.cached_tokens for served in jobs) <= 200 + 2 * MARGIN


def test_prompts_that_are_read_together_get_the_bits_that_each_gets_alone(each_kind):
    model, kv_type = each_kind
    scheduler, jobs = scheduler_of(model, kv_type=kv_type), [job(TEXT[:1], 2), job(TEXT[1:30], 2), job(TEXT[30:50], 2)]
    scheduler.submit(jobs)

    scheduler.step()

    for served in jobs:
        assert served.done
        np.testing.assert_array_equal(served.writer.logits, alone(model, served, kv_type=kv_type))


def test_a_long_prompt_does_not_hold_up_a_decoder_or_a_short_prompt(model, monkeypatch):
    monkeypatch.setattr(scheduling, "_ROWS_BESIDE_DECODERS", 64)
    scheduler, talking, long, short = scheduler_of(model), job([1], 50), job(TEXT[:250], 1), job([2, 3], 1)
    scheduler.submit([talking])
    scheduler.step()
    scheduler.submit([long, short])

    counts = []
    while not long.done:
        scheduler.step()
        counts.append((talking.generated_tokens, short.done))

    assert counts == [(3, False), (4, True), (5, True), (6, True)]


def test_a_job_is_cancelled_in_each_phase_and_no_other_with_it(model, monkeypatch):
    monkeypatch.setattr(scheduling, "_ROWS_ALONE", 2)
    monkeypatch.setattr(scheduling, "_ROWS_BESIDE_DECODERS", 32)
    scheduler = scheduler_of(model, queue=1)
    kept, decoding, reading, waiting = job([1], 20), job([2], 200), job(TEXT[:250], 1), job([3], 1)
    scheduler.submit([kept, decoding, reading, waiting])
    with pytest.raises(QueueFullError):
        scheduler.submit([job([4], 1)])
    for _ in range(3):
        scheduler.step()

    scheduler.cancel(waiting)
    assert (waiting.done, scheduler.load()) == (True, (0, 0))
    scheduler.cancel(decoding)
    scheduler.cancel(reading)
    scheduler.step()

    assert scheduler.load() == (2, 0)
    assert [served.generated_tokens for served in (decoding, reading, waiting)] == [4, 0, 0]
    (again,) = finish(scheduler, job(TEXT[:66], 1))
    assert again.cached_tokens == 2 * 32
    np.testing.assert_array_equal(kept.writer.logits, alone(model, kept))
    assert kept.generated_tokens == 20


def test_a_failure_ends_only_its_own_job(model):
    def refuse(token):
        if len(failing.writer.logits) == 3:
            raise SurgeryError("no")
        return []

    failing, kept = job([1], 9), job([2], 9)
    failing.writer.take = refuse

    finish(scheduler_of(model), failing, kept)

    assert (str(failing.error), failing.generated_tokens, kept.generated_tokens) == ("no", 3, 9)
    np.testing.assert_array_equal(kept.writer.logits, alone(model, kept))


def test_an_ending_gets_logits_for_as_long_as_it_fits(model):
    (closing,) = finish(scheduler_of(model, context=100), job([1, 2], 1, [TEXT[:80], TEXT[:19], [5]]))

    _, fitting, too_long, later = closing.writer.logits
    np.testing.assert_array_equal(fitting, model.session(100, activations="int16").prefill([1, 2, *TEXT[:80]]))
    assert (too_long, later, closing.generated_tokens) == (None, None, 1)


def test_penalties_follow_their_definitions():
    penaliser = Penaliser(Penalties(presence=0.5, frequency=0.25, repetition=2, bias={4: -3}), prompt=[0, 1])
    for token in (2, 2, 3):
        penaliser.count(token)
    logits = np.array([4, -4, 4, -4, 4, 4], np.float32)

    assert penaliser.apply(logits).tolist() == [2, -8, 2 - 0.5 - 0.5, -8 - 0.5 - 0.25, 1, 4]
    assert logits.tolist() == [4, -4, 4, -4, 4, 4]

    recent = Penaliser(Penalties(repetition=2, repetition_window=2), prompt=[0, 1, 4])
    recent.count(5)
    assert recent.apply(logits).tolist() == [4, -4, 4, -4, 2, 2]
