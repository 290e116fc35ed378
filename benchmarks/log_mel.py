"""Our batched log-mel features against transformers' `ClapFeatureExtractor`, on one thread.

python benchmarks/log_mel.py
"""

import time

import numpy as np
import torch
from transformers import ClapFeatureExtractor
from tux_paint_speech import recordings

from hvdclip.data.modalities.audio import AudioTransform
from hvdclip.models.hf.log_mel import LogMel

CLIPS = 32


def fastest(work):
    """The result, and the least CPU time of three calls."""
    times = []
    for _ in range(3):
        started = time.process_time()
        result = work()
        times.append(time.process_time() - started)
    return result, min(times)


def compare(truncation: str, clips: list[np.ndarray]) -> None:
    extractor = ClapFeatureExtractor(truncation=truncation)
    log_mel = LogMel(extractor)
    theirs, their_time = fastest(lambda: extractor(clips, sampling_rate=48_000)["input_features"])
    ours, our_time = fastest(lambda: log_mel(torch.from_numpy(np.stack(clips))))
    errors = np.abs(ours.numpy() - np.stack(theirs)[:, 0])
    print(
        f"{truncation}: {our_time / CLIPS * 1e3:.1f} ms a clip against "
        f"{their_time / CLIPS * 1e3:.1f} ({their_time / our_time:.1f} times as fast); they differ "
        f"by {errors.mean():.0e} dB on average and {errors.max():.0e} dB at most"
    )


def main() -> None:
    torch.set_num_threads(1)
    prepare = AudioTransform(48_000, 10)
    clips = [prepare(path.read_bytes(), None) for path, _ in recordings("fr")[::20][:CLIPS]]
    for truncation in ("rand_trunc", "fusion"):
        compare(truncation, clips)


if __name__ == "__main__":
    main()
