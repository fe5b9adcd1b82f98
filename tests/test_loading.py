"""What lm-eval's `hf` loads, both loaders load, and it is the same model."""

import base64
import json
import shutil
from copy import deepcopy
from pathlib import Path

import peft
import pytest
import sentencepiece
import torch
import transformers
from checkpoints import CHECKPOINTS, save_checkpoint
from safetensors.torch import load_file, save_file
from simulated_device import SimulatedCuda
from tiny import tiny_model
from transformers import AutoConfig, AutoModelForCausalLM

from kv_lm_eval import Engine, Request, Source
from kv_lm_eval.engine.fingerprint import checkpoint_identity, model_identity
from kv_lm_eval.engine.loading import load_config, load_model, load_tokenizer
from kv_lm_eval.engine.positions import position_limit
from kv_lm_eval.errors import UsageError
from kv_lm_eval.harness.model import KVCompressedLM
from kv_lm_eval.suites.contract import VOCABULARY, byte_tokenizer, close, stock_logprobs, tokens

pytestmark = pytest.mark.any_transformers

TEXT = "The cat sat down.\nCaf\u00e9 42"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)


def saved(model, folder, **entries):
    """`entries` go into config.json."""
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    edit_config(folder, **entries)
    return folder


def edit_config(folder, **entries):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def harness(folder, **arguments):
    return KVCompressedLM(str(folder), method="snapkv", ratio=2, **{"device": "cpu"} | arguments)


def assert_runs_as(engine, model, context=None, tolerance=1e-4):
    context = context or tokens(40)
    [[score]] = engine.score([Request(context, tokens(6, 1))], ["dense"])
    close(score.token_logprobs, stock_logprobs(model, context, tokens(6, 1)), tolerance)


# Tokenizers


@pytest.mark.parametrize(
    "name", ["longchat-v1.5-7b-32k", "DeepSeek-R1-Distill-Llama-8B", "Ministral-3-3B-Reasoning-2512", "Qwen3.5-4B"]
)
def test_an_unusual_checkpoint_runs_in_both_loaders_with_its_positions_and_its_text(name, tmp_path):
    checkpoint = CHECKPOINTS[name]
    folder = save_checkpoint(checkpoint, tmp_path)
    stock = getattr(transformers, checkpoint.config["architectures"][0])
    stock = stock.from_pretrained(folder, attn_implementation="eager", use_kernels=False)
    lm = harness(folder)
    assert lm.max_length == checkpoint.positions
    for engine in (Engine(folder, device="cpu"), lm.engine):
        assert engine.anatomy.max_length == checkpoint.positions
        encoded = engine.tokenizer(TEXT, add_special_tokens=False, return_offsets_mapping=True)
        assert engine.tokenizer.decode(encoded["input_ids"]) == TEXT and encoded["offset_mapping"][-1][1] == len(TEXT)
        assert engine.tokenizer.chat_template == checkpoint.template
        assert_runs_as(engine, stock)


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_a_lone_sentencepiece_file_gives_sentencepieces_tokens(model_type, tmp_path):
    folder = save_checkpoint(CHECKPOINTS["Llama-2-7b-chat-hf"], tmp_path)
    edit_config(folder, model_type=model_type)
    reference = sentencepiece.SentencePieceProcessor(str(folder / "tokenizer.model"))
    assert load_tokenizer(folder).encode(TEXT) == reference.encode(TEXT, add_bos=True)


def write_tekken(folder):
    pieces = [bytes([byte]) for byte in range(256)] + [b"at"]
    specials = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "<pad>"]
    content = {
        "config": {"pattern": r" ?\w+|\W", "version": "v7", "num_vocab_tokens": len(pieces)}
        | {"default_vocab_size": len(pieces) + len(specials), "default_num_special_tokens": len(specials)},
        "vocab": [{"rank": rank, "token_bytes": base64.b64encode(x).decode()} for rank, x in enumerate(pieces)],
        "special_tokens": [{"rank": rank, "token_str": x, "is_control": True} for rank, x in enumerate(specials)],
    }
    (folder / "tekken.json").write_text(json.dumps(content))


