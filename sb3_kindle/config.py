"""Every setting: first those that users give, then the tuned constants."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import partial
from typing import Any, Self

from sb3_kindle import checks

WEIGHT_KEYS = ("surprise_weight", "novelty_weight", "homeostatic_weight", "order_weight", "extrinsic_weight")
#: The policy's heads, by index.
HEAD_NAMES = ("exploration", "task")
EXPLORATION, TASK = range(2)

_share = partial(checks.number, low=0, high=1)
_not_negative = partial(checks.number, low=0)
_positive = partial(checks.number, low=0, strict=True)
_count = partial(checks.integer, low=1)


def _optional(check: Callable[[str, Any], Any]) -> Callable[[str, Any], Any]:
    return lambda name, value: None if value is None else check(name, value)


#: For each keyword of ``Kindle`` that is a number or a flag, the check that returns it in its proper type.
CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "learning_rate": _not_negative,
    "n_steps": partial(_count, high=2**40),
    "batch_size": _count,
    "n_epochs": _count,
    "gamma": _share,
    "gae_lambda": _share,
    "clip_range": _not_negative,
    "clip_range_vf": _optional(_not_negative),
    "normalize_advantage": checks.flag,
    "ent_coef": _optional(_not_negative),
    "vf_coef": _not_negative,
    "max_grad_norm": lambda name, value: value if value == math.inf else _positive(name, value),
    "use_sde": checks.flag,
    "sde_sample_freq": partial(checks.integer, low=-1),
    "target_kl": _optional(_positive),
    "stats_window_size": _count,
    "seed": _optional(partial(checks.integer, low=0, high=2**32 - 1)),
    "use_rms_prop": checks.flag,
    "rms_prop_eps": _positive,
    **dict.fromkeys(WEIGHT_KEYS, _not_negative),
    "exploration_fraction": lambda name, value: value if value == "auto" else _share(name, value),
    "exploration_gamma": _share,
    "preset": partial(checks.choice, options=("small", "large")),
    "recurrent": checks.flag,
    "use_credit": checks.flag,
    "credit_horizon": partial(_count, high=4096),
    "credit_lambda": _share,
    "replay_ratio": partial(checks.number, low=0, high=100),
    "q_coef": _not_negative,
    "world_model_coef": _not_negative,
    "buffer_size": _optional(partial(_count, high=2**40)),
    "warmup_steps": partial(checks.integer, low=0),
    "entropy_floor": partial(checks.number, low=0, high=1, strict=True),
    "learn_reward_weights": checks.flag,
    "compile": lambda name, value: value if checks.choice(name, value, ("auto", True, False)) == "auto" else value == 1,
}


def _checked_field(default: Any, check: Callable[[str, Any], Any]) -> Any:
    return field(default=default, metadata={"check": check})


@dataclass(frozen=True)
class LearnerConfig:
    """The keys of ``Kindle``'s ``learner_kwargs``.

    :param policy_rate_fraction: The fraction of ``learning_rate`` for the policy and the value function.
    :param credit_rate_fraction: The same for the credit assigner.
    :param critic_coef: The weight of the critic's loss. All losses share the encoder, so this sets how far the critic
        moves it, next to PPO's loss.
    :param next_latent_coef: Within that, the weight of predicting the next z from the critic's features.
    :param trace_decay: The λ of the critic's returns.
    :param target_update_rate: How far the critic's target copy moves towards it in each update.
    :param sequence_length: The steps in a replayed sequence.
    :param memory_sequence_length: The same for a recurrent policy, whose gradient reaches back no further.
    :param lookahead_steps: How many steps the world model predicts from one z. It must divide both lengths.
    :param recent_fraction: The fraction of the replayed sequences that come from the last two rollouts.
    :param target_entropy: For discrete actions, the fraction of the largest entropy that the temperatures aim for.
    :param target_std: For continuous actions, the σ that they aim for, as a fraction of half the range.
    :param max_temperature: In standard deviations of the advantages. Where every action matters, this lets the entropy
        fall below its target. It does not limit the exploration head while there is a task head.
    :param temperature_rate_factor: The temperatures' learning rate, as a multiple of ``learning_rate``.
    :param exploration_task_std: The exploration head weighs the task's reward so that its discounted sums have this
        standard deviation, times ``extrinsic_weight``. Each of novelty's terms then has an RMS of its weight.
    :param min_head_fraction: The bandit leaves at least this fraction of the episodes to each head.
    :param bandit_window: The number of episodes over which it compares the heads.
    :param segment_steps: An episode is cut into segments for the bandit after this many steps, or after twice the
        longest finished episode if that is more.
    :param z_score: The standard errors that count as clear evidence, for the chosen head and for trust in credit.
    :param statistics_window: The steps over which returns, advantages and rewards are standardised.
    :param credit_trust_window: The steps over which the credit assigner's predictions are judged.
    :param min_credit_ratio: A step gains weight in the policy's loss by as much as its squared credit, over the mean of
        all steps, exceeds this. Where credit is Gaussian noise, under one step in a hundred does.
    :param max_credit_weight: The limit of that gain.
    :param distillation_coef: The weight of the loss that holds the outputs for earlier envs in place.
    """

    policy_rate_fraction: float = _checked_field(0.5, _not_negative)
    credit_rate_fraction: float = _checked_field(0.3, _not_negative)
    critic_coef: float = _checked_field(100.0, _not_negative)
    next_latent_coef: float = _checked_field(1.0, _not_negative)
    trace_decay: float = _checked_field(0.8, _share)
    target_update_rate: float = _checked_field(0.02, _share)
    sequence_length: int = _checked_field(8, partial(_count, high=1024))
    # The memory raises its decay to the power of minus this length, which must fit in float32.
    memory_sequence_length: int = _checked_field(16, partial(_count, high=48))
    lookahead_steps: int = _checked_field(2, _count)
    recent_fraction: float = _checked_field(0.125, _share)
    target_entropy: float = _checked_field(0.3, _share)
    target_std: float = _checked_field(0.2, _positive)
    max_temperature: float = _checked_field(0.05, _positive)
    temperature_rate_factor: float = _checked_field(10.0, _not_negative)
    exploration_task_std: float = _checked_field(0.04, _positive)
    min_head_fraction: float = _checked_field(0.15, partial(checks.number, low=0, high=0.5))
    bandit_window: int = _checked_field(30, _count)
    segment_steps: int = _checked_field(1000, _count)
    z_score: float = _checked_field(2.0, _not_negative)
    statistics_window: int = _checked_field(20_000, _count)
    credit_trust_window: int = _checked_field(5000, _count)
    min_credit_ratio: float = _checked_field(7.0, _not_negative)
    max_credit_weight: float = _checked_field(16.0, _not_negative)
    distillation_coef: float = _checked_field(100.0, _not_negative)

    def __post_init__(self) -> None:
        for each in fields(LearnerConfig):
            object.__setattr__(self, each.name, each.metadata["check"](each.name, getattr(self, each.name)))
        for name in ("sequence_length", "memory_sequence_length"):
            if getattr(self, name) % self.lookahead_steps:
                raise ValueError(
                    f"{name}={getattr(self, name)} is not a multiple of lookahead_steps={self.lookahead_steps}. "
                    "Change one of them."
                )


def check_learner_kwargs(name: str, learner_kwargs: Any) -> dict[str, Any] | None:
    if not isinstance(learner_kwargs, (dict, type(None))):
        raise ValueError(f"{name}={learner_kwargs!r} is not valid. Use a dict.")
    checks.known_keys(name, learner_kwargs or {}, [each.name for each in fields(LearnerConfig)])
    LearnerConfig(**(learner_kwargs or {}))
    return learner_kwargs


CHECKS["learner_kwargs"] = check_learner_kwargs


@dataclass(frozen=True, kw_only=True)
class IterationConfig(LearnerConfig):
    """The same with ``Kindle``'s keywords, as they stand for one iteration: each schedule is a number here."""

    learning_rate: float
    batch_size: int
    n_epochs: int
    gamma: float
    gae_lambda: float
    clip_range: float
    clip_range_vf: float | None
    normalize_advantage: bool
    ent_coef: float | None
    vf_coef: float
    max_grad_norm: float
    target_kl: float | None
    extrinsic_weight: float
    exploration_fraction: float | str
    exploration_gamma: float
    recurrent: bool
    use_credit: bool
    credit_horizon: int
    credit_lambda: float
    learn_reward_weights: bool
    replay_ratio: float
    q_coef: float
    world_model_coef: float
    warmup_steps: int
    entropy_floor: float

    @classmethod
    def read(cls, model: Any, progress_remaining: float) -> Self:
        """From a model's attributes, which a callback may have changed."""
        values = dict(check_learner_kwargs("learner_kwargs", model.learner_kwargs) or {})
        for each in fields(cls)[len(fields(LearnerConfig)) :]:
            value = model.lr_schedule if each.name == "learning_rate" else getattr(model, each.name)
            values[each.name] = CHECKS[each.name](each.name, value(progress_remaining) if callable(value) else value)
        return cls(**values)

    @property
    def has_critic(self) -> bool:
        return self.q_coef > 0 and self.replay_ratio > 0

    @property
    def has_task_head(self) -> bool:
        """Whether the task head plays and learns. Without a critic it could not learn from the other head's steps."""
        return self.has_critic and self.extrinsic_weight > 0

    @property
    def head_count(self) -> int:
        """The number of heads that learn, from the first on."""
        return 2 if self.has_task_head else 1

    @property
    def gammas(self) -> tuple[float, float]:
        """The discount of each head."""
        return (self.exploration_gamma if self.has_task_head else self.gamma), self.gamma

    @property
    def replay_length(self) -> int:
        return self.memory_sequence_length if self.recurrent else self.sequence_length


