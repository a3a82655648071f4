"""A checksum for each block of a file, so that a reader can check the parts that it reads."""

import base64
import binascii
import builtins
from dataclasses import dataclass

import xxhash

from moeconv.experts import ceil_div

_DIGEST_BYTES = 8
_SMALLEST, _LARGEST = 2**12, 2**22


@dataclass(frozen=True)
class Blocks:
    bytes: int  # of each but the last
    xxh3_64: str  # their digests, joined, in base64

    @classmethod
    def blank(cls, block: int, size: int) -> "Blocks":
        """As long as those of a file of this size will be."""
        return cls(block, base64.b64encode(bytes(_DIGEST_BYTES * ceil_div(size, block))).decode())

    def digests(self, size: int) -> list[builtins.bytes] | None:
        """None if they cannot be those of a file of this size."""
        try:
            joined = base64.b64decode(self.xxh3_64, validate=True)
        except (binascii.Error, ValueError):
            return None
        sound = _SMALLEST <= self.bytes <= _LARGEST and not self.bytes & (self.bytes - 1)
        if not sound or len(joined) != _DIGEST_BYTES * ceil_div(size, self.bytes):
            return None
        return [joined[at : at + _DIGEST_BYTES] for at in range(0, len(joined), _DIGEST_BYTES)]


def block_size(size: int, pieces: int) -> int:
    """A power of two, at most a quarter of one of a file's equal pieces."""
    return min(max(1 << max(size // pieces // 8, 1).bit_length(), _SMALLEST), _LARGEST)


class BlockHasher:
    """Takes a file's bytes in order."""

    def __init__(self, block: int) -> None:
        self._block, self._left = block, block
        self._digest, self._done = xxhash.xxh3_64(), bytearray()

    def update(self, data: memoryview) -> None:
        while len(data) >= self._left:
            self._digest.update(data[: self._left])
            self._done += self._digest.digest()
            self._digest.reset()
            data, self._left = data[self._left :], self._block
        self._digest.update(data)
        self._left -= len(data)

    def finish(self) -> Blocks:
        last = self._digest.digest() if self._left < self._block else b""
        return Blocks(self._block, base64.b64encode(self._done + last).decode())