@pytest.fixture
def mistral_common_installed(monkeypatch):
    """To transformers' choice of a tokenizer class."""
    monkeypatch.setattr("transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: True)


def test_tekken_beside_a_tokenizer_file_changes_nothing(tmp_path, mistral_common_installed):
    folder = save_checkpoint(CHECKPOINTS["Ministral-3-3B-Reasoning-2512"], tmp_path)
    before = load_tokenizer(folder)
    write_tekken(folder)
    after = load_tokenizer(folder)
    assert after(TEXT, return_offsets_mapping=True) == before(TEXT, return_offsets_mapping=True)
    assert after.chat_template == before.chat_template


def test_tekken_alone_gets_its_bos_and_never_runs_without_a_template(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.integrations.mistral.tokenizer.is_mistral_common_available", lambda: False)
    tiny_model("mistral").config.save_pretrained(tmp_path)
    write_tekken(tmp_path)
    with pytest.raises(UsageError, match="mistral-common"):
        load_tokenizer(tmp_path)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "{{ messages[0].content }}"}))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.encode("cat") == [1, 6 + ord("c"), 6 + 256] and tokenizer.eos_token_id == 2
    assert tokenizer.chat_template == "{{ messages[0].content }}"


# Weights


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def as_bin(folder, old, new, **extra):
    torch.save(load_file(folder / old) | extra, folder / new)
    (folder / old).unlink()


def lora(base, folder, **options):
    torch.manual_seed(1)
    options = {"target_modules": ["q_proj", "v_proj"], "init_lora_weights": False, "task_type": "CAUSAL_LM"} | options
    model = peft.get_peft_model(base, peft.LoraConfig(**options)).eval()
    with torch.no_grad():
        for weight in model.parameters():
            weight += weight.requires_grad * 0.05 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model


def test_bin_files_load_and_a_pickle_in_one_never_runs(tmp_path):
    base, adapter, trap = saved(tiny_model("llama"), tmp_path / "base"), tmp_path / "adapter", Trap(tmp_path / "ran")
    model = lora(AutoModelForCausalLM.from_pretrained(base), adapter)
    shutil.copytree(base, tmp_path / "bad base")
    shutil.copytree(adapter, tmp_path / "bad adapter")
    as_bin(base, "model.safetensors", "pytorch_model.bin")
    as_bin(adapter, "adapter_model.safetensors", "adapter_model.bin")
    assert_runs_as(Engine(adapter, device="cpu"), model)
    assert None is not checkpoint_identity(base) != checkpoint_identity(adapter) is not None

    as_bin(tmp_path / "bad base", "model.safetensors", "pytorch_model.bin", trap=trap)
    as_bin(tmp_path / "bad adapter", "adapter_model.safetensors", "adapter_model.bin", trap=trap)
    for load in (
        lambda: Engine(tmp_path / "bad base"),
        lambda: Engine(tmp_path / "bad adapter"),
        lambda: harness(tmp_path / "bad base"),
        lambda: harness(base, peft=str(tmp_path / "bad adapter")),
    ):
        with pytest.raises(UsageError, match="holds more than weights"):
            load()
    assert not trap.path.exists()


@pytest.mark.parametrize(
    ("quantization", "named"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 32}, "gptqmodel"),
        ({"quant_method": "gptq", "bits": 4}, "optimum|gptqmodel"),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "bitsandbytes"),
        ({"quant_method": "compressed-tensors"}, "compressed.tensors"),
        ({"quant_method": "eetq"}, "--hub_kernels"),
    ],
)
def test_what_a_quantised_checkpoint_lacks_is_named(quantization, named, tmp_path):
    folder = saved(tiny_model("llama"), tmp_path, quantization_config=quantization)
    for load in (Engine, harness):
        with pytest.raises(UsageError, match=named):
            load(folder)


def test_load_in_4bit_reaches_bitsandbytes(tmp_path):
    folder = saved(tiny_model("llama", num_key_value_heads=8, intermediate_size=128), tmp_path)
    if not transformers.utils.is_bitsandbytes_available():
        with pytest.raises(UsageError, match=r"pip install .*bitsandbytes"):
            harness(folder, load_in_4bit=True, bnb_4bit_compute_dtype="float32")
        return
    lm = harness(folder, load_in_4bit=True, bnb_4bit_compute_dtype="float32")
    assert lm.model.is_loaded_in_4bit
    assert_runs_as(lm.engine, lm.model, tolerance=0.1)


