"""The async forms of blocking methods, which both frameworks ask for."""

from asyncio import to_thread
from collections.abc import Callable, Coroutine
from functools import wraps
from typing import Any


def threaded[T](method: Callable[..., T]) -> Callable[..., Coroutine[Any, Any, T]]:
    """An async method that runs `method`, or a subclass's override of it, on another thread."""

    @wraps(method)
    async def run(self: object, /, *args: Any, **kwargs: Any) -> T:
        bound: Callable[..., T] = getattr(self, method.__name__)
        return await to_thread(bound, *args, **kwargs)

    return run
