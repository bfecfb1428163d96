"""Named tensors that share their leading axes."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Self

import torch as th


@dataclass
class Batch:
    """Each field of a subclass is a tensor, a list with a tensor for each field of the observation, or None."""

    def tensors(self) -> list[th.Tensor]:
        present = [value for value in vars(self).values() if value is not None]
        return [tensor for value in present for tensor in (value if isinstance(value, list) else [value])]

    def with_tensors(self, tensors: Iterable[th.Tensor]) -> Self:
        """The inverse of :meth:`tensors`: a batch with the same fields, and these values."""
        rest = iter(tensors)
        fields = dict(vars(self))
        for name, value in fields.items():
            if value is not None:
                fields[name] = [next(rest) for _ in value] if isinstance(value, list) else next(rest)
        return type(self)(**fields)

    def map(self, function: Callable[..., th.Tensor], *others: Self) -> Self:
        """Apply a function to each tensor, and to its counterparts in other batches."""
        return self.with_tensors(map(function, self.tensors(), *(other.tensors() for other in others)))

    def take(self, rows: th.Tensor) -> Self:
        """Some rows of a batch with one leading axis."""
        return self.map(lambda tensor: tensor.index_select(0, rows))


def draw_minibatches(rows: th.Tensor, batch_count: int, batch_size: int, generator: th.Generator) -> th.Tensor:
    """Shuffled minibatches of ``rows``, shape ``(batch_count, batch_size)``. Once all are used, another pass begins."""
    pass_count = math.ceil(batch_count * batch_size / len(rows))
    passes = [th.randperm(len(rows), generator=generator, device=generator.device) for _ in range(pass_count)]
    return rows[th.cat(passes)[: batch_count * batch_size].view(batch_count, -1)]