def test_a_checkpoints_own_code_runs_only_when_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr("builtins.input", lambda *_: pytest.fail("it asked"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    folder = saved(tiny_model("llama"), tmp_path / "own", model_type="own_llama", auto_map=classes)
    (folder / "own.py").write_text(
        "from pathlib import Path\nfrom transformers import LlamaConfig, LlamaForCausalLM\n"
        f"Path({str(tmp_path / 'ran')!r}).touch()\n"
        "class OwnConfig(LlamaConfig):\n    model_type = 'own_llama'\n"
        "class OwnModel(LlamaForCausalLM):\n    config_class = OwnConfig\n"
    )
    for load in (Engine, harness, load_config):
        with pytest.raises(UsageError, match="--trust_remote_code"):
            load(folder)
    assert not (tmp_path / "ran").exists()
    for engine in (Engine(Source(folder, trust_remote_code=True)), harness(folder, trust_remote_code=True).engine):
        assert type(engine.model).__name__ == "OwnModel" and model_identity(engine.model, engine.tokenizer)["code"]
        assert_runs_as(engine, tiny_model("llama"))


def test_a_plain_name_loads_the_stock_model(folder):
    engine, stock = Engine(folder, device="cpu"), AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    identity = model_identity(deepcopy(engine.model), engine.tokenizer, Source(folder))  # a copy has no files
    assert identity == model_identity(stock, transformers.AutoTokenizer.from_pretrained(folder))


# Adapters


@pytest.mark.parametrize(
    ("change", "tied", "options"),
    [
        (2, False, {}),
        (2, True, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (2, False, {"target_modules": ["q_proj", "embed_tokens", "lm_head"]}),
        (-4, True, {}),
        (0, False, {}),
    ],
)
def test_an_adapter_with_another_vocabulary_equals_the_model_that_was_trained(change, tied, options, tmp_path):
    rows = VOCABULARY + 8  # more than the tokenizer has
    base = saved(tiny_model("llama", vocab_size=rows, tie_word_embeddings=tied), tmp_path / "base")
    model, adapter = AutoModelForCausalLM.from_pretrained(base), tmp_path / "adapter"
    model.resize_token_embeddings(rows + change, mean_resizing=False)
    model = lora(model, adapter, **options)
    model.config.save_pretrained(adapter)  # as some trainers do
    engines = [Engine(adapter, device="cpu"), harness(base, peft=str(adapter)).engine]
    for engine in engines:
        assert engine.anatomy.vocabulary == rows + change
        assert_runs_as(engine, model, [*tokens(20), rows + change - 1, *tokens(3)])
    assert len({model_identity(engine.model, engine.tokenizer)["weights"] for engine in engines}) == 1


def test_an_adapter_of_a_whole_multimodal_model_is_applied(tmp_path):
    base = save_checkpoint(CHECKPOINTS["Qwen3.5-4B"], tmp_path)
    model = lora(transformers.AutoModelForImageTextToText.from_pretrained(base), tmp_path / "adapter")
    assert_runs_as(Engine(tmp_path / "adapter", device="cpu"), model)


@pytest.mark.parametrize("sizes", [{"num_hidden_layers": 4}, {"num_key_value_heads": 4}])
def test_an_adapter_for_another_model_is_refused(sizes, tmp_path):
    lora(tiny_model("llama"), tmp_path / "adapter")
    with pytest.raises(UsageError, match="does not fit its base model"):
        harness(saved(tiny_model("llama", **sizes), tmp_path / "base"), peft=str(tmp_path / "adapter"))


# Config overrides and positions


@pytest.mark.parametrize(
    ("arguments", "rope", "positions"),
    [
        ("rope_theta=500000", {"rope_theta": 5e5}, 512),
        ("config.rope_parameters.rope_theta=5e5", {"rope_theta": 5e5}, 512),
        ("rope_scaling.type=yarn,rope_scaling.factor=4", YARN, 2048),
        ({"rope_scaling": YARN, "rope_theta": 5e5}, YARN | {"rope_theta": 5e5}, 2048),
        ("rope_scaling.type=linear,rope_scaling.factor=2,position_limit=600", {"type": "linear", "factor": 2.0}, 600),
    ],
)
def test_rope_in_model_args_gives_the_model_of_that_config(arguments, rope, positions, tmp_path):
    own = {"rope_theta": 300.0}
    folder = saved(tiny_model("qwen2", max_position_embeddings=512, rope_parameters=dict(own)), tmp_path)
    if isinstance(arguments, str):
        lm = KVCompressedLM.create_from_arg_string(f"pretrained={folder},method=dense,device=cpu,{arguments}")
    else:
        lm = harness(folder, **arguments)
    assert lm.max_length == lm.engine.anatomy.max_length == positions
    assert_runs_as(lm.engine, tiny_model("qwen2", max_position_embeddings=512, rope_parameters=own | rope))


def test_json_that_lm_eval_has_cut_at_its_commas_names_the_other_spelling(folder):
    with pytest.raises(UsageError, match=r"rope_scaling\.rope_type=yarn"):
        KVCompressedLM.create_from_arg_string(f'pretrained={folder},method=dense,rope_scaling={{"factor":4,"a":1}}')


def test_overrides_reach_a_wrappers_text_model_and_its_full_attention_layers(tmp_path):
    folder = save_checkpoint(CHECKPOINTS["gemma-3-4b-it"], tmp_path)
    overrides = {"sliding_window": 7, "text_config.rms_norm_eps": 0.5, "rope_scaling": None, "rope_theta": 300.0}
    before, after = (load_config(Source(folder, config=each)).text_config for each in ({}, overrides))
    assert (after.sliding_window, after.rms_norm_eps) == (7, 0.5)
    full = {"full_attention": {"rope_type": "default", "rope_theta": 300.0}}
    assert after.rope_parameters == before.rope_parameters | full


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"rope_thetta": 1}, "Did you mean 'rope_theta'"),
        ({"rope_scaling": {"rope_type": "yarn", "factr": 4}}, "Did you mean 'factor'"),
        ({"rope_scaling": {"rope_type": "yarm"}}, "Did you mean 'yarn'"),
        ({"rope_scaling": {"factor": 4}}, "needs a rope_type"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ({"rope_scaling": "yarn"}, "key by key"),
        ({"max_position_embeddings": "long"}, "max_position_embeddings"),
        ({"intermediate_size": 8}, "other shapes"),
    ],
)
def test_a_bad_override_is_refused(overrides, cause, folder):
    with pytest.raises(UsageError, match=cause):
        Engine(Source(folder, config=overrides))


