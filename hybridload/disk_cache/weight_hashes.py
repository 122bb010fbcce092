"""Knows a file of weights by a hash of all its bytes, without making anyone wait for that hash.

A large file gets an *id* at once, from its version: its inode, size and times, which any write changes. Its hash is
then computed piece by piece, over as many runs as that takes. If a file with the same hash had an id before, as after a
copy or a move, that id takes over, and with it its entries. Two records in the cache folder remember this:

    version -> the id, the hash so far, and how many bytes that covers
    whole hash -> the id

A small file is simply hashed at every load. So is one whose times may miss a write, as on tmpfs.
"""

import hashlib
import os
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from hybridload import system
from hybridload.disk_cache.cache_folder import CacheFolder
from hybridload.formats.stored import MappedFile

_SMALL = 2**24  # bytes
_PIECE = 2**22  # bytes
_PIECES_PER_RECORD = 256
_RECORD = struct.Struct("<32s32sQ")


def hash_of(*values: object) -> bytes:
    """Returns the SHA-256 of some values' `repr`."""
    return hashlib.sha256(repr(values).encode()).digest()


def _whole_hash(file: MappedFile) -> bytes:
    """Hashes a file on all cores. One that can no longer be read by its path shares its result with no other."""

    def hash_piece(start: int) -> bytes:
        return hashlib.sha256(system.read_once(file.path, file.identity, start, _PIECE)).digest()

    try:
        with ThreadPoolExecutor(system.default_threads()) as pool:
            return hash_of(*pool.map(hash_piece, range(0, file.size, _PIECE)))
    except OSError:
        return os.urandom(32)


def _wait_for_tick(changed_ns: int) -> None:
    """Waits until a further write would give a file another time. Coarse clocks, as FAT's, have round times."""
    tick = 2.0 if changed_ns % 10**7 == 0 else 0.02
    time.sleep(max(0.0, tick - abs(time.time() - changed_ns / 1e9)))


class HashedFile:
    """A file of weights, with an `id` that only files with the same bytes have."""

    def __init__(self, file: MappedFile, folder: CacheFolder) -> None:
        self._file, self._mapping, self._folder = file, file.mapping, folder
        self._path, version = file.path.absolute(), file.mapping.version()
        self._secret = self.id = hash_of("version of a file", version)
        self._hash, self._hashed = bytes(32), 0
        self._needs_records = file.size > _SMALL and not system.may_change_unnoticed(self._path)
        if not self._needs_records:
            self.id, self._hashed = _whole_hash(file), file.size
        elif (record := folder.read(self._secret)) is not None:
            self.id, self._hash, self._hashed = _RECORD.unpack(record.data)
        elif version:
            system.write_back(self._path)
            _wait_for_tick(version[3])
        self._recorded = self._hashed

    @property
    def is_untouched(self) -> bool:
        """Whether the file has stayed as it was opened. If not, its id means nothing any more."""
        return self._mapping.version() is not None

    @property
    def is_hashed(self) -> bool:
        return self._hashed == self._file.size

    @property
    def records(self) -> list[bytes]:
        """The secrets of its records, which should stay as long as any entry of its model."""
        return [self._secret, self._whole_secret] if self._needs_records else []

    @property
    def _whole_secret(self) -> bytes:
        return hash_of("hash of a file", self._hash, self._file.size)

    def hash_piece(self) -> None:
        """Hashes one more piece. Raises an OSError if the file is gone or has changed, or the folder fails."""
        piece = system.read_once(self._path, self._file.identity, self._hashed, _PIECE)
        if not self.is_untouched:
            raise OSError(f"{self._path} has changed")
        chained = hashlib.sha256(self._hash)
        chained.update(piece)
        self._hash, self._hashed = chained.digest(), self._hashed + len(piece)
        if self.is_hashed and (earlier := self._folder.read(self._whole_secret)) is not None:
            self.id = earlier.tobytes()
        if self.is_hashed or self._hashed - self._recorded >= _PIECES_PER_RECORD * _PIECE:
            self.record()

    def record(self) -> None:
        """Writes down how far the hash has come, if that is news."""
        if self._hashed > self._recorded:
            records = {self._secret: _RECORD.pack(self.id, self._hash, self._hashed)}
            if self.is_hashed:
                records[self._whole_secret] = self.id
            self._folder.write({secret: [np.frombuffer(data, np.uint8)] for secret, data in records.items()})
            self._recorded = self._hashed
