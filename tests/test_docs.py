"""The manual's examples run, its links lead somewhere, and its defaults are the code's."""

import ast
import inspect
import re
import runpy
import sys
from pathlib import Path

import pytest
from stable_baselines3 import PPO, SAC

from sb3_kindle import Kindle
from sb3_kindle.config import CircuitConfig, LearnerConfig
from sb3_kindle.policies import KindlePolicy

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# These examples need processes or packages of their own. Their own tests run them.
RUN_ELSEWHERE = ("ray.md", "compare.md", "open-worlds.md", "simulators.md")
EXAMPLE_PAGES = [page for page in PAGES if "```python" in page.read_text() and page.name not in RUN_ELSEWHERE]


@pytest.mark.slow
@pytest.mark.parametrize("page", EXAMPLE_PAGES, ids=lambda page: page.name)
def test_the_examples_run_in_order_and_train(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for kind in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{kind}_DIR", str(tmp_path))
    trained = []
    for algorithm in (Kindle, PPO, SAC):

        def briefly(self, total_timesteps=0, *arguments, learn=algorithm.learn, **keywords):
            trained.append(learn(self, 128, *arguments, **keywords))
            return self

        monkeypatch.setattr(algorithm, "learn", briefly)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    exec(compile(code, page.name, "exec"), {"__name__": "example"})
    assert trained and all(model.num_timesteps >= 128 for model in trained)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_a_file_and_heading(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_api_pages_defaults_are_the_codes():
    defaults = {
        name: parameter.default
        for owner in (CircuitConfig, LearnerConfig, KindlePolicy, Kindle)
        for name, parameter in inspect.signature(owner).parameters.items()
    }
    rows = re.findall(r"^\| `(\w+)` \| `([^`]+)` \|", (ROOT / "docs/api.md").read_text(), re.MULTILINE)
    assert len(rows) > 30
    assert {name: ast.literal_eval(text) for name, text in rows} == {name: defaults[name] for name, _ in rows}


def test_the_cartpole_script_reports_its_length_and_never_overwrites_a_run(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["cartpole.py", "--steps", "256", "--folder", str(tmp_path)])
    for number in (1, 2):
        runpy.run_path(str(ROOT / "examples/cartpole.py"))
        *_, length, place = capsys.readouterr().out.splitlines()
        assert length.startswith("Mean episode length") and place.endswith(f"{number}/model.zip")
        assert Kindle.load(tmp_path / f"{number}/model.zip").tasks.steps == 256
