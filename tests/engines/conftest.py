import os
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """A folder with the configuration of an MoE model, for vLLM."""
    from .vllm_models import make_config

    folder = tmp_path_factory.mktemp("model")
    make_config(2880).save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Set LL_EP_TEST_MODELS to a folder that `vllm_models` has filled, and the model is not trained again."""
    from .vllm_models import make_models

    if given := os.environ.get("LL_EP_TEST_MODELS"):
        return Path(given)
    make_models(folder := tmp_path_factory.mktemp("models"))
    return folder
