"""Where a reply ends, and which part of it is the answer."""

import string
from functools import partial
from unittest import mock

import pytest
from checkpoints import CHECKPOINTS, JUNK, THOUGHT, save_checkpoint
from hypothesis import given, settings
from hypothesis import strategies as st
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from running import engine_calls, kv_eval, longbench_rows, read_rows, stored, table, write_letters_task, write_rows
from tiny import tiny_model, trained_tokenizer

from kv_lm_eval import Engine, Request, chat
from kv_lm_eval.cli import run_command
from kv_lm_eval.engine.loading import load_tokenizer
from kv_lm_eval.engine.options import Options
from kv_lm_eval.engine.replay import replay_tokens
from kv_lm_eval.engine.requests import Encoded
from kv_lm_eval.engine.stopping import Stopping
from kv_lm_eval.harness.model import KVCompressedLM
from kv_lm_eval.reasoning import FORMATS, answer_of, token_names
from kv_lm_eval.runs.store import Store
from kv_lm_eval.runs.study import load_studies
from kv_lm_eval.suites.contract import byte_tokenizer, close, stock_logprobs
from longbench import templates
from longbench.commands import evaluate
from longbench.wrappers import official_wrapper
from ruler_tasks.commands import predict

QWEN, R1, MINISTRAL, GPT_OSS = "Qwen3-8B", "DeepSeek-R1-Distill-Qwen-7B", "Ministral-3-3B-Reasoning-2512", "gpt-oss-20b"
HARMONY_FINAL = "<|end|><|start|>assistant<|channel|>final<|message|>"
REASONINGS = [  # each holds newlines, and a wrong answer
    "<think>\nRome?\n\n</think>\n\n",
    "\n<think>Rome?\n</think>\n",
    "[THINK]Rome?\n[/THINK]",
    "<|channel>thought\nRome?\n<channel|>",
    "<seed:think>Rome?\n</seed:think>",
    "<|START_THINKING|>Rome?\n<|END_THINKING|>",
    "<|begin_of_thought|>\n\nRome?<|end_of_thought|>\n\n",
    "◁think▷Rome?\n◁/think▷",
    "<|channel|>analysis<|message|>Rome?\n" + HARMONY_FINAL,
    " to=self<|message|>Rome?\n<|eom|><|start|>assistant to=user<|message|>",
    "<|content_thinking|>Rome?\n<|end_message|><|message_model|><|content_text|>",
]


def marker_tokenizer(spelling):
    """Its markers are `special` tokens, `added` ones, or `bytes`."""
    tokenizer = byte_tokenizer()
    names = [name for each in FORMATS for name in token_names(each.opening + each.ending)]
    if spelling != "bytes":
        tokenizer.add_tokens(list(dict.fromkeys(names)), special_tokens=spelling == "special")
    return tokenizer


TOKENIZERS = {spelling: marker_tokenizer(spelling) for spelling in ("special", "added", "bytes")}


def finished(tokenizer, prompt, reply, interval, **options):
    """What the decoder makes of a model that would write `reply`."""
    prompt_tokens, script = (tokenizer.encode(text, add_special_tokens=False) for text in (prompt, reply))
    stopping = Stopping(Options(max_new_tokens=len(script), **options), tokenizer)
    request, tokens = Encoded(tuple(prompt_tokens[:-1]), tuple(prompt_tokens[-1:]), 0, 0), []
    while True:
        checked = len(tokens)
        tokens += script[checked : checked + interval]
        if generation := stopping.finish(request, tokens, checked, lambda _: None):
            return generation


@pytest.mark.parametrize("spelling", TOKENIZERS)
@pytest.mark.parametrize("interval", [1, 16])
def test_stops_wait_for_the_end_of_reasoning_in_every_format(spelling, interval):
    tokenizer = TOKENIZERS[spelling]
    newline = tokenizer.encode("\n")[-1]
    cases = [("Q", thought) for thought in REASONINGS] + [("Q<think>\n", "Rome?\n</think>\n\n")]
    for prompt, thought in cases:
        reply, expected = thought + "Paris\nRome", tokenizer.encode(thought + "Paris\n", add_special_tokens=False)
        by_string = finished(tokenizer, prompt, reply, interval, stop_strings=["\n", "?"])
        by_token = finished(tokenizer, prompt, reply, interval, stop_token_ids=[newline])
        assert (by_string.answer, by_token.answer) == ("Paris", "Paris\n")
        assert by_string.tokens == by_token.tokens == expected
        unfinished = finished(tokenizer, prompt, thought.partition("?")[0] + "?\n", interval, stop_strings=["\n"])
        assert (unfinished.answer, unfinished.finish_reason) == (None, "length")


