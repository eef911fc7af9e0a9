"""Fourier transforms as matmuls with tables of cosines and sines, and the short-time transform.

They are in true float32 at every precision, as under `autocast`: the weak frequencies of a
spectrum lie far below the rounding of fp16 and TF32.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

from poros_py.converters.float32_matmul import float32_matmul
from poros_py.converters.overlap_add import overlap_add
from poros_py.network import Unsupported
from poros_py.network.registry import decomposition

aten = torch.ops.aten

MAX_LENGTH = 2**16
MAX_DIRECT = 1024
"""The longest transform that is one matmul. A longer one is split into two by its factors."""

Parts = tuple[Tensor, ...]
"""A real part, and an imaginary one unless that is 0 or not wanted."""


def _turns(rows: int, columns: int, length: int, sign: int) -> tuple[Tensor, Tensor]:
    """The parts of `exp(sign * 2 pi i * row * column / length)`."""
    steps = torch.arange(rows)[:, None] * torch.arange(columns) % length
    # A table of fixed size is computed at compile time, so it can be in float64.
    is_fixed = all(isinstance(size, int) for size in (rows, columns, length))
    angles = steps.to(torch.float64 if is_fixed else torch.float32) * (sign * 2 * math.pi) / length
    # The sine of a half turn must be 0, or the phase of a real frequency is off by a whole turn.
    return angles.cos().float(), angles.sin().float().masked_fill(steps * 2 % length == 0, 0)


def _sums(parts: Parts, length: int, count: int, sign: int, is_real: bool = False) -> Parts:
    """The first `count` terms of the last axis's transform, as if padded to `length` with 0."""
    if not statically_known_true(length <= MAX_DIRECT):
        return _sums_by_factors(parts, length, count, sign, is_real)
    cos, sin = _turns(parts[0].shape[-1], count, length, sign)
    blocks = [[cos, sin], [-sin, cos]][: len(parts)]
    table = torch.cat([row[0] if is_real else torch.cat(row, 1) for row in blocks])
    sums = float32_matmul(torch.cat(parts, -1), table)
    return (sums,) if is_real else sums.unflatten(-1, (2, count)).unbind(-2)


def _sums_by_factors(parts: Parts, length: int, count: int, sign: int, is_real: bool) -> Parts:
    """One step of Cooley and Tukey's algorithm."""
    if not isinstance(length, int):
        raise Unsupported(f"the length of its transform varies, and can exceed {MAX_DIRECT}")
    rows = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    columns = length // rows
    if length > MAX_LENGTH or columns > MAX_DIRECT:
        raise Unsupported(
            f"its transform has length {length}; an engine takes up to {MAX_LENGTH}, "
            f"as a product of two factors of up to {MAX_DIRECT}"
        )
    padded = (F.pad(x, (0, length - x.shape[-1])) for x in parts)
    a, b = _sums(tuple(x.unflatten(-1, (rows, columns)).mT for x in padded), rows, rows, sign)
    cos, sin = _turns(columns, rows, length, sign)
    turned = ((a * cos - b * sin).mT, (a * sin + b * cos).mT)
    sums = _sums(turned, columns, columns, sign, is_real)
    return tuple(x.mT.flatten(-2)[..., :count] for x in sums)


def _along(parts: Parts, axis: int, length: int, sign: int, half: str | None) -> Parts:
    """The transform of one axis. `half` is the side, if any, that holds half a spectrum."""
    bins = length // 2 + 1
    wanted = bins if half == "input" else length
    parts = tuple(x.movedim(axis, -1) for x in parts)
    if not statically_known_true(parts[0].shape[-1] <= wanted):
        parts = tuple(x.narrow(-1, 0, torch.sym_min(x.shape[-1], wanted)) for x in parts)
    if half == "input":  # Each frequency stands for its mirror image too, unless it is its own.
        copies = 2.0 - (torch.arange(parts[0].shape[-1]) * 2 % length == 0).float()
        parts = tuple(x * copies for x in parts)
    sums = _sums(parts, length, bins if half == "result" else length, sign, half == "input")
    return tuple(x.movedim(-1, axis) for x in sums)


