"""`mg.compile`: from a Python function to a few fused kernels.

In the order a step passes through them: `trace` records a `graph`; `simplify` tidies it; `lower` turns it
into loops over `expr` trees; `fuse` joins loops; `schedule` orders them; `kernel` flattens each into a list
of instructions; `printer` writes those as C; `memory` places the buffers; `plan` runs the result.
`compiled` holds the cache of plans, `capture` and `guards` say when one applies.
`backward` and `taped` put a call on its caller's tape, with a second plan for its gradient.
`explain` reports on one, with the help of `naming`, `reasons` and `listing`; fusion can be read without these.
"""
