"""What a balancer gained."""

from dataclasses import dataclass, fields

import numpy as np

from pymmperf.balance.costs import FloatArray


@dataclass(frozen=True)
class BalanceReport:
    """Of one encoder call or one step of samples, or with `+`, of several. It is the same on every rank.

    Loads are in the units of the cost function, and add up over the moments at which ranks wait for each other.

    Example:
        >>> report = pymmperf.BalanceReport(calls=1, mean_load=4.0, busiest_before=6.0, busiest_after=5.0)
        >>> report.imbalance_before, report.imbalance_after, (report + report).calls
        (1.5, 1.25, 2)
    """

    calls: int = 0
    items: int = 0
    items_moved: int = 0
    bytes_moved: int = 0
    """Sent between ranks, by all of them together. The backward pass is not counted."""
    mean_load: float = 0.0
    busiest_before: float = 0.0
    busiest_after: float = 0.0
    cuts: int = 0
    """In items, which only `balance_tokens` makes."""

    @classmethod
    def of_loads(cls, before: FloatArray, after: FloatArray, items: int, moved: int, sent: int) -> "BalanceReport":
        """From loads [waits, ranks]."""
        before_max, after_max = (float(np.max(loads, axis=1).sum()) for loads in (before, after))
        return cls(1, items, moved, sent, float(after.sum() / after.shape[1]), before_max, after_max)

    @property
    def imbalance_before(self) -> float:
        """The busiest rank's load over the mean."""
        return self.busiest_before / self.mean_load if self.mean_load else 1.0

    @property
    def imbalance_after(self) -> float:
        return self.busiest_after / self.mean_load if self.mean_load else 1.0

    def __add__(self, other: "BalanceReport") -> "BalanceReport":
        return BalanceReport(*(getattr(self, field.name) + getattr(other, field.name) for field in fields(self)))

    def __str__(self) -> str:
        return (
            f"busiest rank {self.imbalance_before:.2f} -> {self.imbalance_after:.2f} times the mean load; "
            f"moved {self.items_moved} of {self.items} items, {self.bytes_moved / 2**20:.1f} MiB"
        )


class Reporting:
    last = BalanceReport()
    """Of the latest call or step."""
    total = BalanceReport()
    """Of all of them."""

    def _record(self, report: BalanceReport) -> None:
        self.last, self.total = report, self.total + report
