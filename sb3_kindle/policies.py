"""The one module that holds every network of the agent."""

import math
import warnings
from collections.abc import Sequence
from typing import IO, Any, ClassVar, Self, cast

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.distributions import Distribution
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import get_device
from torch import nn

from sb3_kindle import checks
from sb3_kindle.checkpoint.archive import open_verified
from sb3_kindle.checkpoint.migrate import migrate_policy
from sb3_kindle.config import HEAD_NAMES
from sb3_kindle.models.actions import ActionOptions, Gaussian, action_width
from sb3_kindle.models.actor import Actor, choose_actions
from sb3_kindle.models.adapter import AdapterSpec, CoreSizes, EnvAdapter
from sb3_kindle.models.credit import CreditAssigner
from sb3_kindle.models.encoder import Encoder
from sb3_kindle.models.fields import Frames, Picture
from sb3_kindle.models.heads import ActionNetwork, Heads, PolicyOutput, Trunk
from sb3_kindle.models.inputs import as_batch, as_legal, as_memory
from sb3_kindle.models.observations import ObservationOptions
from sb3_kindle.models.optimizer import FlatAdam, get_group_key, match_state
from sb3_kindle.models.parameter_groups import build_parameter_groups
from sb3_kindle.models.world_model import WorldModel

# Enough for Humanoid's 17 values and Atari's 18 buttons.
LEAST_HEAD_DIM = 32
WIDEST_LAYER = 2**16
# SB3's names for the features extractor.
EXTRACTOR_NAMES = ("features_extractor", "pi_features_extractor", "vf_features_extractor")


