"""What we ask of Ray: named actors, and calls whose failures are this package's errors."""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from hei_store.model.errors import InputError, StorageError

type Actor = Any
_NAMESPACE = "hei_store"
RETRIES = 8  # of a call that waits for a restart; Ray backs off between them


def on_node(node: str) -> dict[str, Any]:
    return {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, soft=False)}


def named(kind: Any, name: str, **options: Any) -> Actor:
    """The actor with this name, which is also its one argument. It starts if it is not running."""
    lasting = {"lifetime": "detached", "max_restarts": -1, "get_if_exists": True}
    return kind.options(name=name, namespace=_NAMESPACE, **lasting, **options).remote(name)


def running() -> dict[str, Actor]:
    """All of our actors in the cluster, by name."""
    found = {}
    for entry in ray.util.list_named_actors(all_namespaces=True):
        if entry["namespace"] == _NAMESPACE:
            try:
                found[entry["name"]] = ray.get_actor(entry["name"], _NAMESPACE)
            except ValueError:  # it has just stopped
                continue
    return found


def results(replies: Sequence[Any], label: str, each: int = 1) -> list[Any]:
    """Wait for every reply, even after a failure, so that no work is left in flight.

    An actor's own error is raised as it is. `label` names the actor that failed, by `{index}`,
    where `each` actor has so many of the replies.
    """
    values: list[Any] = []
    try:
        for reply in replies:
            values.append(ray.get(reply))
    except RayError as error:
        ray.wait(list(replies), num_returns=len(replies), fetch_local=False)
        if isinstance(error, RayTaskError) and not isinstance(error.cause, RayError):
            raise error.cause from None
        who = label.replace("{index}", str(len(values) // each))
        raise StorageError(f"{who} is down. Try again once it is back. Ray says: {error}") from None
    return values


def packed(work: Callable[..., Any], *arguments: Any) -> bytes:
    """A call, serialised once however many shards it goes to."""
    try:
        return bytes(cloudpickle.dumps((work, arguments)))  # type: ignore[no-untyped-call]
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(
            f"The call cannot go to the shards: {error}. Use a dict filter."
        ) from error


def run_packed(call: bytes, subject: object) -> Any:
    """Make a `packed` call, as a method of `subject`."""
    try:
        work, arguments = pickle.loads(call)
    except ImportError as error:
        raise InputError(f"A shard cannot load the filter: {error}. Use a dict filter.") from error
    return work(subject, *arguments)
