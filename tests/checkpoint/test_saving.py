import errno
import os
import pickle
import subprocess
import sys
import zipfile

import cloudpickle
import numpy as np
import pytest
import torch as th
from agent_tools import Watch, core_weights, differences, go_on, is_finite, reloaded, tiny, weights, whole_state
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from toy_envs import Masked, Noise

from sb3_kindle import Kindle
from sb3_kindle.checkpoint import state
from sb3_kindle.checkpoint.archive import LIFE_MEMBER
from sb3_kindle.config import EXPLORATION, TASK

# Short enough for every window, probe and scale to be in use after 128 steps.
EVENTFUL = {
    "warmup_steps": 64,
    "extrinsic_weight": 1.0,
    "buffer_size": 100,
    "circuit_kwargs": {"recent_window": 4, "reference_window": 16},
    "policy_kwargs": {"drift_interval": 64},
}
RESUME_THEN_DIE_WHILE_SAVING = """
import os, pickle, torch
from sb3_kindle import Kindle

torch.set_num_threads(1)
with open("env.pkl", "rb") as file:
    model = Kindle.load("model", pickle.load(file), device="cpu", force_reset=False)
model.learn(128, reset_num_timesteps=False).save("resumed")
torch.save = lambda *_, **__: os._exit(9)
model.save("model")
"""


@pytest.fixture(scope="module")
def lived():
    return tiny(make_vec_env("CartPole-v1", 2), **EVENTFUL).learn(128)


@pytest.fixture(scope="module")
def other_process(tmp_path_factory):
    """A model, and the folder in which another process has resumed it and then died in the middle of a save."""
    folder, model = tmp_path_factory.mktemp("run"), tiny(make_vec_env("CartPole-v1", 2), **EVENTFUL).learn(128)
    model.save(folder / "model")
    (folder / "env.pkl").write_bytes(pickle.dumps(model.get_env()))
    result = subprocess.run([sys.executable, "-c", RESUME_THEN_DIE_WHILE_SAVING], cwd=folder, capture_output=True)
    assert result.returncode == 9, result.stderr.decode()
    return model, folder


def test_a_run_resumed_in_a_new_process_matches_the_uninterrupted_one_bit_for_bit(other_process):
    uninterrupted = tiny(make_vec_env("CartPole-v1", 2), **EVENTFUL).learn(256)
    assert not differences(
        whole_state(uninterrupted), whole_state(Kindle.load(other_process[1] / "resumed", device="cpu"))
    )


def test_a_process_killed_while_saving_leaves_the_previous_checkpoint_whole(other_process):
    model, folder = other_process
    assert not differences(whole_state(model), whole_state(Kindle.load(folder / "model", device="cpu")))


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (Masked, {}),
        (lambda: Noise(action_space=spaces.Box(-1, 1, (2,))), {"use_sde": True, "use_rms_prop": True}),
        (lambda: Noise(spaces.Tuple([spaces.Discrete(99), spaces.Box(0, 1)])), {"seed": None}),
    ],
    ids=["masks", "gsde_and_rms_prop", "tuple_without_seed"],
)
def test_a_resumed_run_matches_the_uninterrupted_one(make, settings):
    model = tiny(make_vec_env(make, 2), **EVENTFUL | settings).learn(128)
    resumed = reloaded(model, pickle.loads(pickle.dumps(model.get_env())), force_reset=False)
    assert not differences(whole_state(go_on(model, 128)), whole_state(go_on(resumed, 128)))


@pytest.mark.parametrize("exploration_fraction", ["auto", 0.5])
def test_a_resumed_run_continues_each_episode_with_its_head(exploration_fraction):
    settings = EVENTFUL | {"n_steps": 8, "exploration_fraction": exploration_fraction}
    model = tiny(make_vec_env(Noise, 8), learner_kwargs={"min_head_fraction": 0.4}, **settings).learn(128)
    resumed = reloaded(model, pickle.loads(pickle.dumps(model.get_env())), force_reset=False)
    heads = []
    for each in (model, resumed):
        watch = Watch(step=lambda callback: callback.locals["heads"].tolist())
        go_on(each, 128, watch)
        heads.append(watch.steps)
    assert set(heads[0][0]) == {EXPLORATION, TASK}  # the episodes of 7 steps were saved at their step 2
    assert heads[0] == heads[1]
    assert not differences(whole_state(model), whole_state(resumed))


