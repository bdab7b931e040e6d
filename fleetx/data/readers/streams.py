"""A remote file's bytes, as if no connection ever broke."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from fleetx.common.errors import InputError, UnreachableError
from fleetx.common.heartbeat import heartbeat
from fleetx.common.urls import UrlPath, revealed
from fleetx.data.readers.stores import Connection, Entry, RefusedError, Store

_OVERLAP = 256  # bytes that a new connection reads again, to compare them
_FIRST_BLOCK, _SMALLEST_BLOCK = 1 << 20, 1 << 12  # bytes


class RemoteFile(UrlPath):
    """One version of a file. It is read with `stream`, and never as a local path."""

    store: Store
    entry: Entry

    @classmethod
    def of(cls, store: Store, entry: Entry) -> "RemoteFile":
        file = cls(store.path_of(entry.key))
        file.store, file.entry = store, entry
        return file

    @property
    def stamp(self) -> list[object]:
        """Equal only for the same content, as far as the server tells. It outlives a signature."""
        _, size, version = self.entry
        if '"' not in version:  # unlike an ETag, a time cannot tell two queries' answers apart
            version += revealed(self.store.url).partition("?")[2]
        return [str(self), self.store.url.partition("::")[2], size, version]

    @contextmanager
    def stream(self) -> Iterator[io.BufferedReader]:
        """The block ends well only if all that it read was of this version."""
        reader: Any = _Reader(self)
        with io.BufferedReader(reader, 1 << 16) as buffered:
            buffered.peek()  # the first response tells whether it can seek
            try:
                yield buffered
            except Exception:  # a parser may have taken the connection's fault for the file's
                reader.check()
                raise
            reader.check()


class _Reader(io.RawIOBase):
    def __init__(self, file: RemoteFile) -> None:
        self._file, self._store, self._size = file, file.store, file.entry.size
        self._connection: Connection | None = None
        self._failure: InputError | None = None
        self._position = 0  # of the caller
        self._block, self._start = b"", 0  # the latest that arrived, and its position
        self._block_bytes, self._can_seek = _FIRST_BLOCK, True

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._can_seek

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size or 0)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        """Fills it, so that what a caller peeks at does not depend on the network."""
        target, done = memoryview(buffer).cast("B"), 0
        while done < len(target) and (self._size is None or self._position < self._size):
            if not 0 <= self._position - self._start < len(self._block) and not self._advance():
                break
            part = memoryview(self._block)[self._position - self._start :][: len(target) - done]
            target[done : done + len(part)] = part
            done, self._position = done + len(part), self._position + len(part)
        return done

    def close(self) -> None:
        self._disconnect()
        super().close()

    def check(self) -> None:
        if self._failure:
            raise self._failure from None
        with suppress(RefusedError):  # a signature may expire during the last response
            if self._store.retrying(self._file, lambda: self._store.has_changed(self._file.entry)):
                raise self._changed() from None

    def _advance(self) -> bool:
        """To the block at the caller's position. False at the end."""
        if jump := self._position - self._start - len(self._block):
            self._disconnect()
            self._block, self._start = b"", self._position
            if abs(jump) > self._block_bytes:  # else the next bytes are likely to be wanted too
                self._block_bytes = min(self._block_bytes, _FIRST_BLOCK)
        try:
            block = self._store.retrying(self._file, self._next_block)
        except InputError as error:
            advice = f". fleetx gave up after {self._position:,} bytes; run the same command again"
            is_broken = isinstance(error, UnreachableError)
            self._failure = UnreachableError(f"{error}{advice}") if is_broken else error
            raise self._failure from None
        kept = self._block[-_OVERLAP:]
        self._block, self._start = kept + block, self._position - len(kept)
        self._block_bytes = min(2 * self._block_bytes, self._store.block_bytes)
        heartbeat.beat()
        return bool(block)

    def _next_block(self) -> bytes:
        try:
            connection = self._connection or self._connect()
            block = connection.read(self._block_bytes)
            if not block and self._size is not None:
                raise EOFError("the response ended early")
            return block
        except Exception:
            self._disconnect()
            # A bad line may never carry a large block.
            self._block_bytes = max(self._block_bytes // 8, _SMALLEST_BLOCK)
            raise

    def _connect(self) -> Connection:
        """A server that cannot send a part starts again, and what was read is skipped."""
        known = self._block[-_OVERLAP:]
        self._connection = self._store.connect(self._file.entry, self._position - len(known))
        if not self._connection:
            raise self._changed()
        read, _, at, self._can_seek = self._connection
        again = b""
        while at < self._position:
            if not (skipped := read(min(self._position - at, self._store.block_bytes))):
                raise EOFError("the response ended early")
            at, again = at + len(skipped), (again + skipped)[-_OVERLAP:]
            heartbeat.beat()
        if not again.endswith(known):
            raise self._changed()
        return self._connection

    def _disconnect(self) -> None:
        if connection := self._connection:
            self._connection = None
            with suppress(Exception):
                connection.close()

    def _changed(self) -> InputError:
        return InputError(
            f"{self._file} changed while it was being read; try again once it is complete"
        )
