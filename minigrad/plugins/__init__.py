"""How ops, kernels, devices and tools plug into the engine, and the checks of what users register."""

from minigrad.plugins import fallback as fallback  # which adds its routes to the engine