@pytest.mark.parametrize(("exploration_fraction", "head"), [(0, "task"), (1, "exploration")])
def test_the_chosen_head_is_saved(exploration_fraction, head):
    model = tiny(extrinsic_weight=1, exploration_fraction=exploration_fraction).learn(32)
    assert reloaded(model).diagnostics()["chosen_head"] == head


@pytest.mark.parametrize(("module", "name"), [(th, "save"), (os, "fsync")])
def test_a_full_disk_leaves_the_previous_checkpoint_whole_and_no_litter(module, name, lived, tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    tiny().save(tmp_path / "model")
    before = (tmp_path / "model.zip").read_bytes()
    monkeypatch.setattr(module, name, full)
    with pytest.raises(OSError, match="No space"):
        lived.save(tmp_path / "model")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"model.zip": before}


def test_loading_with_the_same_envs_restores_the_whole_life(lived):
    loaded = reloaded(lived, make_vec_env("CartPole-v1", 2))
    assert not differences(whole_state(lived), whole_state(loaded))
    assert loaded.diagnostics() == lived.diagnostics()


@pytest.mark.parametrize("n_envs", [None, 1, 3])
def test_a_loaded_model_goes_on_with_any_number_of_envs_and_no_second_warm_up(lived, n_envs):
    loaded = reloaded(lived, n_envs and make_vec_env("CartPole-v1", n_envs))
    if n_envs is None:
        loaded.set_env(make_vec_env("CartPole-v1", 1))
    loaded.learn(1)
    assert loaded.diagnostics()["life_steps"] == 128 + 32 * (n_envs or 1)
    assert not th.equal(weights(loaded.policy.action_net), weights(lived.policy.action_net))


def test_without_an_env_a_model_predicts_and_says_why_it_cannot_learn(lived):
    loaded, observations = reloaded(lived), np.random.default_rng(0).normal(size=(50, 4))
    assert np.array_equal(*(model.predict(observations, deterministic=True)[0] for model in (lived, loaded)))
    with pytest.raises(ValueError, match="no env"):
        loaded.learn(1)


def test_the_experience_buffer_can_be_left_out(lived):
    loaded = reloaded(lived, "CartPole-v1", exclude=["experience_buffer"])
    assert loaded.diagnostics() == lived.diagnostics() | {"buffer_len": 0}
    assert go_on(loaded, 32).diagnostics()["buffer_len"] == 32


def test_keywords_of_load_replace_saved_settings(lived):
    settings = {"n_steps": 5, "buffer_size": 40, "learning_rate": 0.0, "homeostasis": [], "credit_horizon": 3}
    loaded = go_on(reloaded(lived, "CartPole-v1", **settings), 1)
    report = loaded.diagnostics()
    assert (loaded.num_timesteps, report["buffer_len"], report["homeostatic_variables"]) == (133, 40, [])
    assert th.equal(core_weights(loaded), core_weights(lived))


@pytest.mark.parametrize("setting", [{"count_capacity": 50}, {"reference_window": 1000}, {"recent_window": 8}], ids=str)
def test_load_does_not_silently_ignore_a_new_size_of_the_circuit(setting, lived):
    with pytest.raises(ValueError, match=next(iter(setting))):
        reloaded(lived, circuit_kwargs=EVENTFUL["circuit_kwargs"] | setting)


def test_a_locally_defined_need_is_saved():
    model = tiny(homeostasis=[{"name": "ache", "target": 0, "tolerance": 1, "read": lambda _: 3.0}])
    assert reloaded(model, "CartPole-v1").learn(32).diagnostics()["reward_homeo"] == -2


def test_a_model_under_vec_normalize_resumes_with_its_statistics(tmp_path):
    model = tiny(VecNormalize(make_vec_env("CartPole-v1", 2))).learn(64)
    model.get_vec_normalize_env().save(tmp_path / "statistics.pkl")
    env = VecNormalize.load(tmp_path / "statistics.pkl", make_vec_env("CartPole-v1", 2))
    loaded = go_on(reloaded(model, env), 64)
    assert loaded.get_vec_normalize_env() is env
    assert loaded.diagnostics()["life_steps"] == 128


def test_a_model_saved_mid_rollout_goes_on():
    watch = Watch(step=lambda callback: callback.n_calls == 40 and reloaded(callback.model, "CartPole-v1"))
    tiny().learn(64, watch)
    assert is_finite(go_on(watch.steps[39], 32))


