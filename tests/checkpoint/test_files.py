"""Saving loses nothing, and a life that goes on meets new episodes."""

import io
import os
import stat
import subprocess
import sys
import zipfile
from pathlib import Path

import gymnasium as gym
import numba
import numpy as np
import pytest
from agent_tools import Watch, go_on, reloaded, tiny
from toy_envs import Noise

from sb3_kindle import IntrinsicRewardWrapper, Kindle
from sb3_kindle.checkpoint.archive import open_verified
from sb3_kindle.jit import compiled

posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and links")
BLOCKED_SAVE = """
import sys
from pathlib import Path

from sb3_kindle.checkpoint.state import replacing

with replacing(Path(sys.argv[1])) as file:
    file.write(b"incomplete")
    print("writing", flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module")
def model():
    return tiny().learn(32)


@posix_only
def test_a_new_file_has_the_usual_permissions_and_an_old_one_keeps_its_own(model, tmp_path):
    path, plain = tmp_path / "life.zip", tmp_path / "plain"
    plain.touch()
    model.save(path)
    assert path.stat().st_mode == plain.stat().st_mode
    path.chmod(0o600)
    model.save(path)
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


@posix_only
def test_saving_through_a_link_keeps_the_link(model, tmp_path):
    (tmp_path / "latest.zip").symlink_to(tmp_path / "life.zip")
    model.save(tmp_path / "latest")
    assert (tmp_path / "latest.zip").is_symlink()
    assert Kindle.load(tmp_path / "life").num_timesteps == 32


def test_a_file_that_cannot_take_its_place_is_kept_and_named(model, tmp_path):
    (tmp_path / "life.zip").mkdir()
    with pytest.raises(OSError, match="kept as") as refusal:
        model.save(tmp_path / "life")
    kept = Path(str(refusal.value).rpartition("kept as ")[2].removesuffix("."))
    assert Kindle.load(kept).num_timesteps == 32


def test_a_save_removes_the_draft_of_a_killed_process_and_keeps_that_of_a_running_one(model, tmp_path):
    command = [sys.executable, "-c", BLOCKED_SAVE, tmp_path / "model_100_steps.zip"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout.readline() == "writing\n"
        model.save(tmp_path / "model_200_steps.zip")
        assert len(list(tmp_path.glob("*.part"))) == 1
        process.kill()
    model.save(tmp_path / "model_300_steps.zip")
    assert sorted(os.listdir(tmp_path)) == ["model_200_steps.zip", "model_300_steps.zip"]


def corrupt_member(path, name):
    """Flip one bit in the middle of an uncompressed member of a zip."""
    content = bytearray(path.read_bytes())
    with zipfile.ZipFile(path) as archive:
        member = archive.read(name)
        offset = content.index(member, archive.getinfo(name).header_offset)
    content[offset + len(member) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["policy.pth", "policy.optimizer.pth", "data", "kindle_life.pt"])
def test_load_names_the_member_that_fails_its_crc_check(name, model, tmp_path):
    path = tmp_path / "model.zip"
    model.save(path)
    corrupt_member(path, name)
    with pytest.raises(ValueError, match=rf"model\.zip is damaged: its member {name} fails"):
        Kindle.load(path)
    with pytest.raises(ValueError, match="The stream is damaged"):
        Kindle.load(io.BytesIO(path.read_bytes()))


def test_a_wrapper_refuses_a_state_file_with_a_corrupt_tensor(tmp_path):
    path = tmp_path / "wrapper.pt"
    env = IntrinsicRewardWrapper(gym.make("CartPole-v1"))
    env.save(path)
    with zipfile.ZipFile(path) as archive:
        tensors = [info for info in archive.infolist() if "/data/" in info.filename]
    corrupt_member(path, max(tensors, key=lambda info: info.file_size).filename)
    with pytest.raises(ValueError, match=r"wrapper\.pt is damaged"):
        env.load(path)


def test_a_verified_stream_stays_open_at_its_position(model):
    stream = io.BytesIO()
    model.save(stream)
    stream.seek(0)
    with open_verified(stream) as file:
        assert file.tell() == 0
    assert not stream.closed


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_damaged_cache_of_machine_code_is_only_a_miss(pattern, tmp_path, monkeypatch):
    def double(value):
        return 2 * value

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    compiled(double)(1)
    (path,) = tmp_path.rglob(pattern)
    path.write_bytes(path.read_bytes()[:30])
    assert compiled(double)(2) == 4


class GlobalNoise(Noise):
    def reset(self, **keywords):
        super().reset(**keywords)
        return np.random.uniform(-1, 1, 3).astype(np.float32), {}


@pytest.mark.parametrize("make", [Noise, GlobalNoise])
def test_a_seeded_life_that_is_loaded_meets_new_starts_and_the_same_ones_each_time(make):
    def starts(model):
        watch = Watch(step=lambda callback: float(callback.locals["obs_tensor"][0, 0]))
        go_on(model, 32, watch)
        return set(watch.steps[::7])

    model = tiny(make())
    first, later, later_again = starts(model), starts(reloaded(model, make())), starts(reloaded(model, make()))
    assert not first & later
    assert later == later_again
