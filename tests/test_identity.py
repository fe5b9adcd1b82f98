"""Results and checkpoints go by what a model holds, and never by where it lies."""

import hashlib
import json
import os
import shutil
from argparse import ArgumentParser
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.tasks import TaskManager
from running import PROSE, engine_calls, kv_eval, longbench_rows, read_rows, table, write_letters_task, write_rows
from safetensors.torch import load_file, save_file
from tiny import tiny_model
from tokenizers.normalizers import Replace
from transformers import AutoModelForCausalLM

from kv_lm_eval import Engine, Source, file_hashes
from kv_lm_eval.cli import run_command
from kv_lm_eval.engine.fingerprint import checkpoint_identity, model_identity, tokenizer_identity
from kv_lm_eval.engine.loading import load_model
from kv_lm_eval.errors import UsageError
from kv_lm_eval.file_hashes import FileChangedError, StampedFile
from kv_lm_eval.harness.model import KVCompressedLM
from kv_lm_eval.prompt import CompressorModel
from kv_lm_eval.runs import software
from kv_lm_eval.suites import readers
from kv_lm_eval.suites.contract import byte_tokenizer
from longbench import commands
from longbench.compressor_folders import folder_to_read

TEXT = ["--dataset", PROSE, "--seq_length", 48]


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("KV_EVAL_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


class OneThread(ThreadPoolExecutor):
    def __init__(self, *_, **__):
        super().__init__(1)

    def shutdown(self, kill_workers):
        super().shutdown()


@pytest.fixture(autouse=True)
def quick_reports(monkeypatch):
    monkeypatch.setattr("kv_lm_eval.runs.scoring.ProcessPoolExecutor", OneThread)
    monkeypatch.setattr("kv_lm_eval.report.excel.write_workbook", lambda *_: None)
    monkeypatch.setattr("kv_lm_eval.report.plots.plot_against_size", lambda *_: None)


def saved(folder, model=None, **options):
    (model or tiny_model("llama")).save_pretrained(folder, **options)
    byte_tokenizer().save_pretrained(folder)
    return folder


def other_model():
    return tiny_model("llama", initializer_range=0.14)


def edit_json(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def edit_weights(folder, name, change):
    tensors = load_file(folder / "model.safetensors")
    [key] = [key for key in tensors if key.endswith(name)]
    save_file(tensors | {key: change(tensors[key])}, folder / "model.safetensors", {"format": "pt"})


def moved(folder, new):
    new.parent.mkdir(exist_ok=True)
    return Path(shutil.move(folder, new))


def adapter_on(base, folder):
    torch.manual_seed(1)
    config = peft.LoraConfig(target_modules=["q_proj", "v_proj"], lora_alpha=8, init_lora_weights=False)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).save_pretrained(folder)
    return folder


def identity(model):
    return model_identity(model, byte_tokenizer())


def studies(out, benchmark):
    return json.loads((out / "tables" / f"{benchmark}.json").read_text())["studies"]


def perplexity(model, out, *more):
    """Dense's perplexity in this run, and whether the model ran."""
    with engine_calls("score") as calls:
        options = ["--methods", "dense", "--limit", 2, "--output_dir", out, "--output_file", out / "last.json"]
        kv_eval("perplexity", "--model", model, *TEXT, *options, *more)
    [study] = json.loads((out / "last.json").read_text())["studies"]
    return study["experiments"][0]["columns"]["perplexity"]["score"], bool(calls)


def longbench(model, task, out):
    data = out.parent / "data"
    write_rows(data / f"{task}.jsonl", longbench_rows(2))
    options = ["--methods", "dense", "--tasks", task, "--data_dir", data, "--output_dir", out]
    kv_eval("longbench", "--model", model, *options)


def through_response_cache(database, pretrained, **arguments):
    """A log-likelihood, and whether the model ran."""
    model = pretrained
    if not isinstance(model, KVCompressedLM):
        model = KVCompressedLM(str(pretrained), method="snapkv", ratio=2, device="cpu", **arguments)
    with engine_calls("score") as calls:
        request = Instance("loglikelihood", {}, ("The tide comes in and", " goes out"), 0)
        [(logprob, _)] = CachingLM(model, str(database)).loglikelihood([request])
    return logprob, bool(calls)


# Weights


def test_another_lora_alpha_gives_a_new_score(tmp_path):
    adapter = adapter_on(saved(tmp_path / "base"), tmp_path / "adapter")
    (old, _), checkpoint = perplexity(adapter, tmp_path / "out"), checkpoint_identity(adapter)
    edit_json(adapter / "adapter_config.json", lora_alpha=64)
    new, _ = perplexity(adapter, tmp_path / "out")
    assert old != new == perplexity(adapter, tmp_path / "fresh")[0]
    assert checkpoint_identity(adapter) != checkpoint


def test_the_response_cache_knows_an_adapter_by_its_settings_and_not_by_its_place(tmp_path):
    base, database = saved(tmp_path / "base"), tmp_path / "responses.db"
    adapter = adapter_on(base, tmp_path / "adapter")
    old, _ = through_response_cache(database, base, peft=str(adapter))
    base, adapter = moved(base, tmp_path / "base 2"), moved(adapter, tmp_path / "adapter 2")
    assert through_response_cache(database, base, peft=str(adapter)) == (old, False)
    edit_json(adapter / "adapter_config.json", lora_alpha=64)
    new, _ = through_response_cache(database, base, peft=str(adapter))
    assert old != new == through_response_cache(tmp_path / "fresh.db", base, peft=str(adapter))[0]


def test_an_adapter_covers_its_base_wherever_that_lies(tmp_path):
    adapter = adapter_on(base := saved(tmp_path / "base"), tmp_path / "adapter")

    def identities():
        return identity(load_model(adapter, "cpu", None)), checkpoint_identity(adapter)

    before, base = identities(), moved(base, tmp_path / "elsewhere")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(base), target_modules=["v_proj", "q_proj"])
    assert identities() == before
    edit_weights(base, "layers.1.mlp.up_proj.weight", torch.neg)
    assert all(new != old for new, old in zip(identities(), before, strict=True))


