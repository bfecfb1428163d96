"""The workarounds that RL Zoo's scripts need, since they take no manager class and have no flag against downloads.

A script imports those two names from the zoo's modules when it starts, so they are rebound there. No class is changed.
"""

import runpy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import Any, NoReturn

from rl_zoo3 import exp_manager

from sb3_kindle.integrations.zoo_manager import KindleExperimentManager


def _refuse_download(algo: str, env_name: str, folder: str, **_: Any) -> NoReturn:
    raise SystemExit(f"{folder} holds no such {algo} model for {env_name}, and sb3-kindle downloads none. Check -f.")


@contextmanager
def _rebind(module_name: str, name: str, value: Any) -> Iterator[None]:
    module = import_module(module_name)
    original = getattr(module, name)
    setattr(module, name, value)
    try:
        yield
    finally:
        setattr(module, name, original)


def run_script(module_name: str, argv: list[str]) -> None:
    """Run one of the zoo's scripts with ``argv`` as its ``sys.argv``, and restore the rebound names afterwards."""
    with (
        _rebind(sys.__name__, "argv", argv),
        _rebind(exp_manager.__name__, "ExperimentManager", KindleExperimentManager),
        # A model zip can run code, and the zoo fetches a missing one if the path of -f holds "rl-trained-agents".
        _rebind("rl_zoo3.load_from_hub", "download_from_hub", _refuse_download),
    ):
        runpy.run_module(module_name, run_name="__main__")


def select_manager_for_stock_script() -> None:
    """Make the script that is importing the user's ``custom_envs`` use :class:`KindleExperimentManager`."""
    exp_manager.ExperimentManager = KindleExperimentManager  # type: ignore[misc]
