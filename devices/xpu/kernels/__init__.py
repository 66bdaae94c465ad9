"""The kernels of the XPU. Each module holds core programs, and registers them when it is imported.

A program takes the cores, its input buffers and numbers, the buffers to fill, and the op's attributes.
"""