@dataclass(frozen=True)
class CircuitConfig:
    """Weights and ``gamma`` are keywords of ``Kindle`` and the wrappers; the rest are their ``circuit_kwargs``.

    The weights are per step, in units where the whole task is worth 1.

    :param drives: Drives of your own.
    :param novelty_cells: Count cells of the observation's ``"digest"``, or of the ``"latent"`` z.
    :param novelty_on: What of the observation is counted, if not all of it: a position, a key, ``(key, position)``, a
        list of those, or a function of one observation.
    :param novelty_coefs: The factors on novelty's episodic, count and feature terms.
    :param count_capacity: Slots in each env's table of visit counts, of eight bytes each.
    :param recent_window: Steps in the order drive's short window.
    :param reference_window: Steps in its long one.
    :param centring_window: Steps over which the mean that centres a drive is taken.
    """

    surprise_weight: float = 0.002
    novelty_weight: float = 0.01
    homeostatic_weight: float = 0.01
    order_weight: float = 0.0002
    extrinsic_weight: float = 0.0
    gamma: float = 0.99
    drives: tuple[Any, ...] = ()
    novelty_cells: str = "digest"
    novelty_on: Any = None
    novelty_coefs: tuple[float, float, float] = (1.0, 0.5, 1.0)
    count_capacity: int = 2**18
    recent_window: int = 64
    reference_window: int = 512
    centring_window: int = 2000

    def __post_init__(self) -> None:
        clean = {key: CHECKS[key](key, getattr(self, key)) for key in (*WEIGHT_KEYS, "gamma")}
        clean["novelty_cells"] = checks.choice("novelty_cells", self.novelty_cells, ("digest", "latent"))
        if not isinstance(self.novelty_coefs, (list, tuple)) or len(self.novelty_coefs) != 3:
            raise ValueError(f"novelty_coefs={self.novelty_coefs!r} is not valid. Use three numbers.")
        clean["novelty_coefs"] = tuple(_not_negative("novelty_coefs", coef) for coef in self.novelty_coefs)
        clean["count_capacity"] = checks.integer("count_capacity", self.count_capacity, 1, 2**28)
        clean["recent_window"] = recent = checks.integer("recent_window", self.recent_window, 2, 1024)
        clean["reference_window"] = checks.integer("reference_window", self.reference_window, recent + 1, 16384)
        clean["centring_window"] = checks.integer("centring_window", self.centring_window, 2)
        if self.novelty_on is not None and clean["novelty_cells"] == "latent":
            raise ValueError(
                "novelty_on chooses values of the observation, so it cannot go with novelty_cells='latent'."
            )
        if not isinstance(self.drives, (list, tuple)):
            raise ValueError(f"drives={self.drives!r} is not valid. Use a list of drives.")
        vars(self).update(clean, drives=tuple(self.drives))

    @classmethod
    def read(cls, owner: Any, circuit_kwargs: Mapping[str, Any] | None) -> Self:
        """From the weights and ``gamma`` that are attributes of ``owner``, and a user's ``circuit_kwargs``."""
        if not isinstance(circuit_kwargs, (Mapping, type(None))):
            raise ValueError(f"circuit_kwargs={circuit_kwargs!r} is not valid. Use a dict.")
        keywords = {key: getattr(owner, key) for key in (*WEIGHT_KEYS, "gamma")}
        checks.known_keys(
            "circuit_kwargs", circuit_kwargs or {}, [f.name for f in fields(cls) if f.name not in keywords]
        )
        return cls(**keywords, **(circuit_kwargs or {}))


