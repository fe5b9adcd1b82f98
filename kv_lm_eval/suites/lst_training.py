"""Trains LST's sidecar on a frozen model."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from tqdm import tqdm

from kv_lm_eval.engine import Engine
from kv_lm_eval.engine.gradients import continuation_loss, frozen
from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods import Budget, Entries, Layer
from kv_lm_eval.methods.checkpoints import checkpoint_bytes, read_checkpoint, training_state
from kv_lm_eval.methods.networks.sidecar import MAX_RUN, WIDTH, Sidecar, untrained
from kv_lm_eval.methods.runs import merge_runs
from kv_lm_eval.runs.files import write_bytes

_RATE, _WARMUP_STEPS, _AUXILIARY_STEPS = 1e-3, 100, 200
_PROBES, _SAMPLED_ENTRIES = 8, 1024
_SAVE_EVERY = 25

logger = logging.getLogger(__name__)


def probing_loss(layer: Layer, held: Entries, generator: torch.Generator) -> Tensor:
    """How far attention outputs for random queries move."""
    probes = torch.randn(*layer.keys.shape[:2], _PROBES, layer.keys.shape[-1], generator=generator).to(
        layer.keys.device
    )
    dense, merged = (
        F.scaled_dot_product_attention(probes, each.keys.float(), each.values.float()) for each in (layer, held)
    )
    return F.mse_loss(merged, dense)


def diversity_loss(merged: Tensor, generator: torch.Generator) -> Tensor:
    """The mean squared cosine between distinct merged entries, (count, 2d)."""
    sample = F.normalize(merged[torch.randperm(len(merged), generator=generator)[:_SAMPLED_ENTRIES]], dim=-1)
    return (sample @ sample.T).triu(1).square().sum() / max(1, len(sample) * (len(sample) - 1) // 2)


def step_loss(
    engine: Engine, network: Sidecar, tokens: Tensor, budget: Budget, step: int, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """The loss to descend, and its cross-entropy."""
    home, probing, merged = network.gain.device, [], []

    def merge(pairs: Tensor, edges: Tensor, longest: int) -> Tensor:
        merged.append(network(pairs.to(home), edges.to(home), longest))
        return merged[-1].to(pairs.device)

    def compress(layer: Layer) -> Entries:
        held = merge_runs(layer, budget, merge)
        probing.append(probing_loss(layer, held, generator).to(home))
        return held

    entropy = continuation_loss(engine.model, engine.anatomy, tokens, tokens.shape[1] // 2, compress).to(home)
    diversity = diversity_loss(torch.cat([each.flatten(0, 2) for each in merged]), generator)
    return entropy + min(1, step / _AUXILIARY_STEPS) * (0.5 * torch.stack(probing).mean() + 0.1 * diversity), entropy


def _resume(
    path: Path, engine: Engine, facts: Mapping[str, Any], network: Sidecar, optimizer: torch.optim.Optimizer
) -> int:
    tensors, stored = read_checkpoint("lst", path, engine.facts)
    if changed := [name for name, value in facts.items() if stored.get(name) != value]:
        raise UsageError(f"{path} is from a run with another {', '.join(changed)}. Give another --output_file.")
    network.load_state_dict({name: tensors[name] for name in network.state_dict()})
    parts = "step", "exp_avg", "exp_avg_sq"
    state = {
        at: {part: tensors[f"{name}/{part}"] for part in parts}
        for at, (name, _) in enumerate(network.named_parameters())
    }
    optimizer.load_state_dict(optimizer.state_dict() | {"state": state})
    return stored["steps"]


def train(engine: Engine, windows: Tensor, budget: Budget, path: Path, steps: int, recipe: Mapping[str, Any]) -> None:
    """Goes on from the state beside `path`, if there is one. Each step depends only on the seed and its number."""
    shape, state_path = engine.anatomy.layers[0], training_state(path)
    facts = {"head_dim": shape.head_dim, "width": WIDTH, "max_run": MAX_RUN, **recipe}
    network = untrained(shape.head_dim, recipe["seed"]).to(shape.device)
    optimizer = torch.optim.AdamW(network.parameters(), _RATE, weight_decay=0.01)
    if path.exists() and not state_path.exists():
        raise UsageError(f"{path} exists, with no state to go on from. Give another --output_file.")
    done = _resume(state_path, engine, facts, network, optimizer) if state_path.exists() else 0
    with frozen(engine.model), tqdm(range(done + 1, steps + 1), "train-lst", initial=done, total=steps) as bar:
        for step in bar:
            generator = torch.Generator().manual_seed(recipe["seed"] * 2**20 + step)
            tokens = windows[torch.randperm(len(windows), generator=generator)[: recipe["batch_size"]]]
            loss, entropy = step_loss(engine, network, tokens, budget, step, generator)
            if not loss.isfinite():
                raise UsageError(f"The loss is not finite at step {step}. Try --dtype bfloat16 or float32.")
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
            optimizer.param_groups[0]["lr"] = _RATE * min(1, step / _WARMUP_STEPS)
            optimizer.step()
            bar.set_postfix(cross_entropy=f"{entropy.item():.3f}")
            if step % _SAVE_EVERY == 0 or step == steps:
                moments = {
                    f"{name}/{part}": value
                    for name, weight in network.named_parameters()
                    for part, value in optimizer.state[weight].items()
                }
                state = network.state_dict() | moments
                write_bytes(state_path, checkpoint_bytes("lst", engine.facts, state, facts | {"steps": step}))
    write_bytes(path, checkpoint_bytes("lst", engine.facts, network.state_dict(), facts | {"steps": max(done, steps)}))
    logger.info("The checkpoint is %s.", path)
