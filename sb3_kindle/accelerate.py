"""Runs a function of fixed-shape tensors compiled, or as a CUDA graph, with no second definition of it.

This is the one file that uses torch's private names. ``torch.compile`` would split an update into a forward graph, a
backward graph and an optimiser's step, and check guards before each, which takes longer than a small update itself. So
the whole update is traced once and handed to Inductor, and :class:`Watch` stands in for the guards.
"""

import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any

import torch as th
from stable_baselines3.common.torch_layers import NatureCNN
from torch import fx, nn

type TensorFunction = Callable[..., Sequence[th.Tensor]]

# Calls of an update from which "auto" goes up a level. A compile takes up to 25 s and saves about 0.5 ms a call on a
# CPU and 0.15 ms on a GPU, and a capture takes 1 s and saves 5 ms.
CPU_COMPILE_CALLS = 40_000
GPU_COMPILE_CALLS = 300_000
CAPTURE_CALLS = 400
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")

# By the graph's code and shapes. A graph holds no weights, so other envs and other models share it.
_COMPILED: dict[str, TensorFunction] = {}


class Level(IntEnum):
    EAGER = 0
    CUDA_GRAPH = 1
    COMPILED = 2


@contextmanager
def restored(tensors: Sequence[th.Tensor], only_on_error: bool = False) -> Iterator[None]:
    """Undo what the block does to some tensors."""
    before = [tensor.detach().clone() for tensor in tensors]
    undo = True
    try:
        yield
        undo = not only_on_error
    finally:
        if undo:
            for tensor, values in zip(tensors, before, strict=True):
                tensor.detach().copy_(values)


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks)


class Watch:
    """Says whether a graph of some modules still does what they would. It follows only values that change in place.

    :param tensors: Others than the modules' own that the graph reads or writes.
    """

    def __init__(self, modules: Sequence[nn.Module], tensors: Sequence[th.Tensor] = ()) -> None:
        self.modules = list(modules)
        layers = [layer for module in modules for layer in module.modules()]
        self._hooks = [getattr(layer, kind) for layer in layers for kind in HOOK_TABLES]
        self._hooks += [getattr(nn.modules.module, f"_global{kind}") for kind in HOOK_TABLES]
        self._parameters = [parameter for module in modules for parameter in module.parameters()]
        #: Whether something, such as W&B, watches gradients or layers. A graph would not call it.
        self.hooked = any(self._hooks) or any(parameter._backward_hooks for parameter in self._parameters)
        #: Whether a layer is a user's own code, whose Python state a graph would freeze.
        self.foreign = not all(
            type(layer) is NatureCNN or type(layer).__module__.split(".")[0] in ("torch", "sb3_kindle")
            for layer in layers
        )
        self._settings = [table for layer in layers for table in (vars(layer), layer._modules)]
        self._old_settings = [dict(table) for table in self._settings]
        self._tables: list[Any] = [table for layer in layers for table in (layer._parameters, layer._buffers) if table]
        self._tables.append(dict(enumerate(tensors)))
        # Held, so that no new tensor can take the address of one that was replaced.
        self._old_tables = [dict(table) for table in self._tables]
        self._seen = self._facts()

    def _facts(self) -> list[Any]:
        addresses = [tensor.data_ptr() for table in self._tables for tensor in table.values() if tensor is not None]
        return [addresses, any(self._hooks), [(p.requires_grad, not p._backward_hooks) for p in self._parameters]]

    def holds(self) -> bool:
        """Whether no layer, attribute, hook or tensor has been added, replaced, frozen or moved since."""
        try:
            return self._settings == self._old_settings and self._facts() == self._seen
        except (RuntimeError, ValueError):  # an array has been replaced, and will not say whether it is equal
            return False