def test_stops_that_are_not_held_back():
    tokenizer = TOKENIZERS["added"]
    plain = finished(tokenizer, "Q", "\n\n<b>Paris", 1, stop_strings=["\n"])
    assert (plain.text, len(plain.tokens)) == ("", 1)
    asked = finished(tokenizer, "Q", "<think>a</think>b", 1, stop_strings=["</think>"], stop_in_reasoning=True)
    assert asked.text == "<think>a"


@settings(max_examples=150)
@given(
    st.lists(st.sampled_from(["<think>", "</think>", "\n", " ", "a", "é", "<", "END"]), min_size=1, max_size=25),
    st.sampled_from(["Q", "Q<think>"]),
    st.sampled_from(list(TOKENIZERS)),
)
def test_a_reply_ends_alike_however_often_it_is_checked(pieces, prompt, spelling):
    each_step, seldom = (
        finished(TOKENIZERS[spelling], prompt, "".join(pieces), interval, stop_strings=["\n\n", "END"])
        for interval in (1, 16)
    )
    assert each_step == seldom
    assert "END" not in (each_step.answer or "")


def test_a_check_decodes_only_the_newest_tokens():
    tokenizer = byte_tokenizer()
    reply = "<think>" + "Rome?\n" * 100 + "</think>" + "\n" * 300 + "<think></think>" * 20 + "Paris " * 50
    with mock.patch.object(tokenizer, "decode", wraps=tokenizer.decode) as decode:
        assert finished(tokenizer, "Q", reply, 16, stop_strings=["\n"]).answer == "Paris " * 50
    *checks, longest = sorted(len(call.args[0]) for call in decode.call_args_list)
    assert max(checks) < 64 and longest == len(reply)


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        ("Rome?</think>cat", "cat"),
        ("analysisMaybe RomeassistantfinalParis", "Paris"),
        ("<|channel|>final<|message|>Paris", "Paris"),
        ("Paris<|end|><|start|>assistant<|channel|>analysis<|message|>Rome", "Paris"),
        ("<think>I end with </think>, Rome.</think>Paris", "Paris"),
        ("Paris\n<think>Rome", "Paris\n"),
        ("Paris <think>Rome</think>", "Paris "),
        (" analysis of the <think> tag", " analysis of the <think> tag"),
        (" <think>Rome", None),
        ('"Rome"</think>Paris', "Paris"),
        ('<think>So "</think>"Paris"', '"Paris"'),
        ("", ""),
    ],
)
def test_the_answer_in_a_reply(reply, answer):
    assert answer_of(reply) == answer


@pytest.mark.parametrize(
    "code",
    [
        'answer = text.split("</think>")[-1]',
        "text = re.sub(r'<think>.*?</think>', '', text)",
        'START = "[THINK]"\nEND = "[/THINK]"',
        "It writes `<think>`, and later `</think>`.",
        'if "<|channel|>" in text:',
    ],
)
def test_a_quoted_tag_is_text(code):
    assert answer_of(code) == answer_of("<think>Rome</think>" + code) == code
    for tokenizer in TOKENIZERS.values():
        assert finished(tokenizer, "Q", code + "\n\nRome", 1, stop_strings=["\n\n"]).answer == code


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    """The folder of a look-alike that answers Paris."""
    parent = tmp_path_factory.mktemp("scripted")

    def folder(name):
        if not (parent / name).is_dir():
            save_checkpoint(CHECKPOINTS[name], parent, answer="Paris")
        return str(parent / name)

    return folder


def ask(model, kind, *arguments):
    return getattr(model, kind)([Instance(kind, {}, arguments, 0, ("task", 0, 1))])[0]


