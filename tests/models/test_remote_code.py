"""Without --trust-remote-code, no way into transformers fetches or runs code."""

import contextlib
import json
import os
import shutil

import pytest
import transformers
from transformers.integrations import hub_kernels

from hvdclip import UserError, load_model
from hvdclip.config.model import ModelConfig
from hvdclip.models.registry import build_model
from tests.models.folders import write_open_clip_with_bert


def change(path, **settings):
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))


def test_no_model_is_set_to_fetch_kernels_when_it_trains(folder_of, tmp_path, monkeypatch):
    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    inside_open_clip = write_open_clip_with_bert(tmp_path, folder_of("bert"))
    for name in (f"hf:{folder_of('clip')}", f"hf:{folder_of('bert')}", inside_open_clip):
        modules = build_model(ModelConfig(model=name)).network.modules()
        models = [x for x in modules if isinstance(x, transformers.PreTrainedModel)]
        assert models and not any(x.use_kernels for x in models)
    assert os.environ["USE_HUB_KERNELS"] == "YES", "the user's own models are not our business"


@pytest.mark.parametrize("kind", ["clip", "bert"])
def test_a_config_that_names_a_kernel_does_not_fetch_it(folder_of, tmp_path, monkeypatch, kind):
    fetched = []
    monkeypatch.setattr(
        hub_kernels, "get_kernel_hub", lambda *x, **_: fetched.append(x), raising=False
    )
    folder = shutil.copytree(folder_of(kind), tmp_path / "model")
    change(folder / "config.json", attn_implementation="kernels-community/flash-attn3")
    # An older transformers does not bring the package that would fetch it.
    can_fetch = transformers.utils.is_kernels_available()
    refusal = pytest.raises(UserError, match="--trust-remote-code")
    with refusal if can_fetch else contextlib.suppress(UserError):
        load_model(f"hf:{folder}")
    assert not fetched


def test_open_clips_text_tower_does_not_ask_on_the_terminal(folder_of, tmp_path, monkeypatch):
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "m"))
    name = write_open_clip_with_bert(tmp_path, folder_of("bert"))
    (tmp_path / "bert/own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    change(tmp_path / "bert/config.json", model_type="own", auto_map={"AutoConfig": "own.Own"})
    with pytest.raises(UserError, match="custom code"):
        load_model(name)
    assert not (tmp_path / "ran").exists()