def test_an_adapter_that_is_scaled_or_turned_off_in_memory_is_another_model(tmp_path):
    model = load_model(adapter_on(saved(tmp_path / "base"), tmp_path / "adapter"), "cpu", None)
    before = identity(model)
    with model.disable_adapter():
        assert identity(model) != before
    assert identity(model) == before
    model.base_model.model.model.layers[0].self_attn.q_proj.set_scale("default", 2)
    assert identity(model) != before


def test_a_negated_matrix_gives_a_new_score(tmp_path):
    folder = saved(tmp_path / "pythia", tiny_model("gpt_neox").half())
    old, _ = perplexity(folder, tmp_path / "out")
    edit_weights(folder, "layers.1.mlp.dense_4h_to_h.weight", torch.neg)
    assert old != perplexity(folder, tmp_path / "out")[0] == perplexity(folder, tmp_path / "fresh")[0]


@pytest.mark.parametrize("loaded_here", [False, True])
def test_every_edit_in_memory_makes_another_model(loaded_here, tmp_path):
    model = tiny_model("gpt_neox", num_hidden_layers=1).half()
    if loaded_here:
        model = load_model(saved(tmp_path, model), "cpu", None)
    before = identity(model)
    edits = [
        lambda weight: weight.neg_(),
        lambda weight: weight.mul_(2),
        lambda weight: weight[3].neg_(),
        lambda weight: weight[5, 7].add_(1e-3),
        lambda weight: weight.copy_(weight.flip(0)),
    ]
    for weight in (weight.data for weight in model.parameters() if weight.dim() == 2):
        for edit in edits:
            kept = weight.clone()
            edit(weight)
            assert identity(model) != before
            weight.copy_(kept)
    assert identity(model) == before


def test_buffers_and_scales_count():
    model = tiny_model("llama")
    model.lm_head.register_buffer("weight_scale", torch.tensor(0.5))
    model.lm_head.register_buffer("packed", torch.ones(3, dtype=torch.float8_e4m3fn))
    seen = [identity(model)["weights"]]
    for buffer in (model.lm_head.weight_scale, model.lm_head.packed, model.model.rotary_emb.inv_freq):
        buffer.fill_(2)
        seen.append(identity(model)["weights"])
    assert len(set(seen)) == 4


def test_the_response_cache_notices_an_edit_after_loading(tmp_path):
    model = KVCompressedLM(str(saved(tmp_path / "tiny")), method="dense", device="cpu")
    old, _ = through_response_cache(tmp_path / "responses.db", model)
    model.model.model.layers[1].self_attn.o_proj.weight.data.neg_()
    assert through_response_cache(tmp_path / "responses.db", model)[0] != old


