"""Finds the task of the env that SB3's or the zoo's evaluation loop is stepping."""

from stable_baselines3.common.vec_env import VecEnv
from torch.utils.weak import WeakIdKeyDictionary

from sb3_kindle.collect.call_stack import get_evaluation_locals
from sb3_kindle.collect.reader import EnvReader
from sb3_kindle.tasks import TaskSet, channels_first

# For each env, the state of the tasks at the last lookup, and its result.
_RESULTS = WeakIdKeyDictionary()


def _match_task(tasks: TaskSet, env: VecEnv) -> int | None:
    space = channels_first(env.observation_space)
    if all(channels_first(task.spec.observation_space) != space for task in tasks):
        return None
    description = EnvReader(env).describe(tasks)
    scores = {
        task.number: (
            description.fingerprint in task.spec.fingerprints,
            description.variant in task.spec.variants,
            description.label == task.spec.label,
        )
        for task in tasks
        if task.spec.fits(description)
    }
    best = [number for number, score in scores.items() if score == max(scores.values())]
    if not best or tasks.current.number in best:
        return None
    if len(best) > 1:
        raise ValueError(
            f"The evaluated env could be any of {[tasks[number].name for number in best]}. "
            "Call switch_env(env, name=...) first, or predict(..., env=name) in a loop of your own."
        )
    return best[0]


def find_evaluated_task(tasks: TaskSet) -> int | None:
    """The task's number; None for the current task, or if the caller is not an evaluation loop.

    :raises ValueError: If several earlier tasks match the env equally well, and better than the current one.
    """
    env = get_evaluation_locals().get("env") if len(tasks) > 1 else None
    if not isinstance(env, VecEnv):
        return None
    key = (id(tasks), tasks.current.number, [task.spec.variants for task in tasks])
    if env not in _RESULTS or _RESULTS[env][0] != key:
        _RESULTS[env] = (key, _match_task(tasks, env))
    return _RESULTS[env][1]
