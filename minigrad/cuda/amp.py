"""`mg.cuda.amp`: the older spellings of `mg.amp`, which take no device."""

from minigrad import amp
from minigrad.base import dtypes

__all__ = ["GradScaler", "autocast"]


class autocast(amp.autocast):
    """`mg.autocast` for the GPU. `cache_enabled` is a hint, and changes nothing."""

    def __init__(self, enabled: bool = True, dtype: dtypes.DType = dtypes.float16, cache_enabled: bool = True) -> None:
        super().__init__("cuda", dtype, enabled)


class GradScaler(amp.GradScaler):
    """`mg.amp.GradScaler` for the GPU."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        super().__init__("cuda", init_scale, growth_factor, backoff_factor, growth_interval, enabled)
