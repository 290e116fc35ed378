"""Text encoders, against sentence-transformers."""

import json
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from hvdclip.config.model import ModelConfig, TowerConfig
from hvdclip.errors import UserError
from hvdclip.models.registry import build_model
from tests.jobs import require
from tests.text.encoders import triplets, write_encoder

TEXTS = [anchor for anchor, _, _ in triplets(40)] + ["", "ban " * 500]
OWN_CODE = """import transformers
class OwnConfig(transformers.BertConfig):
    model_type = "own"
class OwnModel(transformers.BertModel):
    config_class = OwnConfig
"""


def built(folder, **flags):
    model = build_model(ModelConfig(model=f"hf:{folder}", **flags))
    model.network.eval()
    return model


def assert_same_vectors(model, folder):
    from sentence_transformers import SentenceTransformer

    peer = SentenceTransformer(str(folder))
    for tower, encode in [(model.a, peer.encode_query), (model.b, peer.encode_document)]:
        theirs = encode(TEXTS, convert_to_tensor=True, normalize_embeddings=True)
        with torch.no_grad():
            torch.testing.assert_close(tower.embed(tower.collate(TEXTS)), theirs, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("pooling", "include_prompt"),
    [
        ("mean", True),
        ("cls", True),
        ("lasttoken", True),
        (("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"), False),
    ],
)
def test_folders_are_read_and_written_as_sentence_transformers_does(
    encoder, tmp_path, pooling, include_prompt
):
    require("sentence_transformers")
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    pool = modules.Pooling(16, pooling, include_prompt=include_prompt)
    layers = [modules.Transformer(str(encoder), max_seq_length=50), pool]
    layers.append(modules.Dense(pool.pooling_output_dimension, 12))
    prompts = {"query": "query: ", "document": "passage: ban "}
    SentenceTransformer(modules=layers, prompts=prompts).save(
        str(tmp_path / "newer"), create_model_card=False
    )
    model = built(tmp_path / "newer")
    assert_same_vectors(model, tmp_path / "newer")
    model.save_pretrained(tmp_path / "older")
    assert "pooling_mode_cls_token" in (tmp_path / "older/1_Pooling/config.json").read_text()
    assert_same_vectors(built(tmp_path / "older"), tmp_path / "newer")
    assert_same_vectors(model, tmp_path / "older")


@pytest.mark.parametrize(
    ("kind", "pooling", "length"),
    [("bert", "mean", 160), ("roberta", "mean", 159), ("llama", "lasttoken", 160)],
)
def test_a_vector_does_not_depend_on_its_batch(tmp_path, kind, pooling, length):
    model = built(write_encoder(tmp_path, kind))
    assert (model.recipe.pooling, model.recipe.max_length) == ((pooling,), length)
    tower = model.a
    packed = tower.collate(TEXTS)
    masks = [x for name, x in packed.items() if name.startswith("real")]
    assert len(masks) > 1 and all(mask[:, -1].any() for mask in masks), "padding is not cut"
    with torch.no_grad():
        alone = torch.cat([tower.embed(tower.collate([text])) for text in TEXTS])
        torch.testing.assert_close(tower.embed(packed), alone, atol=1e-5, rtol=0)


def test_flags_replace_the_models_own_settings(encoder, tmp_path):
    require("sentence_transformers")
    model = built(encoder, pooling="cls", query_prompt="query: ", max_length=8)
    assert model.a.collate(["ban " * 20])["tokens.0"].tolist() == [[2, 5, 7, 8, 8, 8, 8, 3]]
    model.save_pretrained(tmp_path)
    assert_same_vectors(model, tmp_path)
    assert built(tmp_path, query_prompt="").a.prompt == ""


def test_a_models_own_code_runs_only_on_request_and_is_saved_with_it(encoder, tmp_path):
    folder = shutil.copytree(encoder, tmp_path / "own")
    (folder / "own_encoder.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own_encoder.OwnConfig", "AutoModel": "own_encoder.OwnModel"}
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"model_type": "own", "auto_map": classes})
    )
    with pytest.raises(UserError, match="--trust-remote-code"):
        built(folder)
    with mock.patch("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")):
        built(folder, trust_remote_code=True).save_pretrained(tmp_path / "saved")
        assert (
            type(built(tmp_path / "saved", trust_remote_code=True).network).__name__ == "OwnModel"
        )
    assert (tmp_path / "saved/own_encoder.py").read_text() == OWN_CODE


def test_locking_leaves_the_top_layers(encoder):
    model = built(encoder)
    model.configure_training(TowerConfig(lock_text=True, lock_text_unlocked_layers=1))
    trained = {name[:15] for name, x in model.network.named_parameters() if x.requires_grad}
    assert {name for name in trained if "pooler" not in name} == {"encoder.layer.1"}


def test_an_unusable_model_is_refused_with_its_cause(encoder, tmp_path):
    with pytest.raises(UserError, match="at most 160 tokens"):
        built(encoder, max_length=161)
    with pytest.raises(UserError, match="--pooling is for text encoders"):
        build_model(ModelConfig(model="tiny", pooling="cls"))
    folder = shutil.copytree(encoder, tmp_path / "encoder")
    for modules, words in [
        ([{"type": "x.StaticEmbedding", "path": ""}], "has the modules StaticEmbedding"),
        ([{"type": f"x.{x}", "path": x} for x in ("Transformer", "Pooling")], "lacks its Pooling"),
        (["nonsense"], "cannot build"),
    ]:
        (folder / "modules.json").write_text(json.dumps(modules))
        with pytest.raises(UserError, match=words):
            built(folder)
    (folder / "modules.json").unlink()
    for file in folder.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(UserError, match="no tokenizer files"):
        built(folder)
    weights = {k: x.clone() for k, x in load_file(folder / "model.safetensors").items()}
    save_file({k: x for k, x in weights.items() if ".1." not in k}, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"weights lack encoder\.layer\.1"):
        built(folder)
