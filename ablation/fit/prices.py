"""What each tensor would add to the KLD in each type, as the stage that chooses sees it."""

from collections.abc import Mapping
from dataclasses import dataclass

from ablation.fit.sizes import Sizes
from surgery.anatomy.cuts import Cut


def block_and_role(name: str) -> tuple[int | None, str]:
    parts = name.split(".")
    return (int(parts[1]), parts[2]) if parts[0] == "blk" else (None, parts[0])


@dataclass(frozen=True)
class Prices:
    """A file's KLD is the sum of its costs to the `power`, which is under 1 where errors tip a router's choices."""

    sizes: Sizes  # with the types that are safe
    warnings: list[str]  # on those menus
    costs: Mapping[str, Mapping[str, float]]  # by tensor, for those that were priced, and by each type on its menu
    power: float
    of_removal: Mapping[Cut, float]  # the same reckoning for a whole sublayer, which is only good for ranking them

    def kld(self, cost: float) -> float:
        return float(cost**self.power)
