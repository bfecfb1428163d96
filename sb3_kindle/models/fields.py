"""Readers that turn one field of an observation into a vector of ``width`` features."""

import math

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.torch_layers import NatureCNN
from torch import nn
from torch.nn import functional as F

from sb3_kindle import config
from sb3_kindle.layout import Field
from sb3_kindle.models.standardiser import Standardiser
from sb3_kindle.stats import RunningMoments

PICTURE_FEATURES, GRID_CHANNELS, PATCH_SIDE = 256, 16, 4
# Frames of a rollout that join the statistics, and their least std as a share of the mean image.
SAMPLED_FRAMES, LEAST_CONTRAST = 32, 0.1


class Symbols(nn.Module):
    """Discrete or MultiDiscrete values: one-hot if that fits in ``most_width``, else a sum of learned embeddings."""

    def __init__(self, field: Field, most_width: int) -> None:
        super().__init__()
        assert field.symbols is not None
        starts, sizes = map(np.ravel, field.symbols)
        self.offsets = nn.Buffer(th.tensor(np.cumsum(sizes) - sizes - starts), persistent=False)
        n_symbols = int(sizes.sum())
        self.width = min(n_symbols, most_width)
        self.is_one_hot = n_symbols <= most_width
        if self.is_one_hot:
            # A single 1 would be much fainter than a standardised value.
            self.table = nn.Embedding.from_pretrained(th.eye(n_symbols) * min(math.sqrt(n_symbols / len(sizes)), 4.0))
        else:
            self.table = nn.Embedding(n_symbols, most_width)
            nn.init.normal_(self.table.weight, std=0.2 / math.sqrt(len(sizes)))

    def forward(self, values: th.Tensor) -> th.Tensor:
        return self.table(values.reshape(-1, len(self.offsets)).long() + self.offsets).sum(1)


def _channels_first(images: th.Tensor, field: Field) -> th.Tensor:
    images = images.reshape(-1, *field.shape)
    return (images if field.channels_first else images.movedim(-1, -3)).flatten(1, -3)


class Grid(nn.Module):
    """A small image, such as MiniGrid's 7×7 view, through one convolution that keeps every cell.

    :param pooled: Also give each filter's largest response over the image, with twice the filters. "An enemy is next to
        me" is then learned once, and not again for every cell. The agents of format version 2 lack this.
    """

    def __init__(self, field: Field, pooled: bool) -> None:
        super().__init__()
        self.field, self.n_pooled = field, 2 * GRID_CHANNELS * pooled
        depth, height, width = field.image_shape
        self.standardise = Standardiser(field, per_channel=True)
        self.convolution = nn.Conv2d(depth, max(GRID_CHANNELS, self.n_pooled), 3, padding=1)
        # One pooled value must count as much as all the cells of a channel.
        self.pooled_gain = math.sqrt(height * width)
        self.width = GRID_CHANNELS * height * width + self.n_pooled

    def forward(self, images: th.Tensor) -> th.Tensor:
        maps = self.convolution(_channels_first(self.standardise(images), self.field)).relu()
        cells = maps[:, :GRID_CHANNELS].flatten(1)
        return th.cat([cells, self.pooled_gain * maps.amax((2, 3))], dim=1) if self.n_pooled else cells


def _initialise_for_relu(network: nn.Module) -> None:
    for layer in network.modules():
        if isinstance(layer, (nn.Conv2d, nn.Linear)):
            nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")
            nn.init.zeros_(layer.get_parameter("bias"))


class Picture(nn.Module):
    """A large image through SB3's NatureCNN, as the wrappers and the agents of format version 2 read it."""

    def __init__(self, field: Field, normalize_images: bool, features_dim: int = PICTURE_FEATURES) -> None:
        super().__init__()
        self.field = field
        self.gain = 1 / 255 if normalize_images and field.dtype == np.uint8 else 1.0
        self.network = NatureCNN(spaces.Box(0, 1, field.image_shape), features_dim, normalized_image=True)
        _initialise_for_relu(self.network)
        self.width = features_dim

    def forward(self, images: th.Tensor) -> th.Tensor:
        return self.network(_channels_first(images, self.field) * self.gain)