class KindlePolicy(BasePolicy):
    """Adapters, encoder, world model, credit assigner, value and policy.

    Keywords that SB3's ``ActorCriticPolicy`` has keep their meaning.

    :param net_arch: Hidden layers of the policy and the value, on top of the encoder.
    :param log_std_init: By default σ starts at 0.7 of half the action's range.
    :param token_dim: Width of the token. An observation of up to this many values needs no input network.
    :param latent_dim: Width of z.
    :param encoder_dim: Width of the encoder's hidden layer.
    :param world_model_dim: Width of the world model's hidden layer.
    :param critic_dim: Width of the critic's two hidden layers.
    :param shortcut: The weight with which a fixed rotation of the token joins z; see ``Encoder``.
    :param head_dim: Width of the action head. By default 32, or what the first env needs if that is more.
    :param noise_hold: Steps for which exploration noise is kept. More explores further, but biases the update.
    :param drift_threshold: Drift of z above which the encoder's learning rate is lowered.
    :param drift_interval: Steps between two measurements of drift.
    :param lstm_hidden_size: The size of the memory, times ``n_lstm_layers``. It is one linear recurrent unit that all
        networks share, so RecurrentPPO's ``shared_lstm``, ``enable_critic_lstm`` and ``lstm_kwargs`` change nothing.
    :param recurrent: Set by ``Kindle``.
    :param entropy_floor: Set by ``Kindle``; here it is the least σ.
    :param env_spaces: Set by ``Kindle``: the ``AdapterSpec`` of every env of the life so far.
    :param active: Set by ``Kindle``: which of them the agent is in.
    """

    convolve_grids: ClassVar[bool] = False

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        net_arch: Sequence[int] | dict[str, Sequence[int]] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        ortho_init: bool = True,
        use_sde: bool = False,
        log_std_init: float | None = None,
        full_std: bool = True,
        use_expln: bool = False,
        squash_output: bool = False,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        share_features_extractor: bool = True,
        normalize_images: bool = True,
        optimizer_class: type[th.optim.Optimizer] | None = None,
        optimizer_kwargs: dict[str, Any] | None = None,
        token_dim: int = 64,
        latent_dim: int = 64,
        encoder_dim: int = 64,
        world_model_dim: int = 128,
        head_dim: int | None = None,
        noise_hold: int = 1,
        drift_threshold: float = 0.5,
        drift_interval: int = 2048,
        lstm_hidden_size: int = 64,
        n_lstm_layers: int = 1,
        shared_lstm: bool = True,
        enable_critic_lstm: bool = False,
        lstm_kwargs: dict[str, Any] | None = None,
        recurrent: bool = False,
        entropy_floor: float = 0.05,
        env_spaces: Sequence[Sequence[Any]] | None = None,
        active: int = 0,
        critic_dim: int = 64,
        shortcut: float = 0.0,
    ) -> None:
        given: dict[str, Any] = {
            "net_arch": net_arch,
            "activation_fn": activation_fn,
            "ortho_init": ortho_init,
            "use_sde": use_sde,
            "log_std_init": log_std_init,
            "full_std": full_std,
            "use_expln": use_expln,
            "squash_output": squash_output,
            "features_extractor_class": features_extractor_class,
            "features_extractor_kwargs": features_extractor_kwargs,
            "share_features_extractor": share_features_extractor,
            "normalize_images": normalize_images,
            "optimizer_class": optimizer_class,
            "optimizer_kwargs": optimizer_kwargs,
            "token_dim": token_dim,
            "latent_dim": latent_dim,
            "encoder_dim": encoder_dim,
            "world_model_dim": world_model_dim,
            "head_dim": head_dim,
            "noise_hold": noise_hold,
            "drift_threshold": drift_threshold,
            "drift_interval": drift_interval,
            "lstm_hidden_size": lstm_hidden_size,
            "n_lstm_layers": n_lstm_layers,
            "shared_lstm": shared_lstm,
            "enable_critic_lstm": enable_critic_lstm,
            "lstm_kwargs": lstm_kwargs,
            "recurrent": recurrent,
            "entropy_floor": entropy_floor,
            "critic_dim": critic_dim,
            "shortcut": shortcut,
        }
        super().__init__(
            observation_space, action_space, normalize_images=normalize_images, squash_output=squash_output
        )
        self._given = given
        if not share_features_extractor:
            raise ValueError("share_features_extractor=False is not possible: every network reads one z. Leave it out.")
        if features_extractor_class is None:
            known = ("features_dim", "cnn_output_dim", "normalized_image")
            checks.known_keys(
                "Without a features_extractor_class, features_extractor_kwargs", features_extractor_kwargs or {}, known
            )
        for name in ("activation_fn", "optimizer_class", "features_extractor_class"):
            if given[name] is not None and (not callable(given[name]) or isinstance(given[name], nn.Module)):
                raise ValueError(f"{name}={given[name]!r} is not valid. Use a class, not its name or an instance.")
        specs = [AdapterSpec(*spec) for spec in env_spaces or [(observation_space, action_space)]]
        if head_dim is None:
            given["head_dim"] = max(LEAST_HEAD_DIM, action_width(specs[0].action_space))
            if given["head_dim"] > WIDEST_LAYER:
                raise ValueError(f"The action space {specs[0].action_space} needs over {WIDEST_LAYER} outputs.")
        token_dim, latent_dim, encoder_dim, world_model_dim, critic_dim, head_dim = (
            checks.integer(name, given[name], 2, WIDEST_LAYER)
            for name in ("token_dim", "latent_dim", "encoder_dim", "world_model_dim", "critic_dim", "head_dim")
        )
        self.noise_hold = checks.integer("noise_hold", noise_hold, 1)
        self.drift_threshold = checks.number("drift_threshold", drift_threshold, 0, strict=True)
        self.drift_interval = checks.integer("drift_interval", drift_interval, 1)
        self.use_sde, self.share_features_extractor = use_sde, True
        self.activation_fn = activation_fn
        self.net_arch = _hidden_layers(net_arch)

        self.n_lstm_layers = checks.integer("n_lstm_layers", n_lstm_layers, 1, 64)
        memory_size = self.n_lstm_layers * checks.integer("lstm_hidden_size", lstm_hidden_size, 1, 4096)
        shortcut = checks.number("shortcut", shortcut, 0)
        self.encoder = Encoder(token_dim, encoder_dim, latent_dim, activation_fn, recurrent * memory_size, shortcut)
        self.world_model = WorldModel(token_dim, latent_dim, head_dim, world_model_dim, activation_fn)
        self.credit_assigner = CreditAssigner(latent_dim, token_dim, head_dim, activation_fn)
        trunk = Trunk(latent_dim, self.net_arch["pi"], activation_fn, ortho_init)
        self.action_net = ActionNetwork(trunk, token_dim, latent_dim, head_dim, activation_fn, ortho_init)
        self.value_net = Trunk(latent_dim, self.net_arch["vf"], activation_fn, ortho_init)
        self.observation_options = ObservationOptions(
            token_dim,
            self.convolve_grids,
            normalize_images,
            features_extractor_class,
            features_extractor_kwargs or {},
            residual=True,
        )
        self.core_sizes = CoreSizes(latent_dim, self.value_net.out_dim, world_model_dim, critic_dim, activation_fn)
        self.action_options = ActionOptions(
            head_dim,
            self.action_net.trunk.out_dim,
            use_sde,
            log_std_init,
            full_std,
            use_expln,
            squash_output,
            sigma_per_head=True,
        )

        self.optimizer_kwargs = optimizer_kwargs or {}
        flat_will_do = set(self.optimizer_kwargs) <= {"betas", "eps"}
        self.optimizer_class = optimizer_class or (FlatAdam if flat_will_do else th.optim.Adam)
        self.optimizer = self._build_optimizer(build_parameter_groups(self), lr_schedule(1))
        self.adapters = nn.ModuleList()
        for spec in specs:
            self.add_adapter(self.make_adapter(spec))
        self.active = active
        self.activate(active)
        self.record_entry_checksum()

    def _build_optimizer(self, groups: list[dict[str, Any]], learning_rate: float) -> th.optim.Optimizer:
        return self.optimizer_class(groups, lr=learning_rate, **self.optimizer_kwargs)  # type: ignore[call-arg]

    def update_parameter_groups(self) -> None:
        """Rebuild the optimiser if layers have been added, replaced or removed. Unchanged groups keep their state."""
        for name, _ in self.named_children():
            if name in EXTRACTOR_NAMES:
                raise ValueError(
                    f"A module that is assigned to policy.{name} would never be called. "
                    "Pass its class as policy_kwargs=dict(features_extractor_class=...)."
                )
        groups = build_parameter_groups(self)
        expected = {get_group_key(group): list(map(id, group["params"])) for group in groups}
        actual = {get_group_key(group): list(map(id, group["params"])) for group in self.optimizer.param_groups}
        # The learner refuses an optimiser with unnamed groups.
        if actual == expected or (None, None) in actual:
            return
        unchanged = [key for key in expected if expected[key] == actual.get(key)]
        optimizer = self._build_optimizer(groups, self.optimizer.defaults["lr"])
        optimizer.load_state_dict(match_state(self.optimizer.state_dict(), optimizer, unchanged))
        self.optimizer = optimizer

    @th.no_grad()
    def _compute_actor_checksum(self) -> float:
        modules = (self.adapter().observations, self.encoder, self.action_net)
        parameters = [parameter for module in modules for parameter in module.parameters()]
        total = sum(float(parameter.abs().sum(dtype=th.float64)) for parameter in parameters)
        return total / sum(parameter.numel() for parameter in parameters)

    def record_entry_checksum(self) -> None:
        """From now on, a change of the actor's weights before the current env's first rollout counts as pretraining."""
        if not self.adapter().observations.has_statistics:
            self.adapter().entry_checksum = self._compute_actor_checksum()

    def fix_scaling_if_pretrained(self) -> None:
        """Keep the current env's initial input scaling if the actor was trained on it, as by behaviour cloning."""
        adapter = self.adapter()
        if not adapter.entry_checksum or adapter.observations.has_statistics:
            return
        if not math.isclose(adapter.entry_checksum, self._compute_actor_checksum(), rel_tol=1e-6):
            adapter.observations.has_fixed_scaling = True

    def make_adapter(self, spec: AdapterSpec) -> EnvAdapter:
        """An adapter for one more env. It raises if the spaces cannot be served, and changes nothing."""
        inputs = [self.adapter(number).observations for number in range(len(self.adapters))]
        used_slots = sum(observations.width for observations in inputs if not observations.learns)
        options = (self.observation_options, self.action_options)
        adapter = EnvAdapter(spec, *options, self.core_sizes, used_slots)
        adapter.observations.feeds_memory = bool(self.encoder.state_dim)
        return adapter.to(self.device)

    def add_adapter(self, adapter: EnvAdapter) -> None:
        self.adapters.append(adapter.train(self.training))
        for group in build_parameter_groups(self):
            if group.get("env") == len(self.adapters) - 1:
                self.optimizer.add_param_group(group)
        self.set_entropy_floor(self._given["entropy_floor"], force=True)

    def set_entropy_floor(self, floor: float, force: bool = False) -> None:
        """Set the least σ of every env with continuous actions."""
        if force or floor != self._given["entropy_floor"]:
            self._given["entropy_floor"] = floor
            for layer in self.adapters.modules():
                if isinstance(layer, Gaussian):
                    layer.set_floor(floor)

    def activate(self, number: int) -> None:
        if number != self.active:
            self.fix_scaling_if_pretrained()
            self.active = number
            self.record_entry_checksum()
        self.observation_space, self.action_space, *_ = self.adapter().spec
        observations = self.adapter().observations
        extractor: Any = observations if observations.extractor is None else observations.extractor
        if len(observations.layout.fields) == len(observations.readers) == 1 and isinstance(
            picture := observations.readers[0], (Picture, Frames)
        ):
            extractor = picture.network if isinstance(picture, Picture) else picture
        # These bypass torch's registry, since the adapter already holds the weights.
        vars(self).update(dict.fromkeys(EXTRACTOR_NAMES, extractor))
        self.features_dim = extractor.features_dim

    def adapter(self, number: int | None = None) -> EnvAdapter:
        """The adapter of an env; by default of the one that the agent is in."""
        return cast(EnvAdapter, self.adapters[self.active if number is None else number])

    def find_head(self, head: str, number: int | None = None) -> int:
        """The index of ``"exploration"`` or ``"task"``; for ``"auto"``, of the head that is chosen for an env."""
        if head == "auto":
            return self.adapter(number).chosen_head
        return HEAD_NAMES.index(checks.choice("head", head, ("auto", *HEAD_NAMES)))

    def actor(self, number: int | None = None, head: str = "auto") -> Actor:
        """The deterministic actor of an env, ready for ``torch.export``."""
        return Actor(self.adapter(number), self.encoder, self.action_net, self.find_head(head, number))

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return self._given | {
            "observation_space": self.observation_space,
            "action_space": self.action_space,
            "lr_schedule": self._dummy_schedule,
            "env_spaces": [tuple(self.adapter(number).spec) for number in range(len(self.adapters))],
            "active": self.active,
        }

    @classmethod
    def load(cls, path: str, device: th.device | str = "auto") -> Self:
        """Load what ``policy.save`` wrote, in any format version."""
        with open_verified(path) as file:
            saved = th.load(cast(IO[bytes], file), map_location="cpu", weights_only=False)
        policy = cls(**saved["data"])
        policy.update_parameter_groups()
        policy.load_state_dict(migrate_policy(saved["state_dict"], policy.state_dict()))
        return policy.to(get_device(device))

    def set_training_mode(self, mode: bool) -> None:
        # Only a custom extractor can have layers that care, and walking the tree at every predict() is slow.
        if mode != self.training:
            self.train(mode)

    def reset_noise(self, n_envs: int = 1) -> None:
        """SB3 calls this for gSDE. The policy holds no noise: whoever samples from it draws their own."""

    def extract_features(self, obs: Any, features_extractor: nn.Module | None = None) -> th.Tensor:
        """What ``features_extractor`` makes of a batch of observations, given as tensors."""
        extractor = self.features_extractor if features_extractor is None else features_extractor
        if extractor is self.adapter().observations:
            return extractor(obs)
        if isinstance(extractor, Frames):
            return extractor(*self.adapter().observations.layout.entries(obs))
        return extractor(preprocess_obs(obs, self.observation_space, self.normalize_images))

    def encode(self, observation: Any, memory: th.Tensor | None = None) -> th.Tensor:
        """z for a batch of observations, given as tensors.

        :param memory: For a recurrent policy, ``(B, encoder.state_dim)``. Zeros open an episode.
        """
        return self._encode_tokens(self.adapter().observations(observation), memory)

    def _encode_tokens(self, tokens: th.Tensor, memory: th.Tensor | None) -> th.Tensor:
        if self.encoder.state_dim and memory is None:
            raise ValueError("A recurrent policy needs its memory. Pass memory=..., or use predict() with a state.")
        return self.encoder.remember(self.encoder(tokens), memory, self.adapter().observations.latent_step_rms)[0]

    def _run_action_net(self, obs: Any, memory: th.Tensor | None, heads: Heads) -> tuple[th.Tensor, PolicyOutput]:
        tokens = self.adapter().observations(obs)
        latents = self._encode_tokens(tokens, memory)
        return latents, self.action_net(latents, tokens, heads)

    def forward(
        self,
        obs: Any,
        deterministic: bool = False,
        action_masks: th.Tensor | None = None,
        memory: th.Tensor | None = None,
    ) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """Actions, values and log-probabilities, as SB3's actor-critic policies return them."""
        actions = self._predict(obs, deterministic, action_masks, memory)
        values, log_probs, _ = self.evaluate_actions(obs, actions, action_masks, memory)
        return actions, values, log_probs

    def evaluate_actions(
        self,
        obs: Any,
        actions: th.Tensor,
        action_masks: th.Tensor | None = None,
        memory: th.Tensor | None = None,
        heads: Heads | None = None,
    ) -> tuple[th.Tensor, th.Tensor, th.Tensor]:
        """Values ``(B, 1)``, log-probabilities ``(B,)`` and entropies ``(B,)``.

        :param heads: The index of a head, or one for each row. By default, the chosen head.
        """
        adapter = self.adapter()
        heads = adapter.chosen_head if heads is None else heads
        latents, output = self._run_action_net(obs, memory, heads)
        samples, log_jacobian = adapter.actions.from_sb3(actions)
        stats = adapter.actions.stats(output, adapter.actions.encode(samples), action_masks)
        return self._compute_values(latents, obs, heads), stats.log_prob + log_jacobian, stats.entropy

    def get_distribution(
        self, obs: Any, action_masks: th.Tensor | None = None, memory: th.Tensor | None = None
    ) -> Distribution:
        _, output = self._run_action_net(obs, memory, self.adapter().chosen_head)
        return self.adapter().actions.distribution(output, action_masks)

    @property
    def log_std(self) -> th.Tensor:
        """The logarithm of the chosen head's σ in the env's units. It is a view of the weights where those are too."""
        actions = self.adapter().actions
        if not isinstance(actions, Gaussian):
            raise AttributeError("log_std")
        log_std = actions.log_std[self.adapter().chosen_head, ..., : actions.width]
        return log_std if self.squash_output or (actions.reach == 1).all() else log_std + actions.reach.log()

    def predict_values(self, obs: Any, memory: th.Tensor | None = None, heads: Heads | None = None) -> th.Tensor:
        heads = self.adapter().chosen_head if heads is None else heads
        return self._compute_values(self.encode(obs, memory), obs, heads)

    def _compute_values(self, latents: th.Tensor, obs: Any, heads: Heads) -> th.Tensor:
        adapter = self.adapter()
        latents = adapter.informed(latents, obs if isinstance(obs, list) else adapter.observations.layout.entries(obs))
        values = adapter.values(self.value_net(latents), heads)
        return adapter.values.returns.to_returns(values, heads).float().unsqueeze(1)

    def _predict(
        self,
        observation: Any,
        deterministic: bool = False,
        action_masks: th.Tensor | None = None,
        memory: th.Tensor | None = None,
    ) -> th.Tensor:
        adapter = self.adapter()
        arrays = adapter.observations.layout.entries(observation)
        noise = None if deterministic else adapter.actions.draw_noise(len(arrays[0]))
        samples, _ = choose_actions(self, adapter, arrays, adapter.chosen_head, noise, action_masks, memory)
        return adapter.actions.to_sb3(samples)

    def obs_to_tensor(self, observation: Any) -> tuple[Any, bool]:
        layout = self.adapter().observations.layout
        arrays, batched = as_batch(layout, observation)
        return layout.join([th.from_numpy(array).to(self.device) for array in arrays]), batched

    def predict(
        self,
        observation: Any,
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
        env_number: int | None = None,
        head: str = "auto",
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """Actions for one observation or a batch. It changes nothing that training depends on.

        :param action_masks: True for each legal action, as in sb3-contrib.
        :param env_number: Which of the life's envs the observation is from; by default the current one.
        :param head: ``"task"``, ``"exploration"``, or ``"auto"`` for the one that is chosen for that env.
        """
        self.set_training_mode(False)
        head_index = self.find_head(head, env_number)
        adapter = self.adapter(env_number)
        observations, actions = adapter.observations, adapter.actions
        arrays, batched = as_batch(observations.layout, observation, observations.numbers)
        device, legal = observations.signature.device, None
        if action_masks is not None:
            legal = th.from_numpy(as_legal(action_masks, len(arrays[0]), actions.space)).to(device)
        elif adapter.masked:
            raise ValueError(
                "The policy has learned within action masks, and predict() has none, so it could choose an illegal "
                "action. Pass action_masks=..., with True for every action to allow them all."
            )
        with th.inference_mode():
            noise = None if deterministic else actions.draw_noise(len(arrays[0]))
            inputs, memory = [th.from_numpy(array).to(device) for array in arrays], None
            if state is not None and self.encoder.state_dim:
                carried = as_memory(state, episode_start, len(arrays[0]), self.encoder.state_dim)
                memory = th.from_numpy(carried).to(device)
            samples, memory = choose_actions(self, adapter, inputs, head_index, noise, legal, memory)
            chosen = actions.for_env(actions.limit(samples).cpu().numpy())
        if memory is not None:  # as two arrays (layers, envs, size), like an LSTM's
            state = tuple(memory.view(len(memory), 2, self.n_lstm_layers, -1).permute(1, 2, 0, 3).cpu().numpy())
        return (chosen if batched else chosen.squeeze(0)), state

    @property
    def device(self) -> th.device:
        return self.encoder.hidden.weight.device


class CnnKindlePolicy(KindlePolicy):
    """Reads small images by convolution too."""

    convolve_grids = True


class MultiInputKindlePolicy(CnnKindlePolicy):
    """For Dict and Tuple observations."""


def _hidden_layers(net_arch: Any) -> dict[str, list[int]]:
    if isinstance(net_arch, list) and len(net_arch) == 1 and isinstance(net_arch[0], dict):
        warnings.warn("net_arch=[dict(...)] is SB3's old form. Pass the dict without the list.", stacklevel=2)
        net_arch = net_arch[0]
    heads = net_arch
    if not isinstance(net_arch, dict):
        heads = dict.fromkeys(("pi", "vf"), [64] if net_arch is None else net_arch)
    checks.known_keys("net_arch", heads, ("pi", "vf"))
    if not all(isinstance(layers, (list, tuple)) for layers in heads.values()):
        raise ValueError(f"net_arch={net_arch!r} is not valid. Use a list of widths, or dict(pi=[...], vf=[...]).")
    return {
        head: [checks.integer("A width in net_arch", width, 1, WIDEST_LAYER) for width in heads.get(head, [])]
        for head in ("pi", "vf")
    }


MlpPolicy = KindlePolicy
CnnPolicy = CnnKindlePolicy
MultiInputPolicy = MultiInputKindlePolicy
