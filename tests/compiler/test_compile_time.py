"""Scheduling grows in step with the program. The work is counted in lines of Python run, which no clock can disturb."""

import random
import sys

import pytest
from helpers import reference_step

import minigrad as mg
from minigrad.compiler import dag, fuse, graph, memory, rewrite, schedule
from minigrad.devices.cuda import streams

pytestmark = pytest.mark.slow


def lines_run(function, *modules):
    files, count = {module.__file__ for module in modules}, 0

    def on_line(frame, event, argument):
        nonlocal count
        count += 1
        return on_line

    outer = sys.gettrace()
    sys.settrace(lambda frame, event, argument: on_line if frame.f_code.co_filename in files else None)
    try:
        function()
    finally:
        sys.settrace(outer)
    return count


def training_step(layers):
    step, _, ids, targets = reference_step("meta", layers=layers)
    return lambda: step(ids, targets)


def optimizer_step(count, clip=False):
    parameters = [mg.ones(16, requires_grad=True) for _ in range(count)]
    optimizer = mg.optim.AdamW(parameters)
    for parameter in parameters:
        parameter.grad = mg.ones(16)

    def step():
        if clip:
            mg.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()

    return step


def clipped_step(count):
    return optimizer_step(count, clip=True)


def scaled_as_one_vector(count):
    parameters, utils = [mg.ones(i + 2) for i in range(count)], mg.nn.utils
    return lambda: utils.vector_to_parameters(utils.parameters_to_vector(parameters) * 2, parameters)


@pytest.mark.parametrize(
    ("make_step", "size"), [(training_step, 3), (optimizer_step, 20), (clipped_step, 20), (scaled_as_one_vector, 20)]
)
def test_five_times_the_program_is_five_times_the_scheduling(make_step, size):
    def work(size):
        with mg.device("meta"):
            step = mg.compile(make_step(size))
        return lines_run(lambda: step.explain().arena_bytes, graph, rewrite, dag, fuse, schedule, memory)

    assert work(5 * size) < 5.5 * work(size)


def test_streams_of_large_buffers_that_take_the_place_of_small_ones():
    def work(count):
        small = [streams.Footprint([], [(i, i + 1)]) for i in range(count)]
        large = [streams.Footprint([(0, count)], [(0, count)])] * count
        return lines_run(lambda: streams.assign_streams(small + large), streams)

    assert work(500) < 5.5 * work(100)


@pytest.mark.parametrize("seed", range(20))
def test_the_bounded_search_finds_what_a_full_one_does(seed):
    rng, order = random.Random(seed), dag.Dag()
    for node in range(40):
        order.add(node, rng.sample(range(node), min(node, rng.randrange(3))), rank=node)

    def beyond(node):
        """All that a path of two or more edges leads to."""
        found, frontier = set(), order.after[node]
        while frontier := {later for each in frontier for later in order.after[each]} - found:
            found |= frontier
        return found

    while len(order.after) > 1:
        a, b = rng.sample(list(order.after), 2)
        assert (order.has_detour(a, b), order.has_detour(b, a)) == (b in beyond(a), a in beyond(b))
        if rng.random() < 0.3 and not order.has_path(b, a):
            order.require(a, b)
        elif not order.has_detour(a, b) and not order.has_detour(b, a):
            order.merge(a, b)