@pytest.mark.parametrize("name", ["gemma-2-9b-it", "Qwen3.5-4B"])
def test_a_reply_ends_with_the_turn_unless_the_caller_names_other_ends(scripted, name):
    engine = Engine(scripted(name), device="cpu")
    prompt = chat.user_turn(engine.tokenizer, "Where?")
    [[reply]] = engine.generate([prompt], ["dense"])
    [[endless]] = engine.generate([prompt], ["dense"], eos_token_id=[], max_new_tokens=3)
    assert (reply.text, reply.finish_reason, endless.text) == ("Paris", "eos", "Paris" + JUNK)


@pytest.mark.parametrize(
    ("closing", "end"),
    [("<|eot|>\n</s>", "<|eot|>"), ("\n", None), (" plain", None), ("<|end|>", None), ("{{ 1 + '' }}", None)],
)
def test_the_end_of_a_turn_is_read_from_the_template(closing, end):
    tokenizer = marker_tokenizer("special")
    tokenizer.add_tokens(["<|eot|>"])
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}" + closing + "{% endfor %}"
    assert chat.turn_end(tokenizer) == (end and tokenizer.convert_tokens_to_ids(end))
    if end:  # it is not marked as special, and still no part of the text
        assert finished(tokenizer, "Q", "Paris<|eot|>.", 1, eos_token_id=[chat.turn_end(tokenizer)]).text == "Paris"


@pytest.mark.parametrize(
    ("name", "skip"),
    [
        (QWEN, "<think>\n\n</think>\n\n"),
        (R1, "\n</think>\n\n"),
        (MINISTRAL, "[THINK][/THINK]"),
        (GPT_OSS, "<|channel|>final<|message|>"),
        ("gemma-2-9b-it", ""),
    ],
)
def test_thinking_off_skips_the_reasoning(scripted, llama, name, skip):
    tokenizer, turn = load_tokenizer(scripted(name)), [{"role": "user", "content": "Where?"}]
    stock = tokenizer.apply_chat_template(turn, tokenize=False, add_generation_prompt=True)
    expected = stock.rpartition("Where?")[2] + skip
    harness = KVCompressedLM(llama, tokenizer=tokenizer, method="dense", enable_thinking=False)
    assert harness.apply_chat_template(turn).rpartition("Where?")[2] == expected
    assert chat.user_turn(tokenizer, "Where?").rpartition("Where?")[2] == expected
    header = tokenizer.encode(expected, add_special_tokens=False)
    assert replay_tokens(tokenizer, (), range(0), first=True)[-len(header) :] == header
    assert chat.template_opens_reasoning(tokenizer, thinking=False) == (name == R1)


@pytest.mark.parametrize("name", [QWEN, R1, GPT_OSS])
def test_lm_eval_scores_no_reasoning(scripted, name):
    model = KVCompressedLM(scripted(name), method="dense", device="cpu")
    prompt = model.apply_chat_template([{"role": "user", "content": "Where?"}])
    until = {"until": ["\n", "."], "max_gen_toks": 20}
    assert THOUGHT in model.engine.generate([prompt], ["dense"])[0][0].text
    assert ask(model, "generate_until", prompt, until) == "Paris"
    assert ask(model, "generate_until", prompt, until | {"max_gen_toks": 1}) == ""
    off = chat.user_turn(model.tokenizer, "Where?")
    assert ask(model, "generate_until", off, until | {"max_gen_toks": 1}) == "Paris"
    model.engine, model.max_batch_size = None, 1  # as for a model that the engine refuses
    assert ask(model, "generate_until", prompt, until) == "Paris"


def test_a_think_end_token_of_the_users_own_holds_stops_back(llama):
    stock = HFLM(llama, tokenizer=byte_tokenizer())
    free = ask(stock, "generate_until", "Why?", {"until": [], "max_gen_toks": 60})
    letters = [letter for letter in free if letter in string.ascii_letters]
    marker = letters[3]
    ours = KVCompressedLM(llama, tokenizer=byte_tokenizer(), method="dense", think_end_token=marker)
    expected = free.rpartition(marker)[2].lstrip().partition(letters[0])[0]
    assert ask(ours, "generate_until", "Why?", {"until": [letters[0]], "max_gen_toks": 60}) == expected != ""


