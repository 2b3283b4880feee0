"""What `install` does with `initial_modules_mpu`, of which MindSpeed-MM has had two."""

import functools
import inspect
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any

from pymmperf._utils.overrides import Override
from pymmperf.compat._rebinding import Unit
from pymmperf.compat.mindspeed._units import _share_states
from pymmperf.integrations.megatron import MINDSPEED_KEY, fresh_state, snapshot

_HOST = "mindspeed_mm.utils.hetero_parallel"


def initial_modules_mpu(theirs: Callable[..., None]) -> Callable[..., None]:
    """The later one picks each module's options itself. It stays, and the states that it stores become complete."""

    @functools.wraps(theirs)
    def wrapper(*args: Any, **kwargs: Any) -> None:
        host = sys.modules[_HOST]
        initialize, mpu = (vars(host).get(name) for name in ("initialize_model_parallel", "mpu"))
        if initialize is None or mpu is None:
            warnings.warn(
                "pymmperf does not know how this initial_modules_mpu builds its states, so MindSpeed's ring and "
                "overlap groups are not switched with them",
                RuntimeWarning,
                stacklevel=2,
            )
            return theirs(*args, **kwargs)

        def initialize_afresh(**options: Any) -> None:
            with fresh_state(mpu, options.get("context_parallel_size", 1)):
                initialize(**options)
            # The host stores every private variable of Megatron's module, and so this one too.
            setattr(mpu, MINDSPEED_KEY, snapshot(mpu)[MINDSPEED_KEY])

        with Override(host, "initialize_model_parallel", initialize_afresh):
            return theirs(*args, **kwargs)

    return wrapper


def _is_earlier(host: ModuleType) -> bool:
    function = vars(host).get("initial_modules_mpu")
    return callable(function) and list(inspect.signature(function).parameters) == ["reuse_module", "args"]


_unit = functools.partial(Unit, _HOST, names=["initial_modules_mpu"], hot_paths=())
STATE_UNITS = [
    _unit("pymmperf.compat.mindspeed.hetero_parallel", adopt=_share_states, when=_is_earlier),
    _unit(__name__, wraps=True, when=lambda host: not _is_earlier(host)),
]
