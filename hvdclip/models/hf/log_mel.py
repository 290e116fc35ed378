"""The features of transformers' `ClapFeatureExtractor`, for a whole batch on the model's device."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

_FLOOR = 1e-10
_CPU_FRAMES = 1024  # A CPU is faster on as many frames as its cache holds.


class LogMel:
    def __init__(self, extractor: Any) -> None:
        self._window, self._hop = extractor.fft_window_size, extractor.hop_length
        # LAION's models with fusion were trained on HTK's mel scale, and the others on Slaney's.
        is_htk = extractor.truncation == "fusion"
        filters = torch.from_numpy(
            extractor.mel_filters if is_htk else extractor.mel_filters_slaney
        )
        highest = int(filters.any(1).nonzero().max())
        self._filters = filters[: highest + 1]

    def __call__(self, waveforms: Tensor) -> Tensor:
        """[rows, samples] to decibels of [rows, frames, bins], in the waveforms' type."""
        self._filters = self._filters.to(waveforms.device)
        filters = self._filters.to(waveforms.dtype)
        window = torch.hann_window(self._window, dtype=waveforms.dtype, device=waveforms.device)
        frames = waveforms.shape[1] // self._hop + 1
        rows = max(1, _CPU_FRAMES // frames) if waveforms.is_cpu else len(waveforms)
        # Power spans more orders of magnitude than float16 holds.
        with torch.autocast(waveforms.device.type, enabled=False):
            mel = torch.cat([self._power(x, window) @ filters for x in waveforms.split(rows)])
            return mel.clamp_(min=_FLOOR).log10_().mul_(10)

    def _power(self, waveforms: Tensor, window: Tensor) -> Tensor:
        spectra = torch.stft(waveforms, self._window, self._hop, window=window, return_complex=True)
        used = spectra.mT[..., : len(self._filters)]
        return used.real.square().addcmul_(used.imag, used.imag)