def test_every_shard_counts_and_no_other_file_does(tmp_path):
    folder = saved(tmp_path, max_shard_size="100KB")
    before = identity(load_model(folder, "cpu", None))
    save_file({"levels": torch.ones(2)}, folder / "kvquant.safetensors")
    assert identity(load_model(folder, "cpu", None)) == before
    last = max(folder.glob("model-*.safetensors"))
    save_file({name: -tensor for name, tensor in load_file(last).items()}, last, {"format": "pt"})
    assert identity(load_model(folder, "cpu", None)) != before


@pytest.mark.parametrize("moment", ["while it loads", "after it has loaded"])
def test_a_model_is_not_credited_with_files_that_replaced_its_own(moment, tmp_path, monkeypatch):
    folder, newer = saved(tmp_path / "final"), saved(tmp_path / "newer", other_model())
    expected, stock_load = identity(load_model(newer, "cpu", None)), AutoModelForCausalLM.from_pretrained

    def replace_files():
        (newer / "model.safetensors").replace(folder / "model.safetensors")

    def load_then_replace(*arguments, **options):
        loaded = stock_load(*arguments, **options)
        replace_files()
        return loaded

    if moment == "while it loads":
        monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", load_then_replace)
    model = load_model(folder, "cpu", None)
    if moment == "after it has loaded":
        replace_files()
    assert identity(model)["weights"] == identity(tiny_model("llama"))["weights"] != expected["weights"]


def test_a_tokenizers_rules_count_and_its_last_call_does_not():
    tokenizer = byte_tokenizer()
    before = tokenizer_identity(tokenizer)
    tokenizer("a long text", truncation=True, max_length=3)
    assert tokenizer_identity(tokenizer) == before
    tokenizer.backend_tokenizer.normalizer = Replace("q", "k")
    assert tokenizer_identity(tokenizer) != before


# The cache of hashes


@pytest.fixture
def reads(monkeypatch):
    """The files that are read whole. Every file counts as large, and as settled."""
    names, real = [], hashlib.file_digest
    monkeypatch.setattr(file_hashes, "KEPT_FROM_BYTES", 0)
    monkeypatch.setattr(file_hashes, "SETTLING_NS", -(10**12))
    monkeypatch.setattr(hashlib, "file_digest", lambda file, kind: names.append(file.name) or real(file, kind))
    return names


def test_weights_are_read_for_their_hash_once(reads, tmp_path):
    folder = saved(tmp_path / "tiny")
    weights = identity(load_model(folder, "cpu", None))["weights"]
    assert (
        weights == hashlib.sha256(hashlib.sha256((folder / "model.safetensors").read_bytes()).digest()).hexdigest()[:16]
    )
    assert identity(load_model(moved(folder, tmp_path / "new"), "cpu", "bfloat16"))["weights"] == weights
    assert len(reads) == 1


def test_a_kept_hash_is_not_used_after_a_write_that_restores_the_size_and_time(reads, tmp_path):
    (path := tmp_path / "weights").write_bytes(bytes(2**20))
    old = StampedFile.of(path)
    old.sha256()
    while path.stat().st_ctime_ns == old.changed_ns:  # until the file system's clock has ticked
        with path.open("r+b") as file:
            file.seek(5000)  # between two probes
            file.write(b"\1")
        os.utime(path, ns=(old.modified_ns, old.modified_ns))
    assert StampedFile.of(path).sha256() == hashlib.sha256(path.read_bytes()).digest() != old.sha256()


def test_the_hash_of_a_file_that_is_new_or_changing_is_not_kept(home, tmp_path, monkeypatch):
    monkeypatch.setattr(file_hashes, "KEPT_FROM_BYTES", 0)
    monkeypatch.setattr(file_hashes, "SETTLING_NS", 10**12)
    (path := tmp_path / "weights").write_bytes(b"first")
    stamped = StampedFile.of(path)
    stamped.sha256()
    path.write_bytes(b"other")
    with pytest.raises(FileChangedError):
        stamped.sha256()
    assert not home.exists()


def test_a_torn_entry_or_an_unwritable_home_costs_only_time(reads, home, tmp_path):
    (path := tmp_path / "weights").write_bytes(b"weights")
    expected = StampedFile.of(path).sha256()
    [entry] = home.glob("hashes/*")
    entry.write_bytes(expected[:9])
    assert StampedFile.of(path).sha256() == expected
    shutil.rmtree(home)
    home.touch()
    assert StampedFile.of(path).sha256() == expected


