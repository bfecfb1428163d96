"""The package is installed into new venvs. They borrow this one's other packages, so that nothing is downloaded."""

import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]
FOLDERS = {"sb3_kindle": "sb3_kindle", "zoo_configs": "sb3_kindle/zoo_configs"}
OFFLINE = ("--no-index", "--no-build-isolation", "--no-cache-dir")
MAIN_JOB = """
import runpy, sb3_kindle
model = runpy.run_path("cartpole.py")["model"]
print(sb3_kindle.__file__, model.num_timesteps)
"""


def run(folder, *command, succeeds=True):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert (result.returncode == 0) == succeeds, result.stdout + result.stderr
    return result


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the files as they are now, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    for name in FOLDERS:
        shutil.copytree(CHECKOUT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(CHECKOUT / name, folder)
    git = ("git", "-c", "user.name=Test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for step in (["init"], ["add", "."], ["commit", "-m", "Everything"]):
        run(folder, *git, *step)
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(folder, sys.executable, "-m", "pip", "wheel", *OFFLINE, "--no-deps", repository)
    return next(folder.glob("*.whl"))


def install(folder, requirement, without=()):
    """Makes a venv with every package of this one but Kindle and those left out, and installs into it."""
    venv.create(folder / "venv", symlinks=True)
    (packages,) = folder.glob("venv/lib/python*/site-packages")
    for source in Path(sysconfig.get_path("purelib")).iterdir():
        if "sb3_kindle" not in source.name and not source.name.startswith(without):
            (packages / source.name).symlink_to(source)
    run(folder, "venv/bin/python", "-m", "pip", "install", *OFFLINE, requirement)


def test_the_wheel_holds_every_file_of_the_package_and_the_configs(repository, wheel):
    expected = {
        f"{place}/{path.relative_to(repository / name).as_posix()}"
        for name, place in FOLDERS.items()
        for path in (repository / name).rglob("*.*")
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == expected


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_install_outside_the_checkout_runs_the_main_job(repository, wheel, tmp_path, source):
    install(tmp_path, wheel if source == "wheel" else f"git+{repository.as_uri()}")
    shutil.copy(CHECKOUT / "examples/cartpole.py", tmp_path)
    *_, last_line = run(tmp_path, "venv/bin/python", "-c", MAIN_JOB, "--steps", "256").stdout.splitlines()
    location, steps = last_line.rsplit(maxsplit=1)
    assert Path(location).is_relative_to(tmp_path)
    assert steps == "256"


def test_an_install_outside_the_checkout_trains_with_its_own_zoo_config(needs_zoo, sealed, wheel, tmp_path):
    install(tmp_path, f"{wheel}[zoo]")
    output = run(tmp_path, "venv/bin/sb3-kindle", "train", "--env", "CartPole-v1", "-n", "100").stdout
    (config,) = tmp_path.glob("venv/lib/python*/site-packages/sb3_kindle/zoo_configs/kindle.yml")
    assert str(config) in output
    assert (tmp_path / "logs/kindle/CartPole-v1_1/CartPole-v1.zip").is_file()


@pytest.mark.parametrize(("extra", "without"), [("zoo", ("rl_zoo3", "yaml")), ("wandb", ("wandb",))])
def test_a_missing_extra_is_named_with_its_install_command(request, sealed, wheel, tmp_path, extra, without):
    if extra != "zoo":
        request.getfixturevalue("needs_zoo")
    install(tmp_path, wheel, without)
    message = run(tmp_path, "venv/bin/sb3-kindle", "train", "--track", succeeds=False).stderr
    assert f'pip install ".[{extra}]"' in message
    assert "Traceback" not in message
