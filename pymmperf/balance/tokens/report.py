"""What token balancing gained."""

from dataclasses import dataclass, fields

from pymmperf.balance.report import BalanceReport


@dataclass(frozen=True)
class TokenReport(BalanceReport):
    """Of one call of a decoder or, with `+`, of several. It is the same on every rank.

    `items` are the real tokens of all ranks. Loads are the decoder's multiply-adds in a forward pass: `mean_load` is
    the useful work, and `busiest_before` includes the padding that the stock model would have computed.

    Example:
        >>> print(pymmperf.TokenReport(1, 60, 20, 2**20, 30.0, 90.0, 30.0, padding_dropped=40, cuts=1))
        busiest rank 3.00 -> 1.00 times the mean load; moved 20 of 60 tokens, 1.0 MiB; 1 cuts; dropped 40 of padding
    """

    padding_dropped: int = 0
    """In tokens."""
    cuts: int = 0
    labels_moved: int = 0
    """Labelled tokens for which another rank ran the head."""
    stock_calls: int = 0
    """Calls that ran the stock decoder, because balancing would have changed their result."""

    def __add__(self, other: BalanceReport) -> "TokenReport":
        return TokenReport(*(getattr(self, each.name) + getattr(other, each.name, 0) for each in fields(self)))

    def __str__(self) -> str:
        stock = f"; {self.stock_calls} of {self.calls} calls ran the stock decoder" if self.stock_calls else ""
        moved = super().__str__().replace("items", "tokens")
        return f"{moved}; {self.cuts} cuts; dropped {self.padding_dropped} of padding{stock}"


class TokenReports:
    last = TokenReport()
    """Of the latest training call."""
    total = TokenReport()
    """Of all of them."""

    def record(self, report: TokenReport) -> None:
        self.last, self.total = report, self.total + report


@dataclass(frozen=True)
class SharingReport:
    """What `share_prefixes` has spared this rank's batch, in one call or, with `+`, in several."""

    calls: int = 0
    items: int = 0
    """Images, tiles, frames and clips that were not encoded, because an equal one was."""
    tokens: int = 0
    """Tokens that the decoder did not compute, because they lie in an equal beginning."""

    def __add__(self, other: "SharingReport") -> "SharingReport":
        return SharingReport(self.calls + other.calls, self.items + other.items, self.tokens + other.tokens)


class SharingReports:
    last = SharingReport()
    total = SharingReport()

    def record(self, report: SharingReport) -> None:
        self.last, self.total = report, self.total + report
