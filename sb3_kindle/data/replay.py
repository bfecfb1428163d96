"""One task's share of the experience buffer."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy
from typing import Any

import psutil
import torch as th

from sb3_kindle.circuit import HomeostaticVariable
from sb3_kindle.circuit.circuit import N_OWN_DRIVES
from sb3_kindle.data.storage import FrameStore, Ring
from sb3_kindle.layout import Layout

# When the buffer shrinks, runs of up to this many steps stay, spread evenly over it.
KEPT_RUN = 16
# Observations are copied in pieces of this many steps, so that stacked frames never all exist at once.
PIECE_STEPS = 4096


class ReplayBuffer:
    """The latest steps. Those of one env lie in a row, so that they can be read as sequences.

    A step has these columns:

    - ``observation`` and ``next`` point into the frame stores, and ``continues`` says whether the next row follows on.
    - ``action`` is the code of what the env received, and ``legal`` its mask.
    - ``terminated``, ``observed`` and ``memory`` are as in a trajectory.
    - ``env_reward`` is in the env's units, as is the ``credit`` that the assigner has moved to or from the step.
    - ``drive_rewards`` and ``drive_penalties`` have each drive's unweighted reward, and its termination penalty for
      one step of the horizon. In novelty's column is its feature term. Its other terms follow
      from ``cell``, ``first_visit`` and the counts.
    - ``homeostatic_values`` are kept for when a band changes. NaN stands for a value or reward that is not known.

    Rows are addressed by their age, with 0 for the oldest.
    """

    def __init__(self, layout: Layout, action_width: int, device: th.device, state_dim: int = 0) -> None:
        self.device, self.capacity, self.most_bytes = device, 1, 2**62
        self.stores = [FrameStore(field, device) for field in layout.fields]
        like = {
            **dict.fromkeys(("observation", "next"), th.zeros(0, len(self.stores), dtype=th.int64)),
            "action": th.zeros(0, action_width),
            "legal": th.zeros(0, action_width, dtype=th.bool),
            **dict.fromkeys(("env_reward", "credit"), th.zeros(0)),
            **dict.fromkeys(("drive_rewards", "drive_penalties"), th.zeros(0, N_OWN_DRIVES)),
            "homeostatic_values": th.zeros(0, 0),
            "cell": th.zeros(0, dtype=th.int64),
            **({"memory": th.zeros(0, state_dim)} if state_dim else {}),
            **dict.fromkeys(("first_visit", "terminated", "observed", "continues"), th.zeros(0, dtype=th.bool)),
        }
        self.columns = {name: Ring(empty.to(device)) for name, empty in like.items()}
        #: The least that one step takes.
        self.row_bytes = sum(s.least_bytes for s in self.stores) + sum(c.rows.nbytes for c in self.columns.values())
        #: The steps that were ever added. A step's *serial number* is the value that this had when it was added.
        self.added_count = 0
        #: What the columns of ``drive_rewards`` and of ``homeostatic_values`` stand for, and the variables' bands.
        self.labels = label_columns([], [])

    def __len__(self) -> int:
        return len(self.columns["action"])

    def column(self, name: str, rows: th.Tensor) -> th.Tensor:
        return self.columns[name][rows + self.columns[name].start]

    def memory(self, rows: th.Tensor) -> th.Tensor | None:
        """The state of the policy's memory before some steps, if it has one."""
        return self.column("memory", rows) if "memory" in self.columns else None

    def observations(self, rows: th.Tensor, kind: str = "observation") -> list[th.Tensor]:
        """For each field, the ``"observation"`` of some rows, or the ``"next"`` one."""
        return self.frames(self.column(kind, rows))

    def frames(self, pointers: th.Tensor) -> list[th.Tensor]:
        """The observations that rows of one of those two columns point to."""
        return [store[planes] for store, planes in zip(self.stores, pointers.T, strict=True)]

    def all_rows(self) -> th.Tensor:
        return th.arange(len(self), device=self.device)

    def observed_rows(self) -> th.Tensor:
        return self.column("observed", self.all_rows()).nonzero()[:, 0]

    def add(self, states: list[th.Tensor], before: th.Tensor, after: th.Tensor, columns: dict[str, th.Tensor]) -> None:
        """Append at most ``capacity`` steps, in place of the oldest.

        :param states: Observations, as a tensor for each field.
        :param before: The row of ``states`` where each step began, as ``after`` is where it led.
        :param columns: The steps' other columns.
        """
        if not len(before):
            return
        continues = th.cat([after[:-1] == before[1:], before.new_zeros(1, dtype=th.bool)])
        # Each step stores where it led, and a step that opens a run also where it began.
        stored = th.stack([~continues.roll(1), th.ones_like(continues)], dim=1)
        order, follows = th.stack([before, after], dim=1)[stored], stored.nonzero()[:, 1] == 1
        fields = zip(self.stores, states, strict=True)
        planes = th.stack([store.add(field[order], follows, self._most_planes(store)) for store, field in fields], 1)
        arrivals = follows.nonzero()[:, 0]
        columns = columns | {"observation": planes[arrivals - 1], "next": planes[arrivals], "continues": continues}
        for name, ring in self.columns.items():
            ring.append(columns[name], self.capacity)
        self.added_count += len(before)
        self._drop_unmatched()

    def add_credit(self, serial_numbers: th.Tensor, credit: th.Tensor) -> None:
        """Add to the ``credit`` of those steps that are still held."""
        rows = serial_numbers - (self.added_count - len(self))
        ring = self.columns["credit"]
        ring.add_at(ring.start + rows.clamp(min=0), credit.float().where(rows >= 0, 0.0))

    def _most_planes(self, store: FrameStore) -> int:
        least_bytes = sum(each.least_bytes for each in self.stores)
        share = self.most_bytes * store.least_bytes // least_bytes // store.plane_bytes
        return max(share, 2 * store.depth)

    def _drop_unmatched(self) -> None:
        """Drop the rows whose frames have given way, and the frames that no row points to."""
        starts = th.tensor([store.planes.start for store in self.stores], device=self.device)
        if (self.column("observation", starts.new_zeros(1)) < starts).any():
            lost = int((self.columns["observation"].held() < starts).any(1).sum())
            for ring in self.columns.values():
                ring.start += lost
        for store, start in zip(self.stores, self.column("observation", starts.new_zeros(1))[0].tolist(), strict=True):
            store.planes.start = start

    def clear(self) -> None:
        self.stores = [FrameStore(store.field, self.device) for store in self.stores]
        self.columns = {name: Ring(ring.rows) for name, ring in self.columns.items()}

    def resize(self, capacity: int, most_bytes: int) -> None:
        """Change the limits on the steps, and on the bytes of their frames. An even sample of the steps stays."""
        if (capacity, most_bytes) == (self.capacity, self.most_bytes):
            return
        frame_bytes = sum(len(store.planes) * store.plane_bytes for store in self.stores)
        n_kept = min(len(self), capacity, len(self) * most_bytes // max(frame_bytes, 1))
        self.capacity, self.most_bytes = capacity, most_bytes
        if n_kept == len(self):
            return
        places, run = th.arange(n_kept, device=self.device), max(1, min(KEPT_RUN, n_kept // KEPT_RUN))
        kept = places // run * run * len(self) // n_kept + places % run
        old = copy(self)
        self.clear()
        for rows in kept.split(PIECE_STEPS):
            linked = old.column("continues", rows) & (rows.roll(-1) == rows + 1)
            pairs = zip(old.observations(rows), old.observations(rows, "next"), strict=True)
            before = th.arange(len(rows), device=self.device)
            columns = {name: old.column(name, rows) for name in old.columns}
            self.add(list(map(th.cat, pairs)), before, before + th.where(linked, 1, len(rows)), columns)

    def set_column(self, name: str, values: th.Tensor | None) -> None:
        """Give every row a further column, or take it away. Meanwhile no step can be added without it."""
        self.columns.pop(name, None)
        if values is not None:
            self.columns[name] = Ring(values)
            self.columns[name].append(values, self.capacity)

    def state_dict(self, with_rows: bool = True) -> dict[str, Any]:
        if not with_rows:
            return {"added_count": self.added_count}
        columns = {name: ring.held() for name, ring in self.columns.items()}
        starts = th.tensor([store.planes.start for store in self.stores], device=self.device)
        columns |= {name: columns[name] - starts for name in ("observation", "next")}
        planes = [store.planes.held() for store in self.stores]
        frames = {"planes": planes, "origins": [store.origin for store in self.stores]}
        return frames | {"columns": columns, "added_count": self.added_count, "labels": self.labels}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.added_count = state["added_count"]
        if "columns" not in state:
            return
        self.labels = state["labels"]
        limits = (self.capacity, self.most_bytes)
        self.capacity, self.most_bytes = max(len(state["columns"]["action"]), 1), 2**62
        for name, values in state["columns"].items():
            self.set_column(name, values)
        for store, planes in zip(self.stores, state["planes"], strict=True):
            store.planes = Ring(planes)
            store.planes.append(planes, max(len(planes), 1))
        for store, origin in zip(self.stores, state.get("origins", ()), strict=False):  # 0 in files that have none
            store.origin = origin
        self.resize(*limits)


def check_memory(buffer: ReplayBuffer, buffer_size: int, n_steps: int, n_envs: int, credit_horizon: int) -> None:
    """Refuse at once the sizes that would need more than all the device's memory."""
    # A step is also held as tokens, as z and as targets.
    step_bytes = sum(store.depth * store.plane_bytes for store in buffer.stores) + 2048
    sizes = {
        f"buffer_size={buffer_size}": buffer_size * buffer.row_bytes,
        f"n_steps={n_steps} with {n_envs} envs": n_steps * n_envs * 4 * step_bytes,
        f"credit_horizon={credit_horizon} with {n_envs} envs": credit_horizon * n_envs * 2 * step_bytes,
    }
    on_gpu = buffer.device.type == "cuda"
    available = th.cuda.get_device_properties(buffer.device).total_memory if on_gpu else psutil.virtual_memory().total
    if sum(sizes.values()) > available:
        raise ValueError(
            f"These settings need about {sum(sizes.values()) / 2**30:.1f} GiB, and there are {available / 2**30:.1f}. "
            f"Most of it is for {max(sizes, key=sizes.__getitem__)}; make that smaller."
        )


def _describe_source(variable: HomeostaticVariable) -> str:
    """Equal for two variables whose stored values can stand for each other, whatever their bands."""
    if variable.read is not None:
        return f"function {variable.name}"
    return f"info {variable.info_key}" if variable.index is None else f"index {variable.index}"


def label_columns(drive_names: Iterable[str], variables: Sequence[HomeostaticVariable]) -> dict[str, list[Any]]:
    """A buffer's ``labels`` for some drives and homeostatic variables."""
    sources = list(map(_describe_source, variables))
    return {"drives": list(drive_names), "variables": sources, "bands": [list(each.band) for each in variables]}
