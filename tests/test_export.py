"""An exported actor does what ``predict`` does behind the env's wrappers."""

import subprocess
import sys
import zipfile
from copy import deepcopy
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch as th
from agent_tools import differences, reloaded, tiny, whole_state
from gymnasium import spaces
from gymnasium.vector.utils import batch_space
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecCheckNan, VecEnvWrapper, VecFrameStack, VecNormalize
from toy_envs import Masked, Noise

import sb3_kindle

needs_onnxruntime = pytest.mark.skipif(
    not find_spec("onnxruntime"), reason="needs onnxruntime, which has no build for Python 3.15"
)
both_formats = pytest.mark.parametrize("suffix", [".pt2", pytest.param(".onnx", marks=needs_onnxruntime)])
VALUES, FORCES = spaces.Box(90, 110, (3,)), spaces.Box(-2, 5, (2,))
PICTURE = spaces.Box(0, 255, (36, 40, 3), np.uint8)
# Its keys are out of order, and one is also the name of another input.
EVERY_FIELD = spaces.Dict(
    [
        ("picture", PICTURE),
        ("memory", spaces.Box(-1, 1, (2, 2), np.float64)),
        ("grid", spaces.Box(0, 9, (5, 5, 2), np.int16)),
        ("flags", spaces.MultiBinary(3)),
        ("dice", spaces.MultiDiscrete([[2, 3], [4, 5]], dtype=np.int32)),
        ("card", spaces.Discrete(300, start=-5)),
    ]
)


def stirred(env, policy="MultiInputPolicy", steps=0, **keywords):
    """An agent whose actions depend strongly on all that it reads. A newborn's hardly vary."""
    model = tiny(env, policy, **keywords)
    if steps:
        model.learn(steps)
    with th.no_grad():
        for parameter in model.policy.action_net.parameters():
            parameter.copy_(th.randn_like(parameter) / parameter.shape[-1] ** 0.5)
    return model


def load(path):
    """The file as a function from arrays to a list of arrays."""
    if path.suffix == ".onnx":
        import onnxruntime

        session = onnxruntime.InferenceSession(path)
        names = [entry.name for entry in session.get_inputs()]
        return lambda *arrays: session.run(None, dict(zip(names, arrays, strict=True)))
    module = th.export.load(path).module()

    def call(*arrays):
        outputs = module(*map(th.from_numpy, arrays))
        return [output.numpy() for output in (outputs if isinstance(outputs, tuple) else [outputs])]

    return call


def exported(model, path, env=None, **keywords):
    model.export(path, env, **keywords)
    return load(path)


def sample(space, size, seed=0):
    batched = batch_space(space, size)
    batched.seed(seed)
    return batched.sample()


def as_inputs(observation):
    if isinstance(observation, dict):
        return [observation[key] for key in sorted(observation)]
    return list(observation) if isinstance(observation, tuple) else [observation]


def assert_same(actions, expected):
    assert (actions.dtype, actions.shape) == (expected.dtype, expected.shape)
    np.testing.assert_allclose(actions, expected, atol=2e-4)


@both_formats
def test_every_kind_of_field_is_read_raw_at_any_batch_size(suffix, tmp_path):
    model = stirred(Noise(EVERY_FIELD, FORCES), steps=32)  # so that each reader has statistics
    actor = exported(model, tmp_path / f"actor{suffix}")

    @given(size=st.integers(1, 9), seed=st.integers(0, 1000))
    @settings(max_examples=10)
    def check(size, seed):
        observation = sample(EVERY_FIELD, size, seed)
        assert_same(*actor(*as_inputs(observation)), model.predict(observation, deterministic=True)[0])

    check()


