"""The engine: all of autograd, and no op or device. Each file imports only those before it, so read them in order.

    value      data never changes; a write makes a new Value
    switches   what a thread has switched on, such as `no_grad`
    op         an op is three functions: infer_meta, forward and backward
    device     where the data lies
    execute    computing one op on arrays
    tape       the record of the ops that a gradient may pass through
    intercept  how tracing, profiles and the like see each call
    tensor     a handle to a Value, and to its place on the tape
    prepare    the decisions about a call that need no data
    dispatch   the one door that every op passes
    backward   how a gradient reaches a leaf
    aliasing   how views work, and writes to them

The examples use ops from `minigrad.ops`, and methods such as `*` and `sum` from `minigrad.methods`. Each of those
methods is a line or two that calls `dispatch.apply`.

>>> import minigrad as mg
>>> x = mg.tensor([1.0, 2.0], requires_grad=True)
>>> (x * x).sum().backward()
>>> x.grad
tensor([2., 4.])
"""

from minigrad.core.device import DEVICES, Device
from minigrad.core.dispatch import apply
from minigrad.core.execute import Call, as_tuple
from minigrad.core.intercept import Interceptor, Observer, intercepting
from minigrad.core.op import OPS, Op
from minigrad.core.switches import Switch, modes, user_line
from minigrad.core.tape import Edge, Node
from minigrad.core.tensor import Tensor
from minigrad.core.value import Cell, Placeholder, Value
