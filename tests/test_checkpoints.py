"""Look-alikes of real checkpoints, taken through LongBench, RULER and lm-eval."""

import json
import re
from functools import cache
from unittest import mock

import pytest
import transformers
from checkpoints import CHECKPOINTS, JUNK, THOUGHT, save_checkpoint
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from running import engine_calls, kv_eval, longbench_rows, read_rows, write_rows
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer

from kv_lm_eval import Engine
from kv_lm_eval.cli import main
from kv_lm_eval.harness.model import KVCompressedLM
from kv_lm_eval.suites.contract import byte_tokenizer, close
from ruler_tasks.commands import SEED
from ruler_tasks.corpora import Corpora
from ruler_tasks.counting import TokenCounter
from ruler_tasks.fitting import Samples

# Their tokenizers, wrappers or RoPE settings are read differently from one version of transformers to the next.
VERSION_SENSITIVE = "DeepSeek-R1-Distill-Llama-8B", "Llama-2-7b-chat-hf", "Qwen3.5-4B", "Ministral-3-3B-Reasoning-2512"
EVERY = list(CHECKPOINTS)
REASONING = [name for name in EVERY if CHECKPOINTS[name].reasoning]
LONGROPE = ["Phi-3.5-mini-instruct", "Phi-4-mini-instruct"]

# For the checkpoint that has no chat template.
VICUNA_FORMAT = "{% for turn in messages %}USER: {{ turn.content }} {% endfor %}ASSISTANT:"
# Patterns of what follows the reply's header, with thinking off and on.
_THINK_OFF = r"<think>\n+</think>\n\n"
AFTER_HEADER = {
    "Qwen3-8B": (_THINK_OFF, ""),
    "Qwen3.5-4B": (_THINK_OFF, r"<think>\n"),
    "DeepSeek-R1-Distill-Llama-8B": (_THINK_OFF, r"<think>\n"),
    "DeepSeek-R1-Distill-Qwen-7B": (_THINK_OFF, r"<think>\n"),
    "Ministral-3-3B-Reasoning-2512": (r"\[THINK\]\[/THINK\]", ""),
    "gpt-oss-20b": (re.escape("<|channel|>final<|message|>"), ""),
}

RULER_SAMPLE = "--tasks", "niah_single_1", "--context_lengths", 1024, "--num_samples", 1
STORY = "The ferry left at dawn, and by noon the island was a smudge behind us. Nobody spoke. " * 3


def on_any_transformers(names):
    return [
        pytest.param(name, marks=pytest.mark.any_transformers) if name in VERSION_SENSITIVE else name for name in names
    ]


@pytest.fixture(scope="module")
def answer():
    """The needle of RULER's sample, which no tokenizer changes. It serves as every test's right answer."""
    samples = Samples("niah_single_1", 1024, SEED, TokenCounter(byte_tokenizer()), Corpora(None, "untrained"))
    [row] = samples.rows(1)
    return row["outputs"][0]


@pytest.fixture(scope="module")
def saved(answer, tmp_path_factory):
    @cache
    def save(name, scripted=True):
        parent = tmp_path_factory.mktemp("checkpoint")
        return save_checkpoint(CHECKPOINTS[name], parent, answer if scripted else None)

    return save


def stock_model(folder):
    [architecture] = json.loads((folder / "config.json").read_bytes())["architectures"]
    return getattr(transformers, architecture).from_pretrained(folder)


def spelled(folder, tokens):
    """The text of tokens, markers included, read without transformers."""
    if (folder / "tokenizer.json").exists():
        return Tokenizer.from_file(str(folder / "tokenizer.json")).decode(tokens, skip_special_tokens=False)
    pieces = SentencePieceProcessor(str(folder / "tokenizer.model")).id_to_piece(tokens)
    return "".join(pieces).replace("▁", " ").replace("<0x0A>", "\n")


def check_prompt(folder, calls, question, thinking, answer_prefix=""):
    """The one prompt has the checkpoint's BOS, if it takes one, and ends in the question and the reply's opening."""
    checkpoint = CHECKPOINTS[folder.name]
    [([request], _, _)] = calls
    prompt = spelled(folder, [int(token) for token in [*request.context, *request.tail]])

    if bos := checkpoint.vocabulary.settings["bos_token"]:
        takes_bos = checkpoint.vocabulary.adds_bos or "bos_token" in checkpoint.template
        assert prompt.count(bos) == takes_bos
        assert prompt.startswith(bos) == takes_bos

    header = checkpoint.reply_header
    for marker in checkpoint.vocabulary.swallow_space:
        header = header.replace(marker + "\n", marker)
    when_off, when_on = AFTER_HEADER.get(checkpoint.name, ("", ""))
    ending = re.escape(question + header) + (when_on if thinking else when_off) + answer_prefix
    assert re.fullmatch(ending, prompt[prompt.rindex(question) :])


