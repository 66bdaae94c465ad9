"""The XPU's kernel library. Each call is one launch of a core program, and returns a status.

A program takes the cores, its input buffers and numbers, the buffers to fill, and the op's attributes.
"""
