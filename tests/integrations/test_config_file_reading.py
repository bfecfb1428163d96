"""A zoo config file gives the intended entry, or an error. Nothing is trained."""

import pytest

pytest.importorskip("yaml", reason="needs the extra 'zoo'")

from sb3_kindle.integrations.config_files import read_entry

DEFAULT = "default:\n  n_timesteps: 10\n"
ENTRY = "CartPole-v1:\n  n_timesteps: 20\n  extrinsic_weight: 1\n"
pytestmark = pytest.mark.usefixtures("needs_zoo")


@pytest.fixture
def read_text(tmp_path):
    def read(text, env_id="CartPole-v1", is_atari=False):
        path = tmp_path / "config.yml"
        path.write_text(text, encoding="utf-8")
        return read_entry(path, env_id, is_atari)

    return read


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ENTRY + ENTRY, r"'CartPole-v1' is there twice\s+in .*line 6"),
        (ENTRY + "  extrinsic_weight: 0\n", "'extrinsic_weight' is there twice"),
        (ENTRY.replace("  extrinsic", "extrinsic"), "(?s)'extrinsic_weight' is at the top level.*line 5"),
        (ENTRY + "env_kwargs:\n  length: 2\n", "'env_kwargs' is at the top level"),
        (ENTRY.replace("20", "&steps 20") + "n_steps: *steps\n", "'n_steps' is at the top level"),
        ("CartPole-v1:\n", "'CartPole-v1' is at the top level, but is not an entry"),
        ("  CartPole-v1:\n    extrinsic_weight: 1\n", "'CartPole-v1' is inside the entry 'default'"),
        (ENTRY.replace("20", "20.000"), r"n_timesteps=20\.000 is ambiguous"),
        (ENTRY.replace("20", "!!float many"), "does not fit its type"),
        (ENTRY + "  net_arch: [64,\n", "Write YAML in UTF-8"),
    ],
)
def test_a_setting_that_would_be_dropped_or_misread_is_refused(read_text, text, message):
    with pytest.raises(ValueError, match=message):
        read_text(DEFAULT + text)


@pytest.mark.parametrize("name", ["cartpole-v1", "CartPole-V1", "CartPole", "CartPole_v1", "CartPol-v1", "CartPole-v7"])
def test_a_misspelt_id_does_not_fall_back_to_the_default_entry(read_text, name):
    with pytest.raises(ValueError, match=f"'{name}'.*Rename that entry to CartPole-v1"):
        read_text(DEFAULT + ENTRY.replace("CartPole-v1", name))


@pytest.mark.parametrize("name", ["CartPole-v0", "Acrobot-v1", "NotInstalled-v3"])
def test_the_entry_of_another_env_leaves_the_default_in_use(read_text, name):
    assert read_text(DEFAULT + ENTRY.replace("CartPole-v1", name)) == {"n_timesteps": 10}


def test_a_missing_atari_entry_is_named(read_text):
    with pytest.raises(ValueError, match="one named 'atari'"):
        read_text(DEFAULT, "PongNoFrameskip-v4", is_atari=True)


def test_top_level_anchors_and_merged_overrides_are_accepted(read_text):
    text = "rate: &rate 3e-4\nbase: &base {n_envs: 2, n_steps: 010}\nCartPole-v1: {<<: *base, n_envs: 4, lr: *rate}\n"
    assert read_text(text) == {"n_envs": 4, "n_steps": 10, "lr": 3e-4}


@pytest.mark.parametrize(
    ("entries", "message"),
    [({"cartpole-v1": {}}, "Rename that entry"), ({"extrinsic_weight": 1}, "'extrinsic_weight'. is not an entry")],
)
def test_a_python_config_gets_the_same_checks(tmp_path, entries, message):
    path = tmp_path / "config.py"
    path.write_text(f"hyperparams = {entries | {'default': {}}}")
    with pytest.raises(ValueError, match=message):
        read_entry(str(path), "CartPole-v1", is_atari=False)
