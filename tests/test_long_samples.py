"""A sample that outgrows LongRoPE's switch goes on, and one that cannot run blocks no other."""

from array import array

import pytest
import torch
from lm_eval.tasks import TaskManager
from running import read_rows, table, write_letters_task, write_rows
from tiny import tiny_model

from kv_lm_eval import Engine, Request, Setting
from kv_lm_eval.cli import main
from kv_lm_eval.errors import TooLargeError
from kv_lm_eval.runs.prompts import Prompt
from kv_lm_eval.suites import evaluator
from kv_lm_eval.suites.contract import byte_tokenizer, close, tokens
from kv_lm_eval.suites.reference import hiding_evicted
from kv_lm_eval.suites.summarize import time_alone

SWITCH = 32
ENDLESS = {"max_new_tokens": 20, "eos_token_id": []}


@pytest.fixture(scope="module")
def longrope():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4, "rope_theta": 1e4}
    return Engine(tiny_model("phi3", original_max_position_embeddings=SWITCH, rope_parameters=rope))


@torch.no_grad()
def next_token(model, text):
    """With no cache, so nothing can be stale."""
    return int(model(torch.tensor([text]), use_cache=False).logits[0, -1].argmax())


@pytest.mark.any_transformers
@pytest.mark.parametrize("max_rows", [None, 2])
def test_rows_cross_the_switch_as_the_stock_model_does(longrope, max_rows):
    requests = [Request(tokens(length)) for length in (5, 13, 14, 20, 31, 32, 33, 50)]
    requests += [Request(tokens(20), tokens(3)), Request([7], tokens(20))]
    answers = Engine(longrope.model, max_rows=max_rows).generate(requests, ["dense"], **ENDLESS)
    for request, (answer,) in zip(requests, answers, strict=True):
        text = [*request.context, *request.tail]
        for _ in range(20):
            text.append(next_token(longrope.model, text))
        assert answer.tokens == text[-20:]


def test_past_the_switch_a_cut_is_made_from_the_long_regimes_prefill(longrope):
    context, settings = tokens(25), ["dense", "streaming:budget=9"]
    [[_, answer]] = longrope.generate([Request(context)], settings, **ENDLESS)
    [[_, kept]] = longrope.kept_positions([Request(context)], settings)
    text = list(context)
    with hiding_evicted(longrope.model, kept, len(context) - 1):
        for _ in range(20):
            text.append(next_token(longrope.model, text))
    assert answer.tokens == text[-20:]


@pytest.mark.parametrize("setting", ["snapkv:budget=9", "h2o:budget=9:online=true"])
def test_a_sampled_reply_keeps_what_it_drew_before_the_switch(longrope, setting):
    requests = [Request(tokens(25), repeat=repeat) for repeat in range(3)]
    options = {"do_sample": True, "repetition_penalty": 1.3, "eos_token_id": []}
    whole = longrope.generate(requests, [setting], max_new_tokens=20, **options)
    before = longrope.generate(requests, [setting], max_new_tokens=SWITCH + 1 - 25, **options)
    for (long,), (short,) in zip(whole, before, strict=True):
        assert len(long.tokens) == 20 and long.tokens[:8] == short.tokens


def test_a_sample_too_long_to_replay_blocks_no_other_result():
    engine = Engine(tiny_model("llama", max_position_embeddings=160), byte_tokenizer())
    requests, settings = [Request(tokens(90), [5]), Request(tokens(30), [5])], ["kvzip:ratio=2", "snapkv:ratio=2"]
    heard = {}
    with pytest.raises(TooLargeError, match=r"replay .* request 0 \(91 tokens\)\."):
        engine.score(requests, settings, compare=True, on_result=lambda *got: heard.update({got[:2]: got[2]}))
    assert heard.keys() == {(0, 1), (1, 0), (1, 1)}
    for (index, column), score in heard.items():
        [[alone]] = engine.score([requests[index]], [settings[column]])
        close(score.token_logprobs, alone.token_logprobs)


@pytest.fixture
def short_model(tmp_path):
    tiny_model("llama", max_position_embeddings=256).save_pretrained(tmp_path / "short")
    byte_tokenizer().save_pretrained(tmp_path / "short")
    return tmp_path / "short"


def samples_by_method(folder, benchmark, column):
    rows = table(folder, benchmark)
    return {name.split("_")[1]: row[column]["samples"] for name, row in rows.items()}


def test_a_long_document_blocks_only_its_own_task_and_setting(short_model, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(evaluator, "TaskManager", lambda **options: TaskManager(include_defaults=False, **options))
    tasks = write_letters_task(tmp_path)
    [short] = read_rows(tasks / "letters.yaml")
    write_rows(tasks / "long.yaml", [short | {"task": "long", "description": "the tide " * 14}])
    arguments = ["--model", short_model, "--tasks", "long,letters", "--include_path", tasks, "--limit", 2]
    assert main(["zeroshot", *map(str, arguments), "--methods", "kvzip,snapkv", "--output_dir", str(tmp_path)]) == 1
    assert "long cannot be scored under kvzip" in capsys.readouterr().err
    assert samples_by_method(tmp_path, "zeroshot", "long") == {"dense": 2, "kvzip": 0, "snapkv": 2}
    assert samples_by_method(tmp_path, "zeroshot", "letters") == {"dense": 2, "kvzip": 2, "snapkv": 2}


def test_a_long_sample_blocks_no_other_timing(short_model):
    prompts = [Prompt(array("I", tokens(length)), length) for length in (200, 30)]
    settings, timed = [Setting.parse(f"{name}:ratio=2") for name in ("kvzip", "snapkv")], []
    with pytest.raises(TooLargeError, match="request 0"):
        time_alone(
            Engine(short_model), prompts, settings, lambda *got: timed.append(got[:2]), hardware={}, max_new_tokens=2
        )
    assert timed == [(1, 0), (0, 1), (1, 1)]