@pytest.mark.parametrize("suffix", [".pt2", pytest.param(".onnx", marks=[needs_onnxruntime, pytest.mark.slow])])
@pytest.mark.parametrize(
    ("observations", "actions", "keywords"),
    [
        (spaces.Discrete(9, start=3), spaces.Discrete(4, start=-1), {}),
        (spaces.Tuple([VALUES, spaces.Discrete(3)]), spaces.MultiDiscrete([[2, 3], [4, 2]], np.int32), {}),
        (spaces.Box(0, 900, (2,), np.uint16), spaces.MultiBinary((2, 2)), {}),
        (spaces.Box(0, 1, (6,), np.bool_), spaces.Box(-3, 3, (2,), np.int16), {}),
        (VALUES, spaces.Box(-0.1, 0.1, (2, 3), np.float64), {}),
        (VALUES, FORCES, {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
    ],
    ids=["Discrete", "Tuple and MultiDiscrete", "MultiBinary", "whole numbers", "float64", "squashed"],
)
def test_actions_are_predicts_and_lie_in_their_space(observations, actions, keywords, suffix, tmp_path):
    model, observation = stirred(Noise(observations, actions), **keywords), sample(observations, 64)
    (chosen,) = exported(model, tmp_path / f"actor{suffix}")(*as_inputs(observation))
    assert_same(chosen, model.predict(observation, deterministic=True)[0])
    assert all(map(actions.contains, chosen)) and len(np.unique(chosen, axis=0)) > 1


@both_formats
def test_masks_and_memory_follow_the_observation(suffix, tmp_path):
    model = stirred(Masked(spaces.MultiDiscrete([4, 3])), "MlpLstmPolicy", steps=32)
    actor, rng = exported(model, tmp_path / f"actor{suffix}"), np.random.default_rng(0)
    state, memory = None, np.zeros((3, model.policy.encoder.state_dim), np.float32)
    for step in range(12):
        observation, starts = sample(model.observation_space, 3, step), rng.random(3) < 0.2
        legal = np.array([[*(rng.permutation(4) < 2), *(rng.permutation(3) < 2)] for _ in range(3)])
        memory[starts] = 0
        actions, memory = actor(observation, legal, memory)
        expected, state = model.predict(observation, state, starts, True, legal)
        assert_same(actions, expected)
        assert_same(memory, np.moveaxis(state, 2, 0).reshape(3, -1))


@pytest.mark.parametrize(
    ("exploration_fraction", "chosen_head", "other_head"), [(0, "task", "exploration"), (1, "exploration", "task")]
)
def test_the_chosen_head_is_exported_unless_head_is_given(exploration_fraction, chosen_head, other_head, tmp_path):
    model = stirred(Noise(VALUES, FORCES), steps=32, extrinsic_weight=1, exploration_fraction=exploration_fraction)
    observation = sample(VALUES, 8)
    expected = {
        head: model.predict(observation, deterministic=True, head=head)[0] for head in (chosen_head, other_head)
    }
    assert not np.allclose(*expected.values(), atol=0.01)
    assert_same(*exported(model, tmp_path / "chosen.pt2")(observation), expected[chosen_head])
    assert_same(*exported(model, tmp_path / "other.pt2", head=other_head)(observation), expected[other_head])


def test_an_unknown_head_is_refused_and_no_file_is_written(tmp_path):
    with pytest.raises(ValueError, match="head='critic' is not valid"):
        tiny().export(tmp_path / "actor.pt2", head="critic")
    assert not list(tmp_path.iterdir())


def noise(space):
    env = make_vec_env(lambda: Noise(space, FORCES, lengths=(4, 3)), 2, seed=0)
    env.observation_space = deepcopy(space)  # VecNormalize edits a Dict in place, and Noise samples from its own
    return env


MIXED = spaces.Dict({"picture": PICTURE, "scaled": VALUES, "scaled picture": PICTURE, "unscaled": FORCES})
SCALED = ["scaled", "scaled picture"]
WRAPPED = {
    "normalised": (VALUES, lambda env: VecCheckNan(VecNormalize(env, clip_obs=1.0)), False),
    "normalised picture": (PICTURE, VecNormalize, False),
    "stacked and then normalised": (VALUES, lambda env: VecNormalize(VecFrameStack(env, 2)), False),
    "as in the zoo": (MIXED, lambda env: VecFrameStack(VecNormalize(env, norm_obs_keys=SCALED), 3), True),
}


@pytest.mark.parametrize(
    ("case", "suffix"),
    [*((case, ".pt2") for case in WRAPPED), pytest.param("as in the zoo", ".onnx", marks=needs_onnxruntime)],
)
def test_the_file_does_the_work_of_the_wrappers(case, suffix, tmp_path):
    space, wrap, recurrent = WRAPPED[case]
    model, twin = stirred(wrap(noise(space)), recurrent=recurrent), noise(space)
    env = model.get_env()
    for each in (env, twin):
        each.reset()
        for _ in range(8):
            each.step(np.zeros((2, 2), np.float32))
    model.get_vec_normalize_env().training = False
    actor = exported(model, tmp_path / f"actor{suffix}")
    observation, raw, state, starts = env.reset(), twin.reset(), None, np.ones(2, bool)
    stacked = spaces.flatdim(env.observation_space) - spaces.flatdim(space)
    memory = [np.zeros((2, stacked + model.policy.encoder.state_dim), np.float32)] if stacked else []
    for _ in range(10):
        actions, *memory = actor(*as_inputs(raw), *(part * ~starts[:, None] for part in memory))
        expected, state = model.predict(observation, state, starts, deterministic=True)
        assert_same(actions, expected)
        (observation, _, starts, _), raw = env.step(expected), twin.step(expected)[0]


def test_a_loaded_model_exports_any_env_of_its_life_and_stays_as_it_was(tmp_path):
    env, path = VecNormalize(noise(VALUES)), tmp_path / "new folder/actor.pt2"
    model = stirred(env, steps=64).switch_env(Noise(PICTURE, FORCES), name="camera").switch_env("CartPole-v1")
    model = reloaded(model)
    before, generator = whole_state(model), th.get_rng_state()
    pictures, values = sample(PICTURE, 1), sample(VALUES, 4)
    assert_same(*exported(model, path, "camera")(pictures), model.predict(pictures, deterministic=True, env=1)[0])
    expected = model.predict(env.normalize_obs(values), deterministic=True, env=0)[0]
    assert_same(*exported(model, path, env)(values), expected)
    assert not differences(before, whole_state(model)) and th.equal(generator, th.get_rng_state())
    assert all(parameter.requires_grad for parameter in model.policy.encoder.parameters())


def test_the_file_holds_no_network_that_only_learning_needs(tmp_path):
    model = tiny(Noise(VALUES, FORCES))
    policy, adapter = model.policy, model.policy.adapter()
    acting = th.nn.ModuleList([adapter.observations, adapter.actions, policy.encoder, policy.action_net])
    model.export(tmp_path / "actor.pt2")
    saved = th.export.load(tmp_path / "actor.pt2").state_dict
    assert sum(map(th.numel, saved.values())) == sum(map(th.numel, acting.state_dict().values()))


@pytest.mark.slow
def test_the_file_runs_without_this_package(tmp_path):
    model = stirred(Noise(VALUES, FORCES))
    model.export(tmp_path / "actor.pt2")
    code = (
        "import sys; sys.modules.update(sb3_kindle=None, stable_baselines3=None, gymnasium=None); import torch;"
        "print(*torch.export.load('actor.pt2').module()(torch.full((1, 3), 95.0))[0].tolist())"
    )
    output = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert_same(np.float32(output.stdout.split()), model.predict(np.full(3, 95.0), deterministic=True)[0])


class Doubled(VecEnvWrapper):
    def reset(self):
        return 2 * self.venv.reset()

    def step_wait(self):
        observation, *rest = self.venv.step_wait()
        return 2 * observation, *rest


class Branching(BaseFeaturesExtractor):
    def __init__(self, space):
        super().__init__(space, 3)

    def forward(self, values):
        return values if values.sum() > 0 else -values


@pytest.mark.parametrize(
    ("make", "env", "name"),
    [
        (lambda: reloaded(tiny(VecNormalize(noise(VALUES)))), None, "VecNormalize"),
        (lambda: tiny(VecNormalize(noise(VALUES))).switch_env("CartPole-v1"), 0, "VecNormalize"),
        (lambda: reloaded(tiny(VecFrameStack(noise(VALUES), 2))), None, "VecFrameStack"),
        (lambda: tiny(Doubled(VecNormalize(noise(VALUES)))), None, "Doubled"),
        (lambda: tiny(Noise(), policy_kwargs={"features_extractor_class": Branching}), None, "Branching"),
        (tiny, "Rover", "'Rover' is not an env of this life"),
        (tiny, noise(VALUES), "spaces are not those of CartPole-v1"),
    ],
)
def test_what_cannot_be_exported_is_named_and_the_old_file_stays(make, env, name, tmp_path):
    (path := tmp_path / "actor.pt2").write_text("old")
    with pytest.raises(ValueError, match=name):
        make().export(path, env)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "old"


@pytest.mark.parametrize("name", ["actor", "model.zip", "folder.onnx"])
def test_a_path_must_name_a_file_of_either_format(name, tmp_path):
    (tmp_path / "folder.onnx").mkdir()
    with pytest.raises(ValueError, match=r"ends in \.pt2 or \.onnx"):
        tiny().export(tmp_path / name)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(ModuleNotFoundError, match=r"\[onnx\]"):
        tiny().export(tmp_path / "actor.onnx")


class NoGradExtractor(BaseFeaturesExtractor):
    """``torch.export`` puts a ``no_grad`` block into a subgraph."""

    def __init__(self, observation_space):
        super().__init__(observation_space, features_dim=4)
        self.layer = th.nn.Linear(4, 4)

    def forward(self, observations):
        with th.no_grad():
            features = observations.tanh()
        return self.layer(features)


@both_formats
def test_an_export_contains_no_local_paths(suffix, tmp_path):
    path = tmp_path / f"actor{suffix}"
    tiny(policy_kwargs={"features_extractor_class": NoGradExtractor}).export(path)
    content = path.read_bytes()
    if suffix == ".pt2":
        with zipfile.ZipFile(path) as archive:
            content += b"".join(map(archive.read, archive.namelist()))
    directories = [tmp_path, *(Path(file).parent for file in (__file__, sb3_kindle.__file__, th.__file__))]
    assert [directory for directory in directories if str(directory).encode() in content] == []
