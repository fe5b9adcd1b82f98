"""A simulated CUDA device. The CPU computes the numbers; this enforces CUDA's rules and counts what CUDA charges for.

    with SimulatedCuda() as gpu:
        engine = Engine(model.to("cuda"))
        with gpu.measure() as cost:
            engine.generate(...)
    print(cost.launches, cost.syncs, cost.replays, cost.peak_bytes, cost.seconds)

Tensors stay on the CPU, and their storage carries the name of a device. With `shapes_only` they are meta tensors, so a
7B model takes no memory, and whatever is read back is `unknown`. Triton kernels need TRITON_INTERPRET=1.

It cannot see other threads, compiled kernels, torch.compile, CUDA's autocast or rounding, the order of work between
streams, or the allocator's fragmentation. Its times are estimates.
"""

import os
import sys
import weakref
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

# An H100, with an ordinary host. The host's time is per operator, views included.
HOST_SECONDS, TRITON_HOST_SECONDS, SHORTEST_KERNEL = 8e-6, 30e-6, 2e-6
HALF_FLOPS, FLOAT_FLOPS, BYTES_PER_SECOND = 650e12, 50e12, 2.8e12
ALLOCATION_STEP = 512

HOST = torch.device("cpu")
_LAUNCH_NOTHING = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "set_"}
_WAITS = {"nonzero", "masked_select", "equal", "allclose", "_unique2", "unique_consecutive", "bincount"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_GATHERS = {"index", "index_select", "gather", "embedding"}
_SCATTERS = {"index_put_", "index_copy_", "scatter_"}
_FUSED_ATTENTION = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default


@dataclass
class Cost:
    operators: int = 0  # all that the host dispatches for the device, views included
    launches: int = 0  # a graph's replay is one
    triton_launches: int = 0  # outside replays
    captures: int = 0
    replays: int = 0
    peak_bytes: int = 0
    sync_sites: Counter = field(default_factory=Counter)
    kernel_seconds: Counter = field(default_factory=Counter)  # by operator
    host_clock: float = 0.0
    device_clock: float = 0.0

    @property
    def syncs(self):
        return self.sync_sites.total()

    @property
    def seconds(self):
        return max(self.host_clock, self.device_clock)


def _tensors(values):
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def _home(tensor):
    """Its simulated device, or None on the host."""
    return getattr(tensor.untyped_storage(), "simulated_on", None)


def _first_home(values):
    return next(filter(None, map(_home, _tensors(values))), None)


def _is_gpu(device):
    return device is not None and device.type == "cuda"


def _distinct_bytes(tensor):
    sizes = [size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride]
    return tensor.itemsize * torch.Size(sizes).numel()


def _call_site():
    frame = sys._getframe()
    while frame.f_back and (frame.f_code.co_filename == __file__ or "/torch/" in frame.f_code.co_filename):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


@contextmanager
def _unsimulated():
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        yield


class SimulatedCuda(ExitStack):
    """`kernel_work(name, grid, arguments)` gives a Triton launch's (floating-point operations, bytes)."""

    def __init__(self, memory=80 * 10**9, devices=1, capability=(9, 0), shapes_only=False, kernel_work=None):
        super().__init__()
        self.memory, self.devices, self.capability, self.kernel_work = memory, devices, capability, kernel_work
        self.backing = torch.device("meta") if shapes_only else HOST
        self.cost = Cost()
        self.allocated = Counter()  # bytes, by device
        self.unknown = 0
        self.sync_mode = 0
        self.stream = None  # the current one; None is the default
        self.streams_made = 0
        self.ambient = None  # the device of the current call
        self.target = None  # the device that it names
        self.tape = None  # the kernels of the current capture
        self.backward = False

    def __enter__(self):
        from triton.runtime.interpreter import InterpretedFunction

        run_kernel = InterpretedFunction.run

        def launch_kernel(*args, **kwargs):
            self._launch_triton(run_kernel, *args, **kwargs)

        self.enter_context(patch.multiple(torch.cuda, **self._cuda_functions()))
        self.enter_context(patch.object(torch.accelerator, "synchronize", torch.cuda.synchronize))
        self.enter_context(patch.object(InterpretedFunction, "run", launch_kernel))
        self.enter_context(patch.dict(os.environ, HF_DEACTIVATE_ASYNC_LOAD="1"))  # weights load in this thread
        self.enter_context(_Functions(self))
        self.enter_context(_Operators(self))
        return self

    def _cuda_functions(self):
        answers = {
            "is_available": True,
            "is_bf16_supported": self.capability >= (8, 0),
            "device_count": self.devices,
            "current_device": 0,
            "get_device_capability": self.capability,
            "get_device_name": "simulated",
            "get_device_properties": SimpleNamespace(memory_clock_rate=2619000, memory_bus_width=5120),
            "empty_cache": None,
            "reset_peak_memory_stats": None,
        }
        functions = {name: lambda *_, answer=answer, **__: answer for name, answer in answers.items()}
        return functions | {
            "memory_allocated": self._used_bytes,
            "memory_reserved": self._used_bytes,
            "mem_get_info": lambda device=0: (self.memory - self._used_bytes(device), self.memory),
            "max_memory_allocated": lambda *_: self.cost.peak_bytes,
            "device": nullcontext,
            "device_of": nullcontext,
            "synchronize": lambda *_: self.wait(),
            "get_sync_debug_mode": lambda: self.sync_mode,
            "set_sync_debug_mode": partial(setattr, self, "sync_mode"),
            "Stream": self._stream_class(),
            "current_stream": lambda *_: self.stream,
            "set_stream": partial(setattr, self, "stream"),
            "is_current_stream_capturing": lambda: self.tape is not None,
            "CUDAGraph": SimpleNamespace,
            "graph": self._capturing,
        }

    def _used_bytes(self, device=0):
        return self.allocated[self.named(device)]

    def _stream_class(self):
        gpu = self

        class Stream:  # a class, since modules that are imported meanwhile use it in annotations
            def __init__(self, *_, **__):
                gpu.streams_made += 1

        return Stream

    @contextmanager
    def measure(self):
        self.cost = Cost(peak_bytes=self.allocated.total())
        try:
            yield self.cost
        finally:
            self.cost = Cost()

    @contextmanager
    def setting(self, **values):
        before = {name: getattr(self, name) for name in values}
        vars(self).update(values)
        try:
            yield
        finally:
            vars(self).update(before)

    def named(self, device):
        """A device with its index. A bare number is a GPU."""
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        return torch.device("cuda", device.index or 0) if _is_gpu(device) else device

    def place(self, tensor, device):
        storage = tensor.untyped_storage()
        size = -(-storage.nbytes() // ALLOCATION_STEP) * ALLOCATION_STEP
        if self.allocated[device] + size > self.memory:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes at {_call_site()}.")
        storage.simulated_on = device
        self.allocated[device] += size
        weakref.finalize(storage, self.allocated.subtract, {device: size})
        self.cost.peak_bytes = max(self.cost.peak_bytes, self.allocated.total())

    def wait(self):
        if self.tape is not None:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if self.sync_mode in (2, "error"):
            raise RuntimeError("called a synchronizing CUDA operation")
        self.cost.sync_sites[_call_site()] += 1
        self.cost.host_clock = self.cost.seconds + HOST_SECONDS

    def launch(self, name, flops, moved_bytes, dtype, again):
        """`again` repeats the kernel in a replay."""
        rate = HALF_FLOPS if dtype.itemsize <= 2 else FLOAT_FLOPS
        seconds = max(SHORTEST_KERNEL, moved_bytes / BYTES_PER_SECOND, flops / rate)
        if self.tape is None:
            self._queue([(name, seconds, again)])
        else:
            self.tape.append((name, seconds, again))

    def _queue(self, kernels):
        self.cost.launches += 1
        for name, seconds, _ in kernels:
            self.cost.kernel_seconds[name] += seconds
            self.cost.device_clock = self.cost.seconds + seconds

    @contextmanager
    def _capturing(self, graph, stream=None, **_):
        """A replay repeats the device's operators on the same tensors, and no Python."""
        tape = []

        def replay():
            self.cost.replays += 1
            self._queue(tape)
            if self.backing == HOST:
                with _unsimulated():
                    for _, _, again in tape:
                        again()

        self.wait()
        self.cost.captures += 1
        before, self.stream = self.stream, stream
        with self.setting(tape=tape):
            yield
        self.stream = before  # as in PyTorch, a failed capture leaves its stream current
        graph.replay = replay

    def _launch_triton(self, run, kernel, *args, **kwargs):
        def interpret():
            with _unsimulated():
                narrow = [tensor for tensor in _tensors(args) if tensor.dtype == torch.bfloat16]
                wide = {}  # the interpreter has no bfloat16 arithmetic
                for tensor in narrow:
                    copy = tensor.new_empty_strided(tensor.shape, tensor.stride(), dtype=torch.float32)
                    wide[id(tensor)] = copy.copy_(tensor)
                run(kernel, *(wide.get(id(argument), argument) for argument in args), **kwargs)
                for tensor in narrow:
                    tensor.data.copy_(wide[id(tensor)])

        name = kernel.fn.__name__
        with torch._C.DisableTorchFunction():
            homes = set(map(_home, _tensors(args)))
            if len(homes) > 1 or None in homes:
                raise ValueError(f"Pointer arguments of {name} lie on {homes}.")
            work = (0, 0)
            if self.kernel_work:
                work = self.kernel_work(name, kwargs["grid"], dict(zip(kernel.arg_names, args, strict=False)) | kwargs)
            self.cost.host_clock += TRITON_HOST_SECONDS
            self.cost.triton_launches += 1
            self.launch(name, *work, args[0].dtype, interpret)
        if self.backing == HOST:
            interpret()


class _Functions(TorchFunctionMode):
    """Answers where a tensor is, and takes the calls that name a device."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func, types, args=(), kwargs=None):
        gpu, kwargs, name = self.gpu, dict(kwargs or {}), getattr(func, "__name__", "")
        home = _home(args[0]) if args and isinstance(args[0], Tensor) else None
        if name == "__get__" and home:
            answers = {"device": home, "is_cuda": True, "is_cpu": False, "is_meta": False}
            attribute = getattr(func.__self__, "__name__", "")
            if attribute in answers:
                return answers[attribute]
        if name in ("numpy", "__array__") and home:
            raise TypeError(f"can't convert {home} device type tensor to numpy. Use Tensor.cpu() first.")
        if name == "tolist" and home:
            return self.moved(args[0], HOST).tolist()
        if name == "cpu":
            return self.moved(args[0], HOST)
        if name == "cuda":
            return self.moved(args[0], gpu.named(args[1] if args[1:] else kwargs.get("device", 0)))
        if name == "histc" and home:  # only CUDA counts integers
            args = [args[0].float(), *args[1:]]
            with gpu.setting(ambient=home, target=None):
                return func(*args, **kwargs).int()
        if type(kwargs.get("device")) is int:
            kwargs["device"] = gpu.named(kwargs["device"])
        if name == "to" or (name == "device" and len(args) == 1):
            args = [gpu.named(argument) if type(argument) is int else argument for argument in args]
        if name in ("to", "type_as"):
            copy = kwargs.pop("copy", False)
            device, dtype, *_ = torch._C._nn._parse_to(*args[1:], **kwargs)
            device = _first_home(args[1:]) or device or home or args[0].device
            return self.moved(args[0], gpu.named(device), dtype, copy)
        target = None if kwargs.get("device") is None else gpu.named(kwargs["device"])
        if name in ("tensor", "as_tensor", "new_tensor") and _is_gpu(target or home):
            dtype = kwargs.get("dtype", args[0].dtype if name == "new_tensor" else None)
            return self.moved(torch.as_tensor(args[-1], dtype=dtype), target or home)
        if _is_gpu(target):
            kwargs["device"] = gpu.backing
        ambient = target or home or _first_home((args, kwargs))
        if kwargs.get("generator") is not None and _is_gpu(ambient):
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if name == "scaled_dot_product_attention" and home:
            func = self.attention
        with gpu.setting(ambient=ambient, target=target, backward=name in ("grad", "backward")):
            out = func(*args, **kwargs)
        if name == "grad":  # devices are not followed through a backward pass
            pairs = zip(out, _tensors(args[1]), strict=True)
            return tuple(self.moved(slope, _home(tensor) or HOST) for slope, tensor in pairs)
        return out

    def moved(self, tensor, device, dtype=None, copy=False):
        origin = _home(tensor) or tensor.device
        if device == origin:
            return tensor.to(dtype=dtype, copy=copy)
        if tensor.numel() and HOST in (device, origin):  # host memory is never pinned
            self.gpu.wait()
        if tensor.is_meta and device == HOST:
            return torch.zeros(tensor.shape, dtype=dtype or tensor.dtype)
        with self.gpu.setting(target=device):
            return tensor.to(self.gpu.backing if _is_gpu(device) else device, dtype, copy=True)

    def attention(self, query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, **options):
        """Grouped heads need the flash kernel. Without it, CUDA builds the whole matrix."""
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
        flash = query.itemsize == 2 and attn_mask is None and self.gpu.capability >= (8, 0) and query.shape[-1] <= 256
        given = {"attn_mask": attn_mask, "dropout_p": dropout_p, "is_causal": is_causal, "scale": scale}
        if query.dim() == 4 and query.shape[-1] == value.shape[-1] and (flash or query.shape[1] == key.shape[1]):
            rows = [tensor if tensor.stride(-1) == 1 else tensor.contiguous() for tensor in (query, key, value)]
            return _FUSED_ATTENTION(*rows, **given)[0]
        return torch._scaled_dot_product_attention_math(query, key, value, **given, **options)[0]


class _Operators(TorchDispatchMode):
    """Checks each operator's devices, and charges for it."""

    def __init__(self, gpu):
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            return self.run(func, func.overloadpacket.__name__, args, kwargs or {})

    def run(self, func, name, args, kwargs):
        gpu, inputs = self.gpu, _tensors((args, kwargs))
        homes = list(map(_home, inputs))
        device = next(filter(None, homes), None)
        if name == "lift_fresh" and not device and _is_gpu(gpu.ambient) and args[0].dim():
            gpu.wait()  # a Python list used as an index
            gpu.place(args[0], gpu.ambient)
        device = (gpu.target or device) if inputs else gpu.ambient
        if not _is_gpu(device):
            return func(*args, **kwargs)
        gpu.cost.operators += 1
        gpu.cost.host_clock += HOST_SECONDS
        if not gpu.backward and not gpu.target:
            self.check_devices(func, name, args, inputs, homes, device)
        if name == "_local_scalar_dense":
            gpu.wait()
            return torch.tensor(gpu.unknown).to(args[0].dtype).item() if args[0].is_meta else args[0].item()
        out = func(*args, **kwargs)
        known = {id(tensor.untyped_storage()) for tensor in inputs}
        new = [tensor for tensor in _tensors(out) if id(tensor.untyped_storage()) not in known]
        for tensor in new:
            gpu.place(tensor, device)
        if name not in _LAUNCH_NOTHING and (new or func._schema.is_mutable):
            self.charge(func, name, args, kwargs, inputs, out)
        return out

    def charge(self, func, name, args, kwargs, inputs, out):
        written = [tensor for tensor in _tensors(out) if tensor.numel()]
        if not written:
            return
        if name in _GATHERS:
            touched = written * 2
        elif name in _SCATTERS:
            touched = inputs[1:] * 2
        elif name.endswith("_like") or name.startswith("new_"):
            touched = written
        else:
            touched = written + (inputs[1:] if name == "copy_" else inputs)
        if func is _FUSED_ATTENTION:
            causal = args[4:] == (True,)
            flops = (2 if causal else 4) * args[0].numel() * args[1].shape[2]
        else:
            formula = flop_registry.get(func.overloadpacket)
            flops = formula(*args, **kwargs, out_val=out) if formula else 0
        again = None if self.gpu.tape is None else partial(_repeat, func, args, kwargs, _tensors(out))
        self.gpu.launch(name, flops, sum(map(_distinct_bytes, touched)), written[0].dtype, again)

    def check_devices(self, func, name, args, inputs, homes, device):
        by_mask = name in _INDEXING and any(index.dtype == torch.bool for index in _tensors(args[1]))
        if by_mask or name in _WAITS or str(func) == "aten.repeat_interleave.Tensor":
            self.gpu.wait()
        for tensor, home in zip(inputs, homes, strict=True):
            written = func._schema.is_mutable and tensor is args[0]
            host_scalar = not tensor.dim() and home is None and not written
            if home == device or (host_scalar and name not in {"cat", "stack", *_INDEXING}):
                continue
            is_index = name in _INDEXING and homes[0] and (host_scalar or any(tensor is index for index in args[1]))
            if name != "copy_" and not (is_index and home is None):
                raise RuntimeError(f"Expected all tensors to be on the same device, but {name} got {homes}.")
            if None in homes:
                self.gpu.wait()


def _repeat(func, args, kwargs, outputs):
    for old, new in zip(outputs, _tensors(func(*args, **kwargs)), strict=True):
        old.copy_(new)