@pytest.mark.parametrize("name", [R1, GPT_OSS])
def test_suites_score_only_the_answer(scripted, name, tmp_path):
    write_rows(tmp_path / "hotpotqa.jsonl", longbench_rows(1, answers=["Paris"]))
    write_rows(tmp_path / "samsum.jsonl", longbench_rows(1, answers=["Paris"], input="<think>\n"))
    common = ["--model", scripted(name), "--methods", "dense", "--output_dir", tmp_path]
    tasks = "hotpotqa,samsum" if name == R1 else "hotpotqa"
    kv_eval("longbench", *common, "--data_dir", tmp_path, "--tasks", tasks, "--thinking_tokens", 20)
    assert all(THOUGHT in result["value"]["output"] for result in stored(tmp_path, "result"))
    assert {read_rows(path)[0]["pred"] for path in tmp_path.glob("pred/*/*.jsonl")} == {"Paris"}

    # RULER's rows may have been wrapped by another tool, which left thinking on.
    tokenizer = load_tokenizer(scripted(name))
    row = {"input": chat.user_turn(tokenizer, "Where?", thinking=True), "answer_prefix": " It is", "length": 500}
    write_rows(tmp_path / "rows/512/vt/validation.jsonl", [row | {"outputs": ["Paris"]}])
    with engine_calls() as calls:
        assert run_command(predict, [*map(str, common), "--data_dir", str(tmp_path / "rows")]) == 0
    expected = chat.user_turn(tokenizer, "Where?") + " It is"
    assert tokenizer.decode(list(calls[0][0][0].context)) == expected


def test_outside_predictions_lose_their_reasoning(tmp_path):
    replies = ["Rome?</think>Paris", "<think>Paris", "Paris", "[THINK]Rome[/THINK]Paris"]
    rows = [{"pred": reply, "answers": ["Paris"], "all_classes": None} for reply in replies]
    write_rows(tmp_path / "pred/theirs/hotpotqa.jsonl", rows)
    assert run_command(evaluate, ["--data_dir", str(tmp_path)]) == 0
    [row] = table(tmp_path).values()
    assert row["hotpotqa"]["score"] == 75 and "unfinished thinking: 1" in row["flags"]


def test_an_earlier_plan_keeps_its_reading_until_the_run_is_repeated(folder, tmp_path):
    write_rows(tmp_path / "hotpotqa.jsonl", longbench_rows(1))
    arguments = ["longbench", "--model", folder, "--methods", "dense", "--data_dir", tmp_path, "--output_dir"]
    kv_eval(*arguments, tmp_path / "new")
    [plan], [result], old = (
        stored(tmp_path / "new", "plan"),
        stored(tmp_path / "new", "result"),
        Store(tmp_path / "old"),
    )
    del plan["value"]["replies"]
    old.put("plan", "earlier", plan["value"] | {"run": "earlier"})
    old.put("result", result["key"], result["value"] | {"output": "[THINK]Rome[/THINK]Paris"})

    def answers():
        [study] = load_studies(Store(tmp_path / "old"))
        return [outcome.output for outcome in study.experiments[0].outcomes.values()]

    assert answers() == ["[THINK]Rome[/THINK]Paris"]
    with engine_calls() as calls:
        kv_eval(*arguments, tmp_path / "old")
    assert (answers(), calls) == (["Paris"], [])


