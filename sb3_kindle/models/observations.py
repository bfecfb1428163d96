"""Any observation as a token of one fixed width."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn
from torch.nn import functional as F

from sb3_kindle import config
from sb3_kindle.layout import Field, Layout
from sb3_kindle.models.allocation import explain_allocation_failure
from sb3_kindle.models.fields import PICTURE_FEATURES, Frames, Grid, Picture, Symbols
from sb3_kindle.models.standardiser import Standardiser
from sb3_kindle.stats import RunningMoments

# Whole rollouts are read in pieces of this many input values, so that pictures never all exist as floats at once.
PIECE_VALUES = 2**24


@dataclass(frozen=True)
class ObservationOptions:
    """How observations become tokens.

    :param convolve_grids: Read small images by convolution too. Large ones always are.
    :param extractor_kwargs: For the ``extractor_class``. Without one, they can give the width of a picture's features.
    :param residual: Read large images by the residual CNN, not by NatureCNN.
    """

    token_dim: int = 64
    convolve_grids: bool = False
    normalize_images: bool = True
    extractor_class: type[BaseFeaturesExtractor] | None = None
    extractor_kwargs: dict[str, Any] = field(default_factory=dict)
    residual: bool = False

    def reader_for(self, field: Field) -> str:
        """The name of the reader that suits a field."""
        if field.symbols is not None:
            return "symbols"
        if field.is_picture:
            return "frames" if self.residual else "picture"
        return "pooled grid" if field.is_image and self.convolve_grids else "values"

    def make_reader(self, name: str, field: Field) -> Standardiser | Symbols | Grid | Picture | Frames:
        match name:
            case "symbols":
                return Symbols(field, self.token_dim)
            case "picture" | "frames":
                widths = self.extractor_kwargs
                width = widths.get("features_dim", widths.get("cnn_output_dim", PICTURE_FEATURES))
                return (Frames if name == "frames" else Picture)(field, self.normalize_images, width)
            case "grid" | "pooled grid":
                return Grid(field, pooled=name != "grid")
        return Standardiser(field)


class ObservationAdapter(nn.Module):
    """Small observations are scaled and padded. Wide ones and images go through an input network of this env's own.

    :param first_slot: Where in the token a small observation starts, so that envs overlap as little as they can.
    :param readers: The name of each field's reader, as a saved agent has them. By default they follow from the space.
    :param privileged_keys: The fields that are left out of the token.
    """

    signature: th.Tensor
    placement: th.Tensor
    latent_step_rms: th.Tensor

    def __init__(
        self,
        space: spaces.Space,
        options: ObservationOptions,
        first_slot: int = 0,
        readers: Sequence[str] = (),
        privileged_keys: Sequence[Any] = (),
    ) -> None:
        super().__init__()
        self.layout, self.features_dim = Layout(space), options.token_dim
        self.normalize_images = options.normalize_images
        self.reader_names = list(readers or map(options.reader_for, self.layout.fields))
        #: Of the fields that it reads.
        self.numbers = [n for n, field in enumerate(self.layout.fields) if field.key not in privileged_keys]
        if (extractor_class := options.extractor_class) and privileged_keys:
            raise ValueError("A features_extractor_class would show the actor every key. Use privileged_keys=[].")
        self.extractor = None if extractor_class is None else extractor_class(space, **options.extractor_kwargs)
        named = [(self.reader_names[number], self.layout.fields[number]) for number in self.numbers]
        fix = "Use a smaller space. Split a large Discrete into a MultiDiscrete, or give its value as a Box."
        with explain_allocation_failure(f"the input layers of the observation space {space}", fix):
            made = [] if extractor_class else [options.make_reader(name, field) for name, field in named]
        self.readers = nn.ModuleList(made)
        self.width = self.extractor.features_dim if self.extractor is not None else sum(reader.width for reader in made)
        self.register_buffer("signature", config.SIGNATURE_STD * th.randn(options.token_dim))
        # The usual size of a step in z, for the world model.
        self.register_buffer("latent_step_rms", th.ones(1, 1))
        self.latent_steps = RunningMoments(1, 1)
        #: Whether the policy was pretrained on the initial scaling, which statistics must then not replace.
        self.has_fixed_scaling = False
        #: Whether ``latent_step_rms`` scales the input of a recurrent policy's memory, and so is part of that scaling.
        self.feeds_memory = False
        has_weights = any(parameter.requires_grad for parameter in self.parameters())
        # Minibatches then hold whole observations rather than tokens, which privileged keys need too.
        self.learns = self.width > options.token_dim or bool(extractor_class or has_weights or privileged_keys)
        if self.learns:
            self.network = nn.Linear(self.width, options.token_dim)
            nn.init.xavier_uniform_(self.network.weight)
        else:
            self.register_buffer("placement", th.eye(self.width, options.token_dim).roll(first_slot, dims=1))

    def forward(self, observation: Any) -> th.Tensor:
        """Tokens ``(B, token_dim)`` from a batch of observations, or from a list with a tensor for each field."""
        arrays = observation if isinstance(observation, list) else self.layout.entries(observation)
        if self.extractor is not None:
            observation = preprocess_obs(self.layout.join(arrays), self.layout.space, self.normalize_images)
            features = self.extractor(observation)
        else:
            parts = [reader(arrays[number]) for reader, number in zip(self.readers, self.numbers, strict=True)]
            features = parts[0] if len(parts) == 1 else th.cat(parts, dim=1)
        if not self.learns:
            return th.addmm(self.signature, features, self.placement)
        return F.layer_norm(self.network(features), self.signature.shape) + self.signature

    def credit_features(self, tokens: th.Tensor) -> th.Tensor:
        """What the credit assigner reads of tokens: the part that varies, on one scale in every env."""
        n_varying = len(self.signature) if self.learns else self.width
        return (tokens - self.signature) * math.sqrt(config.CREDIT_FEATURE_ENERGY / n_varying)

    def observe_latent_step(self, rms: th.Tensor, n_steps: int) -> None:
        self.latent_steps.merge(rms, 0.0, n_steps, config.LATENT_STEP_WINDOW)
        if not (self.has_fixed_scaling and self.feeds_memory):
            self.latent_step_rms.copy_(self.latent_steps.mean)

    @property
    def has_statistics(self) -> bool:
        return any(module.count.any() for module in self.modules() if isinstance(module, RunningMoments))

    def _pieces(self, arrays: Sequence[th.Tensor]) -> list[list[th.Tensor]]:
        rows = max(1, PIECE_VALUES // sum(field.size for field in self.layout.fields))
        return list(map(list, zip(*(array.split(rows) for array in arrays), strict=True)))

    @th.no_grad()
    def tokens(self, arrays: Sequence[th.Tensor]) -> th.Tensor:
        """As :meth:`forward`, without gradients, for a batch of any size."""
        return th.cat([self(piece) for piece in self._pieces(arrays)])

    def observe(self, arrays: Sequence[th.Tensor]) -> None:
        if not self.has_fixed_scaling:
            observe_fields(self.readers, [arrays[number] for number in self.numbers])


@th.no_grad()
def observe_fields(readers: nn.ModuleList, arrays: Sequence[th.Tensor]) -> None:
    """Update the statistics that real values are scaled by. The observations may have any leading axes."""
    for reader, array in zip(readers, arrays, strict=False):
        if isinstance(scaler := reader.standardise if isinstance(reader, Grid) else reader, Standardiser):
            for piece in array.reshape(-1, scaler.width).split(max(1, PIECE_VALUES // scaler.width)):
                scaler.observe(piece)
        elif isinstance(reader, Frames):
            reader.observe(array)
