"""The kernels of the CPU. Each module launches the C beside it, and registers itself when it is imported."""