# Checkpoints


def test_a_checkpoint_follows_its_weights_and_refuses_new_keys_and_values(tmp_path, capsys):
    folder = saved(tmp_path / "final", tiny_model("llama", num_hidden_layers=12))
    kv_eval("calibrate", "--method", "kvquant", "--model", folder, *TEXT, "--num_samples", 1)
    checkpoint = capsys.readouterr().out.splitlines()[-1]
    folder = moved(folder, tmp_path / "runs" / "best")
    stock = AutoModelForCausalLM.from_pretrained(folder, dtype="float16")
    same = [
        Engine(Source(folder, config={"rope_theta": 50}), dtype="bfloat16"),
        Engine(saved(tmp_path / "shards", AutoModelForCausalLM.from_pretrained(folder), max_shard_size="1MB")),
        Engine(stock),
    ]
    for engine in same:
        assert engine.resolve_settings(["kvquant:bits=4"])[0].method.checkpoint == checkpoint

    for name in (f"layers.{layer}.self_attn.{part}_proj.weight" for layer in (9, 10, 11) for part in "kv"):
        edit_weights(folder, name, lambda weight: 0.15 * torch.randn_like(weight))
    stock.model.layers[11].self_attn.v_proj.weight.data[0, 0] += 1
    for engine in (Engine(folder), Engine(stock)):
        assert engine.facts.signature == pytest.approx(same[1].facts.signature, abs=1e-3)
        with pytest.raises(UsageError, match="was made for"):
            engine.resolve_settings([f"kvquant:bits=4:checkpoint={checkpoint}"])
        with pytest.raises(UsageError, match="has no checkpoint"):
            engine.resolve_settings(["kvquant:bits=4"])


def test_two_models_of_one_name_get_a_checkpoint_each_in_any_dtype(home, tmp_path):
    folders = [saved(tmp_path / "a" / "final"), saved(tmp_path / "b" / "final", other_model())]
    for folder in folders:
        kv_eval("calibrate", "--method", "kvquant", "--model", folder, *TEXT, "--num_samples", 1, "--dtype", "bfloat16")
    found = {Engine(folder).resolve_settings(["kvquant:bits=4"])[0].method.checkpoint for folder in folders}
    assert found == set(map(str, home.glob("kvquant/*"))) and len(found) == 2


# Stores


def test_a_moved_model_runs_nothing_again_and_keeps_its_name(tmp_path):
    folder, out = saved(tmp_path / "tiny"), tmp_path / "out"
    score, _ = perplexity(folder, out)
    folder = moved(folder, tmp_path / "archive" / "renamed")
    assert perplexity(folder, out) == (score, False)
    perplexity(folder, out, "--methods", "h2o")
    assert list(table(out, "perplexity")) == ["tiny_dense", "tiny_h2o_r4"]


def test_another_repetition_penalty_between_two_tasks_gives_two_rows(tmp_path):
    folder, out = saved(tmp_path / "tiny"), tmp_path / "out"
    longbench(folder, "hotpotqa", out)
    edit_json(folder / "generation_config.json", repetition_penalty=1.5)
    longbench(folder, "trec", out)
    assert [list(study["provenance"]["tasks"]) for study in studies(out, "longbench")] == [["hotpotqa"], ["trec"]]
    assert len(table(out)) == 2


def upgrade(monkeypatch):
    old = software.installed_versions()
    monkeypatch.setattr(software, "installed_versions", lambda: old | {"kv-lm-eval": "99.0"})
    return old, software.installed_versions()


def test_each_result_keeps_its_own_versions(folder, tmp_path, monkeypatch):
    perplexity(folder, tmp_path)
    old, new = upgrade(monkeypatch)
    assert perplexity(folder, tmp_path)[1] is False
    assert studies(tmp_path, "perplexity")[0]["provenance"]["versions"] == [old]
    perplexity(folder, tmp_path, "--methods", "h2o")
    provenance = studies(tmp_path, "perplexity")[0]["provenance"]
    [task] = provenance["tasks"]
    assert provenance["versions"] == [old, new]
    assert provenance["results_by_versions"] == [{f"tiny_dense {task}": 2}, {f"tiny_h2o_r4 {task}": 2}]


