import open_clip
import pytest
import torch
from safetensors.torch import save_file

from tests.datasets import write_model
from tests.evaluation.labelled import write_data
from tests.models.conftest import folder_of, sounds  # noqa: F401
from tests.text.encoders import write_encoder, write_tables


def with_weights(name):
    """The folder of an open_clip model becomes that of a pretrained one."""
    torch.manual_seed(0)
    weights = open_clip.create_model(name).state_dict()
    weights = {key: x.contiguous().clone() for key, x in weights.items()}
    save_file(weights, f"{name.partition(':')[2]}/open_clip_model.safetensors")
    return name


@pytest.fixture(scope="session")
def files(tmp_path_factory):
    """Labelled pictures, texts, and a pretrained model for each."""
    folder = tmp_path_factory.mktemp("fine-tuning")
    write_data(folder), write_tables(folder), write_encoder(folder / "encoder")
    with_weights(write_model(folder / "vit"))
    return folder
