"""What everything else builds on: dtypes, shapes, layouts, and dealing with files and processes. It knows no Tensor."""

from minigrad.base import interrupts  # first, so that it covers the import of NumPy and all that follows
from minigrad.base.dtypes import DType, promote_types
from minigrad.base.errors import CompileError, MetaError
from minigrad.base.layout import Layout, NotStridedError
from minigrad.base.meta import Dims, Meta, Shape, Size, accepts_axis, broadcast_shapes, integers, replaced, wrap_dim
from minigrad.base.missing import not_a_tensor, type_name
from minigrad.base.source import Scope, Source
from minigrad.base.text import amount, place, plural, printable
from minigrad.base.window import Window
