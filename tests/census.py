"""Runs every causal architecture of transformers through the engine. As a script, it rewrites the docs' table."""

import re
from collections import defaultdict
from pathlib import Path

import torch
import transformers
from architectures import MODEL_TYPES, UNBUILDABLE, tiny_architecture

from kv_lm_eval import Engine, Request
from kv_lm_eval.errors import UnsupportedModelError
from kv_lm_eval.suites.contract import close, tokens
from kv_lm_eval.suites.reference import hiding_evicted

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
HEADING = "## Every architecture"
EXACT = "Exact"


@torch.no_grad()
def logprobs(model, context, tail):
    """(tail, vocabulary), from one pass without a cache."""
    ids = torch.tensor([[*context, *tail[:-1]]])
    return model(input_ids=ids, use_cache=False).logits[0, len(context) - 1 :].log_softmax(-1)


def check(request, score, answer, reference):
    close(score.token_logprobs, reference(request.context, request.tail)[range(len(request.tail)), request.tail], 2e-3)
    later = reference([*request.context, *request.tail], answer.tokens)
    close(later[range(len(answer.tokens)), answer.tokens], later.amax(-1), 2e-3)


def verdict(model_type):
    """It raises if the engine accepts the model and is wrong, on texts beyond all of its windows and chunks."""
    if model_type in UNBUILDABLE:
        return f"Not run: {UNBUILDABLE[model_type]}"
    model = tiny_architecture(model_type)
    model.generation_config = transformers.GenerationConfig()
    try:
        engine = Engine(model)
    except UnsupportedModelError as error:
        assert type(model).__name__ in str(error)
        reason = re.sub(
            r" \(.*| by [\d.e+-]+$| by nan$", "", str(error).partition("): ")[2].removesuffix("."), flags=re.S
        )
        return f"Refused: {reason}"
    requests, settings = (
        [Request(tokens(61), tokens(9)), Request(tokens(12), tokens(2))],
        ["snapkv:ratio=1", "h2o:ratio=4"],
    )
    scores = engine.score(requests, settings)
    answers = engine.generate(requests, settings, max_new_tokens=3, eos_token_id=[])
    for request, own_scores, own_answers in zip(requests, scores, answers, strict=True):
        check(request, own_scores[0], own_answers[0], lambda *text: logprobs(model, *text))
    [[kept]] = engine.kept_positions(requests[:1], settings[1:])
    assert scores[0][1].cache.kept < scores[0][1].cache.seen
    with hiding_evicted(model, kept, 60):
        check(requests[0], scores[0][1], answers[0][1], lambda *text: logprobs(model, *text))
    return EXACT + ", with recurrent layers" * bool(engine.anatomy.recurrence)


def listed():
    """The page's version of transformers, and its verdict on each type."""
    text = PAGE.read_text(encoding="utf-8").partition(HEADING)[2]
    rows = re.findall(r"(?m)^\| (.*) \| \d+ \| (.*) \|$", text)
    return re.search(r"transformers ([\d.]+\d)", text)[1], {x: said for said, names in rows for x in names.split(", ")}


if __name__ == "__main__":
    groups = defaultdict(list)
    for name in MODEL_TYPES:
        groups[verdict(name)].append(name)
    order = sorted(groups, key=lambda said: ("ERN".index(said[0]), -len(groups[said]), said))
    lines = [
        f"{HEADING}\n",
        f"`python tests/census.py` made this table, from the {len(MODEL_TYPES)} causal model types of transformers "
        f"{transformers.__version__}.\n",
        "| Result | Count | Model types |\n|---|---|---|",
        *(f"| {said} | {len(groups[said])} | {', '.join(groups[said])} |" for said in order),
    ]
    PAGE.write_text(PAGE.read_text(encoding="utf-8").partition(HEADING)[0] + "\n".join(lines) + "\n", encoding="utf-8")
