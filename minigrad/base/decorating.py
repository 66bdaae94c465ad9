"""A context manager as a decorator. Unlike `contextlib.ContextDecorator`, it also serves generators."""

import functools
import inspect
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager
from typing import Any


def run_inside(context: AbstractContextManager[Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, with each of its calls inside `with context:`."""

    @functools.wraps(function)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with context:
            return function(*args, **kwargs)

    @functools.wraps(function)
    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        """The context holds while it runs, and not while it waits at a `yield`."""
        running = function(*args, **kwargs)
        resume, given = running.send, None
        while True:
            try:
                with context:
                    item = resume(given)
            except StopIteration as stop:
                return stop.value
            try:
                resume, given = running.send, (yield item)
            except BaseException as error:  # close() among them
                resume, given = running.throw, error

    return generator if inspect.isgeneratorfunction(function) else wrapper
