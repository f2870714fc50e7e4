"""The settings of a config.json, each checked as it is read."""

import json
from collections.abc import Callable, Mapping
from typing import Any

from surgery.support.console import warn
from surgery.support.errors import SurgeryError

_MOST = 2**31 - 1


class ConfigSection:
    """One object of config.json. Null counts as absent."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = {name: value for name, value in values.items() if value is not None}

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def section(self, name: str) -> "ConfigSection":
        if not isinstance(self.values.get(name), dict):
            self.only(name)
        return ConfigSection(self.values.get(name, {}))

    def count(self, name: str, default: int | None = None, *, least: int = 1, most: int = _MOST) -> int:
        value = self.values.get(name, default)
        if type(value) is not int or not least <= value <= most:
            raise _needs(f"{name} from {least} to {most:,}", value)
        return value

    def number(self, name: str, default: float | None = None) -> float:
        value = self.values.get(name, default)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 < value < 1e38:
            raise _needs(f"a positive {name}", value)
        return float(value)

    def flag(self, name: str, default: bool = False) -> bool:
        self.only(name, True, False)
        return bool(self.values.get(name, default))

    def items(self, name: str, length: int | None) -> list["ConfigSection"]:
        """A list's, each as a section that has it under the list's name."""
        entries = self.values.get(name)
        if not isinstance(entries, list) or length not in (None, len(entries)):
            raise _needs(f"a list{f' of {length}' if length else ''} in {name}", entries)
        return [ConfigSection({name: entry}) for entry in entries]

    def wholes(self, name: str, length: int | None = None, *, least: int = 0) -> list[int]:
        return [item.count(name, least=least) for item in self.items(name, length)]

    def which(self, name: str, blocks: int, these: tuple[str, ...], others: tuple[str, ...]) -> list[bool]:
        """From a list that gives each block's kind, those that are of `these`."""
        items = self.items(name, blocks)
        for item in items:
            item.only(name, *these, *others)
        return [item.values.get(name) in these for item in items]

    def only(self, name: str, *allowed: Any) -> None:
        if name in self.values and self.values[name] not in allowed:
            value = json.dumps(self.values[name])[:80]
            raise SurgeryError(f"its config.json sets {name} to {value}, which the importer cannot carry over.")

    def only_by_block(self, name: str, expected: Callable[[int], Any], blocks: int) -> None:
        """A list with an entry for each block. Tools that prune a model often leave it at its old length."""
        entries = self.values.get(name)
        if not isinstance(entries, list):
            self.only(name)
            return
        stale = (
            f"has {len(entries):,} entries in {name} but {blocks} in num_hidden_layers, as a pruned model's often does"
        )
        odd = next((index for index, entry in enumerate(entries) if entry != expected(index)), None)
        if odd is not None:
            found = (
                f"sets {name} to {json.dumps(entries[odd])[:80]} for block {odd}, which the importer cannot carry over"
            )
            advice = f" It also {stale}: keep only those of the blocks that remain." if len(entries) != blocks else ""
            raise SurgeryError(f"its config.json {found}.{advice}")
        if len(entries) != blocks:
            warn([f"the model's config.json {stale}. Its {blocks} blocks are imported as the list begins."])


def _needs(what: str, value: Any) -> SurgeryError:
    return SurgeryError(f"its config.json needs {what}, and has {json.dumps(value)[:80]}.")
