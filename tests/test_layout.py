import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "sb3_kindle"
LAYERS = [
    {"arrays", "checks", "jit", "lazy"},
    {"config", "stats", "accelerate", "layout", "defaults"},
    {"models", "circuit", "data", "envs", "checkpoint", "collect"},
    {"policies", "drives"},
    {"tasks"},
    # A dotted name is a module that is in a higher layer than the rest of its package.
    {"learner", "diagnostics", "settings"}
    | {"collect.evaluation", "collect.loop", "collect.reader", "collect.recorder", "collect.sb3_buffer"},
    {"export"},
    {"kindle", "lifelong", "wrappers"},
    {"cli", "report", "video", "integrations", "experiments", "zoo_configs"},
]
HEIGHTS = {part: height for height, parts in enumerate(LAYERS) for part in parts}


def find_part(path):
    """The part that a module belongs to, from the components of its name within the package."""
    module = ".".join(path[:2])
    return module if module in HEIGHTS else path[0]


def imported_parts(part):
    files = [
        file for file in PACKAGE.rglob("*.py") if find_part(file.relative_to(PACKAGE).with_suffix("").parts) == part
    ]
    imports = [
        node for file in files for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom)
    ]
    paths = [f"{node.module}.{alias.name}".split(".") for node in imports for alias in node.names]
    return {find_part(path[1:]) for path in paths if path[0] == "sb3_kindle"}


def test_every_part_has_a_layer():
    assert {path.stem for path in PACKAGE.iterdir() if not path.name.startswith(("_", "py."))} <= set(HEIGHTS)


@pytest.mark.parametrize("part", sorted(HEIGHTS))
def test_imports_point_down(part):
    assert not {other for other in imported_parts(part) if HEIGHTS.get(other, len(LAYERS) - 1) > HEIGHTS[part]}


def test_the_agent_and_the_wrappers_do_not_import_each_other():
    assert "wrappers" not in imported_parts("kindle") | imported_parts("lifelong")
    assert not {"kindle", "lifelong"} & imported_parts("wrappers")