def horizon(gamma: float) -> float:
    """The discounted number of steps in an endless life, and at most 10,000."""
    return 1 / max(1 - gamma, 1e-4)


# ---- Observations ----

#: Standardised values are cut at this many standard deviations, and so is what they add to the statistics.
OBSERVATION_CLIP = 10.0
#: A value that stays beyond that for this many steps, and this many rollouts, has moved for good.
SHIFT_STEPS, SHIFT_ROLLOUTS = 2048, 4
#: The std of the constant that tells the core which env a token is from.
SIGNATURE_STD = 0.25
#: The least side that SB3's NatureCNN takes. Smaller images are grids of symbols more often than pictures.
PICTURE_SIDE = 36

# ---- Memory ----

#: The steps over which the memory's values fade at birth range from 1 to this.
LONGEST_MEMORY_SPAN = 256.0
#: In one step a value fades by e to this power at most.
FASTEST_FADE = 1.5

# ---- World model and replay ----

#: The usual step in z is a mean over this many steps, and never less than the second number.
LATENT_STEP_WINDOW, LEAST_LATENT_STEP = 5000, 0.05
#: By default the replay buffer holds this many steps or this many rollouts, whichever is more, within these bytes.
BUFFER_STEPS, BUFFER_ROLLOUTS, BUFFER_BYTES = 250_000, 4, 2**30

