import numpy as np
import pytest

from ablation.sweep.metrics import SUMS, Bar, Tally, summarise
from ablation.sweep.racing import Race, looks

CTX = 512


def tallies(klds, misses):
    sums = ({"positions": CTX, "kld": k * CTX, "margin_top1": CTX * (1 - m)} for k, m in zip(klds, misses, strict=True))
    return [Tally(dict.fromkeys(SUMS, 0.0) | window, (0, 0.0, 0, 0)) for window in sums]


def stopping_point(race, windows):
    return next((look for look in looks(len(windows)) if race.has_failed(windows[:look])), None)


def test_looks_grow_by_at_most_a_half_and_end_with_all_windows():
    assert list(looks(1)) == [1]
    assert list(looks(30)) == [2, 3, 4, 5, 6, 7, 8, 10, 12, 14, 16, 20, 24, 28, 30]


@pytest.mark.parametrize("shape", ["heavy tail", "mostly zero", "rarely zero"])
def test_a_row_exactly_on_the_bar_is_rarely_stopped(shape):
    random, race = np.random.default_rng(0), Race(Bar(), 48, 48 * CTX, 0.1)
    values = {
        "heavy tail": random.lognormal(0, 1.5, 48),
        "mostly zero": np.arange(48) < 12,
        "rarely zero": np.arange(48) > 3,
    }[shape]
    windows = tallies(0.05 * values / values.mean(), 0.03 * values / values.mean())

    stopped = [stopping_point(race, [windows[i] for i in random.permutation(48)]) is not None for _ in range(600)]

    assert 0 < np.mean(stopped) <= 0.1 + 2 * (0.09 / 600) ** 0.5


@pytest.mark.parametrize(
    ("kld", "misses", "look"), [(0.5, 0.0, 2), (0.1, 0.0, 5), (0.04, 0.15, 3), (0.049, 0.029, None)]
)
def test_either_half_of_the_bar_stops_a_row(kld, misses, look):
    assert stopping_point(Race(Bar(), 64, 64 * CTX, 0.05), tallies([kld] * 64, [misses] * 64)) == look


def test_with_no_risk_a_row_stops_only_once_its_whole_allowance_is_spent():
    assert stopping_point(Race(Bar(), 64, 64 * CTX, 0.0), tallies([0.5] * 64, [0.0] * 64)) == 7


@pytest.mark.parametrize("windows", [3, 8, 40])
def test_intervals_cover_the_true_mean(windows):
    random, covered = np.random.default_rng(windows), 0
    for _ in range(200):
        sample = tallies(random.lognormal(-3, 0.4, windows), [0.0] * windows)
        row = summarise(sample, [0] * windows, np.zeros(CTX), Bar())
        covered += row["kld_low"] <= np.exp(-3 + 0.4**2 / 2) <= row["kld_high"]

    assert 0.88 <= covered / 200 < 1
