"""`mg.cuda`: is there a GPU, which one, and waiting for it.

A process uses one GPU, number 0. What a script calls without asking first, such as seeding, does nothing without one.
"""

from minigrad.core import Device
from minigrad.cuda import amp
from minigrad.devices.cuda import driver
from minigrad.ops.random import Generator, default_generator
from minigrad.plugins import get_device, known_device, tracing

__all__ = [
    "amp", "current_device", "device_count", "empty_cache", "get_device_capability", "get_device_name", "is_available",
    "is_bf16_supported", "manual_seed", "manual_seed_all", "memory_allocated", "memory_reserved", "set_device",
    "synchronize",
]  # fmt: skip

Which = Device | str | int | None


def _named(device: Which) -> Device:
    if (found := known_device("cuda" if device is None else device)).type != "cuda":
        raise ValueError(f"expected a cuda device, got {device!r}")
    return found


def _gpu(device: Which = None) -> Device:
    return get_device(_named(device))


def is_available() -> bool:
    """Is there a GPU that this process can use? `minigrad devices` says why not."""
    return known_device("cuda").why_unavailable() is None


def device_count() -> int:
    """How many GPUs this process can use: 1 or 0. CUDA_VISIBLE_DEVICES picks it."""
    return int(is_available())


def current_device() -> int:
    """The GPU's number, which is always 0."""
    _gpu()
    return 0


def set_device(device: Device | str | int) -> None:
    """Checks that it is the one GPU. A negative number does nothing."""
    if not (isinstance(device, int) and device < 0):
        _gpu(device)


def get_device_name(device: Which = None) -> str:
    """The GPU's name, such as "NVIDIA H100 80GB HBM3"."""
    cuda = _gpu(device).xp.cuda
    return cuda.runtime.getDeviceProperties(cuda.Device().id)["name"].decode()


def get_device_capability(device: Which = None) -> tuple[int, int]:
    """The GPU's compute capability, such as (9, 0)."""
    _gpu(device)
    return divmod(driver.capability(), 10)


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """minigrad emulates nothing here, so either way this asks for compute capability 8.0."""
    return is_available() and get_device_capability() >= (8, 0)


def synchronize(device: Which = None) -> None:
    """Wait until the GPU has finished all that was launched."""
    tracing.stop("synchronize")
    _gpu(device).synchronize()


def manual_seed(seed: int) -> None:
    """Restart the GPU's random numbers as `mg.manual_seed` would, and no other device's."""
    first_count = Generator().manual_seed(seed).first_count
    if is_available():
        default_generator.counter(_gpu()).fill_(first_count)


manual_seed_all = manual_seed


def memory_allocated(device: Which = None) -> int:
    """The bytes in use in CuPy's pool, which holds the tensors and the compiled steps' arenas."""
    return 0 if _named(device).why_unavailable() else _gpu().xp.get_default_memory_pool().used_bytes()


def memory_reserved(device: Which = None) -> int:
    """The pool's size, with the free blocks that it keeps."""
    return 0 if _named(device).why_unavailable() else _gpu().xp.get_default_memory_pool().total_bytes()


def empty_cache() -> None:
    """Give the pool's free blocks back to the driver."""
    if is_available():
        _gpu().xp.get_default_memory_pool().free_all_blocks()
