"""A cut call's gradient on torch.

`torch.utils.checkpoint` would keep the graph of every micro-batch, and on a CPU those small
objects pin the heap between the freed activations.
"""

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.utils.checkpoint
from keras.layers import TorchModuleWrapper
from torch import Tensor

from ... import compat
from ...shadowing import shadowed, wrapped
from ..base.autodiff import Autodiff, Gradient, Operations
from ..base.sums import Sum
from ..base.tensors import Tensors
from .devices import devices
from .sums import is_worth_a_hook

_CHANGED = (
    "Under `split_batches`, a call is run again for its gradient, and its weights or inputs have "
    "been changed in place since. Take the gradient before the optimizer's call, or call the model "
    "again after it."
)


@contextmanager
def _without_hooks(weights: Iterable[Tensor]) -> Iterator[None]:
    """Take the weights' hooks off for a while, since they must see only the summed gradient."""
    with ExitStack() as stack:
        for hooks in filter(None, (compat.gradient_hooks(x)[0] for x in weights)):
            stack.callback(hooks.update, dict(hooks))
            hooks.clear()
        yield


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, torch.nn.Parameter)


def _sample(tensors: Iterable[Tensor]) -> Tensor:
    """Take a few numbers of each weight, to see a write through `.data`, which torch misses."""
    weights = [x.detach() for x in tensors if _is_weight(x)]
    rows = [x.ravel()[:: x.numel() // 16 + 1].float() for x in weights if x.is_contiguous()]
    rows = [row.to(rows[0].device) for row in rows]
    return torch.cat(rows).nan_to_num() if rows else torch.zeros(0)


def _require_unchanged(is_same: Any) -> None:
    if not is_same:
        raise RuntimeError(_CHANGED)


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, given: tuple[Any, ...], *_: Tensor) -> Any:
        outputs, sources, saved, context.gradient = given
        context.keys = list(outputs), list(sources)
        context.set_materialize_grads(False)
        # Not `save_for_backward`: under a checkpoint or `save_on_cpu`, that gives other tensors
        # back, and the layers read the weights themselves.
        context.saved, context.sample = saved, _sample(saved.values())
        context.versions = list(map(compat.version_of, saved.values()))
        return tuple(x.detach() for x in outputs.values())

    @staticmethod
    def backward(context: Any, *upstream: Tensor | None) -> Any:
        (outputs, sources), saved = context.keys, context.saved
        cotangents = {key: g for key, g in zip(outputs, upstream, strict=True) if g is not None}
        if cotangents:
            _require_unchanged(context.versions == list(map(compat.version_of, saved.values())))
            # To read the comparison now would make the host wait for the device at each block.
            is_same = (_sample(saved.values()) == context.sample).all()
            compat.at_the_end_of_backward(partial(_require_unchanged, is_same))
        found = context.gradient(saved, cotangents) if cotangents else {}
        return None, *map(found.get, sources)


class _Observing(torch.overrides.TorchFunctionMode):
    def __init__(self, operations: Operations) -> None:
        super().__init__()
        self._operations = operations

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        keywords = kwargs or {}
        for x in (x for each in (*args, *keywords.values()) for x in _listed(each)):
            if isinstance(x, Tensor) and x.requires_grad:
                self._operations.inputs.append(weakref.ref(x))
        if function in (torch.cumsum, Tensor.cumsum):
            axis = args[1] if len(args) > 1 else keywords.get("dim", keywords.get("axis"))
            self._operations.on_running_sum(args[0].shape[axis])
        result = function(*args, **keywords)
        if isinstance(result, Tensor) and not any(result is x for x in args):
            self._operations.results.append(weakref.ref(result))
        return result


def _listed(argument: Any) -> Any:
    return argument if isinstance(argument, list | tuple) else [argument]


def _kernel_choices() -> list[tuple[Callable[[Any], None], Any]]:
    """Return each setting of `sdpa_kernel` and `cudnn.flags` as its setter and its value."""
    cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
    kernels = ("flash", "mem_efficient", "math", "cudnn")
    choices = [
        (getattr(cuda, f"enable_{x}_sdp"), getattr(cuda, f"{x}_sdp_enabled")()) for x in kernels
    ]
    flags = ("enabled", "benchmark", "deterministic")
    return choices + [(partial(setattr, cudnn, x), getattr(cudnn, x)) for x in flags]


def _choose(choices: list[tuple[Callable[[Any], None], Any]]) -> None:
    for choose, value in choices:
        choose(value)


# The threads that are in a step with cut calls. It is process-wide, since torch starts the thread
# of a backward pass itself, and that inherits nothing.
_stepping: list[int] = []


class TorchAutodiff(Autodiff):
    @staticmethod
    def caller() -> int:
        """Return the step's thread, also in the one where a GPU runs a checkpoint's block again."""
        own = threading.get_ident()
        is_for_another = _stepping and own not in _stepping and compat.backward_task() != -1
        return _stepping[-1] if is_for_another else own

    @contextmanager
    def around_the_step(self) -> Iterator[None]:
        _stepping.append(threading.get_ident())
        try:
            yield
        finally:
            _stepping.remove(threading.get_ident())

    def has_value(self, tensor: Any) -> bool:
        return not tensor.is_meta

    def observing(self, operations: Operations) -> AbstractContextManager[Any]:
        def checkpoint(stock: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
            with shadowed(operations, is_rematerialised=lambda: True):
                return stock(*arguments, **keywords)

        scope = ExitStack()
        scope.enter_context(wrapped(torch.utils.checkpoint, "checkpoint", checkpoint))
        scope.enter_context(torch.no_grad())
        scope.enter_context(_Observing(operations))
        return scope

    def has_gradient_from_outside(self, operations: Operations) -> bool:
        return any(not _is_weight(x) for x in operations.outside())

    def is_dense(self, tensor: Any) -> bool:
        return bool(tensor.layout == torch.strided)

    def detached(self, tensor: Tensor) -> Tensor:
        if _is_weight(tensor):  # a wrapped module reads it by itself
            return tensor
        return tensor.detach().requires_grad_(tensor.requires_grad)

    def constant(self, tensor: Tensor) -> Tensor:
        return tensor.detach()

    def sources(self, tensors: dict[Any, Tensor]) -> Tensors:
        if not torch.is_grad_enabled():
            return {}
        # Each run gets a weight itself, and any other tensor anew for each of its keys.
        wanted = ((key, x) for key, x in tensors.items() if x.requires_grad)
        return dict({id(x) if _is_weight(x) else k: (k, x) for k, x in wanted}.values())

    def as_rows(self, tensor: Tensor) -> Tensor:
        return tensor.view_as(tensor) if _is_weight(tensor) else tensor

    @contextmanager
    def watching(self, layers: list[Any], weights: Tensors) -> Iterator[None]:
        # On CUDA, setting the generator makes cuDNN reseed its RNNs' dropout. The replay sets it.
        devices.save_generators()()
        with torch.no_grad():
            yield
        for layer in layers:
            is_wrapper = isinstance(layer, TorchModuleWrapper)
            found = layer.module.parameters() if is_wrapper else layer.parameters(recurse=False)
            weights.update({f"parameter {id(x)}": x for x in found if x.requires_grad})

    def present_settings(self) -> Callable[[], AbstractContextManager[Any]]:
        kind, choices = compat.torch_device().type, _kernel_choices()
        casts = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if casts else None

        @contextmanager
        def again() -> Iterator[None]:
            with ExitStack() as stack:
                stack.callback(_choose, _kernel_choices())
                _choose(choices)
                if casts:
                    stack.enter_context(torch.autocast(kind, dtype))
                yield

        return again

    def products(
        self,
        function: Callable[[Tensors], tuple[dict[Any, Tensor], Any]],
        sources: dict[Any, Tensor],
        cotangents: Tensors,
        total: Sum | None = None,
    ) -> tuple[Tensors, Any]:
        sources = {
            k: x if x.requires_grad else x.detach().requires_grad_() for k, x in sources.items()
        }
        with torch.enable_grad():
            outputs, rest = function(sources)
        used = [key for key in cotangents if key in outputs and outputs[key].requires_grad]
        if not used:
            return {}, rest
        added = set()

        def add(key: Any, total: Sum, gradient: Tensor | None) -> Tensor | None:
            """Add a gradient to its sum and free it at once, which saves a copy of the weights."""
            if gradient is None or gradient.is_sparse:
                return None
            total.add({key: gradient})
            added.add(key)
            return gradient.new_zeros(()).expand_as(gradient)

        with _without_hooks(sources.values()), ExitStack() as stack:
            for key, source in sources.items():
                if total and _is_weight(source) and is_worth_a_hook(source):
                    stack.callback(source.register_hook(partial(add, key, total)).remove)
            found = torch.autograd.grad(
                [outputs[key] for key in used],
                list(sources.values()),
                [cotangents[key] for key in used],
                create_graph=total is None,
                allow_unused=True,
            )
        pairs = zip(sources, found, strict=True)
        return {k: g.to_dense() for k, g in pairs if g is not None and k not in added}, rest

    def attach(
        self, outputs: Tensors, sources: Tensors, saved: Tensors, gradient: Gradient
    ) -> Tensors:
        attached = _Attached.apply((outputs, sources, saved, gradient), *sources.values())
        return dict(zip(outputs, attached, strict=True))


autodiff = TorchAutodiff()
