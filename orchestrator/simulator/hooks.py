"""Hooks, through which checks, traces and the planner watch a simulated cluster.

ClusterHooks (in `cluster`) has all of them, with WorkerHooks and LinkHooks as its parts.
"""

from collections.abc import Callable
from typing import Generic, ParamSpec

Arguments = ParamSpec("Arguments")


class Hook(Generic[Arguments]):
    """A list of listeners, which are called in the order that they were added.

    A listener must not call the cluster, other than through the clock.
    """

    def __init__(self) -> None:
        self._listeners: list[Callable[Arguments, object]] = []

    def add(self, listener: Callable[Arguments, object]) -> None:
        self._listeners.append(listener)

    def fire(self, *arguments: Arguments.args, **keywords: Arguments.kwargs) -> None:
        for listener in self._listeners:
            listener(*arguments, **keywords)
