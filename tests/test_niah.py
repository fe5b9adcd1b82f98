import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from random import Random

import pytest
from running import PROSE, engine_calls, kv_eval, longbench_rows, read_rows, table, write_rows
from tiny import trained_tokenizer

from kv_lm_eval.cli import main
from kv_lm_eval.runs.essays import HUB_COPY, load_essays
from kv_lm_eval.suites.contract import byte_tokenizer
from niah.haystack import Haystack
from niah.needles import NEEDLES
from niah.samples import Grid
from niah.scoring import NIAH


def grid(tokenizer, depths, trials=1, text=None):
    return Grid(Haystack(text or PROSE.read_text(), tokenizer), depths, trials, seed=0, question_seen=True)


@pytest.mark.parametrize("kind", ["bpe", "sentencepiece"])
@pytest.mark.parametrize("length", [700, 5000])
def test_needles_land_within_a_sentence_of_their_depth(kind, length):
    tokenizer, needle = trained_tokenizer(kind, PROSE.read_text()), NEEDLES["standard"]
    assert kind == "bpe" or tokenizer.encode(".")[-1] != tokenizer.encode("the sea.")[-1]
    sentence = max(len(tokenizer.encode(text)) for text in PROSE.read_text().split("."))
    for task in grid(tokenizer, [0, 25, 50, 100], trials=2).tasks("standard", needle, length, {}):
        prompt = task.prompts[1]
        tokens = prompt.tokens.tolist()
        assert tokens.count(tokenizer.bos_token_id) == 1
        assert length - 200 <= len(tokens) <= length - needle.new_tokens
        before, after = re.search("<book> (.*) </book>", tokenizer.decode(tokens), re.S)[1].split(f"\n{needle.text}\n")
        ahead, total = (len(tokenizer.encode(text, add_special_tokens=False)) for text in (before, before + after))
        depth = prompt.reference["depth"]
        assert -2 <= total * depth / 100 - ahead <= sentence
        assert prompt.reference["real_depth"] == pytest.approx(100 * ahead / total, abs=0.5)
        assert depth in (0, 100) or before.endswith(".")


@pytest.mark.parametrize("text", ["word " * 3000, "山上有一座小桥。" * 400], ids=["no full stops", "chinese"])
def test_other_texts_do_not_send_the_needle_to_the_start(text):
    [prompt] = grid(byte_tokenizer(), [50], text=text).tasks("word", NEEDLES["word"], 2000, {})[0].prompts
    assert 48 < prompt.reference["real_depth"] <= 50


def test_trials_differ_and_more_trials_extend_a_run():
    five, two = (
        grid(byte_tokenizer(), [50], trials).tasks("standard", NEEDLES["standard"], 900, {})[0] for trials in (5, 2)
    )
    assert len({prompt.tokens.tobytes() for prompt in five.prompts}) == 5
    assert five.prompts[:2] == two.prompts


def test_a_right_short_answer_gets_full_marks():
    needle = NEEDLES["standard"]
    reference = {"answer": needle.answer, "needle": needle.text}
    assert NIAH.score("", " eat a sandwich and sit in Dolores Park on a sunny day.", reference, {}) == [1, 1]
    assert NIAH.score("", "Sit in Dolores Park!", reference, {})[0] == pytest.approx(4 / 11)


def test_a_sweep_with_the_users_own_needle(folder, tmp_path):
    own = ["--needle", "The {key} is {number}.", "--retrieval_question", "Is it {number}?", "--answer", "{number}"]
    sizes = ["--context_lengths", "400,600", "--depth_percents", "0,50", "--num_trials", 2, "--max_new_tokens", 3]
    with engine_calls() as calls:
        kv_eval(
            "niah", "--model", folder, "--haystack", PROSE, *own, *sizes, "--methods", "h2o", "--output_dir", tmp_path
        )
    rows = read_rows(next(tmp_path.glob("pred_niah/tiny_h2o_r4*")))
    prompts = "".join(byte_tokenizer().decode(request.context.tolist()) for request in calls[0][0])
    assert len({row["answer"] for row in rows}) == 8
    assert all(
        f"\nThe {{key}} is {row['answer']}.\n" in prompts and f"Is it {row['answer']}?" in prompts for row in rows
    )
    assert [row["custom@600 50%"]["samples"] for row in table(tmp_path, "niah").values()] == [2, 2]
    assert [len(list(tmp_path.glob(f"plots/{pattern}.png"))) for pattern in ("*_heatmaps", "heatmaps/*")] == [1, 2]


def test_more_depths_extend_a_study_and_another_needle_or_haystack_starts_one(folder, tmp_path):
    (tmp_path / "other.txt").write_text(PROSE.read_text()[::-1])
    run = ["niah", "--model", folder, "--haystack", PROSE, "--needles", "word", "--methods", "dense", "--num_trials", 1]
    run += ["--output_dir", tmp_path, "--context_lengths", 400, "--depth_percents", "0,100"]
    kv_eval(*run)
    kv_eval(*run, "--depth_percents", "0,50,100")
    kv_eval(*run, "--context_lengths", 500, "--answer_prefix", "It is")
    kv_eval(*run, "--context_lengths", 600, "--haystack", tmp_path / "other.txt")
    assert [row["Recall"]["samples"] for row in table(tmp_path, "niah").values()] == [3, 2, 2]


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("number", "the code of the vault."),
        ("word", "The zookeeper's oldest tortoise is called"),
        ("standard", "The best thing to do in San Francisco is"),
        ("standard", "sit in a park on a sunny day"),
    ],
)
def test_no_column_rewards_a_wrong_answer(name, wrong):
    needle = NEEDLES[name].drawn(Random(0))
    reference = {"needle": needle.text, "answer": needle.answer}
    for right in (f" {needle.answer}.", f"{needle.answer}. That is what the book says, somewhere near its middle."):
        assert NIAH.score("", right, reference, {}) == [1, 1]
    assert max(NIAH.score("", wrong, reference, {})) <= (0.8 if name == "standard" else 0)