def sweep(command, folder, output_dir, *arguments):
    """Runs dense and snapkv. Returns the engine's calls, and each setting's score and prediction."""
    template = [] if CHECKPOINTS[folder.name].template else ["--chat_template", VICUNA_FORMAT]
    outputs = "--output_dir", output_dir, "--output_file", output_dir / "table.json"
    # Workbooks and plots would take most of the time, and no checkpoint changes how they are drawn.
    with engine_calls() as calls, mock.patch("kv_lm_eval.report.publish.write_reports"):
        kv_eval(command, "--model", folder, "--methods", "snapkv", "--ratio", 4, *template, *outputs, *arguments)
    [study] = json.loads((output_dir / "table.json").read_bytes())["studies"]
    scores = [each["columns"][study["headline"]]["score"] for each in study["experiments"]]
    files = output_dir.glob("pred*/**/*.jsonl")
    predictions = [row["pred"] for path in files for row in read_rows(path)]
    return calls, scores, predictions


def longbench(folder, answer, tmp_path, *arguments):
    write_rows(tmp_path / "data" / "hotpotqa.jsonl", longbench_rows(1, answers=[answer]))
    return sweep("longbench", folder, tmp_path, "--data_dir", tmp_path / "data", *arguments)


def ask(model, kind, *arguments):
    requests = [Instance(kind, {}, each, index, ("story", index, 1)) for index, each in enumerate(arguments)]
    return getattr(model, kind)(requests)


def harness_model(folder, method, **arguments):
    if method != "dense":
        arguments["ratio"] = 4
    if not CHECKPOINTS[folder.name].template:
        arguments["chat_template"] = VICUNA_FORMAT
    return KVCompressedLM(str(folder), method=method, device="cpu", **arguments)


def chat(model, text):
    """Stops at a blank line, as lm-eval's tasks do by default. The scripted reasoning has one."""
    prompt = model.apply_chat_template([{"role": "user", "content": text}])
    [reply] = ask(model, "generate_until", (prompt, {"until": ["\n\n"], "max_gen_toks": 24}))
    return reply


def hf_model(folder):
    """lm-eval's `hf` cannot load Mistral's wrapper by name, so it is given that one loaded."""
    if CHECKPOINTS[folder.name].config["model_type"] == "mistral3":
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        return HFLM(stock_model(folder), tokenizer=tokenizer, backend="causal")
    return HFLM(str(folder), device="cpu")


def check_likelihoods(folder, *pairs):
    """Returns the dense log-likelihoods."""
    ours = harness_model(folder, "dense")
    actual, expected = (ask(model, "loglikelihood", *pairs) for model in (ours, hf_model(folder)))
    assert ours.get_model_info()["kv_compression"]["runner"] == "engine"
    close([logprob for logprob, _ in actual], [logprob for logprob, _ in expected])
    return [logprob for logprob, _ in actual]


@pytest.mark.parametrize("name", EVERY)
def test_the_stock_model_says_the_script(name, saved, answer):
    """So the other tests' replies hold all that could be mistaken for the answer."""
    folder, checkpoint = saved(name), CHECKPOINTS[name]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": "Where?"}],
        chat_template=checkpoint.template or VICUNA_FORMAT,
        add_generation_prompt=True,
        return_tensors="pt",
    )
    output = stock_model(folder).generate(**prompt, do_sample=False, max_new_tokens=14, eos_token_id=None)
    reply = spelled(folder, output[0, prompt["input_ids"].shape[1] :].tolist())
    before, found, _ = reply.partition(answer + checkpoint.end_of_turn + JUNK)
    assert found
    assert THOUGHT in before if checkpoint.reasoning else not before.strip()


@pytest.mark.parametrize("name", on_any_transformers(EVERY))
def test_longbench_scores_the_answer_with_thinking_off(name, saved, answer, tmp_path):
    calls, scores, predictions = longbench(saved(name), answer, tmp_path)
    assert predictions == [answer, answer]
    assert scores == [100, 100]
    check_prompt(saved(name), calls, "Question: Which is number 0?\nAnswer:", thinking=False)


