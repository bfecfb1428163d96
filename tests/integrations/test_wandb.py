import json
import math
import re
import struct
from pathlib import Path

import pytest
import wandb
import yaml
from PIL import Image
from stable_baselines3.common.callbacks import BaseCallback
from wandb.integration.sb3 import WandbCallback
from wandb.proto.wandb_internal_pb2 import Record
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from sb3_kindle import Kindle, ReportCallback, zoo_configs
from sb3_kindle.integrations import wandb_sweep

BLOCK, HEADER = 32768, 7
WHOLE, LAST = 1, 4
ROLLOUT = 64


def records(folder):
    """What an offline run wrote: a file header, then records that are cut into pieces at the edges of blocks."""
    (path,) = Path(folder).glob("wandb/offline-run-*/*.wandb")
    data, position, pieces = path.read_bytes(), HEADER, b""
    while position < len(data):
        if (left := -position % BLOCK) < HEADER:
            position += left
        _, length, kind = struct.unpack_from("<IHB", data, position)
        pieces += data[position + HEADER : position + HEADER + length]
        position += HEADER + length
        if kind in (WHOLE, LAST):
            yield Record.FromString(pieces)
            pieces = b""


def as_dict(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def history(folder):
    return [as_dict(record.history.item) for record in records(folder) if record.HasField("history")]


def config(folder):
    updates = [(*record.run.config.update, *record.config.update) for record in records(folder)]
    return as_dict(item for items in updates for item in items)


def by_step(rows):
    steps = {}
    for row in rows:
        if "global_step" in row:
            steps.setdefault(int(row["global_step"]), {}).update(row)
    return steps


class Truth(BaseCallback):
    """The model's diagnostics after each update, by step."""

    def __init__(self):
        super().__init__()
        self.after = {}

    def _on_step(self):
        return True

    def _on_rollout_start(self):
        self.after.setdefault(self.model.num_timesteps, self.model.diagnostics())

    _on_training_end = _on_rollout_start


@pytest.fixture(scope="module")
def tracked(sealed, tmp_path_factory):
    """A life in two envs under the stock callback."""
    folder, truth = tmp_path_factory.mktemp("tracked"), Truth()
    with wandb.init(dir=folder, sync_tensorboard=True):
        settings = {"n_steps": ROLLOUT, "n_epochs": 2, "warmup_steps": 0, "novelty_weight": 0.25, "seed": 0}
        settings |= {"q_coef": 1, "replay_ratio": 2, "policy_kwargs": {"drift_interval": ROLLOUT}}
        model = Kindle("MlpPolicy", "CartPole-v1", tensorboard_log=str(folder / "board"), **settings)
        model.learn(3 * ROLLOUT, [WandbCallback(gradient_save_freq=2, model_save_path=folder / "saved"), truth])
        model.switch_env("Taxi-v4")
        model.learn(3 * ROLLOUT, [WandbCallback(model_save_path=folder / "saved"), truth], reset_num_timesteps=False)
    wandb.teardown()
    return folder, truth.after


def test_every_diagnostic_arrives_as_a_scalar_at_its_step_across_a_switch(tracked):
    folder, truth = tracked
    steps = by_step(history(folder))
    assert sorted(steps) == list(range(ROLLOUT, 7 * ROLLOUT, ROLLOUT))
    assert [steps[step]["kindle/env_number"] for step in sorted(steps)] == [0, 0, 0, 1, 1, 1]
    for step, row in steps.items():
        expected = {name: value for name, value in truth[step].items() if isinstance(value, int | float)}
        # What has not been measured yet is 0 in diagnostics(), and is not logged.
        assert {name: row.get(f"kindle/{name}", 0) for name in expected} == pytest.approx(expected, rel=1e-5)
    # No episode of the second env has ended, so neither head has a return.
    unlogged = {f"kindle/{name}" for name in expected} - set(steps[6 * ROLLOUT])
    assert unlogged == {"kindle/return_task", "kindle/return_exploration"}


def test_gradients_and_parameters_of_every_network_are_logged(tracked):
    # W&B puts a number before the names of every model but the first that it watches in a process.
    keys = {re.sub(r"/graph_\d+", "/", key) for row in history(tracked[0]) for key in row}
    logged = {tuple(key.replace("/", ".").split(".")[:2]) for key in keys}
    networks = ("encoder", "world_model", "credit_assigner", "action_net", "value_net")
    assert {(kind, network) for kind in ("gradients", "parameters") for network in networks} <= logged


def test_the_config_is_readable(tracked):
    written = config(tracked[0])
    assert (written["algo"], written["novelty_weight"], written["n_steps"]) == ("Kindle", 0.25, ROLLOUT)
    # The policy is shown layer by layer, as SB3's own are.
    assert {key for key, value in written.items() if len(str(value)) > 1000} <= {"policy", "_wandb"}


def test_the_saved_model_holds_the_whole_life(tracked):
    folder, truth = tracked
    (uploaded,) = folder.glob("wandb/offline-run-*/files/model.zip")
    assert Kindle.load(uploaded).diagnostics() == truth[6 * ROLLOUT]


def test_the_zoo_tracks_a_run(zoo):
    run = zoo.train("--track", novelty_weight=0.25)
    zoo.call(wandb.teardown)
    steps = by_step(history(zoo.folder))
    assert config(zoo.folder)["saved_hyperparams"]["novelty_weight"] == 0.25
    assert {step: row["kindle/loss_world_model"] for step, row in steps.items()} == pytest.approx(
        {row["timesteps"]: row["loss_world_model"] for row in run.diagnostics}
    )


def test_a_run_of_the_shipped_sweep_uses_the_drawn_keywords_and_logs_the_metric(zoo):
    sweep = yaml.safe_load(Path(zoo_configs.__file__).with_name("sweeps").joinpath("wandb.yml").read_text())
    # Drawn here, because W&B's own sampler needs NumPy 1.
    ranges = sweep["parameters"]
    assert all(span["distribution"] == "log_uniform_values" and span["min"] < span["max"] for span in ranges.values())
    drawn = {key: {"value": math.sqrt(span["min"] * span["max"])} for key, span in ranges.items()}
    (as_json,) = create_sweep_command_args({"args": drawn})["args_json"]
    start = ["${env}", "${interpreter}", "-m", "${program}", "${args_json}"]
    assert (sweep["command"][: len(start)], sweep["program"]) == (start, wandb_sweep.__name__)

    zoo.output_of(wandb_sweep.main, [as_json, *sweep["command"][len(start) :], "-n", "500"])
    zoo.call(wandb.teardown)
    model = Kindle.load(*zoo.folder.glob("logs/kindle/*/CartPole-v1.zip"))
    used = vars(model) | {"learning_rate": model.lr_schedule(1)}
    assert {key: used[key] for key in drawn} == {key: choice["value"] for key, choice in drawn.items()}
    assert any(sweep["metric"]["name"] in row for row in history(zoo.folder))


def test_the_reports_figures_and_the_video_arrive_as_media(sealed, tmp_path):
    callback = ReportCallback(maps={"x": 0, "energy": 25}, times=1, video_env="Kindle/GridWorld-v0", video_steps=3)
    with wandb.init(dir=tmp_path, sync_tensorboard=True):
        model = Kindle("MlpPolicy", "Kindle/GridWorld-v0", n_steps=ROLLOUT, tensorboard_log=str(tmp_path / "board"))
        model.learn(ROLLOUT, callback)
    wandb.teardown()
    media = {key.split(".")[0] for key in by_step(history(tmp_path))[ROLLOUT] if key.startswith("explain/")}
    assert media == {f"explain/{name}" for name in ("behaviour", "payments", "maps", "video")}
    [video] = tmp_path.glob("wandb/offline-run-*/files/media/**/*.gif")
    assert Image.open(video).n_frames == 3