def test_load_refuses_an_env_with_other_spaces(lived):
    with pytest.raises(ValueError, match="spaces"):
        reloaded(lived, "Acrobot-v1")


@pytest.mark.parametrize("share", [0, 0.5, 0.999])
def test_a_truncated_file_is_called_so(share, lived, tmp_path):
    lived.save(path := tmp_path / "model.zip")
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(ValueError, match=r"model\.zip is truncated"):
        Kindle.load(path)


def test_a_foreign_file_is_called_so(tmp_path):
    PPO("MlpPolicy", "CartPole-v1", device="cpu").save(tmp_path / "ppo")
    with pytest.raises(ValueError, match="not saved by Kindle"):
        Kindle.load(tmp_path / "ppo")


def test_a_newer_file_is_called_so(lived, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(state, "FORMAT_VERSION", state.FORMAT_VERSION + 1)
        lived.save(tmp_path / "model")
    with pytest.raises(ValueError, match=r"newer.*Upgrade"):
        Kindle.load(tmp_path / "model")


def test_kindles_own_state_loads_without_unpickling(lived, tmp_path):
    lived.save(tmp_path / "model")
    with zipfile.ZipFile(tmp_path / "model.zip") as archive, archive.open(LIFE_MEMBER) as member:
        assert th.load(member, weights_only=True)["format_version"] == state.FORMAT_VERSION


def test_weights_that_a_user_assigns_are_the_ones_that_are_trained():
    donor, assigned, copied = tiny(seed=1).policy, tiny(), tiny()
    assigned.policy.load_from_vector(donor.parameters_to_vector())
    for parameter, source in zip(copied.policy.parameters(), donor.parameters(), strict=True):
        parameter.data.copy_(source)
    assert th.equal(weights(assigned.learn(32)), weights(copied.learn(32)))


def test_a_policy_saved_alone_acts_the_same(tmp_path):
    model = tiny("Pendulum-v1", policy_kwargs={"net_arch": [9], "latent_dim": 12}).learn(64)
    model.policy.save(tmp_path / "policy.pt")
    loaded, observations = type(model.policy).load(tmp_path / "policy.pt", "cpu"), np.eye(3)
    assert np.array_equal(*(actor.predict(observations, deterministic=True)[0] for actor in (model, loaded)))


@pytest.mark.parametrize("from_file", [False, True])
def test_set_parameters_copies_weights_and_optimiser_and_training_goes_on(from_file, lived, tmp_path):
    lived.save(tmp_path / "model")
    model = tiny(seed=5)
    model.set_parameters(str(tmp_path / "model") if from_file else lived.get_parameters())
    assert not differences(model.get_parameters(), lived.get_parameters())
    source = weights(lived)
    assert not th.equal(weights(model.learn(32)), source)
    assert th.equal(weights(lived), source)


@pytest.mark.parametrize(
    "env",
    [
        Noise(action_space=spaces.Discrete(4, start=2)),
        Noise(spaces.Dict(a=spaces.Discrete(3), b=spaces.Box(0, 255, (3, 7, 7), np.uint8)), spaces.Box(0, 3, (2,))),
    ],
    ids=["discrete", "dict_to_box"],
)
def test_the_exported_actor_acts_as_predict_does(env):
    model = tiny(make_vec_env(lambda: pickle.loads(pickle.dumps(env)), 4), "MultiInputPolicy").learn(1)
    example, observation = (model.get_env().reset() for _ in range(2))
    exported = th.export.export(model.policy.actor(), (model.policy.obs_to_tensor(example)[0],)).module()
    actions = exported(model.policy.obs_to_tensor(observation)[0]).detach().numpy()
    assert actions == pytest.approx(model.predict(observation, deterministic=True)[0], abs=1e-6)


def test_a_save_clears_away_the_old_drafts_of_killed_ones(lived, tmp_path):
    old, recent = (tmp_path / f".model[1].zip.{name}.part" for name in ("old", "recent"))
    for draft in (old, recent):
        draft.write_text("half a checkpoint")
    os.utime(old, (0, 0))
    lived.save(tmp_path / "model[1].zip")
    assert (old.exists(), recent.exists()) == (False, True)


def test_a_pickled_model_goes_on_as_the_original_does():
    model = tiny().learn(64)
    copy = cloudpickle.loads(cloudpickle.dumps(model))
    assert not differences(*(whole_state(go_on(twin, 64)) for twin in (model, copy)))
