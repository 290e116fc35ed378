"""Audio towers, from the features to a job of several workers."""

import json

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from hvdclip import UserError, load_model
from hvdclip.models.hf.log_mel import LogMel
from tests import jobs
from tests.data.files import sound, write_files
from tests.models.folders import PITCHES, command, train, train_words
from tests.runs import assert_same_run, last_checkpoint, records


def chord(rate, seconds=1.0):
    """Rising tones all over the band that 16 kHz holds, the same at any rate."""
    time = np.arange(round(rate * seconds))[:, None] / rate
    pitch, phase = np.geomspace(100, 5500, 12), np.arange(12)
    tones = np.sin(2 * np.pi * pitch * (time + 0.03 * np.sin(3 * time)) + phase)
    return (tones * (1.1 + np.sin(time * (5 + phase)))).mean(1) / 3


@pytest.mark.parametrize("truncation", ["fusion", "rand_trunc"])
def test_log_mel_is_that_of_claps_extractor(truncation):
    extractor = transformers.ClapFeatureExtractor(truncation=truncation, max_length_s=1)
    noise = np.random.default_rng(0).normal(0, 0.1, 48_000)
    clips = np.stack([noise, chord(48_000) + noise / 100, noise * (np.arange(48_000) < 9999)])
    expected = np.stack(extractor(list(clips), sampling_rate=48_000)["input_features"])[:, 0]
    for dtype, decibels in [(torch.float64, 1e-4), (torch.float32, 1e-2)]:
        with torch.autocast("cpu", torch.bfloat16):
            found = LogMel(extractor)(torch.from_numpy(clips).to(dtype))
        assert found.dtype == dtype and np.abs(found.numpy() - expected).max() < decibels


@pytest.mark.parametrize("kind", ["clap", "tiny-audio"])
def test_the_rate_does_not_matter_and_a_long_clip_has_one_vector(folder_of, kind):
    model = load_model(kind if kind == "tiny-audio" else folder_of(kind))
    vectors = model.encode_audio([sound(chord(x), x) for x in (16_000, 44_100, 48_000)])
    other = model.encode_audio(chord(48_000)[::-1], 48_000)
    assert torch.pdist(vectors).max() < (vectors[2] - other).norm() / 5
    long = sound(chord(16_000, 30), 16_000, "FLAC")
    assert torch.equal(model.encode_audio(long), model.encode_audio(long))


def test_tiny_audios_vectors_do_not_depend_on_their_neighbours():
    together, alone = (load_model("tiny-audio", batch_size=x) for x in (8, 1))
    clips = [chord(16_000, 5), np.zeros(99), chord(16_000, 0.01), chord(16_000, 1.3)]
    texts = ["é" * 999, "", "A", "a dog"]
    for encode in (lambda x: x.encode_audio(clips, 16_000), lambda x: x.encode_text(texts)):
        assert (encode(together) - encode(alone)).abs().max() < 1e-5


def test_claps_four_weighted_terms_train_alike_at_one_and_three_workers(
    folder_of, sounds, tmp_path
):
    flags = "--mlp-loss --kappa 0.5 --fixed-micro-batches --batch-size 3 --precision fp64"
    flags = [*flags.split(), "--global-batch-size", 14, "--steps", 6]
    model = f"hf:{folder_of('clap')}"
    words = train_words(model, sounds, tmp_path / "three", *flags)
    with jobs.Job(*jobs.horovodrun(3), *jobs.HVDCLIP, *words) as job:
        alone = train(model, sounds, tmp_path / "one", *flags)
        job.finish()
    assert {x["world_size"] for x in records(tmp_path / "three")} == {3}
    assert_same_run(tmp_path / "three", alone)
    weights = load_file(last_checkpoint(alone) / "model.safetensors")
    assert weights["audio_transform.output.weight"].any()
    assert weights["text_transform.output.weight"].any()
    scales = {float(weights[x].exp()) for x in ("logit_scale_a", "logit_scale_t")}
    assert len(scales) == 2 and all(abs(x - 1 / 0.07) > 1e-4 for x in scales)
    # A run with heads starts one without, and mixed precision and locks work on it.
    flags = ["--precision", "amp_bf16", "--lock-text", "--grad-checkpointing"]
    assert len(records(train(alone, sounds, tmp_path / "on", *flags))) == 2


@pytest.mark.parametrize("flags", [[], ["--mlp-loss", "--kappa", 1, "--precision", "amp_bf16"]])
def test_tiny_audio_learns_and_every_command_takes_sound(sounds, tmp_path, capsys, flags):
    more = ["--steps", 30, "--val-data", sounds, "--val-frequency", 100, *flags]
    run = train("tiny-audio", sounds, tmp_path / "run", *more)
    assert {"audio_to_text_R@10", "text_to_audio_mAP@10"} < records(run, "results")[-1][
        "metrics"
    ].keys()

    def metrics(*words):
        command(*words, "--model", run, "--output", tmp_path / "result.json")
        return json.loads((tmp_path / "result.json").read_text())["metrics"]

    time = np.arange(22_050) / 22_050
    tones = {name: np.sin(2 * np.pi * x * time) / 9 for name, x in PITCHES.items()}
    files = {f"{k}/0.{x}": sound(tones[k], 22_050, x) for k in tones for x in ("OGG", "MP3")}
    classes = write_files(tmp_path / "classes", files)
    assert metrics("eval", "--task", "zeroshot", "--data", classes)["acc1"] == 1
    if flags:
        return
    assert metrics("eval", "--task", "zeroshot", "--data", sounds)["mean_average_precision"] > 0.7
    assert metrics("probe", "--train-data", sounds, "--test-data", sounds)["map"] > 0.9
    command("embed", "--model", run, "--data", sounds, "--output", tmp_path / "features")
    assert np.load(tmp_path / "features/features.npy").shape == (36, 128)
    capsys.readouterr()
    command("check", sounds, "--json")
    assert json.loads(capsys.readouterr().out)["modality"] == "audio"


def test_mistakes_get_one_message(folder_of, sounds, training, tmp_path):
    for model, data, flags, message in [
        ("tiny-audio", sounds, ["--aug-cfg", "scale=(0.5, 1)"], "Use one of: speed"),
        ("tiny-audio", training.data, [], "audio|sound"),
        (folder_of("clip"), training.data, ["--mlp-loss"], "Leave out --mlp-loss"),
    ]:
        with pytest.raises(UserError, match=message):
            train(model, data, tmp_path / "run", *flags)
