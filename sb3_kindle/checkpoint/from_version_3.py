"""Turns what format version 3 saved into version 4. Both policy heads become copies of its one head."""

import math
import re
from collections.abc import Mapping
from typing import Any

import torch as th

from sb3_kindle.circuit.circuit import HOMEOSTASIS, N_OWN_DRIVES, SURPRISE
from sb3_kindle.circuit.novelty import TERM_COUNT
from sb3_kindle.circuit.reward_scale import RewardScale
from sb3_kindle.config import EXPLORATION, TASK
from sb3_kindle.data.replay import label_columns
from sb3_kindle.models.critic import TWIN_COUNT
from sb3_kindle.models.heads import HEAD_COUNT

MOMENT_NAMES = ("mean", "variance", "count")
# Weights with one entry for each head: along their first axis, or along a new one.
CONCATENATED = re.compile(r"(action_net|adapters\.\d+\.values)\.output\..*")
STACKED = re.compile(r"adapters\.\d+\.(values\.returns\..*|actions\.log_std)")
# The last layers of new residual paths are zero, so that every output stays as it was.
ZEROED = re.compile(r"encoder\.shortcut|action_net\.token_path\.2\..*|.*\.block_output\..*")
ADDED = re.compile(
    r"encoder\.shortcut|action_net\.token_path\..*"
    r"|adapters\.\d+\.(critic\..*|outcomes\..*|log_temperature|_extra_state)"
)


def _migrate_critic(old: Mapping[str, th.Tensor], initial: Mapping[str, th.Tensor]) -> dict[str, th.Tensor]:
    """Both twins become copies of the one Q network. The keys are relative to the critic."""
    latent_dim = initial["online.from_latent.weight"].shape[1]
    from_latent, from_action = old["hidden.0.weight"].tensor_split([latent_dim], dim=1)
    layers = {
        "from_latent": (from_latent, old["hidden.0.bias"]),
        "hidden": (old["hidden.3.weight"], old["hidden.3.bias"]),
        "output": (old["readout.output.weight"].repeat(HEAD_COUNT, 1), old["readout.output.bias"].repeat(HEAD_COUNT)),
    }
    if from_action.numel():
        action_gain = math.sqrt(latent_dim / from_action.shape[1])
        layers["from_action"] = (action_gain * from_action, th.zeros_like(old["hidden.0.bias"]))
    new = {f"returns.{name}": old[f"readout.returns.{name}"].repeat(HEAD_COUNT) for name in MOMENT_NAMES}
    for name, (weight, bias) in layers.items():
        new[f"online.{name}.weight"] = weight.T.repeat(TWIN_COUNT, 1, 1)
        new[f"online.{name}.bias"] = bias.repeat(TWIN_COUNT, 1, 1)
    return new


def _select(weights: Mapping[str, th.Tensor], prefix: str) -> dict[str, th.Tensor]:
    return {key.removeprefix(prefix): value for key, value in weights.items() if key.startswith(prefix)}


def migrate_policy(weights: Mapping[str, th.Tensor], initial: Mapping[str, th.Tensor]) -> dict[str, th.Tensor]:
    """A policy's ``state_dict``. Layers that it lacks come from the ``initial`` one of a new policy."""
    new = {key: value * (not ZEROED.fullmatch(key)) for key, value in initial.items() if ADDED.fullmatch(key)}
    for key, value in weights.items():
        if CONCATENATED.fullmatch(key):
            new[key] = th.cat([value] * HEAD_COUNT)
        elif STACKED.fullmatch(key):
            new[key] = th.stack([value] * HEAD_COUNT)
        elif not re.match(r"adapters\.\d+\.critic\.", key):
            new[key] = value
    for prefix in (key.removesuffix("record") for key in weights if key.endswith(".critic.record")):
        critic = _migrate_critic(_select(weights, prefix), _select(initial, prefix))
        new |= {prefix + key: value for key, value in critic.items()}
    return new | {key.replace(".online.", ".target."): value for key, value in new.items() if ".critic.online." in key}


def migrate_attributes(attributes: dict[str, Any]) -> None:
    """Rewrite a loaded model's ``__dict__``. Defaults that its networks depend on become given settings."""
    kept = {"gamma"} if attributes["gamma"] != 0.99 else set()
    if not attributes["q_coef"]:  # an untrained critic would undo the policy
        kept |= {"q_coef", "replay_ratio"}
    if "ent_coef" in attributes["_derived"]:
        attributes["ent_coef"] = None
    attributes["_derived"] = sorted(set(attributes["_derived"]) - kept - {"ent_coef"})


