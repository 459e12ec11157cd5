"""A pretend CUDA device, for rehearsing and counting the GPU path where there is no GPU.

A tensor is "on the device" if its storage is marked so, and a TorchFunctionMode applies CUDA's rules to the marks. It
notes operations that mix devices, and counts launches, blocking copies and allocations of pinned memory. It sees no
races, no memory sizes, and no operation that CUDA lacks. It patches torch for good, so give it a process of its own.

A *solid* device computes on the CPU, with the reference kernels in place of Triton's. A *hollow* one holds no values,
so it takes a model of any size. It runs Triton's launch code down to the driver, captures graphs, and reads as zeros.

With several, each worker's process installs one, and gloo stands in for NCCL. A hollow one sends zeros, so workers that
disagree on a collective's order or size fail there too.

A hollow device needs nothing of aquaserve's, so it can drive any commit.
"""

import contextlib
import sys
import threading
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import timedelta
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

CUDA, CPU, META = torch.device("cuda", 0), torch.device("cpu"), torch.device("meta")
READS = {"item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"}
SIZED_BY_VALUES = {"nonzero", "unique", "masked_select", "bincount"}
ALLOCATIONS = {"empty", "empty_like", "new_empty", "empty_strided", "new_empty_strided"}


@dataclass
class Tally:
    """What one thread did, by what it was or where."""

    launches: Counter[str] = field(default_factory=Counter)  # kernels, copies and graphs
    blocking_copies: Counter[str] = field(default_factory=Counter)
    pinned: Counter[str] = field(default_factory=Counter)  # allocations that torch's pool could not have served
    device_seconds: float = 0.0  # spent on pretending, which the host of a real device would not spend


def _marked(tensor: Tensor, mark: str = "on_device") -> bool:
    return getattr(tensor.untyped_storage(), mark, False)


def _mark(result: Any, mark: str = "on_device") -> Any:
    for tensor in _tensors(result):
        setattr(tensor.untyped_storage(), mark, True)
    return result


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _made_up(tensor: Tensor) -> Tensor:
    """What a hollow tensor reads as: every number is 0, and every test of them passes."""
    return torch.full(tensor.shape, tensor.dtype == torch.bool, dtype=tensor.dtype)


def _is_cuda(device: Any) -> bool:
    return isinstance(device, str | torch.device) and torch.device(device).type == "cuda"


def _frames() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe()) if "/aquaserve/" in frame.f_code.co_filename)


def _caller() -> str:
    places = (f"{frame.f_code.co_filename.rpartition('/aquaserve/')[2]}:{frame.f_lineno}" for frame in _frames())
    return next(places, "elsewhere")


def _reference_backend(device: torch.device) -> Any:
    from aquaserve.kernels.reference.backend import ReferenceBackend

    return ReferenceBackend(device, torch.float32)


class _Anything:
    """A stream or an event, of which every call does nothing."""

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    def __getattr__(self, name: str) -> Callable[..., Any]:
        return lambda *_, **__: 1.0 if name == "elapsed_time" else _Anything()


