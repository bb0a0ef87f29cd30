"""Joins a Ray cluster, or starts a local one."""

import os
from importlib.util import find_spec

from trainloop.errors import UsageError


def start_ray(address: str | None = None, min_cpus: int = 1) -> None:
    """Join the cluster at `address` or $RAY_ADDRESS, or else start a local one on loopback that reports no usage."""
    if find_spec("ray") is None:
        raise UsageError("Ray is not installed. Install it with: pip install 'ray[train,tune]'")
    address = address or os.environ.get("RAY_ADDRESS")
    if not address:
        os.environ |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    import ray

    if address:
        ray.init(address=address)
    else:
        ray.init(address="local", include_dashboard=False, num_cpus=max(min_cpus, os.cpu_count() or 1))
