"""The perplexity and fixed-size suites."""

import json
import math

import pytest
import torch
from running import PROSE, engine_calls, kv_eval, table, write_rows
from tiny import tiny_model
from token_loop import TokenLoop

from kv_lm_eval.cli import main
from kv_lm_eval.suites import perplexity
from kv_lm_eval.suites.contract import byte_tokenizer, stock_logprobs
from kv_lm_eval.suites.texts import documents, without_gutenberg_frame


def saved(model, path):
    model.save_pretrained(path)
    byte_tokenizer().save_pretrained(path)
    return path


def test_dense_equals_a_plain_forward_pass_over_the_same_tokens(folder, llama, tmp_path):
    text = PROSE.read_text()[:400] + "山上有一座小桥。" * 10
    (tmp_path / "text.txt").write_text(text)
    kv_eval(
        "perplexity",
        "--model",
        folder,
        "--dataset",
        tmp_path / "text.txt",
        "--seq_length",
        101,
        "--output_dir",
        tmp_path,
    )
    ids = byte_tokenizer().encode(text, add_special_tokens=False)
    windows = [[1, *ids[start : start + 100]] for start in range(0, 600, 100)]
    nll = -sum(sum(stock_logprobs(llama, window[:51], window[51:])) for window in windows)
    rows = table(tmp_path, "perplexity")
    dense, cut = rows["tiny_dense"], rows["tiny_h2o_r4"]
    assert dense["perplexity"]["score"] == pytest.approx(math.exp(nll / 300), rel=1e-5)
    assert dense["bits per byte"]["score"] == pytest.approx(nll / 300 / math.log(2), rel=0.01)
    assert (dense["KL from dense"]["score"], dense["top-1 agreement"]["score"]) == (0, 100)
    assert cut["KL from dense"]["score"] > 0.01
    assert cut["perplexity"]["kept_fraction"] == 12 / 50
    low, high = cut["perplexity"]["interval"]
    assert low < cut["perplexity"]["score"] - dense["perplexity"]["score"] < high
    assert "protocol=prefix seq_length=101" in (tmp_path / "tables/perplexity_summary.csv").read_text()


def test_a_uniform_model_has_its_vocabulary_as_perplexity_in_every_protocol(tmp_path):
    model = tiny_model("llama")
    torch.nn.init.zeros_(model.lm_head.weight)
    common = ["--model", saved(model, tmp_path / "flat"), "--output_dir", tmp_path, "--limit", 2]
    for protocol in ("prefix", "streaming"):
        kv_eval("perplexity", *common, "--dataset", PROSE, "--seq_length", 64, "--protocol", protocol)
    kv_eval("fixed-size", *common, "--data_dir", PROSE.parent, "--max_tokens", 64, "--fix_kv_sizes", 16)
    rows = [*table(tmp_path, "perplexity").values(), *table(tmp_path, "fixed-size").values()]
    assert [row["perplexity"]["score"] for row in rows] == pytest.approx([260] * 14)


def test_streaming_equals_a_token_loop(folder, llama, tmp_path):
    sizes = ["--seq_length", 150, "--limit", 1, "--methods", "h2o", "--budgets", 20, "--protocol", "streaming"]
    kv_eval("perplexity", "--model", folder, "--dataset", PROSE, *sizes, "--output_dir", tmp_path)
    ids = byte_tokenizer().encode(PROSE.read_text())[:150]
    logprobs = TokenLoop(llama, "h2o", lambda _: 20, recent=10).score(ids[:1], ids[1:])
    dense, online = (row["perplexity"] for row in table(tmp_path, "perplexity").values())
    assert online["score"] == pytest.approx(math.exp(-sum(logprobs) / 149), rel=1e-4)
    assert (dense["kept_fraction"], online["kept_fraction"]) == (1, 20 / 149)


def test_each_stream_gets_random_draws_of_its_own(folder, tmp_path):
    sizes = ["--seq_length", 32, "--limit", 3, "--methods", "random", "--budgets", 8, "--protocol", "streaming"]
    with engine_calls("score") as calls:
        kv_eval("perplexity", "--model", folder, "--dataset", PROSE, *sizes, "--output_dir", tmp_path)
    assert len({request.repeat for request in calls[0][0]}) == 3


