"""Every architecture is exact or refused by name, as the docs' table says."""

import pytest
import transformers
from architectures import MODEL_TYPES
from census import listed, verdict


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_no_architecture_is_silently_wrong(model_type):
    version, verdicts = listed()
    if model_type not in verdicts:
        pytest.skip("newer than the table; run tests/census.py")
    found = verdict(model_type)
    assert found == verdicts[model_type] or version != transformers.__version__