def test_a_result_from_stored_answers_keeps_their_versions(folder, tmp_path, monkeypatch):
    tasks = write_letters_task(tmp_path)
    monkeypatch.setattr("kv_lm_eval.suites.evaluator.TaskManager", partial(TaskManager, include_defaults=False))
    options = ["--tasks", "letters", "--include_path", tasks, "--limit", 2, "--output_dir", tmp_path]
    kv_eval("zeroshot", "--model", folder, "--methods", "dense", *options)
    old, _ = upgrade(monkeypatch)
    edit_json(tasks / "letters.yaml", doc_to_target=0)
    kv_eval("zeroshot", "--model", folder, "--methods", "dense", *options)
    assert [study["provenance"]["versions"] for study in studies(tmp_path, "zeroshot")] == [[old], [old]]


@pytest.mark.parametrize(("same_model", "joined_at"), [(False, "a"), (False, "b"), (True, "a")])
def test_joined_stores_give_each_model_one_name_and_one_folder(same_model, joined_at, tmp_path):
    first, second = tmp_path / "a" / "out", tmp_path / "b" / "out"
    longbench(saved(tmp_path / "a" / "final"), "hotpotqa", first)
    other = saved(tmp_path / "b" / "best") if same_model else saved(tmp_path / "b" / "final", other_model())
    longbench(other, "trec", second)
    own_name = "final-" + studies(second, "longbench")[0]["provenance"]["model"]["weights"][:6]
    joined, copied = (first, second) if joined_at == "a" else (second, first)
    shutil.copytree(copied / "kv-eval-store", joined / "kv-eval-store", dirs_exist_ok=True)
    kv_eval("report", joined)
    folders = {path.name: sorted(file.stem for file in path.glob("*.jsonl")) for path in joined.glob("pred/*")}
    if same_model:
        assert folders == {"final_dense": ["hotpotqa", "trec"]}
    else:
        assert folders == {"final_dense": ["hotpotqa"], f"{own_name}_dense": ["trec"]}
        perplexity(other, joined)
        assert list(table(joined, "perplexity")) == [f"{own_name}_dense"]


# Prompt compressors and readers


def compress(*arguments):
    return run_command(commands.compress, list(map(str, arguments)))


def test_vllm_knows_a_model_by_its_files(tmp_path, monkeypatch):
    monkeypatch.setattr(readers, "find_spec", bool)
    monkeypatch.setattr(readers, "version", str)
    commands.predict(parser := ArgumentParser())

    def identity_of(folder):
        return readers.VLLM(str(folder), parser.parse_args(["--tokenizer", str(folder)])).identity

    seen = [identity_of(saved(tmp_path / "final"))]
    folder = moved(tmp_path / "final", tmp_path / "best")
    assert identity_of(folder) == seen[0]
    edit_json(folder / "generation_config.json", repetition_penalty=1.5)
    seen.append(identity_of(folder))
    edit_weights(folder, "lm_head.weight", torch.neg)
    assert seen[0] != seen[1] != identity_of(folder)


def test_a_compressor_is_known_by_its_weights(tmp_path, capsys):
    write_rows(tmp_path / "data" / "hotpotqa.jsonl", longbench_rows(2))
    out, folder = tmp_path / "out", saved(tmp_path / "final")
    options = ["--data_dir", tmp_path / "data", "--save_dir", out, "--chunk_size", 64]
    assert compress("--model", folder, "--method", "ppl", *options) == 0
    [path] = out.glob("*/*/*.jsonl")
    rows, folder = read_rows(path), moved(folder, tmp_path / "best")
    assert compress("--model", folder, "--method", "ppl", *options) == 0
    assert list(out.glob("*/*/*.jsonl")) == [path] and read_rows(path) == rows  # with their processing times
    assert folder_to_read(out, str(folder)) == out / "final_compressed"

    other = saved(tmp_path / "final", other_model())
    assert compress("--model", other, "--method", "kvzip", *options) == 2
    assert "has other weights" in capsys.readouterr().err
    with pytest.raises(UsageError, match="has other weights"):
        folder_to_read(out, str(other))


def test_a_compressor_that_is_given_as_an_engine_is_known_as_it_is(folder):
    engine = Engine(folder)
    before = CompressorModel(engine).checkpoint
    engine.model.lm_head.weight.data.neg_()
    assert CompressorModel(engine).checkpoint != before
