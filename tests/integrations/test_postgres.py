import os
import shutil
import socket
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

N_WORKERS, TRIALS_EACH = 2, 2


@pytest.fixture
def database():
    """The URL of a new PostgreSQL server on loopback."""
    # Debian keeps the server's programs off the PATH.
    folders = [*map(str, Path("/usr/lib/postgresql").glob("*/bin")), os.environ["PATH"]]
    pg_ctl = shutil.which("pg_ctl", path=os.pathsep.join(folders))
    if pg_ctl is None:
        pytest.skip("needs a PostgreSQL server: apt-get install postgresql")
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    # The server refuses to run as root, and another user cannot enter pytest's folders.
    user = "nobody" if hasattr(os, "geteuid") and os.geteuid() == 0 else None
    with TemporaryDirectory() as folder:
        if user:
            shutil.chown(folder, user)

        def control(*arguments):
            subprocess.run([pg_ctl, "--pgdata=data", *arguments], cwd=folder, user=user, check=True)

        control("initdb", "--options=--username=optuna --auth=trust --encoding=UTF8 --no-sync")
        control("start", "--log=log", f"--options=-h 127.0.0.1 -p {port} -k '' -F")
        try:
            yield f"postgresql+psycopg://optuna@127.0.0.1:{port}/postgres"
        finally:
            control("stop", "--mode=immediate")


def test_workers_share_one_study(needs_zoo, sealed, database, tmp_path):
    import optuna

    study = optuna.create_study(storage=database, study_name="shared", direction="maximize")
    command = [sys.executable, "-m", "sb3_kindle.cli", "train", "--optimize", "--no-optim-plots", "--uuid"]
    command += ["--storage", database, "--study-name", "shared", "--n-trials", str(TRIALS_EACH)]
    command += ["-n", "64", "--eval-episodes", "1", "--hyperparams", "n_envs:1"]
    workers = [subprocess.Popen([*command, "--seed", str(seed)], cwd=tmp_path) for seed in range(N_WORKERS)]
    try:
        assert [worker.wait(timeout=600) for worker in workers] == [0] * N_WORKERS
    finally:
        for worker in workers:
            worker.kill()

    trials = study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
    assert len({trial.params["novelty_weight"] for trial in trials}) == N_WORKERS * TRIALS_EACH
    # Each worker names the folder of a trial's diagnostics by its number in the study.
    numbers = sorted(path.name for path in tmp_path.glob("logs/kindle/*/trial_*"))
    assert numbers == [f"trial_{trial.number}" for trial in trials]
