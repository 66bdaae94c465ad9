"""The compiler: a graph of ops goes in, and a few fused kernels come out. It never sees a tensor.

Run one by one, `exp`, `sum` and `div` each read their operands from memory and write their results there. Fused, they
are one kernel, which reads `x` and writes the result:

>>> from minigrad.compiler.graph import Builder
>>> from minigrad.compiler.schedule import schedule
>>> g = Builder()
>>> e = g.call("exp", g.input(4, 8, name="x"))
>>> step = schedule(g.graph(g.call("div", e, g.call("sum", e, dims=(1,)))))
>>> len(step.launches)  # how many kernels a run starts
1
>>> print(step.source())  # doctest: +ELLIPSIS
int kernel0(const int64_t* args, int thread, int threads) {
...
      const float exp_1 = mg_expf(x_0);
      const float div_4 = exp_1 / sum_3;
      b1[i0 * 8 + i1] = div_4;
...

Read the files in this order. Each opens with its idea and an example.

graph                   what the compiler is given, and how to write it by hand
rewrite, passes         the one way to change a graph, and the changes that are made
expr, native            a loop over an expression, and a call of an op that is not fused
lower                   from a graph to loops and calls; lower_call, lower_concat and lower_reduction have harder ops
fuse, dag               which loops share a kernel, and the order that the kernels must keep
tiles                   which kernels can run inside a matmul, on the tiles of its product
program, schedule       a kernel as a flat list of instructions; all of the above in turn, ending in a list of launches
together, memory        which work waits, to share a launch; where the buffers go
printer, backend        instructions as C, and what a device provides
"""

from minigrad.compiler.backend import Address, Arrays, Backend, Batch, Launch, Limits, bad_index
from minigrad.compiler.expr import GraphBuffer
from minigrad.compiler.graph import Graph, Node, Origin, Var
from minigrad.compiler.native import Epilogue, ExternCall
from minigrad.compiler.program import FusedKernel, Instruction, Program
from minigrad.compiler.tiles import Tiling
