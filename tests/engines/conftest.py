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
def trained(tmp_path_factory):
    """Gives the folder that a variable names, or else a new one that `make` fills."""

    def folder_of(variable, make):
        if given := os.environ.get(variable):
            return Path(given)
        make(folder := tmp_path_factory.mktemp("checkpoints"))
        return folder

    return folder_of


@pytest.fixture(scope="session")
def models(trained):
    """Set LL_EP_TEST_MODELS to a folder that `vllm_models` has filled, and the model is not trained again."""
    from .vllm_models import make_models

    return trained("LL_EP_TEST_MODELS", make_models)
