"""A Ray cluster on this machine that contacts no other."""

import os
import site
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sb3_kindle.integrations.extras import require

# Read when Ray is imported, on every system. Without it Ray finds its own address by routing to a public DNS server,
# and listens on that address.
LOOPBACK_SWITCH = "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"


@cache
def _home() -> TemporaryDirectory[str]:
    """One for the whole process, because Ray keeps its token there and writes it only for the first cluster."""
    home = TemporaryDirectory()
    # Unless it finds this file, Ray asks the clouds' metadata addresses where it runs, even with reporting off.
    Path(home.name, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return home


@contextmanager
def _environment(**values: str) -> Iterator[None]:
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)


@contextmanager
def local_cluster(num_cpus: int | None = None, **options: Any) -> Iterator[None]:
    """Run Ray on loopback, with no dashboard, usage report or query of a cloud's metadata service.

    Enter it before Ray is first imported. Its workers have an empty home folder.

    :param num_cpus: What the cluster offers; by default the machine's.
    :param options: For ``ray.init``.
    """
    if "ray" in sys.modules and os.environ.get(LOOPBACK_SWITCH) != "0":
        raise RuntimeError(
            f"Ray was imported and would listen beyond loopback. Import it later, or set {LOOPBACK_SWITCH}=0 first."
        )
    os.environ[LOOPBACK_SWITCH] = "0"
    ray = require("ray", "ray")
    homes = {"HOME": _home().name, "USERPROFILE": _home().name, "PYTHONUSERBASE": site.getuserbase()}
    with _environment(RAY_USAGE_STATS_ENABLED="0", **homes):
        # Looking for TPUs can query a metadata address too.
        resources = {"TPU": 0} | options.pop("resources", {})
        ray.init("local", num_cpus=num_cpus, resources=resources, include_dashboard=False, **options)
    try:
        yield
    finally:
        ray.shutdown()