class _Residual(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first, self.second = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))

    def forward(self, maps: th.Tensor) -> th.Tensor:
        return maps + self.second(self.first(maps.relu()).relu())


def _as_patches(images: th.Tensor) -> th.Tensor:
    """``(B, C, H, W)`` as ``(B, 16 C, H / 4, W / 4)``, with the channels last in memory."""
    height, width = (side // PATCH_SIDE for side in images.shape[2:])
    images = images[..., : height * PATCH_SIDE, : width * PATCH_SIDE]
    patches = images.unflatten(3, (width, PATCH_SIDE)).unflatten(2, (height, PATCH_SIDE))  # (B, C, H / 4, 4, W / 4, 4)
    return patches.permute(0, 2, 4, 1, 3, 5).flatten(3).permute(0, 3, 1, 2)


class _Patches(nn.Conv2d):
    """A convolution of 8×8 with a stride of 4, computed as one of 2×2 over patches of 4×4.

    A frame has too few channels for the fast kernels, and a patch has 16 times as many.
    """

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__(in_channels, out_channels, 2 * PATCH_SIDE, stride=PATCH_SIDE)

    def forward(self, images: th.Tensor) -> th.Tensor:
        return F.conv2d(_as_patches(images), _as_patches(self.weight), self.bias)


class Frames(nn.Module):
    """A large image, less the mean image, through two strided convolutions and a residual block.

    What moves in a frame is often a few pixels on a fixed background, which would otherwise drown them. The block
    comes after the strides, where it is cheap. On a GPU that has bfloat16, they compute in that.

    :param normalize_images: If False, the values go in as they are.
    """

    def __init__(self, field: Field, normalize_images: bool, features_dim: int = PICTURE_FEATURES) -> None:
        super().__init__()
        self.field, self.normalize_images = field, normalize_images
        self.width = self.features_dim = features_dim
        depth, height, width = field.image_shape
        n_cells = math.prod(((side - 8) // 4 - 3) // 2 + 1 for side in (height, width))
        self.network = nn.Sequential(
            *(_Patches(depth, 32), nn.ReLU(), nn.Conv2d(32, 64, 4, stride=2), block := _Residual(64)),
            *(nn.ReLU(), nn.Flatten(), nn.Linear(64 * n_cells, features_dim), nn.ReLU()),
        )
        _initialise_for_relu(self.network)
        nn.init.zeros_(block.second.weight)
        self.moments = RunningMoments(*field.image_shape)
        middle, half, _ = field.extent()
        self.background = nn.Buffer(th.full(field.image_shape, float(middle.mean())))
        self.gain = nn.Buffer(th.tensor(1 / float(half.max())))

    def forward(self, images: th.Tensor) -> th.Tensor:
        images = _channels_first(images, self.field)
        if self.normalize_images:
            images = ((images - self.background) * self.gain).clamp(-config.OBSERVATION_CLIP, config.OBSERVATION_CLIP)
        if not (images.is_cuda and th.cuda.is_bf16_supported(including_emulation=False)):
            return self.network(images.float())
        with th.autocast("cuda", th.bfloat16, cache_enabled=False):
            return self.network(images.bfloat16()).float()

    def observe(self, images: th.Tensor) -> None:
        """Add a sample of some images to the statistics."""
        images = images.reshape(-1, *self.field.shape)
        self.moments.update(_channels_first(images[:: len(images) // SAMPLED_FRAMES | 1], self.field))
        self.background.copy_(self.moments.mean)
        # A scene that has hardly moved yet must not be blown up.
        variance = self.moments.variance.mean().maximum(LEAST_CONTRAST**2 * self.moments.mean.square().mean())
        self.gain.copy_(variance.rsqrt().where(variance > 0, self.gain))
