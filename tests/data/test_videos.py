import importlib
import io
from random import Random

import numpy as np
import pytest
from PIL import Image

from hvdclip.data.loader import Loader
from hvdclip.data.modalities.image import Augmentation, ImageTransform
from hvdclip.data.modalities.video import VideoTransform
from hvdclip.data.sample import BadSample
from tests.data.files import encode, noise, opened, sound, video, write_files, write_tar

FRAME = ImageTransform((8, 12))


def counter(count):
    """Frames whose brightness tells their number."""
    return [Image.new("RGB", (48, 32), (5 * n,) * 3) for n in range(count)]


def numbers(clips):
    return (clips.mean(axis=(2, 3, 4)) / 5).round().astype(int).tolist()


@pytest.mark.parametrize(
    "form", ["mp4 libx264", "mp4 mpeg4", "webm libvpx-vp9", "avi mpeg4", "frames"]
)
def test_views_take_evenly_spaced_frames(form):
    frames = counter(48)
    if form == "frames":
        content = tuple(encode(frame, "PNG") for frame in frames)
    else:
        content = video(frames, *form.split())
        with importlib.import_module("av").open(io.BytesIO(content)) as container:
            frames = [frame.to_image() for frame in container.decode(video=0)]
    played = np.stack([FRAME.transform(frame, None) for frame in frames])
    assert len(played) == 48 and len(np.unique(played, axis=0)) > 30
    clips = VideoTransform(FRAME, frames=4, views=2)(content, None)
    assert clips.dtype == np.uint8
    assert np.array_equal(clips, played[np.array([[3, 15, 27, 39], [9, 21, 33, 45]])])
    assert np.array_equal(VideoTransform(FRAME, frames=48)(content, None)[0], played)


def test_a_loader_forked_after_this_process_has_decoded_does_not_hang(tmp_path):
    content = video([frame.resize((640, 480)) for frame in counter(4)])
    write_files(tmp_path, {"0.mp4": content, "0.txt": "a"})
    expected = (transform := VideoTransform(FRAME, frames=2))(content, None)
    with Loader(opened(tmp_path), transform, workers=1) as loader:
        assert np.array_equal(loader.submit([0]).result(timeout=60).inputs[0], expected)


def test_training_draws_a_frame_from_each_segment():
    content = video(counter(48))
    drawn = np.array(
        [numbers(VideoTransform(FRAME, 4)(content, Random(seed)))[0] for seed in range(12)]
    )
    assert (drawn // 12 == range(4)).all() and len(np.unique(drawn)) > 20


def test_a_short_video_repeats_its_frames():
    assert numbers(VideoTransform(FRAME, frames=4)(video(counter(2)), None)) == [[0, 0, 1, 1]]


def test_the_frames_of_a_view_share_their_crop():
    frame = ImageTransform((8, 8), augmentation=Augmentation(scale=(0.2, 0.5)))
    first, second = VideoTransform(frame, frames=3, views=2)((encode(noise(0)),) * 6, Random(0))
    assert (first == first[0]).all() and (first != second).any()


def test_broken_videos_are_bad_samples(tmp_path):
    whole = video([noise(n, (48, 32)) for n in range(20)])
    playlist = f"ffconcat version 1.0\nfile {write_files(tmp_path, {'a.mp4': whole})}/a.mp4\n"
    for content, reason in [
        (b"", "empty"),
        ((), "no frames"),
        (whole[: len(whole) // 2], "cannot be decoded"),
        (playlist.encode(), "cannot be decoded"),
        (sound(np.zeros(99), 8000), "cannot be decoded"),
    ]:
        with pytest.raises(BadSample, match=reason):
            VideoTransform(FRAME)(content, None)


def test_video_files_and_frame_folders_in_every_layout(tmp_path):
    clip, frames = video(counter(3)), tuple(encode(frame) for frame in counter(11))
    write_files(tmp_path / "frames/run/v.1", {f"f{n}.jpg": frame for n, frame in enumerate(frames)})
    tables = {
        "a.csv": "filepath,title\nfiles/run/v.mp4,x\n",
        "b.csv": "video,label\nframes/run/v.1,run\n",
    }
    write_files(tmp_path, tables | {"files/run/v.mp4": clip, "files/run/thumbnail.jpg": frames[0]})
    write_tar(tmp_path / "0.tar", {"v.jpg": frames[0], "v.mp4": clip, "v.txt": "x"})
    for name, content in {
        "files": clip,
        "a.csv": clip,
        "0.tar": clip,
        "frames": frames,
        "b.csv": frames,
    }.items():
        source = opened(tmp_path / name, modality="video")
        assert (len(source), source.info.modality, source.read(0).content) == (1, "video", content)
        assert source.info.classes == ("run",) or source.read(0).texts == ("x",)
