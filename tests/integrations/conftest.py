import json
import multiprocessing
import os
import zipfile
from concurrent.futures import ProcessPoolExecutor
from itertools import count
from pathlib import Path

import pytest

from sb3_kindle.cli import main

# No test reaches a server of W&B's or a model hub, or opens a window.
SEALED = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "HF_HUB_OFFLINE": "1",
    "MPLBACKEND": "agg",
    "SDL_VIDEODRIVER": "dummy",
    "SDL_AUDIODRIVER": "dummy",
    "OMP_NUM_THREADS": "1",
    "PYTHONUNBUFFERED": "1",
}
# Two short rollouts, with the policy learning from the first.
TINY = {"n_envs": 2, "n_steps": 32, "n_epochs": 1, "warmup_steps": 0}


@pytest.fixture(scope="session")
def sealed(tmp_path_factory):
    home = tmp_path_factory.mktemp("wandb_home")
    folders = {f"WANDB_{kind}_DIR": str(home) for kind in ("CACHE", "CONFIG", "DATA")}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in (SEALED | folders).items():
            patch.setenv(name, value)
        yield


@pytest.fixture(scope="session")
def zoo_process(needs_zoo, sealed):
    """Importing the zoo replaces Gymnasium's TimeLimit for good, so one other process runs it for all tests."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        # It must not inherit a W&B service that another test has started, and will stop.
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("WANDB_SERVICE", raising=False)
            pool.submit(int).result()
        yield pool


class Run:
    """What a training run left in its folder."""

    def __init__(self, folder):
        self.folder = folder
        self.model = folder / f"{folder.name.rpartition('_')[0]}.zip"

    @property
    def settings(self):
        with zipfile.ZipFile(self.model) as archive:
            return json.loads(archive.read("data"))

    @property
    def weights(self):
        with zipfile.ZipFile(self.model) as archive:
            return archive.read("policy.pth")

    @property
    def diagnostics(self):
        return [json.loads(line) for line in (self.folder / "diagnostics.jsonl").read_text().splitlines()]


class Zoo:
    """Runs ``sb3-kindle`` in a folder, in the zoo's process."""

    def __init__(self, pool, folder):
        self.pool, self.folder, self._calls = pool, folder, count()

    def call(self, function, *arguments):
        return self.pool.submit(function, *arguments).result(timeout=900)

    def output_of(self, function, *arguments):
        path = self.folder / f"output_{next(self._calls)}.txt"
        self.call(os.chdir, self.folder)
        descriptor = self.call(os.open, path, os.O_WRONLY | os.O_CREAT)
        self.call(os.dup2, descriptor, 1)
        self.call(os.close, descriptor)
        self.call(function, *arguments)
        return path.read_text()

    def __call__(self, *arguments):
        return self.output_of(main, list(map(str, arguments)))

    def train(self, *flags, steps=128, tiny=TINY, **keywords):
        pairs = [f"{key}:{value!r}" for key, value in (tiny | keywords).items()]
        budget = ["-n", steps] if steps else []
        overrides = ["--hyperparams", *pairs] if pairs else []
        output = self("train", "--seed", 0, "--eval-freq", -1, *budget, *flags, *overrides)
        return Run(self.folder / Path(output.rpartition("Saving to ")[2].splitlines()[0]))


@pytest.fixture
def zoo(zoo_process, tmp_path):
    return Zoo(zoo_process, tmp_path)