def test_longbench_wraps_models_that_it_knows_and_that_have_no_template(llama, tmp_path):
    tokenizer = byte_tokenizer()
    templated = byte_tokenizer()
    tokenizer.chat_template = None
    [row] = longbench_rows(1)
    for task in ("hotpotqa", "lcc"):
        write_rows(tmp_path / f"{task}.jsonl", [row])
    llama.save_pretrained(tmp_path / "LongChat-v1.5")
    tokenizer.save_pretrained(tmp_path / "LongChat-v1.5")
    places = ["--model", tmp_path / "LongChat-v1.5", "--data_dir", tmp_path, "--output_dir", tmp_path]
    with engine_calls() as calls:
        kv_eval("longbench", *places, "--methods", "dense", "--max_new_tokens", 1, "--question", "unseen")
    wrapped, code = (tokenizer.decode([*each.context, *each.tail]) for call in calls for each in call[0])
    assert wrapped == (
        "<s>A chat between a curious user and an artificial intelligence assistant. The assistant gives helpful, "
        "detailed, and polite answers to the user's questions. "
        f"USER: {templates.V1['hotpotqa'].format(**row)} ASSISTANT:"
    )
    assert tokenizer.decode(list(calls[0][0][0].context)).endswith(row["context"])
    assert code == "<s>" + templates.V1["lcc"].format(**row)

    names = {
        "lmsys/vicuna-7b-v1.5-16k": "vicuna",
        "hub/models--lmsys--vicuna-7b-v1.5/snapshots/3321f7": "vicuna",
        "NousResearch/Llama-2-7b-chat-hf": "llama2",
        "Salesforce/xgen-7b-8k-inst": "xgen",
        "internlm/internlm-chat-7b-8k": "internlm",
        "meta-llama/Llama-2-7b-hf": None,
        "vicuna/experiments/pythia": None,
    }
    assert {name: getattr(official_wrapper(name, tokenizer), "name", None) for name in names} == names
    assert official_wrapper("lmsys/vicuna-7b-v1.5", templated) is None


@pytest.fixture(scope="module")
def merging():
    """A model whose tokenizer has both `north` and `northern`."""
    tokenizer = trained_tokenizer("bpe", "the north\nthe northern\nnorth\nnorthern\n" * 9)
    assert [len(tokenizer.encode(text)) for text in ("the north", "the northern")] == [3, 3]
    return tiny_model("llama", vocab_size=len(tokenizer)), tokenizer


@pytest.mark.parametrize("context", ["the north", "north"])
def test_an_answer_that_merges_into_the_context_is_scored_as_that_token(merging, context):
    model, tokenizer = merging
    *before, merged = tokenizer.encode(context + "ern")
    expected = stock_logprobs(model, before, [merged])
    harness = KVCompressedLM(model, tokenizer=tokenizer, method="dense")
    close(harness.engine.score([Request(context, "ern")], ["dense"])[0][0].token_logprobs, expected)
    close([ask(harness, "loglikelihood", context, "ern")[0]], expected)


def test_a_seam_with_nothing_before_it_starts_from_the_prefix_token(merging):
    model, tokenizer = merging
    harness = KVCompressedLM(model, tokenizer=tokenizer, method="dense", add_bos_token=False)
    for context, answer in [("north", "ern"), (" ", "north")]:
        start, *rest = tokenizer.encode(context + answer)
        close([ask(harness, "loglikelihood", context, answer)[0]], [sum(stock_logprobs(model, [start], rest))])


def test_zeroshot_scores_across_a_seam_and_turns_thinking_off(merging, tmp_path, monkeypatch):
    monkeypatch.setattr("kv_lm_eval.suites.evaluator.TaskManager", partial(TaskManager, include_defaults=False))
    _, tokenizer = merging
    for each in merging:
        each.save_pretrained(tmp_path / "model")
    include = write_letters_task(tmp_path)
    [task] = read_rows(include / "letters.yaml")
    write_rows(include / "letters.yaml", [task | {"doc_to_choice": ["ern", " north"], "target_delimiter": ""}])
    write_rows(tmp_path / "rows.jsonl", [{"text": "the north", "gold": 0}])
    (tmp_path / "model/chat_template.jinja").write_text("{{ messages[0].content }}<think>")
    options = ["--model", tmp_path / "model", "--tasks", "letters", "--include_path", include, "--methods", "dense"]
    with engine_calls("score") as calls:
        kv_eval("zeroshot", *options, "--output_dir", tmp_path / "out")
        kv_eval("zeroshot", *options, "--output_dir", tmp_path / "out", "--apply_chat_template")
    plain, wrapped = ({(tokenizer.decode(x.context), tokenizer.decode(x.tail)) for x in call[0]} for call in calls)
    assert plain == {("<s>the", " northern"), ("<s>the north", " north")}
    assert {context for context, _ in wrapped} == {"<s>the north<think>\n</think>"}
