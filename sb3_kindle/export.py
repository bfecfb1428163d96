"""The deterministic actor as a file that runs without this package: from raw observations to the env's actions."""

import math
import os
from copy import deepcopy
from dataclasses import replace
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common import vec_env
from stable_baselines3.common.running_mean_std import RunningMeanStd
from stable_baselines3.common.vec_env import VecEnv, VecFrameStack, VecNormalize, VecTransposeImage
from torch import nn

from sb3_kindle.checkpoint.state import replacing
from sb3_kindle.collect.access import layers
from sb3_kindle.collect.reader import EnvReader
from sb3_kindle.layout import Field, Layout
from sb3_kindle.tasks import Task, TaskSet

PASS_THROUGH = (vec_env.VecCheckNan, vec_env.VecMonitor, vec_env.VecVideoRecorder)


class Normalize(nn.Module):
    """``VecNormalize`` with its statistics frozen. It computes in float64, since a mean can dwarf its deviation."""

    def __init__(self, moments: RunningMeanStd, epsilon: float, clip: float) -> None:
        super().__init__()
        self.mean, self.std = nn.Buffer(th.tensor(moments.mean)), nn.Buffer(th.tensor(moments.var + epsilon).sqrt())
        self.clip = float(clip)

    def forward(self, values: th.Tensor) -> th.Tensor:
        return ((values.double() - self.mean) / self.std).float().clamp(-self.clip, self.clip)


class Transpose(nn.Module):
    """Moves an image's channels to the front, or back from there."""

    def __init__(self, to_front: bool) -> None:
        super().__init__()
        self.order = (0, 3, 1, 2) if to_front else (0, 2, 3, 1)

    def forward(self, images: th.Tensor) -> th.Tensor:
        return images.permute(self.order)


class FrameStack(nn.Module):
    """``VecFrameStack``, whose earlier frames are a row of the memory. It too opens an episode with zeros."""

    def __init__(self, frame: tuple[int, ...], stack: tuple[int, ...]) -> None:
        super().__init__()
        self.axis = 1 if frame[0] != stack[0] else len(frame)
        self.past_shape = tuple(whole - one or one for one, whole in zip(frame, stack, strict=True))
        self.width = math.prod(stack) - math.prod(frame)
        self.depth, self.past_depth = frame[self.axis - 1], self.past_shape[self.axis - 1]

    def forward(self, frames: th.Tensor, past: th.Tensor) -> tuple[th.Tensor, th.Tensor]:
        """The stack, and the next ``past`` of shape ``(B, width)``."""
        stack = th.cat([past.unflatten(1, self.past_shape).to(frames.dtype), frames], self.axis)
        return stack, stack.narrow(self.axis, self.depth, self.past_depth).flatten(1).float()


def _fields(space: spaces.Space) -> dict[Any, Field]:
    return {field.key: field for field in Layout(space).fields}


def _torch_dtype(space: spaces.Space) -> th.dtype:
    return getattr(th, np.dtype(space.dtype).name)


def _preprocessing(task: Task, reader: EnvReader | None) -> tuple[dict[Any, Field], dict[Any, list[nn.Module]]]:
    """The raw fields, and for each the steps by which the env's wrappers make it what the policy reads."""
    raw = _fields(task.spec.raw_space if reader is None else reader.raw_env.observation_space)
    read, given = _fields(task.spec.observation_space), raw
    fix = "Pass env=..., a VecEnv wrapped as in training."
    if task.spec.normalised and not (reader and reader.normalised):
        raise ValueError(f"{task.name} was learned under a VecNormalize, whose statistics the model lacks. {fix}")
    steps: dict[Any, list[nn.Module]] = {key: [] for key in raw}
    wrappers = list(takewhile(lambda layer: layer is not reader.raw_env, layers(reader.env))) if reader else []
    for wrapper in reversed(wrappers):
        if not isinstance(wrapper, (VecNormalize, VecFrameStack, VecTransposeImage, *PASS_THROUGH)):
            raise ValueError(
                f"{type(wrapper).__name__} cannot be exported, and may change the observations. If it does not, "
                "pass env=..., the same VecEnv without it."
            )
        before, given = given, _fields(wrapper.observation_space)
        if isinstance(wrapper, VecNormalize) and wrapper.norm_obs:
            by_key: dict[Any, Any] = wrapper.obs_rms if isinstance(wrapper.obs_rms, dict) else {None: wrapper.obs_rms}
            for key, moments in by_key.items():
                steps[key].append(Normalize(moments, wrapper.epsilon, wrapper.clip_obs))
                # In a Dict, VecNormalize rewrites an image's space as float32 even in the env beneath it.
                seen = vars(wrapper).get("old_obs")
                if isinstance(seen, dict) and seen[key].dtype == np.uint8:
                    raw[key] = replace(raw[key], space=spaces.Box(0, 255, raw[key].shape, np.uint8))
        for key, field in given.items():
            if field.shape != before[key].shape:
                stacks = isinstance(wrapper, VecFrameStack)
                steps[key].append(FrameStack(before[key].shape, field.shape) if stacks else Transpose(to_front=True))
    for key, field in read.items():
        if field.size != given[key].size:
            raise ValueError(f"{task.name} was learned under a VecFrameStack, which the model lacks. {fix}")
        if field.shape != given[key].shape:  # SB3 adds this wrapper by itself
            steps[key].append(Transpose(to_front=field.channels_first))
    return raw, steps


