"""open_clip's private names are used in one module, and only where it has no public ones."""

import ast
import inspect
from pathlib import Path

import open_clip
import pytest
import torch

import hvdclip
from hvdclip.models.open_clip import private
from tests.datasets import write_model
from tests.multitask.corpus import write_coca


@pytest.fixture(scope="module")
def coca(tmp_path_factory):
    return open_clip.create_model(write_coca(tmp_path_factory.mktemp("coca"))).eval()


@torch.no_grad()
def test_the_private_encoders_give_the_tokens_that_cocas_own_decoder_reads(coca):
    images = torch.randn(2, 3, *coca.visual.image_size)
    tokens = torch.randint(1, 100, (2, coca.context_length))
    image_vectors, context = private.encode_image_with_tokens(coca, images)
    text_vectors, states = private.encode_text_with_tokens(coca, tokens)
    own = coca(images, tokens)
    torch.testing.assert_close(coca.text_decoder(context, states), own["logits"])
    # The public ones give the vectors alone.
    torch.testing.assert_close(coca.encode_image(images, normalize=False), image_vectors)
    torch.testing.assert_close(coca.encode_text(tokens, normalize=False), text_vectors)
    assert set(own) == {"image_features", "text_features", "logit_scale", "logits"}


def test_a_plain_clip_names_its_text_layers_only_in_private(tmp_path):
    clip = open_clip.create_model(write_model(tmp_path))
    assert not hasattr(clip, "layer_groups")
    parts = [x for _, group in private.plain_text_layer_groups(clip) for x in group]
    assert parts[0] is clip.token_embedding and parts[-1] is clip.text_projection


def test_no_other_module_reaches_for_a_private_name_of_open_clips():
    modules = [x for x in vars(open_clip).values() if inspect.ismodule(x)]
    modules = [x for x in modules if x.__name__.startswith("open_clip.")]
    classes = [x for module in modules for x in vars(module).values() if inspect.isclass(x)]
    owners = modules + [x for x in classes if x.__module__.startswith("open_clip.")]
    theirs = {name for x in owners for name in vars(x) if name[0] == "_" and name[:2] != "__"}
    used = set()
    for path in Path(hvdclip.__file__).parent.rglob("*.py"):
        if "open_clip" not in str(path) + (source := path.read_text()):
            continue
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
                used |= {(path.name, node.attr)} if node.attr in theirs else set()
            elif isinstance(node, ast.ImportFrom) and node.module.startswith("open_clip"):
                used |= {(path.name, x.name) for x in node.names if x.name in theirs}
    assert used == {
        ("private.py", x) for x in ("_encode_image", "_encode_text", "_text_layer_groups")
    }
