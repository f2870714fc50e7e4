"""A few files that go through each batch together, so that one projection of the reference's logits serves all."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ablation.comparing.files import ComparedFile, store_name
from ablation.study.caches import with_cache
from ablation.sweep.lockstep import SweepJob, compare_states
from ablation.sweep.runner import Finished, LocalRunner
from ablation.sweep.sizing import Sizer, flops
from ablation.sweep.states import ReferenceStates
from engine.backend import Array
from engine.network import UNCUT, Network, Variant, guard_files

_MOST_FILES = 8


def file_batches(files: Iterable[ComparedFile], room: int) -> Iterator[list[ComparedFile]]:
    """As many files as stay in `room` bytes together. More would be read from the disk again for every batch.

    A file too large to have company is one whose output projection is a small part of its pass.
    """
    batch: list[ComparedFile] = []
    for file in files:
        if batch and (len(batch) == _MOST_FILES or file.bytes + sum(other.bytes for other in batch) > room):
            yield batch
            batch = []
        batch.append(file)
    if batch:
        yield batch


class FileBatch(LocalRunner):
    """A sweep's runner, whose rows are files. They are open for as long as it lives."""

    def __init__(self, files: Sequence[ComparedFile], states: ReferenceStates) -> None:
        super().__init__(states.network)
        self._states = states
        self.variants: dict[str, Variant] = {}
        self._networks: dict[Variant, Network] = {}
        for file in files:
            network = file.open(states.network)
            for row in file.rows:
                self.variants[store_name(row)] = variant = with_cache(network, row["kv_type"])
                self._networks[variant] = network

    def sizer(self, like: Sizer) -> Sizer:
        largest = max(self._networks.values(), key=lambda network: flops(network, UNCUT, like.ctx))
        return _FileBatchSizer(**vars(replace(like, network=largest, reference=like.network)), networks=self._networks)

    def run(self, jobs: Sequence[SweepJob]) -> Iterator[Finished]:
        reference = self._states.network
        for index, job in enumerate(jobs):
            parent_state = reference.ops.upload(self._states.of(job.windows))
            for group in job.groups:
                with guard_files(reference, *(self._networks[variant] for variant in group.values())):
                    states = {name: self._final_state(variant, job, parent_state) for name, variant in group.items()}
                    outcomes = compare_states(reference, parent_state, states, job)
                del states
                yield index, outcomes, reference.ops.describe()

    def _final_state(self, variant: Variant, job: SweepJob, parent_state: Array) -> tuple[Network, Array]:
        network = self._networks[variant]
        if network is self._states.network and variant.kv_type == UNCUT.kv_type:
            return network, parent_state
        return network, network.forward(network.batch(job.windows, job.ctx), variant, {}).x


@dataclass(frozen=True)
class _FileBatchSizer(Sizer):
    """Every row costs a whole pass, and the reference only its output projection."""

    networks: Mapping[Variant, Network]

    def cost(self, variant: Variant) -> float:
        return flops(self.networks[variant], variant, self.ctx)

    @property
    def parent_cost(self) -> float:
        return float((self.reference or self.network).head.flops)

    def shape(self, variants: int) -> tuple[int, int, int]:
        """A batch's time is that of whole passes, as in a score."""
        return Sizer(**{name: value for name, value in vars(self).items() if name != "networks"}).shape(variants)
