import numpy as np
import pytest
from scipy.stats import chisquare

from engine.sampling import Sampler, Sampling
from surgery.support.errors import SurgeryError

PROBABILITIES = np.array([0.05, 0.4, 0.1, 0.3, 0.15])
LOGITS = np.log(PROBABILITIES).astype(np.float32) + 7


def draw(count, logits=LOGITS, suppressed=(), **settings):
    sampler = Sampler(Sampling(**settings), suppressed)
    return [sampler.choose(logits) for _ in range(count)]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({"temperature": 1}, PROBABILITIES),
        ({"temperature": 2}, PROBABILITIES**0.5),
        ({"temperature": 1, "top_k": 99}, PROBABILITIES),
        ({"temperature": 1, "top_k": 3}, [0, 0.4, 0, 0.3, 0.15]),
        ({"temperature": 1, "top_p": 0.69}, [0, 0.4, 0, 0.3, 0]),
        ({"temperature": 1, "top_p": 0.71}, [0, 0.4, 0, 0.3, 0.15]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.8}, [0, 0.4, 0, 0.3, 0]),  # 0.7 is over 0.8 of the three's 0.85
        ({"temperature": 0.5, "top_p": 0.8}, [0, 0.16, 0, 0.09, 0]),
        ({"temperature": 1, "suppressed": [1]}, [0.05, 0, 0.1, 0.3, 0.15]),
    ],
)
def test_draws_follow_the_stated_distribution(settings, weights):
    weights = np.array(weights)
    counts = np.bincount(draw(2000, **settings), minlength=5)

    assert not counts[weights == 0].any()
    assert chisquare(counts[weights > 0], 2000 * weights[weights > 0] / weights.sum()).pvalue > 0.001


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 5, "top_k": 1}, {"temperature": 5, "top_p": 1e-9}, {"temperature": 1e-320}]
)
def test_every_way_of_asking_for_the_best_token(settings):
    assert set(draw(20, **settings)) == {1}


def test_a_tie_at_the_cut_goes_to_the_lower_id():
    assert set(draw(100, np.zeros(9, np.float32), temperature=1, top_k=2)) == {0, 1}
    assert set(draw(100, np.zeros(8, np.float32), temperature=1, top_p=0.25)) == {0, 1}


def test_greedy_skips_suppressed_tokens_and_leaves_the_logits_alone():
    logits = LOGITS.copy()
    assert draw(1, logits, suppressed=[1]) == [3]
    np.testing.assert_array_equal(logits, LOGITS)


def test_the_seed_decides_the_draws():
    assert draw(30, temperature=1, seed=4) == draw(30, temperature=1, seed=4) != draw(30, temperature=1, seed=5)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_not_numbers_are_refused(value):
    with pytest.raises(SurgeryError, match="no token can be chosen"):
        draw(1, np.array([3, value, 1], np.float32))


@pytest.mark.parametrize(
    ("name", "value"),
    [("temperature", -1), ("temperature", np.nan), ("top_k", -1), ("top_p", 0), ("top_p", 95), ("seed", -1)],
)
def test_bad_settings_are_refused_by_name(name, value):
    with pytest.raises(SurgeryError, match=f"{name.replace('_', '-')} must .* not {value}"):
        Sampling(**{name: value})


def test_typical_p_keeps_the_tokens_whose_surprise_is_nearest_to_the_entropy():
    logits = np.log(np.array([0.4, 0.2, 0.2, 0.1, 0.1], np.float32))  # the entropy is 1.47, and -log(0.2) is 1.61

    def drawn(typical_p):
        sampler = Sampler(Sampling(1.0, typical_p=typical_p))
        return {sampler.choose(logits) for _ in range(200)}

    assert [drawn(share) for share in (0.3, 0.5, 1)] == [{1, 2}, {0, 1, 2}, {0, 1, 2, 3, 4}]
