"""Exports of text encoders, beyond those that the tests of training make."""

from tests.models.folders import command
from tests.text.encoders import write_encoder


def test_a_decoder_with_a_bert_tokenizer_gets_no_token_types(tmp_path, capsys):
    command(
        "export", f"hf:{write_encoder(tmp_path / 'gpt2', 'gpt2')}", "--output", tmp_path / "out"
    )
    assert "its vectors agree" in capsys.readouterr().out
