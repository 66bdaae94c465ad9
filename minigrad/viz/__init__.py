"""Pictures of the forward pass, the backward pass and the fusion.

A reading order: `record` traces a function (or `replay` a tape) into the `model`, and `values` fills in numbers.
`forward`, `backward` and `fusion` turn that into a `scene`, with `fold` deciding what becomes one box. `dot` has a
scene laid out, and `page` joins the views, with `details` for its panel.
"""

from minigrad.viz.picture import Graph, graph
from minigrad.viz.roofline import Roofline, roofline

__all__ = ["Graph", "Roofline", "graph", "roofline"]
