"""What a worker does with one run: checks it, or trains it with evaluations and checkpoints."""

import os
import time
import traceback
from collections import deque
from contextlib import ExitStack, redirect_stderr, redirect_stdout
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, override

import torch as th
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import VecEnv

from sb3_kindle import DiagnosticsCallback, Kindle
from sb3_kindle.config import HEAD_NAMES
from sb3_kindle.experiments.compare.building import built, resolved
from sb3_kindle.experiments.compare.folder import CHECKPOINT, LOG, PROGRESS, RESULT, write_json
from sb3_kindle.experiments.compare.plan import BUILT_IN_SCORES, Entry, Run
from sb3_kindle.experiments.compare.scoring import episode_value, evaluated_score, score_of
from sb3_kindle.experiments.tour import EVALUATION_SEED

# The attribute under which a checkpoint carries the rest of its run, so that one file holds all of it.
CARRIED = "comparison_state"


class Curve(BaseCallback):
    """Scores a run as it learns, notes when it reaches its target, and saves a Kindle after each point."""

    def __init__(self, run: Run, folder: Path, env: VecEnv, deterministic: bool) -> None:
        super().__init__()
        self.run, self.steps, self.folder, self.env, self.deterministic = run, run.steps, folder, env, deterministic
        self.scores: list[float] = []
        #: For each head of a Kindle, the values of its latest training episodes, if the run has a ``window``.
        self.recent_by_head: list[deque[Any]] = [deque(maxlen=run.entry["window"]) for _ in HEAD_NAMES]
        #: The steps and seconds after which the score first met the ``target``.
        self.reached: tuple[int, float] | None = None
        self.unsaved, self.started = False, time.perf_counter()

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self.started

    @property
    def recent(self) -> deque[Any]:
        """Those of the head that ``predict`` uses. Any other algorithm's episodes count as the first head's."""
        return self.recent_by_head[self.model.policy.find_head("auto") if isinstance(self.model, Kindle) else 0]

    @property
    def stopped(self) -> bool:
        return self.reached is not None and self.run.entry["stop_at_target"]

    def _meet_target(self, score: float, steps: int) -> None:
        if self.reached is None and self.run.entry["target"] is not None and score >= self.run.entry["target"]:
            self.reached = (steps, self.seconds)

    def _score_at(self, point: int) -> float:
        if self.recent.maxlen:
            return score_of(self.recent, self.run.entry)
        if self.stopped:
            return self.scores[-1]
        # The same episodes at every point, and for every agent.
        self.env.seed(EVALUATION_SEED + self.run.seed)
        score = evaluated_score(self.model, self.env, self.run.entry, self.deterministic)
        self._meet_target(score, point)
        return score

    def score_up_to(self, steps: int) -> None:
        while len(self.scores) < len(self.steps) and (point := self.steps[len(self.scores)]) <= steps:
            self.scores.append(self._score_at(point))
            self.unsaved = point > 0
            write_json(self.folder / PROGRESS, point)
            print(f"Step {point}: {self.run.entry['score']} {self.scores[-1]:g}")

    def _note_episodes(self) -> None:
        for env_index in self.locals["dones"].nonzero()[0]:
            # On Atari, a lost life does not end the game.
            if "episode" in (info := self.locals["infos"][env_index]) and not self.stopped:
                head = self.locals["heads"][env_index] if isinstance(self.model, Kindle) else 0
                self.recent_by_head[head].append(episode_value(info, self.run.entry))
                if len(self.recent) == self.recent.maxlen and self.run.entry["target"] is not None:
                    self._meet_target(score_of(self.recent, self.run.entry), self.num_timesteps)

    @override
    def _on_step(self) -> bool:
        if self.recent.maxlen:
            self._note_episodes()
        # The last point waits for the last update.
        self.score_up_to(min(self.num_timesteps, self.steps[-1] - 1))
        return not self.stopped

    @override
    def _on_rollout_start(self) -> None:
        # Between two rollouts, every step that has been counted has also been learned from.
        if self.unsaved and isinstance(self.model, Kindle):
            progress = (self.scores, self.recent_by_head, self.reached, self.seconds)
            # A model saves an env only as a reference, so the statistics are taken out of the VecNormalize.
            normalize = self.model.get_vec_normalize_env()
            attributes = {} if normalize is None else vars(normalize)
            statistics = {name: value for name, value in attributes.items() if name.endswith("_rms")}
            vars(self.model)[CARRIED] = (*progress, statistics)
            self.model.save(self.folder / CHECKPOINT)
            del vars(self.model)[CARRIED]
            self.unsaved = False

    def resume(self, newborn: BaseAlgorithm, device: str) -> BaseAlgorithm:
        """The model of the checkpoint in the env of ``newborn``, with the scores and normalisation that it had then."""
        model = type(newborn).load(self.folder / CHECKPOINT, newborn.get_env(), device)
        self.scores, self.recent_by_head, self.reached, seconds, statistics = vars(model).pop(CARRIED)
        self.started -= seconds
        if (normalize := model.get_vec_normalize_env()) is not None:
            vars(normalize).update(statistics)
        print(f"Resuming at step {model.num_timesteps}.")
        return model


def check(run: Run, device: str) -> Entry:
    """Build a run without training it, so that bad settings raise now. Returns its resolved entry."""
    th.set_num_threads(1)
    with TemporaryDirectory() as folder, open(os.devnull, "w") as silence, redirect_stdout(silence):
        entry = resolved(run.entry)
        with built(entry, run.seed, Path(folder), device) as (_, model, env):
            if entry["score"] not in BUILT_IN_SCORES or "aggregate" in entry:
                evaluated_score(model, env, entry | {"episodes": 1}, deterministic=False)
    return entry


def train(run: Run, folder: Path, device: str) -> None:
    """Take a run to its result, from its checkpoint if it has one. Its output and any traceback go to its log."""
    th.set_num_threads(1)
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        log = stack.enter_context((folder / LOG).open("a", buffering=1, encoding="utf-8"))
        stack.enter_context(redirect_stdout(log))
        stack.enter_context(redirect_stderr(log))
        try:
            manager, model, env = stack.enter_context(built(run.entry, run.seed, folder, device))
            curve = Curve(run, folder, env, manager.deterministic_eval)
            if resumes := (folder / CHECKPOINT).exists():
                model = curve.resume(model, device)
            callbacks = [*manager.callbacks, curve]
            if isinstance(model, Kindle):
                given = [one for one in callbacks if isinstance(one, DiagnosticsCallback)]
                callbacks += [] if given else [DiagnosticsCallback(manager.save_path)]
            curve.init_callback(model)
            curve.score_up_to(0)
            model.learn(max(run.steps[-1] - model.num_timesteps, 0), callbacks, reset_num_timesteps=not resumes)
            curve.score_up_to(run.steps[-1])
            manager.save_trained_model(model)
        except BaseException:
            traceback.print_exc()
            raise
    effort = {"steps_taken": model.num_timesteps, "seconds": curve.seconds, "reached": curve.reached}
    write_json(folder / RESULT, {"scores": curve.scores, **effort})
    for name in (CHECKPOINT, PROGRESS):
        (folder / name).unlink(missing_ok=True)
