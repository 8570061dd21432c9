"""Write MFCCs for the Free Spoken Digit Dataset: python mfcc.py RECORDINGS OUT.h5

Recordings are named DIGIT_SPEAKER_INDEX.wav, and indices 0 to 4 are the official test set.
"""

import sys
from pathlib import Path

import h5py
import numpy as np
from scipy.fft import dct
from scipy.io import wavfile

BANDS, COEFFICIENTS, FFT_SIZE = 26, 13, 512


def mfcc(rate: int, sound: np.ndarray) -> np.ndarray:
    """(frames, 39): 13 cepstral coefficients every 10 ms, with their first and second differences."""
    window, hop = rate // 40, rate // 100
    sound = np.pad(sound[1:] - 0.97 * sound[:-1], window)
    frames = np.lib.stride_tricks.sliding_window_view(sound, window)[window // 2 : -window // 2 : hop]
    power = np.abs(np.fft.rfft(frames * np.hamming(window), max(FFT_SIZE, window))) ** 2
    mel = np.log1p(np.linspace(0, rate / 2, power.shape[1]) / 700)
    centres = np.linspace(0, mel[-1], BANDS + 2)
    triangles = np.maximum(1 - np.abs(mel[:, None] - centres[1:-1]) / centres[1], 0)
    cepstra = dct(np.log(power @ triangles + 1), norm="ortho")[:, :COEFFICIENTS]
    cepstra[:, 0] -= cepstra[:, 0].max()  # loudness says nothing of the word
    slopes = np.gradient(cepstra, axis=0)
    return np.hstack([cepstra, slopes, np.gradient(slopes, axis=0)]).astype(np.float32)


def main(folder: Path, output: Path) -> None:
    paths = sorted(folder.glob("*_*_*.wav"))
    if not paths:
        sys.exit(f"{folder} has no recordings")
    items = [mfcc(rate, sound.astype(float)) for rate, sound in map(wavfile.read, paths)]
    with h5py.File(output, "w") as file:
        file["descriptors"], file["offsets"] = np.concatenate(items), np.cumsum([0, *map(len, items)])
        file["names"] = [f"{'test' if int(p.stem.split('_')[-1]) < 5 else 'train'}/{p.stem}" for p in paths]
        file["labels"] = [path.stem.split("_")[0] for path in paths]


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
