"""What goes into a type's price: the rows that stand for a matrix, the text, and how much the loss feels each row."""

from dataclasses import replace

import numpy as np
import pytest

import engine
from ablation.fit import sampling
from ablation.fit.curvature import Curvature, _FisherSums
from ablation.fit.effort import EFFORTS
from ablation.fit.inputs import check_inputs
from ablation.fit.options import FitOptions
from ablation.fit.weighing import weigh, with_gradients
from ablation.fit.workplace import work_folder
from engine.architectures.sublayer import TensorRef


@pytest.mark.parametrize("experts", [1, 32])
def test_the_sample_gives_the_mean_by_share_though_rows_that_are_felt_more_have_less_error(experts):
    shares = np.exp(2 * np.random.default_rng(0).standard_normal((experts, 2048)))
    errors = np.where(shares > 30, 1, 4)

    rows, parts = sampling._sample(shares)

    assert parts @ errors[*rows.T] == pytest.approx(np.average(errors, weights=shares), rel=0.15)


def test_one_loud_row_of_one_expert_does_not_stand_for_its_tensor():
    shares = np.ones((32, 64))
    shares[7, 3], shares[8] = 1e9, 0

    rows, parts = sampling._sample(shares)

    assert parts[(rows == [7, 3]).all(1)].sum() > 0.99 and len(set(rows[rows[:, 0] == 7, 1])) > 3
    assert parts[rows[:, 0] != 7].sum() == pytest.approx(30 * 64 / shares.sum())
    assert len(set(rows[:, 0]) - {7, 8}) == 5


def felt(tiny, role, gradients, *, for_encoding=True):
    """The curvature of one product that has those gradients, at inputs of one length, and its tensor's name."""
    torch = pytest.importorskip("torch")
    watch = _FisherSums(with_gradients(engine.load(tiny(), "cpu").network), len(gradients), for_encoding=for_encoding)
    x = torch.ones((len(gradients), 64))
    watch.product(TensorRef(f"blk.0.{role}"), x, None, torch.tensor(gradients, dtype=torch.float32), x)
    return Curvature(dict(watch.downloaded()), len(gradients)), f"blk.0.{role}.weight"


def test_the_token_that_attention_rests_on_weighs_in_the_hessian_but_does_not_set_the_price(tiny):
    gradients = np.ones((512, 32))
    gradients[0] = 100

    (weighed, name), (plain, _) = (felt(tiny, "attn_v", gradients, for_encoding=way) for way in (True, False))

    assert weighed.per_error[name] / plain.per_error[name] == pytest.approx((511 + 100) / (511 + 100**2))
    np.testing.assert_array_equal(weighed.token_weights[name], plain.token_weights[name])
    assert weighed.token_weights[name].mean() == pytest.approx(1) and weighed.token_weights[name][0] > 300


@pytest.mark.parametrize(("sign", "power"), [(1, 2), (-1, 1)])
def test_inputs_that_round_to_zero_are_priced_as_one_loss_but_never_trusted_to_cancel(tiny, sign, power):
    torch = pytest.importorskip("torch")
    watch = _FisherSums(with_gradients(engine.load(tiny(), "cpu").network), 1, for_encoding=True)
    x = torch.ones((1, 256))
    x[0, ::2] = sign
    x[0, 0] = 1270  # its group's step is 10

    watch.product(TensorRef("blk.0.ffn_up"), x, None, torch.ones((1, 192)), torch.ones_like(x))

    prices = Curvature(dict(watch.downloaded()), 1).of_rounding
    assert prices["blk.0.ffn_up.weight@Q8_K"] == pytest.approx(255**power / 2, rel=0.01)
    assert prices["blk.0.ffn_up.weight@Q8_0"] == pytest.approx(31**power / 2, rel=0.01)


def test_what_later_rows_will_cancel_is_not_charged_for(tiny):
    rng = np.random.default_rng(0)
    gradients = rng.standard_normal((512, 4)) @ rng.standard_normal((4, 64))

    (in_waves, name), (plain, _) = (felt(tiny, "attn_q", gradients, for_encoding=way) for way in (True, False))

    assert 0.1 < in_waves.per_error[name] / plain.per_error[name] < 0.4 and not plain.waves


@pytest.mark.parametrize(
    ("effort", "gradients", "positions"), [("normal", 1, 512), ("normal", 0, 128), ("quick", 1, 128)]
)
def test_types_are_priced_on_all_the_text_where_it_has_gradients(
    tiny, tmp_path, corpus, monkeypatch, effort, gradients, positions
):
    pytest.importorskip("torch")
    monkeypatch.setitem(EFFORTS, effort, replace(EFFORTS[effort], sample=128))
    text = {"corpus": corpus, "positions": 512, "fit_positions": 512, "ctx": 64}
    options = FitOptions(
        tiny(), tmp_path / "m.gguf", file_size="6bpw", effort=effort, gradients=bool(gradients), **text
    )
    work = work_folder(inputs := check_inputs(options))
    work.claim()

    weighing = weigh(inputs, work)

    assert sum(map(len, weighing.windows)) == positions and bool(weighing.for_encoding) == (positions == 512)


@pytest.mark.parametrize("rows", [64, 256])
def test_a_windows_first_tokens_count_in_a_sample_of_openings_as_they_do_in_the_text(
    tiny, tmp_path, corpus, monkeypatch, rows
):
    pytest.importorskip("torch")
    monkeypatch.setitem(EFFORTS, "quick", replace(EFFORTS["quick"], sample=256))
    text = {"corpus": corpus, "positions": 512, "fit_positions": 1024, "ctx": 256}
    inputs = check_inputs(FitOptions(tiny(), tmp_path / "m.gguf", file_size="6bpw", effort="quick", **text))
    work = work_folder(inputs)
    work.claim()
    work.write("gradients.json", rows)

    sums = weigh(inputs, work).curvature.sums

    by_logits = next(sums[key] for key in ("tokens/output.weight", "tokens/token_embd.weight") if key in sums)
    assert by_logits.reshape(4, 64)[:, :16].sum() / by_logits.sum() == pytest.approx(16 / 256, rel=0.1)
    assert by_logits.mean() == pytest.approx(1, rel=0.2)  # as for any model that is unsure of every token
