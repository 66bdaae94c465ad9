"""`mg.backends`: the switches that training scripts set before they start.

`cuda.matmul.allow_tf32` and the matmul precision are two names for one switch. `cudnn.allow_tf32` and `benchmark` are
about cuDNN's convolutions, which minigrad does not use: they are remembered and change nothing.
"""

import sys
from types import ModuleType
from typing import Any, NoReturn

from minigrad.base.missing import refuse
from minigrad.devices.determinism import are_deterministic_algorithms_enabled, use_deterministic_algorithms
from minigrad.devices.precision import allow_tf32

__all__ = ["cuda", "cudnn", "mps"]

_precision = "highest"


def set_float32_matmul_precision(precision: str) -> None:
    """With "high" or "medium", a GPU multiplies float32 as TF32, in attention too. The default is "highest"."""
    global _precision
    if precision not in ("highest", "high", "medium"):
        raise ValueError(f"set_float32_matmul_precision: expected 'highest', 'high' or 'medium', got {precision!r}")
    allow_tf32(precision != "highest")
    _precision = precision


def get_float32_matmul_precision() -> str:
    """What `set_float32_matmul_precision` last set."""
    return _precision


class _Switches(ModuleType):
    """Setting a switch that does not exist is an error. It is a module for `import minigrad.backends.cudnn`."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{__name__}.{name}")
        sys.modules[self.__name__] = self

    def __getattr__(self, name: str) -> NoReturn:
        refuse(self.__name__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            getattr(self, name)
        super().__setattr__(name, value)


class _Matmul(_Switches):
    @property
    def allow_tf32(self) -> bool:
        return _precision != "highest"

    @allow_tf32.setter
    def allow_tf32(self, allowed: bool) -> None:
        set_float32_matmul_precision("high" if allowed else "highest")


class _Cuda(_Switches):
    matmul = _Matmul("cuda.matmul")


class _Cudnn(_Switches):
    allow_tf32, benchmark = True, False
    _switched_on = False  # so that False does not undo the user's own `use_deterministic_algorithms(True)`

    @property
    def deterministic(self) -> bool:
        return are_deterministic_algorithms_enabled()

    @deterministic.setter
    def deterministic(self, wanted: bool) -> None:
        if wanted and not self.deterministic:
            self._switched_on = True
            use_deterministic_algorithms(True)
        elif not wanted and self._switched_on:
            self._switched_on = False
            use_deterministic_algorithms(False)


class _Mps(_Switches):
    """Apple's GPUs, for which minigrad has no device."""

    def is_available(self) -> bool:
        return False

    is_built = is_available


cuda, cudnn, mps = _Cuda("cuda"), _Cudnn("cudnn"), _Mps("mps")