def migrate_circuit(circuit: dict[str, Any]) -> dict[str, Any]:
    """Novelty keeps its counts, and its running means start again."""
    removed = ("rarity", "first_share", "strangers", "plenty")
    novelty = {name: value for name, value in circuit["drives"]["novelty"].items() if name not in removed}
    return circuit | {"drives": circuit["drives"] | {"novelty": novelty}}


def _migrate_buffer(task: dict[str, Any], variables: list[Any], homeostatic_weight: float) -> dict[str, Any]:
    """Version 3 stored two weighted sums of the drives. Each goes to the column of one drive that was part of it."""
    if task["buffer"] is None:
        return {"added_count": 0}
    columns = dict(task["buffer"]["columns"])
    row_count = len(columns["action"])
    drives = task["circuit"]["drives"]
    variables = variables if homeostatic_weight else []
    weights = [drive.get("weight", 0.0) for drive in drives.values()]
    weights[HOMEOSTASIS] = homeostatic_weight if variables else 0.0
    drive_rewards = th.zeros(row_count, len(drives))
    added = range(N_OWN_DRIVES, len(drives))
    for name, candidates in (("curiosity", [SURPRISE, *added]), ("reward", [HOMEOSTASIS, *added, SURPRISE])):
        index = next((index for index in candidates if weights[index]), SURPRISE)
        drive_rewards[:, index] += columns.pop(name) / (weights[index] or 1.0)
    if "anchor" in columns:
        anchors = columns.pop("anchor")[:, :-1]  # z and the head's outputs, without the value
        columns["distillation_target"] = th.cat([anchors, anchors[:, -columns["action"].shape[1] :]], dim=1)
    columns |= {
        "credit": th.zeros(row_count),
        "drive_rewards": drive_rewards,
        "drive_penalties": th.zeros_like(drive_rewards),
        "homeostatic_values": th.full((row_count, len(variables)), th.nan),
        "cell": th.zeros(row_count, dtype=th.int64),
        "first_visit": th.zeros(row_count, dtype=th.bool),
    }
    return task["buffer"] | {"columns": columns, "added_count": row_count, "labels": label_columns(drives, variables)}


def _migrate_task(task: dict[str, Any], variables: list[Any], homeostatic_weight: float) -> dict[str, Any]:
    reward_scale = RewardScale()
    if task["buffer"] is not None:
        columns = task["buffer"]["columns"]
        parts = (columns["env_reward"], ~columns["continues"].roll(1), columns["terminated"], columns["observed"])
        reward_scale.observe(*(part.numpy()[:, None] for part in parts))
    statistics = {key: value for key, value in task["statistics"].items() if key.startswith("credit.")}
    for name in MOMENT_NAMES:
        statistics[f"advantage.{name}"] = task["statistics"][f"advantage_power.{name}"].repeat(HEAD_COUNT)
        statistics[f"novelty.{name}"] = th.zeros(TERM_COUNT)
    return task | {
        "buffer": _migrate_buffer(task, variables, homeostatic_weight),
        "circuit": migrate_circuit(task["circuit"]),
        "reward_scale": reward_scale.state_dict(),
        "bandit": {},
        "statistics": statistics,
        "chosen_head": EXPLORATION,
    }


def migrate_life(life: dict[str, Any], attributes: Mapping[str, Any]) -> dict[str, Any]:
    """The learner's state, for a model whose attributes have been migrated."""
    tasks = [
        _migrate_task(task, spec["variables"], attributes["homeostatic_weight"])
        for task, spec in zip(life["tasks"], attributes["_task_specs"], strict=True)
    ]
    if attributes["q_coef"] and attributes["replay_ratio"] and attributes["extrinsic_weight"]:
        tasks[life["active"]]["chosen_head"] = TASK
    learner = dict(life["learner"])
    past = learner["history"]["past"]
    if past is not None:
        heads = th.full(past["log_probs"].shape, EXPLORATION)
        past = past | {"heads": heads, "serial_numbers": th.full_like(heads, -1)}
    learner["history"] = learner["history"] | {"past": past}
    learner["metrics"] = {name: value for name, value in learner["readings"].items() if name != "critic_trust"}
    learner["episodes"] = {"heads": th.zeros(0, dtype=th.int64), "sums": th.zeros(0, 4, dtype=th.float64)}
    return life | {"tasks": tasks, "learner": learner}
