import os
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch as th
from hypothesis import HealthCheck, settings

# The networks are tiny, so more threads only add overhead, and sums would depend on their number.
th.set_num_threads(1)

settings.register_profile(
    "repeatable",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=20,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("repeatable")


TEST_DIRECTORY = Path(__file__).parent
# CI runs these on the oldest Python and torch too. They cover what depends on the version: SB3's interface, the
# networks, pickling, torch.export and torch.compile.
SMOKE_FILES = (
    "test_compile.py",
    "test_export.py",
    "test_fixtures.py",
    "test_saving.py",
    "test_sb3_contract.py",
    "test_spaces.py",
    "test_wrapper_state.py",
)


def pytest_configure():
    missing = [name for name in SMOKE_FILES if not any(TEST_DIRECTORY.rglob(name))]
    if missing:
        raise pytest.UsageError(f"SMOKE_FILES in {__file__} names missing files: {missing}. Update it.")


def pytest_itemcollected(item):
    if item.path.name in SMOKE_FILES and not item.get_closest_marker("slow"):
        item.add_marker("smoke")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not th.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def needs_zoo():
    if not find_spec("rl_zoo3"):
        pytest.skip("needs RL Zoo, whose Pillow is built with a C compiler on Python 3.15")


@pytest.fixture(scope="session")
def needs_compiler():
    if not any(map(shutil.which, [os.environ["CXX"]] if "CXX" in os.environ else ["g++", "clang++"])):
        pytest.skip("needs a C++ compiler for torch.compile")


def refuse_skip(report):
    """CI installs everything and sets KINDLE_NO_SKIPS=1, under which only the lack of a GPU excuses a test."""
    if os.environ.get("KINDLE_NO_SKIPS") == "1" and report.skipped and not hasattr(report, "wasxfail"):
        _, _, reason = report.longrepr
        if "needs a GPU" not in reason:
            report.outcome, report.longrepr = "failed", f"{reason}\nKINDLE_NO_SKIPS=1 allows no such skip."
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return refuse_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return refuse_skip((yield))
