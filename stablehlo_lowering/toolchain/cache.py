"""A store of compiled kernels that processes share, and that can only ever miss."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

DEFAULT_LIMIT = 1 << 30

_SHARDS = 256  # One folder for each first byte of a key.
_SUFFIX = ".kernel"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class DiskCache:
    """Maps digests to bytes, in at most `limit` bytes; the least recently used go first.

    Each shard keeps to its share of the limit, so a write never has to scan the whole cache.
    """

    def __init__(self, directory: Path, limit: int = DEFAULT_LIMIT) -> None:
        self.directory = directory
        self.limit = limit

    def get(self, key: bytes) -> bytes | None:
        path = self._path(key)
        try:
            with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                # Entries are code that we go on to run, so only our own count.
                if os.fstat(file.fileno()).st_uid != os.geteuid():
                    return None
                checksum, value = file.read(_CHECKSUM_BYTES), file.read()
        except OSError:
            return None
        if checksum != _checksum(key, value):
            return None
        with contextlib.suppress(OSError):
            os.utime(path)
        return value

    def put(self, key: bytes, value: bytes) -> None:
        path = self._path(key)
        entry = _checksum(key, value) + value
        room = self.limit // _SHARDS - len(entry)
        if room < 0:
            return
        with contextlib.suppress(OSError):
            self.directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            path.parent.mkdir(mode=0o700, exist_ok=True)
            _shrink(path.parent, room)
            # If we die here, the staged file is evicted in its turn like any entry.
            descriptor, staged = tempfile.mkstemp(suffix=_SUFFIX, dir=path.parent)
            try:
                with open(descriptor, "wb") as file:
                    file.write(entry)
                os.replace(staged, path)
            except OSError:
                os.unlink(staged)

    def size(self) -> int:
        """The bytes that the entries take now."""
        shards = self.directory.glob("[0-9a-f][0-9a-f]")
        return sum(size for shard in shards for _, size, _ in _entries(shard))

    def _path(self, key: bytes) -> Path:
        return self.directory / key[:1].hex() / (key[1:].hex() + _SUFFIX)


def _checksum(key: bytes, value: bytes) -> bytes:
    return hashlib.sha256(key + value).digest()


def _entries(shard: Path) -> list[tuple[int, int, Path]]:
    """The last use, size and path of each entry."""
    entries = []
    for path in shard.glob("*" + _SUFFIX):
        with contextlib.suppress(FileNotFoundError):  # Another process has just evicted it.
            status = path.stat()
            entries.append((status.st_mtime_ns, status.st_size, path))
    return entries


def _shrink(shard: Path, room: int) -> None:
    for _, size, path in sorted(_entries(shard), reverse=True):
        room -= size
        if room < 0:
            path.unlink(missing_ok=True)
