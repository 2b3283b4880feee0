"""MindSpeed-MM's hooks, balancers, losses and context parallelism. Import them from here, or call `install`."""

from collections.abc import Callable

from pymmperf.compat._host import configure
from pymmperf.compat._rebinding import Installation, Installer
from pymmperf.compat.mindspeed._state_units import STATE_UNITS
from pymmperf.compat.mindspeed._units import UNITS

__all__ = ["configure", "install"]

_installer = Installer([*UNITS, *STATE_UNITS])


def install(*, on_change: Callable[[str], None] | None = None, count_calls: bool = False) -> Installation:
    """Make MindSpeed-MM use our functions, whether or not it has been imported. Call it before building the model.

    `print` the result to see what was replaced, and call its `remove()` to undo that. Anything with a signature that
    is not known is left alone, with a warning. `on_change` gets a line for each replacement, as it happens.
    With `count_calls`, the result's `hot_paths` hold each function's calls and the back ends that served them.
    """
    return _installer.install(on_change, count_calls)
