"""FarmHash's `Fingerprint64`, and TensorFlow's way of chaining two, as compiled kernels."""

from typing import Any

import numpy as np

from estimators.data.compiled import array_kernel, loader, subroutine

_U = np.uint64
_K0, _K1, _K2 = _U(0xC3A5C85C97CB3127), _U(0xB492B66FBE98F273), _U(0x9AE16A3B2F90404F)
_CHAIN = _U(0xC6A4A7935BD1E995)

_load8, _load32, _load64 = loader(8), loader(32), loader(64)


@subroutine
def _rotate(x: Any, bits: int) -> Any:
    return (x >> _U(bits)) | (x << _U(64 - bits))


@subroutine
def _mix(x: Any) -> Any:
    return x ^ (x >> _U(47))


@subroutine
def _pair(u: Any, v: Any, multiplier: Any) -> Any:
    return _mix((v ^ _mix((u ^ v) * multiplier)) * multiplier) * multiplier


@subroutine
def _up_to_16(at: int, size: int) -> Any:
    multiplier = _K2 + _U(2 * size)
    if size >= 8:
        a, b = _load64(at) + _K2, _load64(at + size - 8)
        return _pair(_rotate(b, 37) * multiplier + a, (_rotate(a, 25) + b) * multiplier, multiplier)
    if size >= 4:
        return _pair(_U(size) + (_load32(at) << _U(3)), _load32(at + size - 4), multiplier)
    if size == 0:
        return _K2
    y = _load8(at) + (_load8(at + size // 2) << _U(8))
    z = _U(size) + (_load8(at + size - 1) << _U(2))
    return _mix(y * _K2 ^ z * _K0) * _K2


@subroutine
def _up_to_64(at: int, size: int) -> Any:
    multiplier, end = _K2 + _U(2 * size), at + size
    a, b = _load64(at) * (_K1 if size <= 32 else _K2), _load64(at + 8)
    c, d = _load64(end - 8) * multiplier, _load64(end - 16) * _K2
    y = _rotate(a + b, 43) + _rotate(c, 30) + d
    z = _pair(y, a + _rotate(b + _K2, 18) + c, multiplier)
    if size <= 32:
        return z
    e, f = _load64(at + 16) * multiplier, _load64(at + 24)
    g, h = (y + _load64(end - 32)) * multiplier, (z + _load64(end - 24)) * multiplier
    return _pair(_rotate(e + f, 43) + _rotate(g, 30) + h, e + _rotate(f + a, 18) + g, multiplier)


@subroutine
def _absorb_32(at: int, a: Any, b: Any) -> tuple[Any, Any]:
    last = _load64(at + 24)
    a += _load64(at)
    middle = a + _load64(at + 8) + _load64(at + 16)
    return middle + last, _rotate(b + a + last, 21) + _rotate(middle, 44) + a


@subroutine
def _long(at: int, size: int) -> Any:
    y = _U(81) * _K1 + _U(113)
    x, z = _U(81) * _K2 + _load64(at), _mix(y * _K2 + _U(113)) * _K2
    v0 = v1 = w0 = w1 = _U(0)
    multiplier, nine = _K1, _U(1)
    blocks = (size - 1) // 64
    for block in range(blocks + 1):
        start = at + 64 * block
        if block == blocks:  # The last round takes the last 64 bytes, with other constants.
            start, multiplier, nine = at + size - 64, _K1 + ((z & _U(0xFF)) << _U(1)), _U(9)
            w0 += _U((size - 1) & 63)
            v0 += w0
            w0 += v0
        x = (_rotate(x + y + v0 + _load64(start + 8), 37) * multiplier) ^ (w1 * nine)
        y = _rotate(y + v1 + _load64(start + 48), 42) * multiplier + v0 * nine + _load64(start + 40)
        z = _rotate(z + w0, 33) * multiplier
        v0, v1 = _absorb_32(start, v1 * multiplier, x + w0)
        w0, w1 = _absorb_32(start + 32, z + w1, y + _load64(start + 16))
        x, z = z, x
    low, high = _pair(v0, w0, multiplier), _pair(v1, w1, multiplier)
    return _pair(low + _mix(y) * _K0 + z, high + x, multiplier)


@array_kernel
def fingerprints(data: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Returns the `uint64` fingerprint of each `data[offsets[i]:offsets[i + 1]]`."""
    hashes = np.empty(len(offsets) - 1, np.uint64)
    base = np.int64(data.ctypes.data)
    for i in range(len(hashes)):
        at, size = base + offsets[i], int(offsets[i + 1] - offsets[i])
        if size <= 16:
            hashes[i] = _up_to_16(at, size)
        else:
            hashes[i] = _up_to_64(at, size) if size <= 64 else _long(at, size)
    return hashes


@array_kernel
def chain_products(
    left: np.ndarray,
    left_offsets: np.ndarray,
    right: np.ndarray,
    right_offsets: np.ndarray,
    chained: np.ndarray,
) -> None:
    """Fills `chained` with each `uint64` in a row of `left`, chained to each in that of `right`."""
    filled = 0
    for row in range(len(left_offsets) - 1):
        for i in range(left_offsets[row], left_offsets[row + 1]):
            for j in range(right_offsets[row], right_offsets[row + 1]):
                mixed = (left[i] ^ _CHAIN ^ (_mix(right[j] * _CHAIN) * _CHAIN)) * _CHAIN
                chained[filled] = _mix(_mix(mixed) * _CHAIN)
                filled += 1
