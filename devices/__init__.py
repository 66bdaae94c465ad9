"""The built-in devices. Importing this package registers them, and loads no optional library."""

from minigrad.devices import cpu, cuda, kernels, meta, xpu

__all__ = ["cpu", "cuda", "kernels", "meta", "xpu"]