def test_default_lengths_beyond_the_model_are_skipped_and_counted(folder, tmp_path, capsys):
    sizes = ["--depth_percents", 50, "--num_trials", 1, "--needles", "word", "--methods", "dense"]
    kv_eval("niah", "--model", folder, "--haystack", PROSE, *sizes, "--output_dir", tmp_path)
    assert "Skipping 4 lengths" in capsys.readouterr().err
    assert [row["context_length"] for row in read_rows(tmp_path / "pred_niah/tiny_dense.jsonl")] == [1024, 2048]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--context_lengths", "4096"], "cannot run at [4096]"),
        (["--context_lengths", "100"], "leaves no room for a haystack"),
        (["--needle", "A fact."], "--needle needs"),
        (["--needles", "wrod"], "Did you mean 'word'"),
        (["--num_trials", "99"], "too few"),
        (["--haystack", "nowhere"], "holds no essays"),
    ],
)
def test_bad_input_names_the_cause(folder, tmp_path, capsys, flags, message):
    assert main(["niah", "--model", folder, "--haystack", str(PROSE), "--output_dir", str(tmp_path), *flags]) == 2
    assert message in capsys.readouterr().err


def test_essays_come_from_the_hub_or_a_file_as_people_save_it(tmp_path, monkeypatch):
    write_rows(tmp_path / HUB_COPY / "train.jsonl", [{"text": "One."}, {"text": "Two."}])
    monkeypatch.chdir(tmp_path)  # datasets prefers a local folder of the data set's name
    assert load_essays(None).text == "One. Two."
    (tmp_path / "my text.txt").write_bytes(b"\xef\xbb\xbf" + PROSE.read_bytes().replace(b"\n", b"\r\n"))
    assert load_essays(tmp_path).text == PROSE.read_text()
    write_rows(tmp_path / "json/PaulGrahamEssays.json", [{"text": "Three."}])
    assert load_essays(tmp_path) == load_essays(tmp_path / "json/PaulGrahamEssays.json")
    assert (load_essays(tmp_path).text, load_essays(tmp_path).substitute) == ("Three.", False)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.spans, self.inside = [], [], False
        self.feed(html[html.index('id="prompt"') - 5 : html.rindex("<script>")])

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.inside = tag == "span"
        self.spans += [dict(attributes) | {"text": ""}] * self.inside

    def handle_endtag(self, tag):
        self.inside = False

    def handle_data(self, text):
        if self.inside:
            self.spans[-1]["text"] += text


@pytest.fixture(scope="module")
def page(folder, tmp_path_factory):
    place = tmp_path_factory.mktemp("page")
    (place / "prompt.txt").write_text("</div><script>document.title='ran'</script> 桥 The key is 4711. " + "x" * 40)
    own = ["--prompt_file", place / "prompt.txt", "--answer", "4711"]
    kv_eval("inspect", "--model", folder, *own, "--methods", "streaming,h2o", "--budgets", 20, "--output_dir", place)
    return place / "inspect.html"


def test_the_page_is_self_contained_and_text_stays_text(page):
    html = page.read_text()
    parsed = Page(html)
    assert set(parsed.tags) == {"div", "span"}
    assert "".join(span["text"] for span in parsed.spans).startswith(
        "<s>[user]</div><script>document.title='ran'</script> 桥"
    )
    assert "".join(span["text"] for span in parsed.spans if "evidence" in span.get("class", "")) == "4711"
    assert not re.search("https?:", html)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_shades_the_kept_tokens(page, tmp_path):
    flags = ["--headless", "--no-first-run", f"--user-data-dir={tmp_path}", *["--no-sandbox"] * (os.geteuid() == 0)]
    flags += [f"--disable-{part}" for part in ("gpu", "quic", "background-networking", "sync", "component-update")]
    html = subprocess.run(
        ["chromium", *flags, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=90
    ).stdout
    kept = [span["title"].endswith(" 100% of heads") for span in Page(html).spans[:-1]]
    assert kept == [True] * 4 + [False] * (len(kept) - 20) + [True] * 16
    assert "<title>ran" not in html


def test_any_benchmarks_sample_can_be_inspected(folder, tmp_path):
    write_rows(tmp_path / "qasper.jsonl", longbench_rows(2))
    kv_eval(
        "longbench",
        "--model",
        folder,
        "--data_dir",
        tmp_path,
        "--output_dir",
        tmp_path,
        "--inspect",
        1,
        "--max_new_tokens",
        2,
    )
    assert "Which is number 1?" in "".join(
        span["text"] for span in Page((tmp_path / "inspect/qasper_1.html").read_text()).spans
    )
