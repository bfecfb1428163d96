import numpy as np
import pytest
from agent_tools import differences, go_on, tiny, whole_state
from stable_baselines3.common.env_util import make_vec_env

from sb3_kindle import Kindle, score, tour


def test_a_tour_scores_every_env_met_so_far_after_each_stage():
    model = tiny()
    table = tour(
        model, [("CartPole-v1", 64), ("MountainCar-v0", 128), ("CartPole-v1", 64)], n_envs=2, n_eval_episodes=2
    )
    assert [list(row) for row in table] == [["CartPole-v1"], *[["CartPole-v1", "MountainCar-v0"]] * 2]
    assert table[1]["MountainCar-v0"] == -200
    assert [task.steps for task in model.tasks] == [128, 128]


def test_scoring_keeps_to_the_masks_and_changes_nothing():
    model = tiny("Taxi-v4").learn(32)
    before = whole_state(model)
    # Each legal step costs 1 and an illegal pick-up 10, over at most 200 steps.
    model.policy.action_net.output.bias.data[4] += 100
    assert score(model, make_vec_env("Taxi-v4", 3, seed=0), 6) >= -200
    model.policy.load_state_dict(before["policy"])
    assert not differences(before, whole_state(model))


@pytest.mark.parametrize("stage", ["Acrobot-v1", ("Acrobot-v1", -1), (3, 64), ("Acrobot-v1", "many")], ids=str)
def test_a_bad_last_stage_is_refused_before_the_first_is_lived(stage):
    model = tiny()
    with pytest.raises(ValueError, match=r"[Ss]tage 1"):
        tour(model, [("CartPole-v1", 64), stage])
    assert model.tasks.steps == 0


@pytest.mark.slow
def test_distillation_keeps_a_skill_and_holds_down_drift_that_passes_the_threshold_without_it(tmp_path):
    Kindle("MlpPolicy", make_vec_env("CartPole-v1", 8), seed=0, device="cpu").learn(10_000).save(tmp_path / "model")
    threshold = 0.5
    model = Kindle.load(tmp_path / "model", device="cpu")
    go_on(model.switch_env(make_vec_env("Acrobot-v1", 8)), 8200)
    assert score(model, make_vec_env("CartPole-v1", 5, seed=0), 5, "CartPole-v1") > 195

    control = Kindle.load(tmp_path / "model", device="cpu", learner_kwargs={"distillation_coef": 0})
    control.policy.drift_threshold = np.inf
    go_on(control.switch_env(make_vec_env("Acrobot-v1", 8)), 8200)
    assert model.tasks[0].drift < threshold < control.tasks[0].drift


def test_a_stage_can_name_its_env_and_any_iterable_is_a_schedule():
    stages = zip(["CartPole-v1"] * 2, [32, 32], [{}, {"name": "numb", "homeostasis": []}], strict=True)
    assert list(tour(tiny(), stages, n_envs=1, n_eval_episodes=1)[-1]) == ["CartPole-v1", "numb"]
