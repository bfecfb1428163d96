"""A world model of the wrappers' own, since they have no agent to borrow one from."""

import math
from typing import Any, NamedTuple

import numpy as np
import torch as th
from gymnasium import spaces
from torch import nn

from sb3_kindle import config
from sb3_kindle.accelerate import CPU_COMPILE_CALLS, Accelerator, TensorFunction
from sb3_kindle.arrays import as_numpy, contiguous, copied, device_of, library_of, moved, to_device, where_rows
from sb3_kindle.data.batch import draw_minibatches
from sb3_kindle.layout import Arrays
from sb3_kindle.models.actions import ActionAdapter, ActionOptions, action_width, make_action_adapter
from sb3_kindle.models.encoder import Encoder
from sb3_kindle.models.gradient_step import GradientStep, Loss
from sb3_kindle.models.layers import private_seed
from sb3_kindle.models.observations import ObservationAdapter, ObservationOptions
from sb3_kindle.models.optimizer import FlatAdam
from sb3_kindle.models.world_model import WorldModel
from sb3_kindle.models.world_model_loss import Transitions, forecast, world_model_loss

# Each diagnostic, and the statistic of the update that it shows.
READINGS = {"loss_world_model": "prediction", "grad_norm_world_model": "grad_norm_world_model"}


class Prediction(NamedTuple):
    """What the networks made of one step, with a row for each env. ``actions`` are codes."""

    error: np.ndarray
    expected_error: np.ndarray
    next_latents: np.ndarray
    tokens: np.ndarray
    actions: np.ndarray
    next_tokens: np.ndarray


class Predictor(nn.Module):
    """The networks from a transition to its prediction error. The adapters' weights never learn."""

    def __init__(
        self, observations: ObservationAdapter, actions: ActionAdapter, encoder: Encoder, world_model: WorldModel
    ) -> None:
        super().__init__()
        self.observations, self.actions = observations.requires_grad_(False), actions.requires_grad_(False)
        self.encoder, self.world_model = encoder, world_model
        self.eval()

    @classmethod
    def newborn(cls, observation_space: spaces.Space, action_space: spaces.Space, seed: int) -> "Predictor":
        width, token_dim, latent_dim = action_width(action_space), config.WRAPPER_TOKEN_DIM, config.WRAPPER_LATENT_DIM
        with private_seed(seed):
            return cls(
                ObservationAdapter(observation_space, ObservationOptions(token_dim)),
                make_action_adapter(action_space, ActionOptions(width, hidden_dim=1)),
                Encoder(token_dim, token_dim, latent_dim, nn.ReLU),
                WorldModel(token_dim, latent_dim, width, config.WRAPPER_HIDDEN_DIM, nn.ReLU),
            )

    def forward(self, actions: th.Tensor, *observations: th.Tensor) -> tuple[th.Tensor, ...]:
        """The parts of a :class:`Prediction`. Each field holds the rows before the step, and then those after it."""
        # One pass over both observations takes no more operations than one over either, and no stored z goes stale.
        both = self.observations(list(observations))
        (tokens, next_tokens), (latents, next_latents) = both.chunk(2), self.encoder(both).chunk(2)
        codes = self.actions.encode(self.actions.limit(actions))
        errors = forecast(self.world_model, latents, codes, next_latents, self.observations.latent_step_rms)
        return *(error.double() for error in errors), next_latents, tokens, codes, next_tokens

    def compute_loss(self, transitions: Transitions, rows: th.Tensor) -> Loss:
        batch = transitions.take(rows)
        return world_model_loss(self.encoder, self.world_model, self.encoder(batch.tokens), batch)


