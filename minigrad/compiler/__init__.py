"""The compiler: a graph of ops goes in, and a few fused kernels come out. `minigrad.jit` brings the graphs.

In the order a `graph` passes through them: `simplify` tidies it; `lower` turns it into loops over `expr` trees; `fuse`
joins loops; `schedule` orders them; `kernel` flattens each into a list of instructions; `printer` writes those as C;
`memory` places the buffers. `explain` reports on the result, with the help of `reasons` and `listing`.
"""
