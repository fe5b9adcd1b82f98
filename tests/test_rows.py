"""The same rows give the same values in every format, and a bad one is named by file and place."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
from itertools import islice

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from running import PROSE, kv_eval, table

from kv_lm_eval.errors import MissingDataError, UsageError
from kv_lm_eval.runs.essays import Prose, load_essays
from kv_lm_eval.runs.rows import find_rows, read_rows
from kv_lm_eval.sizes import LIMITS
from kv_lm_eval.suites.summarize import dataset_rows
from kv_lm_eval.suites.texts import documents
from longbench.infinite import INFINITEBENCH
from longbench.sources import find_sources, first_rows
from longbench.v1 import LONGBENCH
from ruler_tasks.corpora import Corpora
from ruler_tasks.files import read_samples

COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}
PLAIN = [".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"]
SCHEMA = {"text": str, "answers": list[str], "length": int}
TEXTS = ["007", "NA", "null", "2024-01-02", "1e3", "TRUE", "", " lead", "[1]", 'a,"b";\tc\r\nd\ne\u2028干草\r']
ROWS = [{"text": text, "answers": [text, "1.0"], "length": length} for length, text in enumerate(TEXTS)]


def encoded(rows, suffix):
    if suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), file := io.BytesIO())
        return file.getvalue()
    if suffix in (".csv", ".tsv"):
        writer = csv.writer(text := io.StringIO(), delimiter="," if suffix == ".csv" else "\t")
        writer.writerow(rows[0])
        for row in rows:
            writer.writerow(json.dumps(value) if isinstance(value, list | dict) else value for value in row.values())
        return text.getvalue().encode()
    if suffix == ".json":
        return json.dumps(rows, indent=1).encode()
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def save(path, rows):
    """In the format that the name says."""
    path.parent.mkdir(parents=True, exist_ok=True)
    compress = COMPRESSORS.get(path.suffix, bytes)
    path.write_bytes(compress(encoded(rows, path.suffixes[-2 if path.suffix in COMPRESSORS else -1].lower())))
    return path


def values(path, schema=SCHEMA):
    return [row for _, row in read_rows(path, schema)]


@pytest.mark.parametrize("compression", ["", *COMPRESSORS])
@pytest.mark.parametrize("suffix", [*PLAIN, ".CSV"])
def test_no_format_changes_a_value(suffix, compression, tmp_path):
    assert values(save(tmp_path / f"rows{suffix}{compression}", ROWS)) == ROWS


@given(st.lists(st.text(st.characters(codec="utf-8")), min_size=1, max_size=4), st.sampled_from(PLAIN), st.booleans())
def test_any_text_comes_back(tmp_path_factory, texts, suffix, alone):
    rows = [{"text": text} if alone else {"text": text, "answers": texts} for text in [*texts, "\ufeffa\n\ufeffb"]]
    schema = {name: SCHEMA[name] for name in rows[0]}
    assert values(save(tmp_path_factory.mktemp("rows") / f"rows{suffix}", rows), schema) == rows


@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("a.csv", '\ufefftext;answers;length\r\n1,5;"[""007""]";3\r\n;;\r\n'),
        ("a.csv", 'sep=;\nMy rows;;\n\n Text ;ANSWERS;length;\n1,5;["007"];3;'),
        ("a.csv", "text,answers,length\r\"1,5\",['007'],3\r"),
        ("a.csv", 'length, text, answers\n3, "1,5", ["007"]\n'),
        ("a.json", '{"text": "1,5", "answers": ["007"], "length": 3}\n\n'),
        ("a.json", '\ufeff{\r\n"text": "1,5",\r\n"answers": ["007"], "length": 3}'),
        ("a.jsonl", '\n[{"text": "1,5", "answers": ["007"], "length": 3}]'),
    ],
)
def test_rows_as_people_and_spreadsheets_save_them(name, saved, tmp_path):
    (path := tmp_path / name).write_bytes(saved.encode())
    assert values(path) == [{"text": "1,5", "answers": ["007"], "length": 3}]


def test_a_cell_that_may_be_a_list_or_text(tmp_path):
    rows = [{"answer": answer} for answer in ("007", ["7", 8], "[sic] it is")]
    assert values(save(tmp_path / "a.csv", rows), {"answer": list | str | int}) == rows


HEADER = b'text,answers,length\n"two\nlines",["a"],1\n'


@pytest.mark.parametrize(
    ("name", "saved", "message"),
    [
        ("a.csv", HEADER + b'"open,["a"],1\nb,["a"],1\n', "line 4 is not valid CSV"),
        ("a.csv", HEADER + b'one, two,["a"],1\n', "line 4 has 4 cells"),
        ("a.csv", HEADER + b"b,['x' 'y'],1\n", "line 4: field 'answers' should be a list, written as"),
        ("a.csv", HEADER + b"b,x; y,1\n", "line 4: field 'answers' should be a list"),
        ("a.csv", HEADER + b'b,["a"],"1,234"\n', "line 4: field 'length' should be int"),
        ("a.csv", HEADER + b'b,["a"],1.234\n', "line 4: field 'length' is 1.234, which may be 1234"),
        ("a.csv", HEADER + b'caf\xe9,["a"],1\n', "line 4 is not UTF-8"),
        ("a.csv", HEADER + HEADER, "line 4 repeats the header"),
        ("a.csv", b"text,text,answers,length\n", "two columns named 'text'"),
        ("a.csv", b"words\nhello\n", "no header line that names the columns text, answers, length"),
        ("a.json", encoded([ROWS[0], {"text": 7}], ".json"), "row 2: field 'text' should be str"),
        ("a.parquet", encoded([{"text": datetime.date(2024, 1, 2)}], ".parquet"), "row 1: field 'text' should be str"),
        ("a.parquet", b"text", "is not valid Parquet"),
        *((f"a.jsonl{suffix}", b"plain text", "is damaged, or not a") for suffix in COMPRESSORS),
        *((f"a.csv{suffix}", each(encoded(ROWS, ".csv"))[:-9], "is damaged") for suffix, each in COMPRESSORS.items()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_row_is_named(name, saved, message, tmp_path):
    (path := tmp_path / name).write_bytes(saved)
    with pytest.raises(UsageError, match=f"{name}.*{message}"):
        values(path)


@pytest.mark.parametrize("suffix", [".jsonl", ".jsonl.gz", ".csv", ".csv.zst", ".parquet"])
def test_a_limit_stops_before_a_row_that_is_too_large(suffix, tmp_path, monkeypatch):
    monkeypatch.setitem(LIMITS, "bytes in a row", 100)
    monkeypatch.setitem(LIMITS, "bytes in a file that is read whole", 10)
    path = save(tmp_path / f"rows{suffix}", [{"text": "short"}, {"text": "x" * 200}])
    assert [row for _, row in islice(read_rows(path, {"text": str}), 1)] == [{"text": "short"}]
    with pytest.raises(UsageError, match=r"(line|row) [23] is past the limit"):
        values(path, {"text": str})


def test_a_compressed_file_counts_at_its_full_size(tmp_path, monkeypatch):
    monkeypatch.setitem(LIMITS, "bytes in a file that is read whole", 1000)
    with pytest.raises(UsageError, match="read whole"):
        values(save(tmp_path / "rows.json.gz", [{"text": "x" * 2000}]), {})


def test_the_official_name_comes_first_and_two_others_are_ambiguous(tmp_path):
    def found():
        return find_rows(tmp_path, ["qasper.jsonl"], "qasper")

    for name in ("qasper_e.csv", "qasper.old.csv", "._qasper.csv"):
        save(tmp_path / name, ROWS)
    with pytest.raises(MissingDataError):
        found()
    assert save(tmp_path / "inner" / "qasper.parquet", ROWS) == found()
    assert save(tmp_path / "qasper.csv.gz", ROWS) == found()
    save(tmp_path / "qasper.json", ROWS)
    with pytest.raises(UsageError, match="could be"):
        found()
    assert save(tmp_path / "qasper.jsonl", ROWS) == found()


def test_perplexity_is_the_same_in_every_format(folder, tmp_path):
    paragraphs = PROSE.read_text().split("\n\n")[:2]
    (prose := tmp_path / "rows.txt.gz").write_bytes(gzip.compress("\n\n".join(paragraphs).encode()))
    rows = [{"id": number, "text": text} for number, text in enumerate(paragraphs)]
    paths = [save(tmp_path / f"rows{suffix}", rows) for suffix in (*PLAIN, ".json.gz")]
    assert all(list(documents(str(path), None)) == paragraphs for path in paths)
    scores = set()
    for number, path in enumerate([prose, tmp_path / "rows.csv"]):
        options = f"--dataset={path}", f"--output_dir={tmp_path / str(number)}", "--seq_length=64", "--limit=2"
        kv_eval("perplexity", f"--model={folder}", "--methods=dense", *options)
        scores |= {row["perplexity"]["score"] for row in table(tmp_path / str(number), "perplexity").values()}
    assert len(scores) == 1


@pytest.mark.parametrize("suffix", [".json.gz", ".csv", ".parquet"])
def test_every_data_folder_takes_every_format(suffix, tmp_path):
    texts = [{"text": "One, two."}, {"text": "007"}]
    for name in ("validation", "pg19", "PaulGrahamEssays"):
        save(tmp_path / f"{name}{suffix}", texts)
    assert list(documents("c4", tmp_path)) == list(documents("pg19", tmp_path)) == ["One, two.", "007"]
    assert load_essays(tmp_path) == Prose("One, two. 007", f"PaulGrahamEssays{suffix}", substitute=False)

    save(tmp_path / f"xsum{suffix}", [{"document": "NA", "summary": "2024-01-02", "id": 1}])
    assert list(dataset_rows("xsum", tmp_path)) == [{"document": "NA", "summary": "2024-01-02"}]

    trec = {"context": "c", "input": "q", "answers": ["007"], "all_classes": ["007", "NA"]}
    choice = {"id": "a", "context": "c", "input": "q", "answer": ["y"], "options": ["w", "x", "y", "z"]}
    for suite, task, rows in [(LONGBENCH, "trec", [trec]), (INFINITEBENCH, "code_debug", [choice])]:
        save(tmp_path / f"{task}{suffix}", rows)
        [source] = find_sources(suite, [task], tmp_path).values()
        assert [row for _, row in first_rows(suite, source, None)[0]] == rows

    samples = [{"input": "Find 007.", "outputs": ["007"], "length": 9}]
    save(tmp_path / "128" / "vt" / f"validation{suffix}", samples)
    assert [list(each.rows) for each in read_samples(tmp_path, None)] == [samples]


@pytest.mark.parametrize("suffix", [".jsonl.gz", ".csv", ".parquet"])
def test_rulers_questions_in_the_hubs_layout(suffix, tmp_path):
    asked = {"question": "Who?", "answers": [{"text": "007"}], "is_impossible": False}
    impossible = {"question": "Why?", "answers": [], "is_impossible": True}
    paragraphs = [{"context": "It was 007.", "qas": [asked]}, {"context": "Nobody knows.", "qas": [impossible]}]
    save(tmp_path / "official" / "squad.jsonl", [{"data": [{"paragraphs": paragraphs}]}])
    hotpot = {"question": "Who?", "answer": "007", "context": [["A", ["One.", " Two."]]]}
    save(tmp_path / "official" / "hotpotqa.json", [hotpot])
    squad = [
        {"title": "T", "context": "It was 007.", "question": "Who?", "answers": {"text": ["007"]}},
        {"title": "T", "context": "Nobody knows.", "question": "Why?", "answers": {"text": []}},
    ]
    save(tmp_path / "hub" / f"squad{suffix}", squad)
    context = {"title": ["A"], "sentences": [["One.", " Two."]]}
    save(tmp_path / "hub" / f"hotpotqa{suffix}", [hotpot | {"context": context}])
    official, hub = Corpora(tmp_path / "official"), Corpora(tmp_path / "hub")
    assert (hub.squad, hub.hotpot) == (official.squad, official.hotpot)
    assert (len(hub.squad.documents), hub.hotpot.documents) == (2, ["A\nOne. Two."])