class WorldLearner:
    """Trains a predictor on every step, in blocks. It runs where they are, and leaves the global generators alone."""

    def __init__(self, predictor: Predictor) -> None:
        self.predictor, networks = predictor, (predictor.encoder, predictor.world_model)
        parameters = [parameter for network in networks for parameter in network.parameters()]
        self.optimizer = FlatAdam([{"params": parameters, "name": "world_model"}], lr=config.WRAPPER_LEARNING_RATE)
        self._readings = dict.fromkeys(READINGS, 0.0)
        # Pictures are scaled by their bounds rather than by statistics, so nothing of them need be kept.
        self._pictures = [name == "picture" for name in predictor.observations.reader_names]
        # For each step since the last update: token, action and next token, then each field of the next observation.
        self._waiting: list[Arrays] = []
        self._n_waiting = 0
        self._latest: Arrays = []
        self.accelerator = Accelerator()
        self.accelerator.rollouts_left = CPU_COMPILE_CALLS  # enough for the compiler on a CPU, and for graphs on a GPU
        self.accelerator.overhead_matters = not any(field.is_picture for field in predictor.observations.layout.fields)
        self._move_to(None)

    @th.inference_mode(False)
    def _move_to(self, steps_device: th.device | None) -> None:
        self._steps_device, self.device = steps_device, steps_device or th.device("cpu")
        self.predictor.to(self.device)
        self.optimizer.sync()
        most = th.tensor(config.WRAPPER_MAX_GRAD_NORM, device=self.device)
        self.step = GradientStep(self.predictor.compute_loss, self.optimizer, [0], most)
        self._waiting, self._latest = moved((self._waiting, self._latest), steps_device)
        self._forward: TensorFunction | None = None
        self.accelerator.forget()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_forward": None}  # a graph works on the original's memory

    @th.inference_mode()
    def predict(self, before: Arrays, actions: np.ndarray, after: Arrays, compile_setting: bool | str) -> Prediction:
        """One step of all envs. A ``compile_setting`` of ``"auto"`` means that the run is long enough to repay it."""
        if device_of(actions) != self._steps_device:
            self._move_to(device_of(actions))
        fields = [contiguous(library_of(actions).concatenate(pair)) for pair in zip(before, after, strict=True)]
        inputs = fields if self._steps_device else list(map(th.from_numpy, fields))
        inputs.insert(0, actions if self._steps_device else th.from_numpy(actions.copy()))
        if self._forward is None or compile_setting != self.accelerator.setting:
            self.accelerator.setting, eager = compile_setting, self.predictor.forward
            with th.inference_mode(False):
                self._forward = self.accelerator.pick("predict", eager, inputs, [self.predictor], 1)
        outputs = self._forward(*inputs)
        # A CUDA graph writes over its outputs.
        return Prediction(*(copied(outputs) if self._steps_device else [tensor.numpy() for tensor in outputs]))

    def learn(self, seen: Prediction, after: Arrays, rows: np.ndarray | None, age: int) -> None:
        """Keep a step's transitions, and update once there is a block of them.

        :param rows: The envs to learn from; None for all.
        :param age: The wrapper's steps so far, these included.
        """
        columns = [seen.tokens, seen.actions, seen.next_tokens]
        columns += [copied(array[:, :0]) if drop else array for array, drop in zip(after, self._pictures, strict=True)]
        self._waiting.append(columns if rows is None else self._chosen(columns, rows))
        self._n_waiting += len(self._waiting[-1][0])
        initial_steps_left = config.WRAPPER_INITIAL_STEPS - (age - self._n_waiting)
        if self._n_waiting >= (config.WRAPPER_FIRST_BLOCK if initial_steps_left > 0 else config.WRAPPER_BLOCK):
            self._update(initial_steps_left, th.Generator(self.device).manual_seed(age), n_envs=len(seen.error))

    def _chosen(self, columns: Arrays, rows: Any) -> Arrays:
        """Dropping the other rows of tensors would wait for a GPU, so their envs repeat their latest chosen step."""
        if not self._steps_device:
            return [column[rows] for column in columns]
        if not self._latest or len(self._latest[0]) != len(rows):  # none yet, or of a state from another env
            self._latest, chosen = [], [column[rows] for column in columns]
            if not len(chosen[0]):
                return chosen
            self._latest = [column[:1] for column in chosen]  # for an env that has had no step yet
        self._latest = [where_rows(rows, new, old) for new, old in zip(columns, self._latest, strict=True)]
        return self._latest

    def _block(self) -> Arrays:
        return [library_of(column[0]).concatenate(column) for column in zip(*self._waiting, strict=True)]

    @th.inference_mode(False)
    def _update(self, initial_steps_left: int, generator: th.Generator, n_envs: int) -> None:
        tokens, actions, next_tokens, *observations = (to_device(column, self.device) for column in self._block())
        n_rows = self._n_waiting
        self._waiting, self._n_waiting = [], 0
        step_rms = self.predictor.observations.latent_step_rms.expand(n_rows, 1)
        transitions = Transitions(tokens, actions, next_tokens, step_rms)
        rows = th.arange(n_rows, device=self.device)
        self.step.totals.zero_()
        if initial_steps_left > 0:
            batch_size = min(n_rows, config.WRAPPER_BLOCK)
            initial_updates = min(initial_steps_left, n_rows) // config.WRAPPER_STEPS_PER_INITIAL_UPDATE
            batch_count = max(math.ceil(n_rows / batch_size), initial_updates)
            for chosen in draw_minibatches(rows, batch_count, batch_size, generator):
                self.step(transitions, chosen)
        else:
            # Filler steps make a block a little longer or shorter, and a compiled update has one size.
            size = math.ceil(config.WRAPPER_BLOCK / n_envs) * n_envs
            if n_rows != size:
                transitions = transitions.take(draw_minibatches(rows, 1, size, generator)[0])
            self._descend(transitions)
        self.predictor.observations.observe(observations)

    @property
    def readings(self) -> dict[str, float]:
        """Of the last update. They are fetched from the device only when they are asked for."""
        if report := self.step.report():
            self._readings = {name: report[statistic] for name, statistic in READINGS.items()}
        return self._readings

    def _descend(self, block: Transitions) -> None:
        def run(*tensors: th.Tensor) -> tuple[()]:
            return self.step(block.with_tensors(iter(tensors[:-1])), tensors[-1])

        inputs = [*map(th.Tensor.contiguous, block.tensors()), th.arange(len(block.tokens), device=self.device)]
        changed = [*self.optimizer.blocks[0], self.step.totals]
        self.accelerator.pick("update", run, inputs, [self.predictor], 1, changed)(*inputs)

    def state_dict(self) -> dict[str, Any]:
        networks, optimizer = dict(self.predictor.state_dict()), self.optimizer.state_dict()
        return {
            "networks": networks,
            "optimizer": optimizer,
            "readings": self.readings,
            "waiting": as_numpy(self._block()),
            "latest": as_numpy(self._latest),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        shapes = [{name: t.shape for name, t in s.items()} for s in (state["networks"], self.predictor.state_dict())]
        if shapes[0] != shapes[1]:
            raise ValueError(
                "The saved world model has other sizes than this wrapper's. Build the wrapper as the saved one was "
                "built: on the same spaces, and with the same model=... if it had one."
            )
        self.predictor.load_state_dict(state["networks"])
        self.optimizer.load_state_dict(state["optimizer"])
        self._readings, self._waiting = state["readings"], [state["waiting"]] if state["waiting"] else []
        self._latest = state.get("latest", [])
        self._move_to(self._steps_device)
        self._n_waiting = sum(len(step[0]) for step in self._waiting)
