import pytest

from hvdclip.config.model import ModelConfig
from hvdclip.models.registry import build_model
from tests.evaluation.labelled import command, read_result
from tests.text.encoders import write_encoder, write_tables


@pytest.fixture(scope="package")
def encoder(tmp_path_factory):
    return write_encoder(tmp_path_factory.mktemp("encoder"))


@pytest.fixture(scope="package")
def tables(tmp_path_factory):
    return write_tables(tmp_path_factory.mktemp("tables"))


@pytest.fixture
def evaluate(encoder, tmp_path):
    def evaluate(*words):
        flags = ["--model", f"hf:{encoder}", "--query-prompt", "query: ", "--precision", "fp64"]
        command(*words, *flags, "--batch-size", 7, "--output", tmp_path / "out.json")
        return read_result(tmp_path / "out.json")

    return evaluate


@pytest.fixture(scope="module")
def embed(encoder):
    model = build_model(ModelConfig(model=f"hf:{encoder}"))
    model.network.double().eval().requires_grad_(False)
    return lambda texts, prompt="": model.b.embed(
        model.b.collate([prompt + x for x in texts])
    ).numpy()
