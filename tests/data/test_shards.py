import gzip
import io
import json
import os
import shutil
import subprocess
import tarfile

import numpy as np
import pytest

from hvdclip.config.data import ReadConfig, TrainDataConfig
from hvdclip.data import sample
from hvdclip.data.opening import open_training_dataset
from hvdclip.data.sampler import Sampler
from hvdclip.errors import UserError
from tests.data.files import (
    members_of,
    opened,
    pairs_of,
    samples_of,
    write_files,
    write_shards,
    write_table,
    write_tar,
)


def test_every_way_to_name_shards(tmp_path, pairs):
    folder = write_shards(tmp_path / "shards", pairs, 10)
    write_files(folder, {"00000.parquet": "", "00000_stats.json": "{}", "._00000.tar": "x"})
    before = sorted(tmp_path.rglob("*"))
    for spec in [
        "{f}",
        "{f}/",
        "{f}/{{00000..00002}}.tar",
        "{f}/*.tar",
        "{f}/*",
        "{f}/00000.tar::{f}/0000[12].tar",
        "file://{f}",
        "{f}/..",
    ]:
        assert pairs_of(opened(spec.format(f=folder))) == pairs, spec
    assert sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("kind", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT, tarfile.USTAR_FORMAT])
def test_odd_members_give_every_sample_once(tmp_path, pairs, kind):
    (a, _), (b, _), (c, _) = pairs[:3]
    long = "é" * 40 + "/" + "x" * 90
    members = [
        ("./take 2.0.JPG", a),
        ("./._take 2.0.JPG", "resource fork"),
        ("take 2.1.png", b),
        (".DS_Store", "x"),
        ("filler.bin", bytes(100_000)),
        ("take 2.1.txt", "second"),
        ("./take 2.0.TXT", "first\nof two lines\n"),
        (f"{long}.jpeg", c),
        (f"{long}.jpeg.txt", "long"),
        ("7.image.webp", a),
        ("7.caption.txt", "prefixed"),
        ("same.jpg", a),
        ("same.txt", "once"),
        ("same.jpg", b),
        ("same.txt", "twice"),
    ]
    write_tar(tmp_path / "2.tar", members, kind)
    write_tar(tmp_path / "3.tar", [])
    write_tar(tmp_path / "10.tar", {"same.jpg": c, "same.txt": "café".encode("cp1252")}, kind)
    source = opened(tmp_path)
    captions = ["first\nof two lines", "second", "long", "prefixed", "once", "twice", "café"]
    assert pairs_of(source) == list(zip([a, b, c, a, a, b, c], captions, strict=True))
    assert source.read(2).key == long
    assert [x.rpartition(": ")[2] for x in source.info.warnings] == [
        f"1 .bin. The first is filler.bin in {tmp_path}/2.tar."
    ]


@pytest.mark.parametrize(
    ("endings", "extras"),
    [
        ("jpg seg.png txt", "6 .seg.png"),
        ("depth.png jpg txt ocr.txt pkl", "6 .pkl, 6 .depth.png, 6 .ocr.txt"),
        ("depth.png rgb.jpg txt", "6 .depth.png"),
        ("mask.png jpg caption.txt", "6 .mask.png"),
        ("jpg 1.png 2.png txt", "12 .N.png"),
        ("jpg png txt", "6 .png"),
        ("jpg seg.png", "6 .seg.png"),
    ],
)
def test_extra_members_are_passed_over_with_one_warning(tmp_path, pairs, endings, extras):
    for shard in (0, 1):
        members = {
            f"{n}.{ending}": {"jpg": image, "txt": caption}.get(ending[-3:], b"other")
            for n, (image, caption) in enumerate(pairs[3 * shard : 3 * shard + 3])
            for ending in endings.split()
        }
        write_tar(tmp_path / f"{shard}.tar", members)
    source = opened(tmp_path)
    assert pairs_of(source) == [x if "txt" in endings else x[:1] for x in pairs[:6]]
    (warning,) = source.info.warnings
    assert f"label: {extras}. The first is 0." in warning


