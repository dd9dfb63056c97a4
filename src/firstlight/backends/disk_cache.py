"""Object code on disk, so that a second process builds no kernel.

An entry is a checksum and then the code. Whatever goes wrong with one is a miss, never an error.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import stat
import tempfile
from pathlib import Path

from firstlight.diagnostics import warn_once

MAX_BYTES = 256 << 20
# Each shard keeps to its share of the limit, so that a write need not look at all entries.
_SHARDS = "0123456789abcdef"
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def directory() -> Path:
    """Raises OSError if there is no folder to put the cache in."""
    chosen = os.environ.get("FIRSTLIGHT_CACHE_DIR")
    if not chosen:
        import platformdirs

        try:
            # Without a home, platformdirs either raises or leaves the `~`, on which pathlib raises.
            chosen = str(
                Path(platformdirs.user_cache_dir("firstlight", appauthor=False)).expanduser()
            )
        except RuntimeError as error:
            reason = "there is no home folder to hold the cache; set FIRSTLIGHT_CACHE_DIR"
            raise FileNotFoundError(reason) from error
    return Path(chosen, "firstlight-kernels").absolute()


def key_of(*sources: object) -> str:
    """Hash everything that an entry depends on into its name."""
    return hashlib.sha256("\0".join(map(str, sources)).encode()).hexdigest()


def load(key: str) -> bytes | None:
    try:
        root = directory()
        path = root / key[0] / key
        if not _is_private(root):
            return None
        entry = path.read_bytes()
    except OSError:
        return None
    code = entry[_CHECKSUM_BYTES:]
    if entry[:_CHECKSUM_BYTES] != _checksum(key, code):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # trimming deletes the least recently used entries
    return code


def store(key: str, code: bytes) -> None:
    with contextlib.suppress(OSError):
        root = directory()
        root.mkdir(mode=0o700, parents=True, exist_ok=True)
        if _is_private(root):
            _write(root / key[0], key, code)


def _write(shard: Path, key: str, code: bytes) -> None:
    shard.mkdir(mode=0o700, exist_ok=True)
    descriptor, name = tempfile.mkstemp(prefix=f"{key}.", dir=shard)
    os.close(descriptor)
    temporary = Path(name)
    try:
        temporary.write_bytes(_checksum(key, code) + code)
        temporary.replace(shard / key)
    finally:
        temporary.unlink(missing_ok=True)
    # Listing a full shard costs more than a build, so trim only after about a 64th of its capacity
    # has been written. The key is a hash, and serves as the random number that decides.
    if int(key[-8:], 16) / 16**8 < 64 * len(code) * len(_SHARDS) / MAX_BYTES:
        _trim(shard)


def usage() -> tuple[int, int]:
    """Return the number of entries and their total bytes."""
    sizes = [info.st_size for name in _SHARDS for _, info in _entries(directory() / name)]
    return len(sizes), sum(sizes)


def clear() -> None:
    for name in _SHARDS:
        for path, _ in _entries(directory() / name):
            path.unlink(missing_ok=True)


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()


def _is_private(root: Path) -> bool:
    """Anyone who can write to the cache can run code in this process."""
    if not hasattr(os, "geteuid"):
        return True
    info = root.stat()
    if info.st_uid == os.geteuid() and not info.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return True
    warn_once(f"other users can write to {root}, so kernels are not cached there")
    return False


def _entries(shard: Path) -> list[tuple[Path, os.stat_result]]:
    """Also lists the temporary files that a killed process has left."""
    found = []
    for path in shard.glob("*"):
        with contextlib.suppress(FileNotFoundError):  # another process has removed it
            found.append((path, path.stat()))
    return found


def _trim(shard: Path) -> None:
    remaining = MAX_BYTES // len(_SHARDS)
    for path, info in sorted(_entries(shard), key=lambda entry: -entry[1].st_mtime_ns):
        remaining -= info.st_size
        if remaining < 0:
            path.unlink(missing_ok=True)
