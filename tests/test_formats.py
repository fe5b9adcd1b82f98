"""What releases have stored still opens. The files in formats/ are never edited.

The product wrote them, on SmolLM2-135M-Instruct and two made-up rows: store-1 and lst-1 in 0.1.0, store-2 and
compressed-1 in 0.2.0, and store-3 after it. The files in checkpoints-2 are for the tiny random model beside them. Each
tensor of an lst checkpoint repeats the start of a trained one, so that its 8 MB pack small.
"""

import json
import lzma
import shutil
from dataclasses import dataclass
from pathlib import Path

import pytest
from running import kv_eval, longbench_rows, read_rows, table, write_rows
from transformers import AutoModelForCausalLM

from kv_lm_eval import Engine, Request
from kv_lm_eval.cli import run_command
from kv_lm_eval.errors import UsageError
from kv_lm_eval.methods import Setting
from kv_lm_eval.prompt import CompressorFactory, PromptBudget, Scorer
from kv_lm_eval.suites.contract import byte_tokenizer
from longbench import commands
from longbench.compressed_file import CompressedFile
from longbench.v1 import LONGBENCH

FORMATS = Path(__file__).with_name("formats")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("store-1", [(36.67, 1), (41.67, 0.498)]),
        ("store-2", [(36.67, 1), (30.95, 0.908)]),
        ("store-3", [(36.67, 1), (41.67, 0.498)]),
    ],
)
def test_a_store_gives_the_table_that_its_release_printed(name, expected, tmp_path):
    kv_eval("report", folder := shutil.copytree(FORMATS / name, tmp_path / name))
    cells = [row["hotpotqa"] for row in table(folder).values()]
    assert [(round(cell["score"], 2), round(cell["kept_fraction"], 3)) for cell in cells] == expected
    assert [len(read_rows(path)) for path in folder.glob("*pred/**/hotpotqa.jsonl")] == [2, 2]


def test_compressed_rows_are_found_and_sound():
    method, folder = CompressorFactory.method("ppl"), FORMATS / "store-2" / "SmolLM2-135M-Instruct_compressed"
    file = CompressedFile.of(folder, LONGBENCH, "hotpotqa", method, PromptBudget())
    saved, _ = file.index()
    assert list(saved) == file.settings({"method": method.describe()})["rows"]
    assert [row["_id"] for row in file.rows(saved.values())] == ["row-0", "row-1"]


def test_an_earlier_llmlinguas_texts_are_read_and_never_taken_for_todays(folder, tmp_path, capsys):
    out = shutil.copytree(FORMATS / "compressed-1", tmp_path / "out")
    method, budget = CompressorFactory.method("llmlingua"), PromptBudget(compress_rate=0.5)
    file = CompressedFile.of(out / "SmolLM2-135M-Instruct_compressed", LONGBENCH, "hotpotqa", method, budget)
    with pytest.raises(UsageError, match="made by version 1 of llmlingua"):  # compress.py would add no rows to it
        file.settings({"method": method.describe()})

    options = [f"--model={folder}", f"--output_dir={out}", "--method=llmlingua", "--compress_rate=0.5"]
    assert run_command(commands.predict, options) == 0
    [result] = out.glob("*_pred/longbench_tiny_llmlingua_cs1024_r0.5_chunk_v1/result")
    read, made = ([row["compressed_prompt"] for row in read_rows(x)] for x in (result / "hotpotqa.jsonl", file.path))
    assert read == made
    compression = json.loads((result / "experiment.json").read_text())["experiment"]["compression"]
    assert compression["made_with"]["method"]["method_version"] == 1
    capsys.readouterr()
    assert run_command(commands.evaluate, [f"--data_dir={out}"]) == 0
    assert "llmlingua" in capsys.readouterr().out


@dataclass(frozen=True, kw_only=True)
class HighestId(Scorer):
    def score(self, model, chunks):
        return [chunk.ids for chunk in chunks]


def test_a_users_compressors_files_of_0_2_0_are_read_as_they_are(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(CompressorFactory, "_registered", {})
    CompressorFactory.register("highest", HighestId)
    write_rows(tmp_path / "hotpotqa.jsonl", longbench_rows(1))
    options = [f"--model={folder}", f"--output_dir={tmp_path}", "--method=highest", "--target_token=20"]
    compress = [*options, f"--data_dir={tmp_path}", "--tasks=hotpotqa"]
    assert run_command(commands.compress, compress) == 0
    [path] = tmp_path.glob("*_compressed/longbench/*.json")
    settings = json.loads(path.read_text())
    settings["method"]["source"] = "0123abcd"  # as short as that release's
    path.write_text(json.dumps(settings))
    assert run_command(commands.compress, compress) == 2
    assert run_command(commands.predict, [*options, "--max_new_tokens=2"]) == 0
    assert list(tmp_path.glob("*_pred/*_v1_*/result/hotpotqa.jsonl"))


def unpacked(name, path):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(lzma.decompress((FORMATS / name).read_bytes()))
    return path


@pytest.mark.real_model
def test_an_lst_checkpoint_gives_the_score_of_its_release(smol, engine, tmp_path, monkeypatch):
    monkeypatch.setenv("KV_EVAL_HOME", str(tmp_path))
    path = unpacked("lst-1.safetensors.xz", tmp_path / "lst" / "HuggingFaceTB--SmolLM2-135M-Instruct.safetensors")
    [[score]] = smol.score([Request(range(300, 360), [400, 401])], ["lst:ratio=2"])
    assert score.logprob == pytest.approx(-18.4398, abs=0.005)  # `mean` gives -18.13
    with pytest.raises(UsageError, match="was made for"):
        engine.resolve_settings([f"lst:ratio=2:checkpoint={path}"])


@pytest.mark.parametrize("as_object", [False, True])
def test_checkpoints_of_format_2_give_the_scores_of_their_release(as_object, tmp_path):
    folder = FORMATS / "checkpoints-2"
    model = AutoModelForCausalLM.from_pretrained(folder / "model", dtype="float32")
    engine = Engine(model) if as_object else Engine(folder / "model", byte_tokenizer(), device="cpu")
    lst = unpacked("checkpoints-2/lst.safetensors.xz", tmp_path / "lst.safetensors")
    settings = [
        Setting.create("lst", ratio=2, checkpoint=lst),
        Setting.create("kvquant", bits=2, checkpoint=folder / "kvquant.safetensors"),
        Setting.create("palu", uniform=True, checkpoint=folder / "palu.safetensors"),
    ]
    [scores] = engine.score([Request(range(100, 160), [40, 41])], settings)
    expected = [-11.1274, -11.8230, -11.9035]  # dense gives -11.8477
    assert [score.logprob for score in scores] == pytest.approx(expected, abs=0.002)