def test_a_file_that_may_be_a_sample_is_no_extra(tmp_path, pairs):
    (a, _), (b, _) = pairs[:2]
    unlabelled = opened(write_tar(tmp_path / "0.tar", {"dog.jpg": a, "dog.large.jpg": b}))
    assert pairs_of(unlabelled) == [(a,), (b,)]
    for members in [
        {"take 2.jpg": a, "take 2.txt": "x", "take 2.1.jpg": b},
        {"7.left.jpg": a, "7.right.jpg": b, "7.txt": "x"},
    ]:
        first, second = pairs_of(opened(write_tar(tmp_path / f"{min(members)}.tar", members)))
        assert first == (a, "x") and "caption is empty" in second


def test_a_videos_audio_track_does_not_change_the_data(tmp_path):
    members = {"0.mp4": b"frames", "0.txt": "a caption"}
    alone = opened(write_tar(tmp_path / "0.tar", members))
    source = opened(write_tar(tmp_path / "1.tar", members | {"0.m4a": b"track"}))
    assert (source.info.modality, source.info.fingerprint) == ("video", alone.info.fingerprint)
    assert "1 .m4a" in source.info.warnings[0]


def test_hard_links_and_joined_archives(tmp_path, pairs):
    write_files(tmp_path, {"0.jpg": pairs[0][0], "0.txt": "a", "1.txt": "b"})
    os.link(tmp_path / "0.jpg", tmp_path / "1.jpg")
    linked = subprocess.check_output(["tar", "c", "0.jpg", "0.txt", "1.jpg", "1.txt"], cwd=tmp_path)
    joined = linked + write_tar(tmp_path / "more.tar", members_of(pairs[:2])).read_bytes()
    source = opened(write_files(tmp_path, {"joined": joined}) / "joined")
    assert pairs_of(source) == [(pairs[0][0], "a"), (pairs[0][0], "b"), *pairs[:2]]


def test_a_tar_cut_anywhere_gives_its_whole_samples(tmp_path, pairs, caplog):
    path = write_tar(tmp_path / "whole.tar", members_of(pairs[:3]))
    with tarfile.open(path) as archive:
        ends = [x.offset_data + x.size for x in archive.getmembers()[1::2]]
    cuts = {*range(0, ends[-1] + 300, 256), *ends, *(end - 1 for end in ends)}
    for cut in sorted(cuts):
        name = f"cut{cut}.tar"
        write_files(tmp_path, {name: path.read_bytes()[:cut]})
        source = opened(f"{tmp_path}/{{whole.tar,{name}}}")
        assert pairs_of(source) == pairs[:3] + pairs[: sum(end <= cut for end in ends)], cut
        assert name in source.info.warnings[0] and name in caplog.text


def test_bad_samples_in_a_shard(tmp_path, pairs, monkeypatch):
    picture = pairs[0][0]
    monkeypatch.setattr(sample, "MAX_FILE_BYTES", 10_000)
    members = {"a.jpg": picture, "a.txt": "", "b.txt": "x", "c.jpg": picture, "d.jpg": picture}
    members |= {
        "d.json": "{",
        "e.jpg": bytes(10_001),
        "e.txt": "x",
        "f.jpg": picture,
        "f.txt": "ok",
    }
    found = pairs_of(opened(write_tar(tmp_path / "0.tar", members)))
    reasons = [
        "caption is empty",
        "no image",
        "caption is empty",
        "not valid JSON",
        "limit",
        "ok",
    ]
    assert all(reason in x for reason, x in zip(reasons, found, strict=True))


def test_a_compressed_shard_gets_a_command_that_works(tmp_path, pairs):
    content = gzip.compress(write_tar(tmp_path / "x.tar", members_of(pairs)).read_bytes())
    for name in ["my shard.tar.gz", "a.tgz", "b.tar"]:
        with pytest.raises(UserError, match="is compressed") as refusal:
            opened(write_files(tmp_path, {name: content}) / name)
        command = str(refusal.value).partition("Run: ")[2]
        subprocess.run(command, shell=True, check=True)
        assert pairs_of(opened(command.partition("> ")[2].strip("'"))) == pairs


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("{00000..00003}.tar", "no file or folder .*00003.tar. Fetch it"),
        ("x*.tar", "no file matches"),
        ("{0..3.tar", "braces"),
        ("{0..9999999999}.tar", "names over"),
        ("page.tar", "not a tar archive.*<html>"),
        ("texts.tar", "holds no images"),
        ("00000.tar::", "empty part"),
    ],
)
def test_wrong_shards_are_refused(tmp_path, pairs, spec, message):
    write_files(write_shards(tmp_path, pairs, 10), {"page.tar": "<html>Forbidden</html>"})
    write_tar(tmp_path / "texts.tar", {"0.txt": "a"})
    with pytest.raises(UserError, match=message):
        opened(f"{tmp_path}/{spec}")