class PretendGpu:
    """Installs the device, in this thread and in all that start later."""

    def __init__(self, *, hollow: bool, memory: int = 81_559 << 20, capability: int = 90, gpus: int = 1) -> None:
        self.hollow, self.backing, self.share = hollow, META if hollow else CPU, 1.0
        self.faults: Counter[str] = Counter()  # what CUDA would have refused
        self.graphs: list[Counter[str]] = []  # the launches in each
        self._local, self._pinned_sizes = threading.local(), set[int]()
        self._patch_cuda(memory, capability, gpus)
        self._patch_nccl()
        if hollow:
            self._stub_triton(capability)
        else:
            sys.modules["aquaserve.kernels.triton.backend"] = SimpleNamespace(TritonBackend=_reference_backend)  # type: ignore[assignment]
        run = threading.Thread.run

        def moded(thread: threading.Thread) -> None:
            with _Rules(self):
                run(thread)

        threading.Thread.run = moded  # type: ignore[method-assign]
        _Rules(self).__enter__()

    @property
    def tally(self) -> Tally:
        return vars(self._local).setdefault("tally", Tally())

    @contextlib.contextmanager
    def counting(self) -> Iterator[Tally]:
        self._local.tally = tally = Tally()
        try:
            yield tally
        finally:
            self._local.tally = Tally()

    def fault(self, what: str) -> None:
        self.faults[f"{what}, at {_caller()}"] += 1

    def launched(self, name: str) -> None:
        (self.graphs[-1] if self._capturing else self.tally.launches)[name] += 1

    def copied(self, *, blocking: bool) -> None:
        """Notes a copy between the host and the device."""
        if self._capturing:
            self.fault("a graph reaches the host")
        self.launched("copy")
        if blocking:
            self.blocked()

    def blocked(self) -> None:
        if not any(
            "/kernels/reference/" in frame.f_code.co_filename for frame in _frames()
        ):  # which stand in for kernels
            self.tally.blocking_copies[_caller()] += 1

    def pin(self, tensor: Tensor) -> Tensor:
        if (size := max(tensor.nbytes - 1, 0).bit_length()) not in self._pinned_sizes:
            self.tally.pinned[_caller()] += 1
            self._pinned_sizes.add(size)
        return _mark(tensor, "pinned")

    @property
    def _capturing(self) -> bool:
        return getattr(self._local, "capturing", False)

    def _patch_cuda(self, memory: int, capability: int, gpus: int) -> None:
        gpu = self

        class Stream(_Anything):
            def synchronize(self) -> None:
                gpu.blocked()

        class Graph:
            def capture_begin(self, *_: Any, **__: Any) -> None:
                gpu.graphs.append(Counter())
                gpu._local.capturing = True

            def capture_end(self) -> None:
                gpu._local.capturing = False

            def replay(self) -> None:
                gpu.launched("graph")

        @contextlib.contextmanager
        def capture(graph: Graph, *_: Any, **__: Any) -> Iterator[None]:
            graph.capture_begin()
            yield
            graph.capture_end()

        properties = SimpleNamespace(total_memory=memory, multi_processor_count=132, name="pretend GPU")
        answers = {
            **dict.fromkeys(("set_device", "empty_cache", "graph_pool_handle")),
            "is_available": True,
            "current_device": 0,
            "device_count": gpus,
            "memory_reserved": 0,
            "get_device_name": properties.name,
            "get_device_capability": divmod(capability, 10),
            "get_device_properties": properties,
            "mem_get_info": (memory, memory),
            "current_stream": Stream(),
            "stream": contextlib.nullcontext(),
        }
        vars(torch.cuda).update({name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()})
        vars(torch.cuda).update(
            Stream=Stream, Event=_Anything, CUDAGraph=Graph, graph=capture, synchronize=lambda *_: self.blocked(),
            get_per_process_memory_fraction=lambda *_: self.share,
            set_per_process_memory_fraction=lambda share, *_: setattr(self, "share", share),
        )  # fmt: skip

    def _patch_nccl(self) -> None:
        gpu = self

        class Group:
            Options = SimpleNamespace

            def __init__(self, store: Any, rank: int, size: int, options: Any) -> None:
                self._gloo = torch.distributed.ProcessGroupGloo(store, rank, size, timedelta(seconds=60))

            def __getattr__(self, name: str) -> Callable[..., None]:
                def collective(*arguments: Any) -> None:
                    gpu.launched(name)
                    if not all(_marked(x) and x.is_contiguous() for x in _tensors(arguments)):
                        gpu.fault(f"a host tensor or a strided one in {name}")
                    sent = tree_map_only(Tensor, _made_up, arguments) if gpu.hollow else arguments
                    if work := getattr(self._gloo, name)(*sent):
                        work.wait()

                return collective

        vars(torch.distributed)["ProcessGroupNCCL"] = Group

    def _stub_triton(self, capability: int) -> None:
        """Leaves Triton to bind and specialize a launch's arguments, and replaces the compiler and the driver."""
        import triton
        from triton.backends.compiler import GPUTarget

        triton.runtime.driver.set_active(
            SimpleNamespace(
                get_current_target=lambda: GPUTarget("cuda", capability, 32),
                get_current_device=lambda: 0,
                get_current_stream=lambda device: 0,
            )
        )
        gpu, run = self, triton.JITFunction.run

        class Kernel:
            function = packed_metadata = None

            def __init__(self, name: str) -> None:
                self.name = name

            def launch_metadata(self, *_: Any) -> None:
                pass

            def run(self, across: int, down: int, deep: int, *arguments: Any) -> None:
                began = time.thread_time()
                if across * down * deep:
                    gpu.launched(self.name)
                if max(down, deep) >= 2**16:
                    gpu.fault(f"a grid too large for {self.name}")
                if not all(_marked(x) for x in arguments if isinstance(x, Tensor)):
                    gpu.fault(f"a host tensor in {self.name}")
                gpu.tally.device_seconds += time.thread_time() - began

        def compiled(function: Any, key: Any, signature: Any, device: int, *_: Any) -> Kernel:
            return function.device_caches[device][0].setdefault(key, Kernel(function.__name__))

        def launch(*arguments: Any, **options: Any) -> Any:
            with torch._C.DisableTorchFunction():
                return run(*arguments, **options)

        triton.JITFunction._do_compile, triton.JITFunction.run = compiled, launch


