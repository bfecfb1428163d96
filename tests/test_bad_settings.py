import re

import numpy as np
import pytest
import torch as th
from agent_tools import reloaded, tiny, weights
from gymnasium import spaces
from toy_envs import Noise, Tally

from sb3_kindle import HomeostaticVariable, Kindle

BAD_VALUES = {
    "learning_rate": [-1, "fast", float("nan")],
    "n_steps": [0, 2.5],
    "batch_size": [0, True],
    "n_epochs": [0],
    "gamma": [1.5, -0.1],
    "gae_lambda": [2],
    "clip_range": [-0.2],
    "clip_range_vf": [-1],
    "normalize_advantage": ["false"],
    "ent_coef": [-1, "auto"],
    "vf_coef": [-1],
    "max_grad_norm": [0],
    "target_kl": [0],
    "use_sde": ["no"],
    "sde_sample_freq": [-2],
    "stats_window_size": [0],
    "rms_prop_eps": [0],
    "seed": [-1],
    "surprise_weight": [-1],
    "novelty_weight": [float("inf")],
    "homeostatic_weight": [None],
    "order_weight": ["much"],
    "extrinsic_weight": [-1],
    "homeostasis": ["none", None, [3]],
    "use_credit": ["yes"],
    "credit_horizon": [0],
    "credit_lambda": [1.1],
    "replay_ratio": [-0.2],
    "buffer_size": [0],
    "warmup_steps": [-1],
    "entropy_floor": [0, 1],
    "compile": ["always"],
    "policy": ["MLPPolicy"],
    "policy_kwargs": ["dict(net_arch=[64])"],
    "circuit_kwargs": [[1]],
    "learner_kwargs": [[1], "dict(z_score=1)"],
    "preset": ["medium", None],
    "exploration_fraction": [-0.1, 1.5, "bandit", None],
    "exploration_gamma": [1.5],
    "q_coef": [-1],
}
NEED = {"name": "heat", "target": 0, "tolerance": 1}


def names_value_and_fix(name, value):
    return pytest.raises(ValueError, match=re.escape(f"{name}={value!r}") + r".*\. (Use|Leave|Give|Make) ")


@pytest.mark.parametrize(("name", "value"), [(name, value) for name in BAD_VALUES for value in BAD_VALUES[name]])
def test_a_bad_keyword_is_refused_with_its_value_and_the_fix(name, value):
    with names_value_and_fix(name, value):
        tiny(**{name: value})


@pytest.mark.parametrize(
    ("group", "name", "value"),
    [
        ("policy_kwargs", "latent_dim", 0),
        ("policy_kwargs", "noise_hold", 0),
        ("policy_kwargs", "drift_threshold", -1),
        ("policy_kwargs", "share_features_extractor", False),
        ("policy_kwargs", "activation_fn", "relu"),
        ("policy_kwargs", "net_arch", 64),
        ("circuit_kwargs", "novelty_cells", "z"),
        ("circuit_kwargs", "count_capacity", 0),
        ("circuit_kwargs", "recent_window", 1),
        ("circuit_kwargs", "reference_window", 8),
        ("circuit_kwargs", "drives", "mine"),
        ("learner_kwargs", "trace_decay", 1.5),
        ("learner_kwargs", "sequence_length", 0),
        ("learner_kwargs", "memory_sequence_length", 64),
        ("learner_kwargs", "min_head_fraction", 0.6),
        ("learner_kwargs", "target_std", 0),
        ("learner_kwargs", "critic_coef", "high"),
    ],
)
def test_a_bad_rare_setting_is_refused_with_its_value_and_the_fix(group, name, value):
    with names_value_and_fix(name, value):
        tiny(**{group: {name: value}})


@pytest.mark.parametrize(
    ("name", "value"),
    [("tolerance", -1), ("target", float("nan")), ("scale", 0), ("index", 9), ("index", "x"), ("info_key", "heat")],
)
def test_a_bad_homeostatic_variable_is_refused_with_its_value_and_the_fix(name, value):
    with names_value_and_fix(name, value):
        tiny(homeostasis=[NEED | ({} if name == "info_key" else {"index": 0}) | {name: value}]).learn(1)


@pytest.mark.parametrize("sources", [{}, {"index": 0, "info_key": "heat"}])
def test_a_homeostatic_variable_needs_exactly_one_source(sources):
    with pytest.raises(ValueError, match="exactly one of index, info_key and read"):
        HomeostaticVariable(**NEED, **sources)


@pytest.mark.parametrize(
    ("settings", "meant"),
    [
        ({"novelty_wieght": 1}, "novelty_weight"),
        ({"n_step": 8}, "n_steps"),
        ({"policy_kwargs": {"net_arc": [8]}}, "net_arch"),
        ({"circuit_kwargs": {"recent_windows": 8}}, "recent_window"),
        ({"learner_kwargs": {"trace_decy": 0.5}}, "trace_decay"),
        ({"homeostasis": [NEED | {"indx": 0}]}, "index"),
    ],
)
def test_a_misspelt_keyword_is_refused_with_the_nearest_right_one(settings, meant):
    with pytest.raises(ValueError, match=f"Did you mean '{meant}'"):
        tiny(**settings)


def test_load_checks_its_keywords_as_the_constructor_does():
    model = tiny()
    with pytest.raises(ValueError, match="Did you mean 'learning_rate'"):
        reloaded(model, learning_rat=0.1)
    with names_value_and_fix("gamma", 2):
        reloaded(model, gamma=2)


def test_numbers_that_yaml_reads_as_text_give_the_same_run():
    typed = tiny(learning_rate="3e-4", buffer_size="1e3", n_steps=32.0, novelty_weight="1e-2").learn("6.4e1")
    assert th.equal(weights(typed), weights(tiny(learning_rate=3e-4, buffer_size=1000, novelty_weight=0.01).learn(64)))


@pytest.mark.parametrize("name", ["buffer_size", "n_steps"])
def test_a_size_that_cannot_fit_in_memory_is_refused_at_once_with_the_estimate(name):
    with pytest.raises(ValueError, match=rf"need about [\d.]+ GiB.*{name}={10**12}"):
        tiny(**{name: 10**12})


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Noise(), {"use_sde": True}, "use_sde=True needs continuous actions"),
        (Noise(), {"circuit_kwargs": {"drives": [Tally(), Tally()]}}, "name='tally', which is taken"),
        (
            Noise(action_space=spaces.Box(-np.inf, np.inf, (1,))),
            {"policy_kwargs": {"squash_output": True}, "use_sde": True},
            "needs finite bounds",
        ),
        (Noise(action_space=spaces.Dict(a=spaces.Discrete(2))), {}, "not supported. Use Discrete"),
        (Noise(action_space=spaces.Discrete(9)), {"policy_kwargs": {"head_dim": 4}}, "head_dim=9"),
        (Noise(spaces.Dict(chat=spaces.Text(5))), {}, "'chat' is a Text.*FilterObservation"),
        (Noise(), {"learner_kwargs": {"lookahead_steps": 3}}, "sequence_length=8.*multiple of lookahead_steps=3"),
        (None, {}, "env=None.*Pass an env"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(env, settings, message):
    with pytest.raises(ValueError, match=message):
        Kindle("MlpPolicy", env, **settings)
