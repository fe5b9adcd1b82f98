"""`kv-eval selftest`: checks and times this machine, and prints a report. It needs torch, transformers and Triton."""

import platform
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import torch
from transformers import AutoConfig

from kv_lm_eval.engine import Engine
from kv_lm_eval.engine.loading.models import chosen_device, load_model
from kv_lm_eval.errors import UsageError
from kv_lm_eval.source import Source
from kv_lm_eval.suites.device_checks import CHECKS, FUSED_CHECKS, Check, Sizes, Trial, batch_effect
from kv_lm_eval.suites.speed_jobs import JOBS, random_model, shape_of_7b, shape_of_135m

# Heads as wide and as grouped as real ones. The weights are large enough that attention is far from uniform.
_SMALL: dict[str, Any] = {"vocab_size": 4096, "hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2}
_SMALL |= {"num_attention_heads": 8, "num_key_value_heads": 2, "initializer_range": 0.06}
_WINDOWED = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 96}
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {"head_dim": 128, "max_position_embeddings": 8192},
    "gemma2": {"head_dim": 256, "attn_logit_softcapping": 5.0, **_WINDOWED},
    # Sinks and experts. Every token takes all of them, so that rounding cannot change its route.
    "gpt_oss": {"head_dim": 64, "num_local_experts": 4, "num_experts_per_tok": 4, **_WINDOWED},
}
_LAYER_WEIGHTS_OF_7B = 218 * 10**6


def _version(package: str) -> str:
    try:
        return f"{package} {version(package)}"
    except PackageNotFoundError:
        return f"{package} not installed"


def _describe_machine(device: torch.device) -> Iterator[str]:
    yield ", ".join(map(_version, ("kv-lm-eval", "torch", "transformers", "triton")))
    yield f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
    if device.type == "cuda":
        major, minor = torch.cuda.get_device_capability(device)
        free, total = (size / 2**30 for size in torch.cuda.mem_get_info(device))
        name = torch.cuda.get_device_name(device)
        yield f"{name}, sm_{major}{minor}, {free:.0f} of {total:.0f} GiB free, CUDA {torch.version.cuda}"
    else:
        yield f"{device.type}: {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def _dtypes(device: torch.device) -> list[torch.dtype]:
    """The usual one first."""
    if device.type != "cuda":
        return [torch.float32, torch.bfloat16]
    if torch.cuda.is_bf16_supported(including_emulation=False):
        return [torch.bfloat16, torch.float16, torch.float32]
    return [torch.float16, torch.float32]


class Selftest:
    """Prints each line as it is found, so that a crash leaves a report too."""

    def __init__(self, device: torch.device, backend: str, fuse: bool | None, sizes: Sizes) -> None:
        self.device, self.backend, self.fuse, self.sizes = device, backend, fuse, sizes
        self.failures = 0

    def attempt(self, title: str, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:  # the report is for finding out what goes wrong
            self.failures += 1
            print(f"  FAILED  {title}: {type(error).__name__}: {' '.join(str(error).split())[:300]}", flush=True)

    def check_random_models(self, dtypes: Sequence[torch.dtype]) -> None:
        """Each family in the usual dtype, and the first one in all."""
        plain, *others = _FAMILIES
        for family, dtype in [*((plain, dtype) for dtype in dtypes), *((family, dtypes[0]) for family in others)]:
            torch.manual_seed(0)
            model = random_model(AutoConfig.for_model(family, **_SMALL, **_FAMILIES[family]), self.device, dtype)
            self.check(model, f"A small random {family}", fused=(family, dtype) == (plain, dtypes[0]))

    def check(self, model: Any, name: str, fused: bool) -> None:
        def all_paths() -> None:
            engine = Engine(model, backend=self.backend, fuse=False)
            print(f"  kernels: {engine.backend.name}")
            self.run_checks(engine, CHECKS, "")
            if fused and (engine.fusion.suitable if self.fuse is None else self.fuse):
                self.run_checks(Engine(model, backend=self.backend, fuse=True), FUSED_CHECKS, "fused ")

        print(f"\n{name} in {str(model.dtype).removeprefix('torch.')}", flush=True)
        self.attempt("starting the engine", all_paths)

    def run_checks(self, engine: Engine, checks: Sequence[Check], prefix: str) -> None:
        def report(check: Check, title: str) -> None:
            finding = check(trial)
            self.failures += not finding.passed
            verdict = "passed" if finding.passed else "FAILED"
            numbers = f"error {finding.error:.1e}, allowed {finding.allowed:.1e}"
            print(f"  {verdict}  {title:<22}{numbers}  {finding.remark}".rstrip(), flush=True)

        trial = Trial(engine, self.sizes)
        for check in checks:
            title = prefix + check.__name__.replace("_", " ")
            self.attempt(title, partial(report, check, title))

    def time_jobs(self, model: Any | None, dtype: torch.dtype) -> None:
        on_gpu = self.device.type == "cuda"
        if model is not None:
            name = model.name_or_path
        elif on_gpu:
            room = int(0.7 * torch.cuda.mem_get_info(self.device)[0])
            layers = min(32, room // (_LAYER_WEIGHTS_OF_7B * dtype.itemsize))
            model, name = random_model(shape_of_7b(layers), self.device, dtype), f"{layers} random layers of a 7B model"
        else:
            model, name = random_model(shape_of_135m(), self.device, dtype), "a random 135M model"
        engine = Engine(model, backend=self.backend, fuse=bool(self.fuse))
        print(f"\nBrief timings on {name}, {'fused' if self.fuse else 'unfused'}", flush=True)
        for title, whole in JOBS.items():
            if title.startswith("gpu") != on_gpu:
                continue
            job = whole.first(whole.brief_prompts)
            if max(job.lengths) + job.new_tokens > (engine.anatomy.max_length or 2**31):
                print(f"  {title:<14}too long for this model")
                continue
            try:
                engine.resolve_settings(job.settings)
            except UsageError as refusal:
                print(f"  {title:<14}not for this model: {refusal}")
                continue
            replace(job.first(1), new_tokens=10).seconds(engine)  # builds the kernels
            seconds, prompts = job.seconds(engine), len(job.lengths)
            speed = f"{seconds / prompts:.3f} s a prompt, {job.generated_tokens / seconds:.0f} new tokens a second"
            print(f"  {title:<14}{prompts} of {len(whole.lengths)} prompts: {speed}", flush=True)
        mean, most = batch_effect(Trial(engine, self.sizes))
        print(f"  A batch moves a token's log-probability by {mean:.1e} on average, and at most {most:.1e}.")


def run_selftest(source: Source | None, device: str | None, dtype: str | None, backend: str, fuse: bool | None) -> int:
    """On that model, or else on random ones in each dtype. Returns how many checks failed."""
    start = time.perf_counter()
    place = torch.device(chosen_device(None if device == "auto" else device))
    print(*_describe_machine(place), sep="\n", flush=True)
    test, model = Selftest(place, backend, fuse, Sizes()), None
    dtypes = _dtypes(place) if dtype in (None, "auto") else [getattr(torch, str(dtype))]
    if source is None:
        test.check_random_models(dtypes)
    else:
        model = load_model(source, device, dtype)
        test.check(model, source.name, fused=True)
    test.attempt("timing", partial(test.time_jobs, model, dtypes[0]))
    print(f"\n{test.failures} checks failed, in {time.perf_counter() - start:.0f} s.", flush=True)
    return test.failures
