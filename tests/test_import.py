"""What `import minigrad` loads, and what it leaves until its first use. Each test runs in a new process."""

import os

import pytest
from processes import finish, start

pytestmark = pytest.mark.slow


def run(code):
    assert finish(start(f"import sys, minigrad as mg\n{code}", os.environ["MINIGRAD_CACHE"])) == ""


def test_what_is_left_until_its_first_use():
    run("""
parts = "checks cli compiler.lower compiler.schedule explain.report jit.calls jit.trace models training viz".split()
assert not {f"minigrad.{part}" for part in parts} & set(sys.modules)
assert not {"numpy.random", "socket", "statistics"} & set(sys.modules)
assert {"check_device", "models", "opcheck", "viz"} <= set(mg.__all__) <= set(dir(mg))
from minigrad import OpcheckError, opcheck
assert issubclass(OpcheckError, Exception) and opcheck is sys.modules["minigrad.checks"].opcheck
""")


def test_a_patch_from_before_the_first_compile_is_not_taken_for_the_original():
    run("""
scale, exp, x = [1.0], mg.Tensor.exp, mg.zeros(3)
mg.Tensor.exp = lambda x: exp(x) * scale[0]
compiled = mg.compile(lambda x: x.log_softmax(0))
for scale[0] in (1.0, 1.0, 1.0, 1.0, 2.0):
    assert mg.allclose(compiled(x), x.log_softmax(0))
""")


def test_a_compiled_function_that_draws_the_first_random_numbers_replays():
    run("""
draw = mg.compile(lambda x: x + mg.rand(3))
found = [draw(mg.zeros(3)).tolist() for _ in range(4)]
assert draw.explain(mg.zeros(3)).mode == "replay"
mg.manual_seed(mg.initial_seed())
assert found == [mg.rand(3).tolist() for _ in range(4)]
""")
