import io
import json
import sys
from random import Random

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile

from hvdclip.data.modalities.audio import AudioTransform
from hvdclip.data.modalities.audio_augmentation import AudioAugmentation
from hvdclip.data.sample import BadSample
from hvdclip.errors import UserError
from tests.data.files import opened, samples_of, sound, tone, write_files, write_tar
from tests.jobs import require


@pytest.mark.parametrize("rate", [8000, 16_000, 44_100, 48_000])
def test_any_rate_and_a_silent_channel_give_the_same_waveform(rate):
    stereo = np.stack([tone(rate, 1), np.zeros(rate)], axis=1)
    for kind in ("WAV", "FLAC"):
        found = AudioTransform(48_000, 1)(sound(stereo, rate, kind), None)
        assert found.dtype == np.float32 and found.shape == (48_000,)
        assert np.abs(found - tone(48_000, 1) / 2)[2000:-2000].max() < 1e-3


@pytest.mark.parametrize("kind", ["OGG", "MP3"])
def test_lossy_formats_keep_their_pitch(kind):
    found = AudioTransform(16_000, 1)(sound(tone(44_100, 3), 44_100, kind), None)
    assert np.abs(np.fft.rfft(found)).argmax() == 440


def compressed(container, codec):
    require("av")
    import av

    stereo = np.stack([tone(48_000, 3), np.zeros(144_000)]).astype(np.float32)
    frame = av.AudioFrame.from_ndarray(stereo, "fltp", "stereo")
    frame.sample_rate = 48_000
    with av.open(buffer := io.BytesIO(), "w", format=container) as output:
        stream = output.add_stream(codec, rate=48_000)
        output.mux([*stream.encode(frame), *stream.encode()])
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("suffix", "container", "codec"),
    [
        ("m4a", "ipod", "aac"),
        ("m4a", "mp4", "alac"),
        ("aac", "adts", "aac"),
        ("opus", "ogg", "libopus"),
        ("opus", "webm", "libopus"),
    ],
)
def test_what_phones_record_is_read(tmp_path, suffix, container, codec):
    content = compressed(container, codec)
    for source in [
        opened(write_files(tmp_path / "loose", {f"a/0.{suffix}": content})),
        opened(write_tar(tmp_path / "0.tar", {f"0.{suffix}": content, "0.txt": "a tone"})),
    ]:
        assert (source.info.modality, source.read(0).content) == ("audio", content)
    found = AudioTransform(16_000, 1)(content, None)
    assert np.abs(np.fft.rfft(found)).argmax() == 440 and 0.23 < found.max() < 0.27


def test_an_m4a_that_is_cut_is_bad_and_one_without_pyav_stops_the_command(monkeypatch):
    content = compressed("ipod", "aac")
    with pytest.raises(BadSample, match="cannot be decoded"):
        AudioTransform(8000, 1)(content[: len(content) // 2], None)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(UserError, match="pip install"):
        AudioTransform(8000, 1)(content, None)


def test_short_clips_are_filled():
    content = sound(np.array([1, 2, 3]) / 8, 8000)
    for fill, expected in {
        "pad": "12300000",
        "repeat": "12312312",
        "repeatpad": "12312300",
    }.items():
        assert (AudioTransform(8000, 0.001, fill)(content, None) * 8).tolist() == list(
            map(int, expected)
        )


def test_long_clips_are_cropped_at_random_in_training_and_in_the_middle_otherwise():
    content, prepare = sound(np.arange(12) / 16, 8000, "FLAC"), AudioTransform(8000, 0.001)
    assert (prepare(content, None) * 16).tolist() == list(range(2, 10))
    crops = {tuple(prepare(content, Random(seed)) * 16) for seed in range(40)}
    assert crops == {tuple(range(start, start + 8)) for start in range(5)}


def test_broken_sounds_are_bad_samples():
    soundfile.write(nan := io.BytesIO(), np.full(99, np.nan), 8000, "FLOAT", format="WAV")
    flac = sound(np.random.default_rng(0).uniform(-1, 1, 40_000), 8000, "FLAC")
    for content, reason in [
        (b"", "empty"),
        (b"<html>", "web page"),
        (flac[: len(flac) // 2], "cannot be decoded"),
        (sound(np.zeros(0), 8000), "no length"),
        (nan.getvalue(), "not finite"),
    ]:
        with pytest.raises(BadSample, match=reason):
            AudioTransform(8000, 5)(content, None)


def test_clap_shards_have_captions_and_tags(tmp_path):
    clip = sound(tone(8000, 0.1), 8000, "FLAC")
    notes = [
        {"text": ["a", "b"], "tag": ["dog", "bark"]},
        {"text": "c", "tag": ["dog"]},
        {"text": "d", "tag": []},
    ]
    members = [(f"mnt/train/{n}.0.flac", clip) for n in range(3)]
    members += [(f"mnt/train/{n}.0.json", json.dumps(x)) for n, x in enumerate(notes)]
    write_tar(tmp_path / "train/0.tar", members)
    source = opened(write_files(tmp_path, {"train/sizes.json": '{"0.tar": 3}'}), "train")
    info = source.info
    assert (info.modality, info.classes, info.multi_label) == ("audio", ("bark", "dog"), True)
    found = [(x.content, x.texts, x.labels) for x in samples_of(source)]
    assert found == [(clip, ("a", "b"), (1, 0)), (clip, ("c",), (1,)), (clip, ("d",), ())]


def test_tables_and_class_folders_of_sounds(tmp_path):
    clip = sound(tone(8000, 0.1), 8000)
    write_files(tmp_path, {"x/dog/0.WAV": clip, "t.csv": "filepath,title\nx/dog/0.WAV,bark\n"})
    pq.write_table(pa.table({"audio": [{"bytes": clip}], "text": ["bark"]}), tmp_path / "t.parquet")
    for name in ("x", "t.csv", "t.parquet"):
        source = opened(tmp_path / name)
        assert (source.info.modality, source.read(0).content) == ("audio", clip)


def test_augmentation_is_keyed_and_only_for_training():
    augmentation = AudioAugmentation.parse(["speed=(1.25,", "1.25)", "time_mask=0.5"])
    content, prepare = sound(tone(8000, 3), 8000), AudioTransform(8000, 1, "pad", augmentation)
    assert np.array_equal(prepare(content, None), AudioTransform(8000, 1, "pad")(content, None))
    found = [prepare(content, Random(seed)) for seed in (0, 0, *range(1, 20))]
    assert np.array_equal(found[0], found[1])
    assert {np.abs(np.fft.rfft(x)).argmax() for x in found} == {550}
    assert 0.3 < max((x == 0).mean() for x in found) <= 0.5
    for word in ("speed=2", "speed=(1, 9)", "time_mask=1", "time_mask=lots"):
        with pytest.raises(UserError, match="needs a value like"):
            AudioAugmentation.parse([word])
