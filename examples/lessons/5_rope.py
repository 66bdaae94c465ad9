"""Lesson 5: RoPE, from a dozen eager ops to one kernel.

    python examples/lessons/5_rope.py [FOLDER]

Rotary position embedding turns each pair of features by an angle that grows with the position. The usual code splits,
negates, joins, multiplies and adds, for the queries and again for the keys.
"""

import sys
from pathlib import Path

import minigrad as mg

folder = Path(sys.argv[1] if sys.argv[1:] else "pictures")
folder.mkdir(parents=True, exist_ok=True)
mg.manual_seed(0)

LENGTH, HEADS, WIDTH = 128, 8, 64
q, k = (mg.randn(2, LENGTH, HEADS, WIDTH) for _ in range(2))
angles = mg.arange(LENGTH)[:, None] * 10000 ** (-mg.arange(0, WIDTH, 2) / WIDTH)
angles = angles[None, :, None]  # [1, position, 1, pair]: the same for each sequence and head
cos, sin = angles.cos(), angles.sin()


def rotate(x: mg.Tensor) -> mg.Tensor:
    first, second = x.chunk(2, -1)
    return mg.cat([first * cos - second * sin, second * cos + first * sin], -1)


def by_hand(q: mg.Tensor, k: mg.Tensor) -> tuple[mg.Tensor, ...]:
    return rotate(q), rotate(k)


def as_an_op(q: mg.Tensor, k: mg.Tensor) -> tuple[mg.Tensor, ...]:
    return mg.rope(q, k, sin=sin, cos=cos, pairing="half")


expected, launches = by_hand(q, k), []
for name, function in (("eager ops", by_hand), ("compiled", mg.compile(by_hand)), ("mg.rope", as_an_op)):
    with mg.profile() as p:
        results = function(q, k)
    print(f"{name:10} launches {p.launches:2}, {p.bytes_moved / 1e6:.1f} MB")
    assert all((got - wanted).abs().max().item() < 1e-5 for got, wanted in zip(results, expected, strict=True))
    launches.append(p.launches)
assert launches == [14, 1, 1]

# The slices and the cat move nothing: they have become positions and masks in the loads.
print(f"\n{mg.compile(by_hand).explain(q, k).source()}\n")

# mg.rope is a hand-written kernel, and an op with its own backward.
# A rotation is undone by turning back, so it saves neither q nor k.
print(mg.viz.graph(as_an_op, q.requires_grad_(), k.requires_grad_(), view="backward"))

before = mg.viz.graph(rotate, q).save(folder / "rope-eager.svg")
after = mg.viz.graph(by_hand, q, k, view="fusion").save(folder / "rope-fused.svg")
print("\nSaved", before, "and", after)