def _transform(
    x: Tensor,
    lengths: Sequence[int] | None,
    dims: Sequence[int] | None,
    norm: str | None,
    sign: int,
    half: str | None,
) -> Tensor:
    """Any of `torch.fft`'s transforms. `sign` is -1 for a forward one."""
    if x.dtype in (torch.float64, torch.complex128, torch.float16, torch.complex32):
        raise Unsupported("an engine computes Fourier transforms in float32 only")
    dims = list(range(-len(lengths or x.shape), 0) if dims is None else dims)
    sizes = [x.shape[axis] for axis in dims]
    if half == "input":
        sizes[-1] = 2 * (sizes[-1] - 1)
    sizes = [old if new == -1 else new for old, new in zip(sizes, lengths or sizes, strict=True)]
    parts: Parts = (x.real, x.imag) if x.is_complex() else (x.float(),)
    # The halved axis is the last of `dims`, and is transformed while the other side is real.
    order = range(len(dims)) if half == "input" else reversed(range(len(dims)))
    for index in order:
        is_last = index == len(dims) - 1
        parts = _along(parts, dims[index], sizes[index], sign, half if is_last else None)
    if norm == "ortho" or (norm == "forward") == (sign < 0):
        count = torch.full((), math.prod(sizes), dtype=torch.float32)
        parts = tuple(each / (count.sqrt() if norm == "ortho" else count) for each in parts)
    return parts[0] if half == "input" else torch.complex(*parts)


def _register(name: str, sign: int, half: str | None) -> None:
    @decomposition(getattr(aten, f"fft_{name}").default)
    def fft(x: Tensor, n: int | None = None, dim: int = -1, norm: str | None = None) -> Tensor:
        return _transform(x, None if n is None else [n], [dim], norm, sign, half)

    @decomposition(getattr(aten, f"fft_{name}2").default)
    def fft2(x: Tensor, s: Any = None, dim: Any = (-2, -1), norm: str | None = None) -> Tensor:
        return _transform(x, s, dim, norm, sign, half)

    @decomposition(getattr(aten, f"fft_{name}n").default)
    def fftn(x: Tensor, s: Any = None, dim: Any = None, norm: str | None = None) -> Tensor:
        return _transform(x, s, dim, norm, sign, half)


for _settings in (
    ("fft", -1, None),
    ("ifft", 1, None),
    ("rfft", -1, "result"),
    ("irfft", 1, "input"),
    ("hfft", -1, "input"),
    ("ihfft", 1, "result"),
):
    _register(*_settings)


def _norm(scaling: int, sign: int) -> str:
    """The `norm` for a kernel's scaling, which is by 1, by the root of the length, or by it."""
    return ("backward", "ortho", "forward")[scaling if sign < 0 else 2 - scaling]


@decomposition(aten._fft_c2c.default)
def complex_to_complex(x: Tensor, dim: list[int], scaling: int, forward: bool) -> Tensor:
    sign = -1 if forward else 1
    return _transform(x, None, dim, _norm(scaling, sign), sign, None)


@decomposition(aten._fft_r2c.default)
def real_to_complex(x: Tensor, dim: list[int], scaling: int, onesided: bool) -> Tensor:
    return _transform(x, None, dim, _norm(scaling, -1), -1, "result" if onesided else None)


@decomposition(aten._fft_c2r.default)
def complex_to_real(x: Tensor, dim: list[int], scaling: int, length: int) -> Tensor:
    return _transform(x, [*[-1] * len(dim[1:]), length], dim, _norm(scaling, 1), 1, "input")


def _window(window: Tensor | None, width: int | None, n_fft: int) -> Tensor:
    """The window in the middle of a frame."""
    window = torch.ones(width or n_fft) if window is None else window
    spare = n_fft - window.shape[0]
    return F.pad(window, (spare // 2, spare - spare // 2))


@decomposition(aten.stft.default)
def stft(
    x: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
    align_to_window: bool | None = None,
) -> Any:
    if align_to_window:
        x = F.pad(x, [(n_fft - (win_length or n_fft)) // 2] * 2)
    frames = x.unfold(-1, n_fft, hop_length or n_fft // 4) * _window(window, win_length, n_fft)
    is_half = not frames.is_complex() if onesided is None else onesided
    norm = "ortho" if normalized else None
    spectrum = _transform(frames, None, [-1], norm, -1, "result" if is_half else None).mT
    is_complex = frames.is_complex() if return_complex is None else return_complex
    return spectrum if is_complex else torch.view_as_real(spectrum)


@decomposition(aten.istft.default)
def istft(
    spectrum: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Tensor:
    hop, window = hop_length or n_fft // 4, _window(window, win_length, n_fft)
    norm, half = "ortho" if normalized else None, None if return_complex else "input"
    frames = _transform(spectrum.mT, [n_fft], [-1], norm, 1, half) * window
    envelope = overlap_add((window * window).expand(frames.shape[-2:]), hop)
    start, total = n_fft // 2 if center else 0, envelope.shape[0]
    end: Any = total - start if length is None else torch.sym_min(start + length, total)
    signal = overlap_add(frames, hop)[..., start:end] / envelope[start:end]
    return signal if length is None else F.pad(signal, (0, start + length - end))
