import os
import re
import signal
import sys
import time
from importlib.util import find_spec
from pathlib import Path

import gymnasium as gym
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.monitor import Monitor

from sb3_kindle import IntrinsicRewardCallback, IntrinsicRewardWrapper, Kindle, VecIntrinsicReward
from sb3_kindle.collect.access import on_each_env
from sb3_kindle.integrations.ray_env import RayVecEnv
from sb3_kindle.integrations.ray_local import LOOPBACK_SWITCH, local_cluster
from sb3_kindle.integrations.ray_worker import WorkerLostError

HERE = Path(__file__).parent
N_ENVS = 3
ACTIONS = np.zeros((N_ENVS, 1), np.float32)
pytestmark = [
    pytest.mark.filterwarnings("ignore:The Ray worker"),
    pytest.mark.skipif(not find_spec("ray"), reason="needs Ray, which has no build for Python 3.15"),
]
# For good, because the tests run in any order and Ray stays imported.
os.environ[LOOPBACK_SWITCH] = "0"


class Fragile(gym.Env):
    """Counts from 0 to 5 and ends. It can be told to fail at a later step."""

    observation_space = spaces.Dict({"count": spaces.Box(0, 5, (1,)), "noise": spaces.Box(0, 1, (1,))})
    action_space = spaces.Box(-1, 1, (1,))
    render_mode = "rgb_array"
    homeostatic_variables = ({"name": "fuel", "target": 5, "tolerance": 1, "info_key": "fuel"},)
    fault, steps_left = None, 0

    def observe(self):
        return {"count": np.float32([self.count]), "noise": np.float32([self.np_random.random()])}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count = (options or {}).get("count", 0)
        return self.observe(), {"start": self.count}

    def step(self, action):
        action.clip(-1, 1, out=action)
        self.steps_left -= 1
        if self.steps_left == 0:
            {"crash": lambda: os._exit(1), "hang": lambda: time.sleep(600), "raise": lambda: 1 / 0}[self.fault]()
        self.count += 1
        return self.observe(), float(action[0]), self.count == 5, False, {"fuel": 5 - self.count}

    def render(self):
        return np.full((2, 2, 3), self.count, np.uint8)

    def fail(self, fault, at_step=1):
        self.fault, self.steps_left = fault, at_step

    def pid(self):
        return os.getpid()


def on_ray(make=Fragile, n_envs=N_ENVS, **keywords):
    return make_vec_env(make, n_envs, seed=0, vec_env_cls=RayVecEnv, vec_env_kwargs=keywords)


@pytest.fixture(scope="class")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        # The workers import this file for its env.
        patch.setenv("PYTHONPATH", str(HERE), prepend=os.pathsep)
        with local_cluster(2):
            yield


@pytest.fixture(scope="class")
def shared(cluster):
    env = on_ray()
    yield env
    env.close()


@pytest.fixture
def env(shared):
    """Envs 0 and 1 on one worker and env 2 on another, just reset."""
    shared.seed(0)
    shared.reset()
    return shared