# ---- The drift monitor ----

PROBE_SIZE = 64
#: The factors on the encoder's rate after too much drift and after little, and the least that they leave of it.
DRIFT_SLOW_DOWN, DRIFT_RECOVER, LEAST_ENCODER_RATE = 0.5, 1.25, 0.1
#: Drift in an env that has been left is pure loss. To keep it under the threshold, slowing starts at this share of it.
LEFT_DRIFT_SHARE = 0.25
#: Beside z's mean square of 1. It keeps a probe set of near-identical states from making any movement look huge.
LEAST_PROBE_VARIANCE = 0.01

# ---- Credit ----

#: The mean squared length of what the assigner reads of a token, however many values the observation has.
CREDIT_FEATURE_ENERGY = 32

# ---- The drives ----

#: Drives are of order 1. Beyond this they grow only as a logarithm, so that one outlier cannot swamp a running mean.
LINEAR_RANGE = 10.0
#: Steps over which the usual prediction error is taken.
SURPRISE_WINDOW = 500.0
#: Steps over which the scales of novelty's terms are taken.
NOVELTY_WINDOW = 5000.0
#: A feature counts in full if it usually lasts for this many steps.
LASTING_STEPS = 40.0
#: A value's usual level leads by at most this many steps. Their usual number out of place is a mean over the second.
HABIT_STEPS, STRAY_WINDOW = 128, 2000.0
#: What those cost beside the windows' entropy, and their least unit. One or two are just the agent moving about.
UPKEEP_WEIGHT, LEAST_STRAYS = 8.0, 4.0
#: A value's bins follow its spread until it has been away from its first number for this many steps.
CALIBRATION_STEPS = 256
#: They follow it again after it has not fitted them in the second number of steps, as by lying this far beyond them.
FAR_REACHES, MISFIT_STEPS = 100.0, 16
#: White noise is as often nearer to an old number as to the one before it. What moves smoothly seldom is. The share
#: of such jumps is taken over a window of pairs, and judged once there are enough of them.
MOST_JUMPS, JUMP_WINDOW, LEAST_JUMP_PAIRS = 0.4, 2000.0, 64
#: Whole numbers may be noise only if more than this share of them are new.
NEW_NUMBER_SHARE = 0.8
#: A clock has ticked this often, and wraps round no more than once in the second number of ticks.
LEAST_TICKS, LEAST_CLOCK_PERIOD = 64, 20
#: Steps over which the usual deviation from the comfort bands is taken.
DEVIATION_WINDOW = 2000.0
#: At 1, an ending would only tie with living on, and the agent would quit at a good moment.
DEATH_MARGIN = 2.0
#: A bad moment lies this many mean distances above the usual deviation. With the mean alone, quitting at a good moment
#: would beat quitting at a bad one, and be learned long before it is found to be worse than living on.
BAD_MOMENT = 2.0

# ---- Learned drive weights ----

#: A weight stays within this factor of its base, either way.
MOST_WEIGHT_FACTOR = 50.0
#: The logarithm of a weight moves by at most twice this in an env step, and by no more than the second in a rollout.
WEIGHT_RATE, LARGEST_WEIGHT_MOVE = 2e-4, 0.1
#: Steps over which the covariances of the drives' returns are taken, and the ridge of their linear critics.
WEIGHT_WINDOW, WEIGHT_RIDGE = 4000, 1e-3

# ---- The wrappers' own world model ----

WRAPPER_TOKEN_DIM, WRAPPER_LATENT_DIM, WRAPPER_HIDDEN_DIM = 32, 16, 64
WRAPPER_LEARNING_RATE, WRAPPER_MAX_GRAD_NORM = 1e-2, 1.0
#: For its first steps it learns from small blocks. Later, one update on a large block keeps a long run cheap.
WRAPPER_INITIAL_STEPS, WRAPPER_FIRST_BLOCK, WRAPPER_BLOCK = 1024, 64, 1024
#: During those first steps it takes an update for every few of them.
WRAPPER_STEPS_PER_INITIAL_UPDATE = 8
#: With ``compile="auto"``, its predictions are compiled after this many steps of each env.
WRAPPER_COMPILE_CALLS = 20_000
