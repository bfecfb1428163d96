"""What RL Zoo's ``--optimize`` searches."""

from typing import TYPE_CHECKING, Any

from sb3_kindle.config import WEIGHT_KEYS, CircuitConfig

if TYPE_CHECKING:
    from optuna import Trial

# Each drive's weight is searched from this many times below its default to as many times above.
WEIGHT_SPAN = 30
# Whether the agent sees the task's reward is the config file's choice, and a search must not undo it.
DRIVE_WEIGHTS = tuple(key for key in WEIGHT_KEYS if key != "extrinsic_weight")


def sample_keywords(trial: "Trial", n_actions: int, n_envs: int, additional_args: dict[str, Any]) -> dict[str, Any]:
    """Draw keywords for ``Kindle``. Each parameter is a keyword as it stands, so a result can be pasted into YAML.

    ``ent_coef`` is not drawn, because any value would replace the tuned temperatures.
    """
    for key in DRIVE_WEIGHTS:
        default = getattr(CircuitConfig, key)
        trial.suggest_float(key, default / WEIGHT_SPAN, default * WEIGHT_SPAN, log=True)
    trial.suggest_float("learning_rate", 1e-4, 5e-3, log=True)
    trial.suggest_float("gae_lambda", 0.6, 1.0)
    trial.suggest_float("credit_lambda", 0.0, 1.0)
    trial.suggest_categorical("gamma", [0.95, 0.98, 0.99, 0.995, 0.999])
    trial.suggest_categorical("n_steps", [16, 32, 64, 128, 256])
    trial.suggest_categorical("batch_size", [64, 128, 256, 512])
    trial.suggest_categorical("n_epochs", [2, 4, 8, 16])
    return trial.params
