"""A private Ray cluster on loopback, whose nodes each have their own disk under `~`."""

import os
import secrets
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import ray
from ray.cluster_utils import Cluster

SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this keeps Ray on loopback everywhere, and stops it from finding its own
    # address by a route to a public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "OMP_NUM_THREADS": "1",
    "PYTHONPATH": str(Path(__file__).parents[2]),
}


class Nodes:
    def __init__(self, cluster, root):
        self.cluster, self.root, self.running = cluster, root, {}

    def start(self, disk, **head):
        (self.root / disk).mkdir(exist_ok=True)
        with patch.dict(os.environ, HOME=str(self.root / disk)):
            self.running[disk] = self.cluster.add_node(
                node_ip_address="127.0.0.1",
                num_cpus=1,
                resources={"TPU": 0},  # on finding one, Ray would ask a cloud's metadata service
                object_store_memory=100 * 2**20,
                include_log_monitor=False,
                **head,
            )

    def lose(self, disk):
        self.cluster.remove_node(self.running.pop(disk))

    def files(self, pattern):
        """Matching files on any node's disk, in the order of their names."""
        return sorted(self.root.glob(f"[ab]/{pattern}"), key=lambda path: path.name)


@contextmanager
def two_nodes():
    with ExitStack() as stack:
        root = Path(stack.enter_context(TemporaryDirectory(prefix="hei")))  # short, for sockets
        private = {
            "RAY_TMPDIR": str(root),
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(),
        }
        stack.enter_context(patch.dict(os.environ, SETTINGS | private))
        stack.enter_context(patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False))
        # Even with the dashboard and usage reports off, Ray starts an API server that asks three
        # clouds' metadata services where it is, and reports that reporting is off.
        stack.enter_context(patch("ray._private.node.Node.start_api_server"))
        # Unlike `ray.init`, a `Cluster` leaves an exit hook that holds each node's gRPC client. A
        # child of `multiprocessing` clears such hooks, and crashes as it destroys a client whose
        # threads it lacks. The nodes still die with this process.
        stack.enter_context(patch("ray._private.node.Node._register_shutdown_hooks"))
        nodes = Nodes(Cluster(), root)
        stack.callback(nodes.cluster.shutdown)
        nodes.start("a", include_dashboard=False, no_monitor=True)
        nodes.start("b")
        stack.callback(ray.shutdown)
        ray.init(nodes.cluster.address, log_to_driver=False)
        yield nodes
