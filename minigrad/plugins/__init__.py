"""How ops, kernels, devices and tools plug into the engine, and the checks of what users register."""

from minigrad.plugins import fallback as fallback  # which adds its routes to the engine
from minigrad.plugins.devices import get_device, known_device, register_device
from minigrad.plugins.kernel import Kernel
from minigrad.plugins.kernels import register_kernel
from minigrad.plugins.profile import Profiler
from minigrad.plugins.tracing import Checkpoint, Tracer, Watcher, is_tracing, pause, untraced, warn