@pytest.mark.parametrize(
    ("stated", "rope", "others", "limit"),
    [
        (40960, YARN | {"original_max_position_embeddings": 32768}, {}, 131072),  # Qwen3, as its card says
        (163840, YARN | {"factor": 40.0, "original_max_position_embeddings": 4096}, {}, 163840),  # DeepSeek-V3
        (4096, {"type": "linear", "factor": 4.0}, {}, 16384),
        (16384, {"type": "linear", "factor": 4.0}, {}, 16384),  # DeepSeek Coder
        (4096, {"type": "linear", "factor": 8.0}, {"max_sequence_length": 16000}, 16000),
        (2048, {}, {"max_sequence_length": 16384}, 2048),  # its scaling is in code that does not run
        (4096, {"type": "dynamic", "factor": 2.0}, {}, 4096),
    ],
)
def test_the_position_limit_follows_rope_scaling(stated, rope, others, limit):
    config = AutoConfig.for_model("llama", max_position_embeddings=stated, rope_scaling=dict(rope), **others)
    assert position_limit(config) == limit


def test_learned_positions_cannot_be_stretched(tmp_path):
    tiny_model("gpt2").config.save_pretrained(tmp_path)
    assert position_limit(load_config(Source(tmp_path, position_limit=100))) == 100
    with pytest.raises(UsageError, match="2048 positions and no RoPE"):
        load_config(Source(tmp_path, position_limit=2049))


