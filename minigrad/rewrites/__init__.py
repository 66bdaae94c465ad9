"""Passes that recognise a part of a model, and put a faster way to compute it in its place.

The compiler's own passes know ops only by their traits. These know what attention is. They run first, in the order of
`REWRITES`, on a graph that holds both the forward and the backward pass. So each must rewrite the two together.

find_attention  finds attention that is written out by hand
attention       replaces it by the `attention` op
grouped_heads   lets that op share keys and values among heads, where the model repeats them
siblings        finds nodes that can run as one, and puts the graph in order again
products        merges matmuls that share an operand
heads           joins the attention calls of single heads
cats            turns a cat of neighbouring slices into a view
token_order     stores queries and keys in the order of their projection
"""

from minigrad.compiler.backend import Backends
from minigrad.compiler.graph import Decompose, Graph, without_dead_code
from minigrad.rewrites.attention import use_attention
from minigrad.rewrites.cats import view_cats
from minigrad.rewrites.grouped_heads import group_heads
from minigrad.rewrites.heads import join_heads
from minigrad.rewrites.products import merge_products
from minigrad.rewrites.token_order import keep_token_order

REWRITES = [use_attention, group_heads, merge_products, join_heads, view_cats, keep_token_order]


def rewritten(graph: Graph, backends: Backends, decompose: Decompose) -> tuple[Graph, dict[str, Graph]]:
    """The graph after all the rewrites. For reports, also the graph after each, by the rewrite's name."""
    graph, graphs = graph._replace(nodes=without_dead_code(graph.nodes, graph.outputs)), {}
    for run in REWRITES:
        graph = graphs[run.__name__] = run(graph, backends, decompose)
    return graph, graphs
