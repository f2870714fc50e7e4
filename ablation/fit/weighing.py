"""The stage that needs gradients, and so PyTorch. A fit without them does all the rest."""

from dataclasses import dataclass
from typing import cast

from ablation.documents.encoding import GradientsRecord
from ablation.fit.curvature import Curvature, curvature_of, gradients_platform
from ablation.fit.effort import EFFORTS
from ablation.fit.inputs import FitInputs
from ablation.fit.resources import gradient_rows
from ablation.fit.text import counts_of, sample_of
from ablation.fit.work import WorkFolder
from ablation.fit.workplace import uses_gradients
from ablation.walk import Ids
from engine.devices import open_backend
from engine.network import Network
from surgery.support.console import say, warn


@dataclass(frozen=True)
class Weighing:
    windows: Ids  # on which types are priced
    curvature: Curvature | None = None  # of those
    record: GradientsRecord | None = None  # of the curvature, if the encoder is to use it

    @property
    def for_encoding(self) -> Curvature | None:
        return self.curvature if self.record else None


def with_gradients(network: Network) -> Network:
    from engine.torch.backend import TorchBackend

    ops = network.ops
    if ops.name == "cpu":
        ops = open_backend("torch:cpu")
    elif not isinstance(ops, TorchBackend):  # numba's CUDA back end keeps the rest of the same GPU
        ops = open_backend("torch", ops.memory_limit())
    return Network(network.source, cast(TorchBackend, ops).for_gradients())


def weigh(inputs: FitInputs, work: WorkFolder) -> Weighing:
    """Where all the text gets gradients, types are priced on it: a sample shows too little of what feedback cancels."""
    effort, text = EFFORTS[inputs.options.effort], inputs.text.calibration
    without = Weighing(sample_of(inputs.text, effort))
    if not uses_gradients(inputs):
        return without
    if not (rows := work.once("gradients.json", lambda: gradient_rows(inputs.parent, text.ctx, inputs.memory))):
        say(
            "There is too little memory for gradients, so the fit goes without. More --memory would give a closer file."
        )
        return without
    network = with_gradients(inputs.parent)
    windows = [window.ids for window in text] if effort.weighs_tokens else without.windows
    counts = None if effort.weighs_tokens else counts_of(windows, text)
    if not (curvature := curvature_of(network, windows, text.ctx, rows, work, counts)):
        warn([f"{inputs.parent.file.path.name} has gradients that are not finite, so the fit goes without them."])
        return without
    record = GradientsRecord(rows=rows, platform=gradients_platform(network))
    return Weighing(windows, curvature, record if effort.weighs_tokens else None)
