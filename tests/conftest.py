import os
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from hypothesis import settings

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("quick", max_examples=40, derandomize=True, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def data():
    """Reference data that is not part of the repository. See the README."""
    folder = Path(os.environ.get("KV_EVAL_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not folder.is_dir():
        pytest.skip("no reference data; set KV_EVAL_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def llama():
    from tiny import tiny_model

    return tiny_model("llama")


@pytest.fixture(scope="session")
def folder(llama, tmp_path_factory):
    """The tiny model and its tokenizer, saved."""
    from kv_lm_eval.suites.contract import byte_tokenizer

    path = tmp_path_factory.mktemp("models") / "tiny"
    llama.save_pretrained(path)
    byte_tokenizer().save_pretrained(path)
    return str(path)


@pytest.fixture(scope="session")
def engine(llama):
    from kv_lm_eval import Engine

    return Engine(llama)


@pytest.fixture(scope="session")
def smol():
    from kv_lm_eval import Engine

    return Engine(device="cpu")


@pytest.fixture
def simulate():
    """Starts a simulated GPU when it is called, with `SimulatedCuda`'s options. It lasts until the test ends."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("Triton's interpreter is off where there is a real GPU")
    from simulated_device import SimulatedCuda

    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(SimulatedCuda(**options))
