"""What releases have stored still opens. The files in formats/ are never edited.

The product wrote them, on SmolLM2-135M-Instruct and two made-up rows: store-1 and the checkpoint in 0.1.0, and store-2
in 0.2.0. Each tensor of the checkpoint repeats the start of a trained one, so that its 8 MB pack small.
"""

import lzma
import shutil
from pathlib import Path

import pytest
from running import kv_eval, read_rows, table

from kv_lm_eval import Request
from kv_lm_eval.prompt import CompressorFactory, PromptBudget
from longbench.compressed_file import CompressedFile
from longbench.v1 import LONGBENCH

FORMATS = Path(__file__).with_name("formats")


@pytest.mark.parametrize(
    ("name", "expected"),
    [("store-1", [(36.67, 1), (41.67, 0.498)]), ("store-2", [(36.67, 1), (30.95, 0.908)])],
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


@pytest.mark.real_model
def test_an_lst_checkpoint_gives_the_score_of_its_release(smol, tmp_path):
    (path := tmp_path / "lst.safetensors").write_bytes(lzma.decompress((FORMATS / "lst-1.safetensors.xz").read_bytes()))
    [[score]] = smol.score([Request(range(300, 360), [400, 401])], [f"lst:ratio=2:checkpoint={path}"])
    assert score.logprob == pytest.approx(-18.4398, abs=0.005)  # `mean` gives -18.13