def test_a_window_that_spans_all_positions_is_full_attention():
    model = tiny_model("phi3", sliding_window=64, max_position_embeddings=64)
    windowless = tiny_model("phi3", sliding_window=None, max_position_embeddings=64)
    ours, expected = (
        Engine(each).generate([Request(tokens(40))], ["rkv:budget=20:decode_interval=4"], max_new_tokens=12)
        for each in (model, windowless)
    )
    assert ours == expected
    ours, expected = (
        Engine(each).score([Request(tokens(8), tokens(100))], ["streaming:budget=20:online=true:rerotate=true"])
        for each in (model, windowless)
    )
    assert ours == expected  # the sinks stay in sight, however old they grow
    longer = Engine(model, max_length=128)
    assert longer.anatomy.layers[0].window == 64
    assert_runs_as(longer, model, tokens(100))
    assert Engine(tiny_model("phi3", sliding_window=64), max_length=32).anatomy.layers[0].window == 64


# Hub kernels


@pytest.fixture
def hub_kernels(monkeypatch):
    """The kernels that were asked of the hub."""
    asked = []

    def ask(*arguments, **_):
        asked.append(arguments)
        raise ConnectionError("no hub")

    if transformers.utils.is_kernels_available():
        monkeypatch.setattr("transformers.integrations.hub_kernels.get_kernel_hub", ask)
        monkeypatch.setattr("kernels.get_kernel", ask)
    monkeypatch.setattr("transformers.modeling_utils.kernelize", ask)
    return asked


@pytest.mark.parametrize(
    ("name", "entries"),
    [
        ("llama", {"attn_implementation": "kernels-community/flash-attn2"}),
        ("qwen2", {"attn_implementation": "flash_attention_2"}),
        ("falcon_h1", {}),
    ],
)
def test_no_hub_kernel_is_asked_for_on_a_gpu(name, entries, hub_kernels, tmp_path):
    folder = saved(tiny_model(name), tmp_path, **entries)
    with SimulatedCuda():
        engines = [Engine(folder, backend="pytorch"), harness(folder, device="cuda", kernels="pytorch").engine]
        assert {engine.model.device.type for engine in engines} == {"cuda"}
    assert not hub_kernels


def test_a_checkpoint_cannot_ask_for_its_experts_kernel(hub_kernels, tmp_path):
    folder = saved(tiny_model("mixtral"), tmp_path, experts_implementation="sonicmoe")
    for engine in (Engine(folder, device="cpu"), harness(folder).engine):
        assert_runs_as(engine, tiny_model("mixtral"))
    assert not hub_kernels


def test_flash_attention_is_not_fetched_in_place_of_its_package(folder, hub_kernels):
    with pytest.raises(UsageError, match=r"(?i)flash.?att"):
        harness(folder, attn_implementation="flash_attention_2")
    assert not hub_kernels


def test_mxfp4_weights_are_unpacked_without_a_hub_kernel(hub_kernels, tmp_path):
    folder = saved(tiny_model("gpt_oss"), tmp_path, quantization_config={"quant_method": "mxfp4"})
    weights, expected = load_file(folder / "model.safetensors"), tiny_model("gpt_oss")
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for name in [name for name in weights if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        experts, inputs, outputs = weights.pop(name).shape
        codes = torch.randint(16, (experts, outputs, inputs // 32, 32), dtype=torch.uint8)  # a sign, and a value
        weights[f"{name}_blocks"] = codes[..., ::2] + 16 * codes[..., 1::2]
        weights[f"{name}_scales"] = torch.full(codes.shape[:-1], 127 - 4, dtype=torch.uint8)
        unpacked = torch.cat([values, -values])[codes.long()] / 2**4
        expected.get_parameter(name).data = unpacked.flatten(2).mT.contiguous()
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    for engine in (Engine(folder, device="cpu"), harness(folder).engine):
        assert_runs_as(engine, expected, tolerance=0.03)  # transformers 5.17 runs these experts in bfloat16
    with SimulatedCuda():
        assert load_model(folder, "cuda", None).model.layers[0].mlp.experts.down_proj.is_floating_point()
    assert not hub_kernels
