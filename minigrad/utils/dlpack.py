"""DLPack, under PyTorch's name for it. memory/dlpack.py does the work."""

from minigrad.memory.dlpack import from_dlpack, to_dlpack

__all__ = ["from_dlpack", "to_dlpack"]
