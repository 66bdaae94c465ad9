"""The methods of Tensor that autograd does not need, a file for each job. Importing this package attaches them.

A method tidies its arguments and calls an op by name. The ops live in `minigrad.ops`, which adds more methods: an
elementwise op such as `exp` or a derived function such as `cumsum` gets its method from its definition (publish.py).
"""

from typing import TYPE_CHECKING, Any

from minigrad.methods.arithmetic import Arithmetic
from minigrad.methods.choosing import Choosing
from minigrad.methods.conversions import Conversions
from minigrad.methods.queries import Queries
from minigrad.methods.reductions import Reductions
from minigrad.methods.state import State
from minigrad.methods.views import Views
from minigrad.methods.writes import Writes

if TYPE_CHECKING:
    _added: Any = ...

    class Methods(Arithmetic, Choosing, Conversions, Queries, Reductions, State, Views, Writes):
        """Tensor's base class, for editors and type checkers only.

        They run no code, so they cannot see the methods that `minigrad.ops` adds. These lines name them. A method
        that is missing here works all the same, but editors do not offer it.
        """

        exp = exp_ = expm1 = expm1_ = log = log_ = log1p = log1p_ = log2 = log10 = sqrt = sqrt_ = rsqrt = _added
        rsqrt_ = sin = sin_ = cos = cos_ = tanh = tanh_ = erf = erf_ = sigmoid = sigmoid_ = relu = relu_ = _added
        atan = atan_ = maximum = minimum = _added
        sign = sign_ = floor = floor_ = ceil = ceil_ = round = round_ = trunc = trunc_ = _added
        div = div_ = reciprocal = reciprocal_ = lerp = lerp_ = addcmul = addcmul_ = addcdiv = addcdiv_ = _added
        logical_and = logical_and_ = logical_or = logical_or_ = logical_not = logical_not_ = logical_xor = _added
        isinf = nan_to_num = nan_to_num_ = isclose = allclose = equal = _added
        repeat = tile = repeat_interleave = roll = tril = tril_ = triu = triu_ = diag = _added
        index_select = index_add = index_add_ = index_copy = index_copy_ = index_fill = index_fill_ = _added
        index_put = index_put_ = scatter = scatter_ = scatter_add = scatter_add_ = take_along_dim = _added
        masked_select = sort = argsort = bincount = unique = count_nonzero = _added
        cumsum = cumsum_ = cumprod = prod = var = std = norm = logsumexp = _added
        outer = dot = mm = bmm = addmm = baddbmm = _added
        multinomial = bernoulli = bernoulli_ = normal_ = uniform_ = exponential_ = _added
