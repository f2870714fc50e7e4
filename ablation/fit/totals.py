"""What the encode pass keeps of each sublayer's inputs."""

from collections.abc import Mapping

from ablation.fit.work import WorkFolder
from engine.encoding.encoder import InputTotals
from engine.encoding.peaks import Peak
from engine.network import Network


def totals_file(sublayer: int) -> str:
    return f"inputs-{sublayer}.npz"


def save_totals(work: WorkFolder, sublayer: int, totals: Mapping[str, InputTotals]) -> None:
    if not work.has(totals_file(sublayer)):
        arrays = {f"{name}:{field}": value for name, one in totals.items() for field, value in one._asdict().items()}
        work.write_arrays(totals_file(sublayer), arrays)


def has_totals(network: Network, work: WorkFolder) -> bool:
    return all(work.has(totals_file(number)) for number in range(len(network.sublayers)))


def read_totals(network: Network, work: WorkFolder) -> dict[str, InputTotals]:
    """Once a pass has run."""
    totals = {}
    for number in range(len(network.sublayers)):
        arrays = work.read_arrays(totals_file(number))
        for name in dict.fromkeys(key.rpartition(":")[0] for key in arrays):
            peak = Peak(*arrays[f"{name}:peak"].tolist())
            totals[name] = InputTotals(arrays[f"{name}:squares"], arrays[f"{name}:counts"], peak)
    return totals