class _Rules(TorchFunctionMode):
    """CUDA's rules, in one thread."""

    def __init__(self, gpu: PretendGpu) -> None:
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, function: Any, _: Any, args: tuple = (), options: dict | None = None) -> Any:
        began = time.thread_time()
        try:
            return self._apply(function, getattr(function, "__name__", ""), args, dict(options or {}))
        finally:
            self.gpu.tally.device_seconds += time.thread_time() - began

    def _apply(self, function: Any, name: str, args: tuple, options: dict) -> Any:
        gpu = self.gpu
        if name == "__get__":
            answers = {"device": CUDA, "is_cuda": True, "is_cpu": False, "is_meta": False}
            wanted = getattr(function.__self__, "__name__", "")
            return answers[wanted] if wanted in answers and _marked(args[0]) else function(*args)
        if name in ("device", "__len__", "size", "stride", "dim", "numel", "__set__"):
            return function(*args, **options)
        if name in ("pin_memory", "record_stream"):
            return gpu.pin(args[0].clone()) if name == "pin_memory" else None
        if name in ("to", "cpu", "cuda"):
            return self._move(function, name, args, options)
        tensors = _tensors((args, options))
        there = any(map(_marked, tensors))
        if name == "copy_" and there and not all(map(_marked, args[:2])):
            host = args[_marked(args[0])]
            gpu.copied(blocking=not (options.get("non_blocking") and _marked(host, "pinned")))
            return args[0].copy_(args[1]) if not gpu.hollow else args[0] if _marked(args[0]) else host.zero_()
        if there:
            self._check(name, args, options, tensors)
            if gpu.hollow and name in READS:
                return function(*tree_map_only(Tensor, _made_up, args))
        if options.get("device") is not None:
            if there := _is_cuda(options["device"]):
                options["device"] = gpu.backing
                if name in ("tensor", "as_tensor"):
                    gpu.blocked()
        elif there and name == "new_tensor":
            gpu.blocked()
        if there and options.get("generator") is not None:
            gpu.fault("a host generator")
        if options.pop("pin_memory", False):
            return gpu.pin(function(*args, **options))
        result = function(*args, **options)
        if not there or name == "numpy":
            return result
        fresh = any(not _marked(tensor) for tensor in _tensors(result))
        writes = "out" in options or name in ("__setitem__", "__iadd__") or (name[-1:] == "_" and name[-2:] != "__")
        if (fresh or writes) and name not in ALLOCATIONS:
            gpu.launched(name)
        return _mark(result)

    def _check(self, name: str, args: tuple, options: dict, tensors: list[Tensor]) -> None:
        """Applies the rules to an operation that has a tensor on the device."""
        hosts = [tensor for tensor in tensors if not _marked(tensor) and tensor.dim()]
        if name in ("__getitem__", "__setitem__") and _marked(args[0]):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            masks = any(tensor.dtype == torch.bool for tensor in _tensors(index))
            if masks or any(isinstance(x, list | range) or any(x is host for host in hosts) for x in index):
                self.gpu.blocked()  # an index from the host is allowed, and is copied
            hosts = [host for host in hosts if not any(x is host for x in index)]
            if name == "__setitem__" and all(isinstance(x, int | slice) for x in index):
                hosts and self.gpu.copied(blocking=True)
                hosts = []
        if name == "numpy" or hosts:
            self.gpu.fault("numpy of a device's tensor" if name == "numpy" else f"mixed devices in {name}")
        if name in READS | SIZED_BY_VALUES:
            self.gpu.copied(blocking=True)

    def _move(self, function: Any, name: str, args: tuple, options: dict) -> Tensor:
        gpu, (x, *rest) = self.gpu, args
        rest = [
            part
            for one in rest
            for part in ((CUDA if _marked(one) else one.device, one.dtype) if isinstance(one, Tensor) else (one,))
        ]
        named = [one for one in (*rest, options.pop("device", None)) if isinstance(one, str | torch.device)]
        goal = torch.device(named[0] if named else name) if named or name != "to" else None
        dtypes = [one for one in rest if isinstance(one, torch.dtype)]
        if goal == META or (x.is_meta and not _marked(x)):
            return x.to(META, *dtypes, **options)
        there = _marked(x) if goal is None else _is_cuda(goal)
        if there == _marked(x):
            result = x.to(x.device, *dtypes, **options)
            if there and result is not x:
                gpu.launched("to")
            return _mark(result) if there else result
        waits = not options.get("non_blocking")
        gpu.copied(blocking=waits or (there and not _marked(x, "pinned")))
        source = _made_up(x) if x.is_meta else x
        result = source.to(gpu.backing if there else CPU, *dtypes, **options | {"copy": True})
        return _mark(result) if there else result if waits else gpu.pin(result)
