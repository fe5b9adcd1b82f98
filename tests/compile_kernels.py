"""Compiles each kernel for NVIDIA targets, with the arguments that the back end really passes."""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from kv_lm_eval.engine.anatomy import Anatomy, LayerShape
from kv_lm_eval.engine.cache import Cache
from kv_lm_eval.engine.kernels import AttentionRule, Layout, triton_backend, triton_kernels

TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32", torch.int32: "i32", torch.int64: "i64"}
SHARED_BYTES = 99 * 1024  # the least that a block gets on any GPU since Ampere


class Compiling:
    def __init__(self, kernel, capability):
        self.kernel, self.target = kernel, GPUTarget("cuda", capability, 32)

    def __getitem__(self, grid):
        return self.compile

    def compile(self, *values, num_stages=3, num_warps=4, **constants):
        signature, aligned = {}, {}
        for place, (parameter, value) in enumerate(zip(self.kernel.params, values, strict=False)):
            if value is None:
                constants[parameter.name] = None
            elif isinstance(value, torch.Tensor):
                signature[parameter.name] = "*" + TYPES[value.dtype]
            else:
                signature[parameter.name] = "fp32" if isinstance(value, float) else "i32"
            if isinstance(value, torch.Tensor) or (
                type(value) is int and value % 16 == 0 and not parameter.do_not_specialize
            ):
                aligned[place,] = [["tt.divisibility", 16]]
        signature = {name: signature.get(name, "constexpr") for name in self.kernel.arg_names}
        source = ASTSource(self.kernel, signature, constants, aligned)
        shared = triton.compile(source, self.target, {"num_stages": num_stages, "num_warps": num_warps}).metadata.shared
        assert shared <= SHARED_BYTES, shared
        print(f"compiled {self.kernel.__name__} for sm_{self.target.arch}: {shared} bytes of shared memory")


def compile_all(capability, dtype, head_dim, rule):
    names = ("attend", "row_log_totals", "column_sums", "merge_parts")
    triton_backend.kernels = SimpleNamespace(
        **{name: Compiling(getattr(triton_kernels, name), capability) for name in names}
    )
    backend = triton_backend.TritonBackend()
    q, k = torch.zeros(1, 8, 4, head_dim, dtype=dtype), torch.zeros(1, 2, 4, head_dim, dtype=dtype)
    backend.column_sums(q, k, rule)
    backend.general_causal(q, k, k, rule)
    shape = LayerShape(8, 2, head_dim, rule.window, rule.softcap, dtype, q.device)
    cache, slots = Cache(Anatomy((shape,), 8, None, None), [(600,)]), torch.arange(4)
    for capacity in (None, 4):
        cache.layers[0].bias = capacity and torch.zeros(1200)
        backend.reader(cache, Layout([0], [4], [0], slots, slots.int(), slots.int(), capacity)).attend(
            0, q[0], k[0], k[0], rule
        )


if __name__ == "__main__":
    compile_all(90, torch.bfloat16, 128, AttentionRule(0.1))
    compile_all(86, torch.float16, 256, AttentionRule(0.1, softcap=50.0, window=4096))
    compile_all(80, torch.float32, 80, AttentionRule(0.1))
