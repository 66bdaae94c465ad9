"""The kernels of the GPU. Each module launches the CUDA beside it, and registers itself when it is imported."""