@pytest.mark.parametrize("name", [*REASONING, "Llama-3.1-8B-Instruct"])
def test_longbench_scores_only_what_follows_the_reasoning(name, saved, answer, tmp_path):
    calls, scores, predictions = longbench(saved(name), answer, tmp_path, "--thinking_tokens", 16)
    assert predictions == [answer, answer]
    assert scores == [100, 100]
    check_prompt(saved(name), calls, "Question: Which is number 0?\nAnswer:", thinking=True)


@pytest.mark.parametrize("name", EVERY)
def test_ruler_puts_its_answer_prefix_after_the_reasoning(name, saved, answer, tmp_path):
    calls, scores, predictions = sweep("ruler", saved(name), tmp_path, *RULER_SAMPLE)
    assert predictions == [answer, answer]
    assert scores == [100, 100]
    prefix = r" ?The special magic number for \S+ mentioned in the provided text is"
    check_prompt(saved(name), calls, "mentioned in the provided text?", thinking=False, answer_prefix=prefix)


@pytest.mark.parametrize("name", on_any_transformers(EVERY))
def test_the_position_limit_follows_rope_scaling(name, saved, tmp_path, capsys):
    positions = CHECKPOINTS[name].positions
    too_long = "--tasks", "niah_single_1", "--context_lengths", str(positions + 1), "--num_samples", "1", "--dry_run"
    assert main(["ruler", "--model", str(saved(name)), *too_long, "--output_dir", str(tmp_path)]) != 0
    assert f"has {positions} positions" in capsys.readouterr().err
    assert harness_model(saved(name), "dense").max_length == positions


@pytest.mark.parametrize("method", ["dense", "snapkv"])
@pytest.mark.parametrize("name", EVERY)
def test_lm_eval_returns_the_answer_with_thinking_off(name, method, saved, answer):
    model = harness_model(saved(name), method, enable_thinking=False)
    with engine_calls() as calls:
        assert chat(model, STORY + "Where?") == answer
    check_prompt(saved(name), calls, "Where?", thinking=False)
    assert (model.get_model_info()["kv_compression"]["measured"]["kept_fraction"] < 1) == (method == "snapkv")


@pytest.mark.parametrize("method", ["dense", "snapkv"])
@pytest.mark.parametrize("name", REASONING)
def test_lm_eval_returns_only_what_follows_the_reasoning(name, method, saved, answer):
    """lm-eval leaves thinking to the template, and all of these think by default."""
    model = harness_model(saved(name), method)
    with engine_calls() as calls:
        assert chat(model, STORY + "Where?") == answer
    check_prompt(saved(name), calls, "Where?", thinking=True)


@pytest.mark.parametrize("name", EVERY)
def test_likelihoods_equal_hf_until_the_cache_is_cut(name, saved):
    folder, pairs = saved(name, scripted=False), [(STORY, "Later"), (STORY, "Then we landed."), ("Hi", " there")]
    dense = check_likelihoods(folder, *pairs)
    [(compressed, _)] = ask(harness_model(folder, "snapkv"), "loglikelihood", pairs[1])
    assert abs(compressed - dense[1]) > 0.01


@pytest.mark.parametrize("name", LONGROPE)
def test_longrope_scores_short_and_long_texts_together_as_hf_does(name, saved):
    """LongRoPE changes its frequencies once a text passes 4,096 tokens. The second pair does so in its continuation."""
    text = STORY * 17
    check_likelihoods(saved(name, scripted=False), (STORY, "Later"), (text[:4085], STORY[:40]), (text, "Later"))


@pytest.mark.parametrize("name", LONGROPE)
def test_a_prompt_that_may_grow_past_longropes_switch_is_answered(name, saved, answer, tmp_path):
    write_rows(tmp_path / "data" / "hotpotqa.jsonl", longbench_rows(1, length=5000, answers=[answer]))
    arguments = "--data_dir", tmp_path / "data", "--max_length", 4080
    calls, scores, predictions = sweep("longbench", saved(name), tmp_path, *arguments)
    [([request], _, options)] = calls
    assert len(request.context) < 4096 < len(request.context) + options["max_new_tokens"]
    assert predictions == [answer, answer]
    assert scores == [100, 100]


@pytest.mark.parametrize("name", [*LONGROPE, "Qwen2.5-7B-Instruct", "DeepSeek-R1-Distill-Qwen-7B"])
def test_a_window_that_is_unused_or_spans_all_positions_is_full_attention(name, saved):
    layers = Engine(saved(name), device="cpu").anatomy.layers
    assert [layer.window for layer in layers] == [None, None]