def test_captions_in_json(tmp_path, pairs):
    fields = [
        {"texts": [["alt", "one", 0.3], ["title", "two"]]},
        {"caption": "three", "alt": "four"},
    ]
    members = {f"{n}.jpeg": pairs[n][0] for n in (0, 1)}
    path = write_tar(
        tmp_path / "0.tar", members | {f"{n}.json": json.dumps(x) for n, x in enumerate(fields)}
    )
    assert [x.texts for x in samples_of(opened(path))] == [("one", "two"), ("three",)]
    assert opened(path, csv_caption_key="alt").read(1).texts == ("four",)


def benchmark_layout(folder, picture, suffix, values, files):
    for split in ("train", "test"):
        for number, value in enumerate(values if split == "test" else values[:1]):
            write_tar(folder / split / f"{number}.tar", {"s.webp": picture, f"s.{suffix}": value})
    return write_files(
        folder, {"train/nshards.txt": "1", "test/nshards.txt": f"{len(values)}\n"} | files
    )


def test_clip_benchmark_layouts(tmp_path, pairs):
    def npy(*bits):
        np.save(buffer := io.BytesIO(), np.array(bits))
        return buffer.getvalue()

    picture = pairs[0][0]
    names = {
        "classnames.txt": "\ufeffzebra\r\nant\r\ncat\r\n",
        "zeroshot_classification_templates.txt": "a {c}.",
    }
    root = benchmark_layout(tmp_path / "single", picture, "cls", ["2", "0\n"], names)
    for source in [opened(root, "test"), opened(root, "val"), opened(root / "test/{0..1}.tar")]:
        assert (source.info.classes, source.info.templates) == (
            ("zebra", "ant", "cat"),
            ("a {c}.",),
        )
        assert [x.labels for x in samples_of(source)] == [(2,), (0,)]
    assert len(opened(root, "train")) == 1
    multi = names | {"dataset_type.txt": "multilabel"}
    source = opened(
        benchmark_layout(
            tmp_path / "multi", picture, "npy", [npy(1, 0, 1), npy(0, 0, 0), npy(None)], multi
        ),
        "test",
    )
    first, second, pickled = samples_of(source)
    assert (
        source.info.multi_label
        and (first.labels, second.labels) == ((0, 2), ())
        and ".npy" in pickled
    )
    root = benchmark_layout(
        tmp_path / "pairs", picture, "txt", ["a\nb\n"], {"dataset_type.txt": "retrieval"}
    )
    assert opened(root, "test").read(0).texts == ("a", "b")
    with pytest.raises(UserError, match="label 3, but only 3 class names"):
        opened(benchmark_layout(tmp_path / "short", picture, "cls", ["3"], names))


def test_the_fingerprint_follows_content_not_place_or_time(tmp_path, pairs):
    before = opened(write_shards(tmp_path / "a", pairs, 10)).info.fingerprint
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    os.utime(tmp_path / "b/00001.tar", (1, 1))
    assert opened(tmp_path / "b").info.fingerprint == before
    write_shards(tmp_path / "b", [*pairs[:-1], (pairs[-1][0], pairs[-1][1].upper())], 10)
    assert opened(tmp_path / "b").info.fingerprint != before


def test_sources_of_different_layouts_mix_by_their_factors(tmp_path, pairs):
    spec = f"{write_shards(tmp_path / 'a', pairs[:4], 3)}::{write_table(tmp_path / 'b', pairs[4:])}"

    def source(factors):
        data = TrainDataConfig(train_data=spec, train_data_upsampling_factors=factors)
        return open_training_dataset(data, ReadConfig())

    assert pairs_of(source(None)) == pairs and source(None).locate(4)[1] == "line 2"
    counts = np.bincount(Sampler(source("3::1"), seed=0, batch_size=32).batch(0, 0))
    assert counts.tolist() == [3] * 4 + [1] * 20
    for wrong in ["1", "1::x", "0::0", "1::-1", "1::nan"]:
        with pytest.raises(UserError, match="needs 2 number"):
            source(wrong)