def _trace(function: TensorFunction, inputs: Sequence[th.Tensor]) -> tuple[fx.GraphModule, list[th.Tensor]]:
    """Run a function once and record it, the backward pass and in-place updates included.

    :return: A graph, and the state that it takes before the inputs: the memory of every tensor that the function
        reached by itself. Parameters that are views of one vector become slices of one input, since a compiler cannot
        follow an update through inputs that overlap.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    module = make_fx(lambda inputs: tuple(function(*inputs)))(list(inputs))
    graph = fx.Graph()
    state: dict[int, tuple[th.Tensor, fx.Node]] = {}
    captured = {node: getattr(module, node.target) for node in module.graph.find_nodes(op="get_attr")}
    for tensor in captured.values():
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in state:
            state[storage.data_ptr()] = (tensor.new_empty(0).set_(storage), graph.placeholder(f"state{len(state)}"))
    nodes = {node: graph.placeholder(f"input{n}") for n, node in enumerate(module.graph.find_nodes(op="placeholder"))}
    for node in module.graph.nodes:
        if node in captured:
            tensor = captured[node]
            if not tensor.is_contiguous():
                raise NotImplementedError("A tensor that is not contiguous cannot be an input of the graph.")
            start, whole = tensor.storage_offset(), state[tensor.untyped_storage().data_ptr()][1]
            part = graph.call_function(th.ops.aten.slice.Tensor, (whole, 0, start, start + tensor.numel()))
            nodes[node] = graph.call_function(th.ops.aten.view.default, (part, list(tensor.shape)))
        elif node.op == "output":
            graph.output(tuple(nodes[result] for result in node.args[0]))
        elif node.op != "placeholder":
            nodes[node] = graph.node_copy(node, nodes.__getitem__)
            nodes[node].meta, nodes[node].type = {}, None
    return fx.GraphModule(nn.Module(), graph), [whole for whole, _ in state.values()]


def _compile(module: fx.GraphModule, arguments: list[th.Tensor]) -> TensorFunction:
    from torch._inductor import compile as compile_graph

    key = repr((module.code, [(a.shape, a.stride(), a.dtype, a.device) for a in arguments], th.get_num_threads()))
    if key not in _COMPILED:
        _COMPILED[key] = compile_graph(module, [*arguments], options={"cpp_wrapper": not arguments[0].is_cuda})
    return _COMPILED[key]


def _capture(function: TensorFunction, buffers: Sequence[th.Tensor]) -> TensorFunction:
    """A CUDA graph of a function, which reads its inputs from ``buffers``. Each call overwrites the last outputs."""
    with th.cuda.device(buffers[0].device):
        # Kernels are tuned and workspaces allocated on first use, which must happen before the capture.
        stream = th.cuda.Stream()
        stream.wait_stream(th.cuda.current_stream())
        with th.cuda.stream(stream):
            function(*buffers)
        th.cuda.current_stream().wait_stream(stream)
        graph = th.cuda.CUDAGraph()
        with th.cuda.graph(graph, stream=stream):
            outputs = function(*buffers)
    last = list(buffers)

    def replay(*tensors: th.Tensor) -> Sequence[th.Tensor]:
        for buffer, old, tensor in zip(buffers, last, tensors, strict=True):
            if tensor is not old:
                buffer.copy_(tensor)
        last[:] = tensors
        graph.replay()
        return outputs

    # The graph reads the function's state by address, so the state must live as long as it does.
    replay.function = function  # type: ignore[attr-defined]
    return replay


def accelerate(
    function: TensorFunction, inputs: Sequence[th.Tensor], changed: Sequence[th.Tensor], use_compiler: bool
) -> TensorFunction:
    """The same function, for contiguous inputs of these shapes: compiled if asked, and on a GPU as a CUDA graph.

    An input that is the very tensor of the call before must not have changed since. So a rollout is copied into a
    CUDA graph once, and each minibatch only passes its rows.

    :param changed: Every tensor that the function updates. They are left as they were.
    """
    inputs = [tensor.clone(memory_format=th.contiguous_format) for tensor in inputs]
    with th.no_grad(), restored(changed):
        module, state = _trace(function, inputs)
        fast: TensorFunction = partial(_compile(module, [*state, *inputs]) if use_compiler else module, *state)
        if inputs[0].is_cuda:
            return _capture(fast, inputs)
        fast(*inputs)  # a compiler's failure may show only at the first call
    return fast


@dataclass
class _Graph:
    """A function as it is being run, and what that was built for."""

    shapes: list[tuple[th.Size, th.dtype]]
    watch: Watch
    level: Level = Level.EAGER
    function: TensorFunction | None = None


class Accelerator:
    """Hands out the fastest worthwhile form of each function. The choice depends on counts, never on a clock."""

    def __init__(self) -> None:
        #: ``Kindle``'s ``compile``.
        self.setting: bool | str = False
        #: The rollouts that ``learn`` has still to do.
        self.rollouts_left = 1
        #: False where the arithmetic, as of large convolutions, dwarfs all that a compiler saves.
        self.overhead_matters = True
        self._broken: set[Level] = set()
        self._calls: Counter[Hashable] = Counter()
        self._graphs: dict[Hashable, _Graph] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_graphs": {}}  # they work on the original's memory

    def forget(self) -> None:
        """Drop the graphs, because a number that they hold as a constant has changed."""
        self._graphs.clear()

    def levels(self) -> set[Level]:
        """The levels above eager at which functions are being run."""
        return {graph.level for graph in self._graphs.values()} - {Level.EAGER}

    def holds(self, name: Hashable) -> bool:
        """Whether the form that was last picked is still right. Ask after any user's code has run."""
        graph = self._graphs.get(name)
        return graph is None or graph.function is None or graph.watch.holds()

    def _level(self, watch: Watch, calls: float, on_gpu: bool) -> Level:
        asked, free = self.setting is True, not watch.foreign
        compile_from = GPU_COMPILE_CALLS if on_gpu else CPU_COMPILE_CALLS
        wanted = {
            Level.COMPILED: asked or (free and self.overhead_matters and calls >= compile_from),
            Level.CUDA_GRAPH: on_gpu and (asked or (free and calls >= CAPTURE_CALLS)),
        }
        possible = [level for level in wanted if wanted[level] and level not in self._broken and not watch.hooked]
        return max(possible, default=Level.EAGER)

    def pick(
        self,
        name: Hashable,
        function: TensorFunction,
        inputs: Sequence[th.Tensor],
        modules: Sequence[nn.Module],
        calls: float,
        changed: Sequence[th.Tensor] = (),
    ) -> TensorFunction:
        """The form of a function to call for one rollout.

        :param inputs: An example.
        :param modules: Those that the function calls.
        :param calls: How often each rollout calls it, counted in calls that gain as much as an update does.
        :param changed: Every tensor that it updates, besides the modules' buffers.
        """
        if not self.setting:
            self._graphs.pop(name, None)
            return function
        graph, shapes = self._graphs.get(name), [(tensor.shape, tensor.dtype) for tensor in inputs]
        if graph is None or (graph.shapes, graph.watch.modules) != (shapes, list(modules)) or not graph.watch.holds():
            graph = self._graphs[name] = _Graph(shapes, Watch(modules, changed))
        # Many short calls of learn() add up, so the past counts as a forecast too.
        expected_calls = max(calls * self.rollouts_left, self._calls[name] / 2)
        self._calls[name] += round(calls)
        while (wanted := self._level(graph.watch, expected_calls, inputs[0].is_cuda)) > graph.level:
            try:
                buffers = [buffer for module in modules for buffer in module.buffers()]
                graph.function = accelerate(function, inputs, [*changed, *buffers], wanted is Level.COMPILED)
                graph.level = wanted
            except Exception as error:
                self._broken.add(wanted)
                reason = f"{type(error).__name__}: {error}".strip().splitlines()[0]
                warnings.warn(f"Kindle cannot compile here ({reason}), and goes on more slowly.", stacklevel=2)
        return graph.function or function