def test_a_sweep_prefills_once_and_holds_few_windows_at_a_time(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(perplexity, "_CALL_TOKENS", 640)
    with engine_calls("score") as calls:
        kv_eval(
            "perplexity",
            "--model",
            folder,
            "--dataset",
            PROSE,
            "--seq_length",
            64,
            "--ratios",
            "2,4",
            "--output_dir",
            tmp_path,
        )
    assert {(len(requests), len(settings)) for requests, settings, _ in calls[:-1]} == {(10, 11)}


def test_long_texts_are_tokenized_in_blocks_without_loss(monkeypatch):
    monkeypatch.setattr(perplexity, "_BLOCK_CHARACTERS", 50)
    texts = [*PROSE.read_text().splitlines(), "x" * 170, "", "end"]
    blocks = list(perplexity._blocks(texts))
    assert "".join(blocks) == "\n\n".join(texts)
    assert max(map(len, blocks)) == 50


def test_local_wikitext_gives_the_hubs_rows(tmp_path, monkeypatch):
    (tmp_path / "wiki.test.raw").write_bytes(b" \r\n = Title = \r\n \r\n Text . \r\n")
    rows = ["", " = Title = \n", "", " Text . \n"]
    write_rows(tmp_path / "Salesforce/wikitext/rows.jsonl", [{"text": text} for text in rows])
    card = (
        "---\nconfigs:\n- config_name: wikitext-2-raw-v1\n  data_files:\n  - split: test\n    path: rows.jsonl\n---\n"
    )
    (tmp_path / "Salesforce/wikitext/README.md").write_text(card)
    monkeypatch.chdir(tmp_path)  # datasets prefers a local folder of the data set's name
    assert list(documents("wikitext2", tmp_path)) == list(documents("WikiText2", None)) == rows


@pytest.mark.parametrize("dataset", ["wikitext2", "c4", "pg19"])
def test_each_data_set_runs(data, folder, tmp_path, dataset):
    sizes = ["--seq_length", 64, "--limit", 3, "--methods", "tova"]
    kv_eval("perplexity", "--model", folder, "--dataset", dataset, "--data_dir", data, *sizes, "--output_dir", tmp_path)
    assert table(tmp_path, "perplexity")["tiny_tova_r4"]["perplexity"]["samples"] == 3


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dataset", "wiki"], "neither a file nor one of"),
        (["--seq_length", "4096"], "exceeds the model's 2048"),
        (["--prefix_ratio", "1"], "tokens to score"),
        (["--protocol", "streaming", "--methods", "snapkv"], "no online form"),
        (
            ["--dataset", __file__.replace("test_perplexity.py", "conftest.py"), "--seq_length", "2048"],
            "shorter than one window",
        ),
    ],
)
def test_bad_input_names_the_cause(folder, tmp_path, capsys, flags, message):
    assert main(["perplexity", "--model", folder, "--dataset", str(PROSE), "--output_dir", str(tmp_path), *flags]) == 2
    assert message in capsys.readouterr().err


def test_gutenbergs_header_and_licence_are_dropped():
    book = "Title\n*** START OF THIS EBOOK X ***\n\nIt was\n*** late.\n\n*** END OF THIS EBOOK X ***\nLicence"
    assert without_gutenberg_frame(book) == "It was\n*** late."


def test_the_fixed_size_table(tmp_path, capsys):
    model = tiny_model("gpt_neox", max_position_embeddings=64)
    texts = [PROSE.read_text()[:500], PROSE.read_text()[900:]]
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.txt").write_text(text)
    sizes = ["--fix_kv_sizes", 20, "--keep_ratios", "0.3,0.7", "--strategies", "keep_low", "--max_tokens", 100]
    kv_eval(
        "fixed-size", "--model", saved(model, tmp_path / "m"), "--data_dir", tmp_path, *sizes, "--output_dir", tmp_path
    )
    assert "extrapolation" in capsys.readouterr().out
    baseline, *rows = json.loads((tmp_path / "tables/fixed-size.json").read_text())["studies"][0]["table"]
    assert [(row["strategy"], row["keep ratio"]) for row in rows] == [
        ("keep_low", 0.3),
        ("keep_low", 0.7),
        ("recent_only", 1),
    ]
    model.set_attn_implementation("sdpa")
    books = [byte_tokenizer().encode(text.strip())[:100] for text in texts]
    loops = [
        TokenLoop(model, "keep_low", lambda _: 20, recent=14, skip=(0, 1)).score(ids[:1], ids[1:]) for ids in books
    ]
    assert rows[1]["perplexity"] == pytest.approx(sum(math.exp(-sum(each) / 99) for each in loops) / 2, rel=1e-4)
    assert (baseline["cache size"], rows[1]["cache size"]) == (99, pytest.approx((99 + 99 + 20) / 3))
    assert rows[1]["perplexity change, %"] == pytest.approx(100 * (rows[1]["perplexity"] / baseline["perplexity"] - 1))
    assert [row for row in rows if row["best"]] == [min(rows, key=lambda row: row["perplexity"])]
    assert {row["flags"] for row in rows} == {"truncated: 2"}


def test_fixed_size_refuses_too_many_settings(tmp_path, capsys):
    sizes = ",".join(map(str, range(16, 616)))
    assert main(["fixed-size", "--fix_kv_sizes", sizes, "--output_dir", str(tmp_path)]) == 2
    assert "limit of 1,000 settings" in capsys.readouterr().err
