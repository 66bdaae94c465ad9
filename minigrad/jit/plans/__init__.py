"""From a piece of a trace to kernels that are ready to run.

opening            the piece's graph, in which each composite has its body
plan               memory and built kernels for a graph
cache              finding a piece's plan, and deciding whether to build one
backward           the graph for a `backward()` that comes after the call
compiled_autograd  the one tape node that stands for such a call
"""