class ExportedActor(nn.Module):
    """A frozen copy of an env's actor on the CPU. Its memory is the policy's state, and then any stacked frames."""

    def __init__(self, tasks: TaskSet, task: Task, reader: EnvReader | None, head: str) -> None:
        super().__init__()
        self.actor = deepcopy(tasks.policy.actor(task.number, head)).cpu().eval().requires_grad_(False)
        raw, steps = _preprocessing(task, reader)
        self.fields, self.masked = task.adapter.observations.layout.fields, task.adapter.masked
        self.steps = nn.ModuleList(
            nn.ModuleList(steps[field.key] * (field.key not in task.spec.privileged_keys)) for field in self.fields
        )
        self.keys = sorted(raw.keys() - {*task.spec.privileged_keys})
        stacked = [step.width for step in self.steps.modules() if isinstance(step, FrameStack)]
        self.state_dim = tasks.policy.encoder.state_dim
        self.memory_dim = self.state_dim + sum(stacked)

        space: Any = task.spec.action_space
        self.action_dtype = _torch_dtype(space)
        # A float64 bound can lie just inside its float32 neighbour.
        exact = isinstance(space, spaces.Box) and space.dtype == np.float64
        self.bounds = nn.Buffer(th.tensor(np.stack([space.low, space.high]))) if exact else None

        # Two rows, because torch.export takes a size of 1 for a constant.
        self.examples = {
            "observation" if key is None else f"observation_{key}": th.zeros(
                2, *raw[key].shape, dtype=_torch_dtype(raw[key].space)
            )
            for key in self.keys
        }
        if self.masked:
            self.examples["action_masks"] = th.ones(2, task.adapter.actions.width, dtype=th.bool)
        if self.memory_dim:
            self.examples["memory"] = th.zeros(2, self.memory_dim)

    def forward(self, *inputs: th.Tensor) -> th.Tensor | tuple[th.Tensor, th.Tensor]:
        raw, memory = dict(zip(self.keys, inputs, strict=False)), inputs[-1]
        arrays, frames, start = list[th.Tensor | None](), [], self.state_dim
        for field, steps in zip(self.fields, self.steps, strict=True):
            if (values := raw.get(field.key)) is None:  # only the critic reads it
                arrays.append(None)
                continue
            for step in steps.children():
                if isinstance(step, FrameStack):
                    values, past = step(values, memory.narrow(1, start, step.width))
                    frames.append(past)
                    start += step.width
                else:
                    values = step(values)
            arrays.append(values.to(field.torch_dtype))
        legal = inputs[len(raw)] if self.masked else None
        if self.state_dim:
            actions, state = self.actor(arrays, legal, memory.narrow(1, 0, self.state_dim))
            frames.insert(0, state)
        else:
            actions = self.actor(arrays, legal)
        actions = actions.to(self.action_dtype)
        if self.bounds is not None:
            actions = actions.clamp(self.bounds[0], self.bounds[1])
        return (actions, th.cat(frames, 1)) if self.memory_dim else actions


def _remove_stack_traces(program: th.export.ExportedProgram) -> None:
    """Torch records the source lines of each node, with absolute paths, and saves them with the program."""
    for module in program.graph_module.modules():
        if isinstance(module, th.fx.GraphModule):
            for node in module.graph.nodes:
                node.meta.pop("stack_trace", None)


def _serialize_onnx(program: th.onnx.ONNXProgram) -> bytes:
    """The model without its debug metadata. The ONNX exporter traces the program again, and records new paths."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass  # installed with onnxscript

    ClearMetadataAndDocStringPass()(program.model)
    return program.model_proto.SerializeToString()


def export_actor(
    tasks: TaskSet, current: VecEnv | None, path: str | os.PathLike[str], env: int | str | VecEnv | None, head: str
) -> None:
    """What ``Kindle.export`` does.

    :param current: The env that the model is in, if any.
    """
    path = Path(path).expanduser()
    if (suffix := path.suffix.lower()) not in (".pt2", ".onnx") or path.is_dir():
        raise ValueError(f"path={str(path)!r} is not valid. Use the name of a file that ends in .pt2 or .onnx.")
    if suffix == ".onnx" and not find_spec("onnxscript"):
        raise ModuleNotFoundError('ONNX needs onnxscript. In a checkout of sb3_kindle, run: pip install ".[onnx]"')
    reader: EnvReader | None
    if isinstance(env, VecEnv):
        reader = EnvReader(env)
        task = tasks.closest(description := reader.describe(tasks))
        if sum(each.spec.fits(description) for each in tasks) > 1:
            tasks.warn_if_unsure(task, description, "call switch_env(env, name=...) and then export(path)")
    else:
        task = tasks.current if env is None else tasks.named(env)
        reader = EnvReader(current) if current is not None and task is tasks.current else None

    actor = ExportedActor(tasks, task, reader, head).eval()
    examples = tuple(actor.examples.values())
    batch, others = {0: th.export.Dim("batch")}, len(examples) - 1
    try:
        program = th.export.export(actor, examples, dynamic_shapes=((batch,) * len(examples),))
        if suffix == ".onnx":
            outputs = ["actions", "next_memory"] if actor.memory_dim else ["actions"]
            names: dict[str, Any] = {"input_names": list(actor.examples), "output_names": outputs}
            # Here the shapes only name the axis, and naming it twice draws a warning.
            graph: Any = th.onnx.export(program, dynamic_shapes=((batch, *[None] * others),), verbose=False, **names)
    except Exception as error:
        if (extractor := task.adapter.observations.extractor) is None:
            raise
        raise ValueError(
            f"The features extractor {type(extractor).__name__} cannot be exported to {suffix}. It must use torch's "
            "operations alone, take any batch size, and never branch on its values. Torch's reason is above."
        ) from error
    with replacing(path) as file:
        if suffix == ".onnx":
            file.write(_serialize_onnx(graph))
        else:
            _remove_stack_traces(program)
            th.export.save(program, file)