class TestOnACluster:
    def test_the_cluster_listens_on_loopback_only(self, env):
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        sockets = [socket for process in processes if process.is_running() for socket in process.net_connections()]
        addresses = {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN}
        assert {address.removeprefix("::ffff:") for address in addresses} == {"127.0.0.1"}

    def test_it_gives_what_a_dummy_vec_env_gives(self, env):
        def history(venv):
            venv.seed(3)
            venv.set_options([{"count": n} for n in range(N_ENVS)])
            found = [venv.reset(), list(venv.reset_infos)]
            for actions in np.random.default_rng(0).uniform(-2, 2, (12, N_ENVS, 1)):
                result = venv.step(actions)
                for info in result[3]:
                    info.get("episode", {}).pop("t", None)
                found += [result, list(venv.reset_infos), venv.get_images()]
            return found

        np.testing.assert_equal(history(env), history(make_vec_env(Fragile, N_ENVS)))

    def test_attributes_and_methods_reach_the_envs_that_are_named(self, env):
        for env_index in range(N_ENVS):
            env.set_attr("label", env_index, env_index)
        first, second, third = env.env_method("pid")
        assert first == second != third
        assert env.get_attr("label", [2, 0, -2]) == [2, 0, 1]
        assert (env.has_attr("label"), env.has_attr("absent")) == (True, False)
        assert env.env_is_wrapped(Monitor) == [True] * N_ENVS

    def test_an_error_in_an_env_is_raised_and_costs_no_worker(self, env):
        pids = env.env_method("pid")
        env.env_method("fail", "raise", indices=2)
        with pytest.raises(ZeroDivisionError):
            env.step(ACTIONS)
        assert env.env_method("pid") == pids

    @pytest.mark.parametrize("noticed_in", ["a step", "another call"])
    def test_a_killed_worker_truncates_its_own_episodes_and_is_replaced(self, env, noticed_in):
        env.set_attr("difficulty", noticed_in, 1)
        env.seed(0)
        first, n_lost = env.reset(), env.n_lost_workers
        last = env.step(ACTIONS)[0]
        os.kill(env.env_method("pid")[0], signal.SIGKILL)
        with pytest.warns(UserWarning, match="envs 0 to 1 is gone"):
            if noticed_in == "another call":
                assert env.get_attr("count") == [0, 0, 1]
            observations, rewards, dones, infos = env.step(ACTIONS + 1)
        assert (rewards.tolist(), dones.tolist()) == ([0, 0, 1], [True, True, False])
        for env_index in (0, 1):
            assert infos[env_index]["TimeLimit.truncated"] and infos[env_index]["step_lost"]
            assert infos[env_index]["terminal_observation"] == {key: last[key][env_index] for key in last}
        assert not np.isin(observations["noise"], first["noise"]).any()
        assert observations["count"].ravel().tolist() == [0, 0, 2]
        assert env.step(ACTIONS)[0]["count"].ravel().tolist() == [1, 1, 3]
        assert (env.get_attr("difficulty", 1), env.n_lost_workers) == ([noticed_in], n_lost + 1)

    def test_kindle_trains_through_a_crash_and_learns_no_false_transition(self, env):
        model = Kindle("MultiInputPolicy", env, n_steps=16, n_epochs=1, warmup_steps=0, seed=0, compile=False)
        env.env_method("fail", "crash", at_step=8, indices=2)
        model.learn(2 * 16 * N_ENVS)
        buffer = model.tasks.current.buffer
        before, after = (buffer.observations(buffer.all_rows(), name)[0][:, 0] for name in ("observation", "next"))
        assert (after - before).tolist() == [1] * (2 * 16 * N_ENVS - 1)
        assert (model.diagnostics()["env"], model.diagnostics()["homeostatic_variables"]) == ("Fragile", ["fuel"])

    def test_ppo_under_the_wrapper_trains_through_a_crash(self, env):
        n_lost = env.n_lost_workers
        model = PPO("MultiInputPolicy", VecIntrinsicReward(env), n_steps=16, batch_size=16, n_epochs=1)
        env.env_method("fail", "crash", at_step=8, indices=2)
        model.learn(16 * N_ENVS)
        assert env.n_lost_workers == n_lost + 1
        assert {episode["l"] for episode in model.ep_info_buffer} == {5}

    def test_a_replacement_runs_the_latest_lasting_errands_before_its_first_reset(self, env):
        def note(text):
            return lambda one: (
                vars(one.unwrapped).setdefault("notes", []).append((text, hasattr(one.unwrapped, "count")))
            )

        for text, lasting in [("old", "a"), ("other", "b"), ("passing", None), ("new", "a")]:
            on_each_env(env, note(text), lasting)
        os.kill(env.env_method("pid")[2], signal.SIGKILL)
        assert env.get_attr("notes", 2) == [[("other", False), ("new", False)]]

    def test_a_replaced_wrapper_pays_as_before_from_its_last_backup(self, cluster):
        # Ray's own restart would bring the actor back without its envs.
        options = {"max_restarts": -1, "max_task_retries": -1}
        env = on_ray(lambda: IntrinsicRewardWrapper(Fragile(), passthrough=True), 1, actor_options=options)
        model = PPO("MultiInputPolicy", env, n_steps=16, batch_size=16, n_epochs=1, gamma=0.5)
        model.learn(16, IntrinsicRewardCallback())
        env.env_method("fail", "crash", at_step=4)
        model.learn(16, IntrinsicRewardCallback())
        assert (env.n_lost_workers, env.get_attr("gamma"), env.get_attr("passthrough")) == (1, [0.5], [False])
        assert env.env_method("diagnostics")[0]["life_steps"] == 16 + 12
        env.env_method("freeze")
        os.kill(env.env_method("pid")[0], signal.SIGKILL)
        assert env.get_attr("frozen") == [True]
        env.close()

    def test_a_wrapper_on_a_worker_resumes_without_the_callback(self, cluster, tmp_path):
        model = PPO("MultiInputPolicy", IntrinsicRewardWrapper(Fragile()), n_steps=16, batch_size=16, n_epochs=1)
        model.learn(16, IntrinsicRewardCallback()).save(tmp_path / "ppo")
        env = on_ray(lambda: IntrinsicRewardWrapper(Fragile(), gamma=0.99), 1)
        PPO.load(tmp_path / "ppo", env).learn(16)
        assert env.env_method("diagnostics")[0]["life_steps"] == 32
        env.close()

    def test_a_replacement_reads_variables_beneath_a_wrapper_as_before(self, cluster):
        env = on_ray(lambda: gym.wrappers.FlattenObservation(Fragile()), 1)
        wrapped = VecIntrinsicReward(env, surprise_weight=0)
        wrapped.reset()
        env.env_method("fail", "crash", at_step=2)
        infos = [wrapped.step(ACTIONS[:1])[3][0] for _ in range(4)]
        assert infos[1]["step_lost"]
        assert [info["reward_homeo"] for info in infos[2:]] == [0, -1]
        env.close()

    def test_a_hung_worker_is_lost_and_with_no_restarts_left_that_is_raised(self, cluster):
        env = on_ray(n_envs=1, timeout=2, max_restarts=0)
        env.reset()
        env.env_method("fail", "hang")
        with pytest.raises(WorkerLostError, match=r"no answer within 2 s.*max_restarts=0"):
            env.step(ACTIONS[:1])
        env.close()
        with pytest.raises(RuntimeError, match="closed"):
            env.reset()

    @pytest.mark.parametrize(
        ("keywords", "error", "message"),
        [
            ({"n_workers": 4}, ValueError, "n_workers=4 .* at most 3"),
            ({"timeout": 0}, ValueError, "timeout=0"),
            ({"actor_options": {"num_cpus": 99}, "start_timeout": 0.2}, WorkerLostError, "has room"),
        ],
    )
    def test_what_cannot_work_is_refused_with_the_fix(self, cluster, keywords, error, message):
        with pytest.raises(error, match=message):
            on_ray(**keywords)


def test_without_ray_the_message_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ModuleNotFoundError, match=r"pip install .*\[ray\]"):
        on_ray()


def test_no_cluster_is_started_unasked_or_beyond_loopback():
    with pytest.raises(RuntimeError, match="Ray is not running"):
        on_ray()
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(LOOPBACK_SWITCH)
        with pytest.raises(RuntimeError, match="Import it later"), local_cluster():
            pass


def test_the_example_in_the_docs_runs():
    page = (HERE.parents[1] / "docs" / "ray.md").read_text(encoding="utf-8")
    [example] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    names = {}
    exec(re.sub(r"learn\([\d_]+", "learn(1", example), names)
    assert (names["model"].num_timesteps, names["env"].closed) == (256, True)
