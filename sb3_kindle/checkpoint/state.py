"""Kindle's own state as a versioned file that loads without running any code."""

import glob
import io
import os
import pickle
import shutil
import time
import uuid
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from enum import ReprEnum
from pathlib import Path
from typing import IO, Any

import filelock
import numpy as np
import torch as th

FORMAT_VERSION = 4
OLDEST_VERSION = 2
STALE_DRAFT_SECONDS = 3600
# What zipfile raises, depending on the field that is corrupt.
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, OverflowError)
_ARRAY, _SCALAR, _SET = ":array:", ":scalar:", ":set:"
_PLAIN = (type(None), bool, int, float, complex, str, bytes, th.dtype, th.device)


def pack(value: Any) -> Any:
    """The same data in the types that ``torch.load(weights_only=True)`` accepts."""
    if isinstance(value, (np.ndarray, np.number, np.bool_)):
        return {_ARRAY if isinstance(value, np.ndarray) else _SCALAR: th.from_numpy(np.array(value))}
    if isinstance(value, dict):
        return {_pack_key(key): pack(entry) for key, entry in value.items()}
    if isinstance(value, set):
        return {_SET: [_pack_key(entry) for entry in value]}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map(pack, value))
    return value if isinstance(value, th.Tensor) else _pack_key(value)


def _pack_key(key: Any) -> Any:
    if isinstance(key, tuple):
        return tuple(map(_pack_key, key))
    key = key.value if isinstance(key, ReprEnum) else key
    key = key.item() if isinstance(key, np.generic) else key
    if type(key) not in _PLAIN:
        raise ValueError(
            f"A state_dict() holds a {type(key).__name__}, with which the file could not be loaded again. "
            "Return arrays, tensors, numbers and text, in lists, sets and dicts."
        )
    return key


def unpack(value: Any, device: th.device | str = "cpu") -> Any:
    """The inverse of :func:`pack`, with tensors on a device."""
    if isinstance(value, dict):
        if _ARRAY in value:
            return value[_ARRAY].cpu().numpy().copy()
        if _SCALAR in value:
            return value[_SCALAR].cpu().numpy()[()]
        return set(value[_SET]) if _SET in value else {key: unpack(entry, device) for key, entry in value.items()}
    if isinstance(value, (list, tuple)):
        return type(value)(unpack(entry, device) for entry in value)
    return value.to(device) if isinstance(value, th.Tensor) else value


def seal(kind: str, state: dict[str, Any]) -> dict[str, Any]:
    """State with its kind and format version, ready for ``torch.save``."""
    return {"sb3_kindle": kind, "format_version": FORMAT_VERSION, "state": pack(state)}


def unseal(kind: str, sealed: Any, source: str) -> dict[str, Any]:
    """The inverse of :func:`seal`. The state is in the format that it names as its ``format_version``.

    :param source: Names the state in messages.
    """
    if not isinstance(sealed, dict) or sealed.get("sb3_kindle") != kind:
        raise ValueError(f"{source} is not the state of a Kindle {kind}. Load what a Kindle {kind} has saved.")
    version = sealed["format_version"]
    found = f"{source} has format version {version}"
    if version > FORMAT_VERSION:
        raise ValueError(f"{found}, newer than the {FORMAT_VERSION} that this sb3_kindle reads. Upgrade sb3_kindle.")
    if version < OLDEST_VERSION:
        fix = "Load it and save it once with sb3_kindle 0.1.0."
        raise ValueError(f"{found}, which this sb3_kindle no longer reads. {fix}")
    return unpack(sealed["state"]) | {"format_version": version}


def check_crcs(file: IO[bytes] | io.BufferedIOBase, source: str) -> None:
    """Compare each member of a zip with its CRC, which neither SB3 nor ``torch.load`` does. The position is kept.

    :param file: An SB3 zip, or a file from ``torch.save``, which is a zip too.
    :param source: Names the file in messages.
    """
    position = file.tell()
    try:
        with zipfile.ZipFile(file) as archive:
            corrupt_member = archive.testzip()
    except ZIP_ERRORS as error:
        raise ValueError(f"{source} is truncated, damaged or not a checkpoint. Use another copy of it.") from error
    if corrupt_member is not None:
        raise ValueError(f"{source} is damaged: its member {corrupt_member} fails the CRC check. Use another copy.")
    file.seek(position)


def read_sealed(content: bytes, source: str) -> Any:
    check_crcs(io.BytesIO(content), source)
    try:
        with th.serialization.safe_globals([bytes]):  # pickle spells b"" as a call
            return th.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except (RuntimeError, EOFError, OSError, ValueError, LookupError, pickle.UnpicklingError) as error:
        raise ValueError(f"{source} is truncated, damaged or not saved by Kindle. Use another copy of it.") from error


def _remove_abandoned_drafts(path: Path) -> None:
    """Remove the drafts that killed processes left in the directory of ``path``, whichever file they were saving."""
    for lock_path in path.parent.glob(f".*.{'[0-9a-f]' * 8}.part.lock"):
        # The operating system releases a lock when its process exits. filelock.Timeout is an OSError.
        with suppress(OSError):
            with filelock.FileLock(lock_path, timeout=0):
                lock_path.with_suffix("").unlink(missing_ok=True)
            lock_path.unlink()
    # Earlier releases wrote no lock file, so only the age shows that such a draft is not in use.
    for draft in path.parent.glob(f".{glob.escape(path.name)}.*.part"):
        with suppress(OSError):
            if time.time() - draft.stat().st_mtime > STALE_DRAFT_SECONDS:
                draft.unlink()


@contextmanager
def _reserve_draft(path: Path) -> Iterator[Path]:
    """Yield a unique temporary path next to ``path``, and hold the lock that marks it as in use."""
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.part")
    lock_path = draft.with_name(f"{draft.name}.lock")
    try:
        with filelock.FileLock(lock_path):
            yield draft
    finally:
        with suppress(OSError):
            lock_path.unlink()


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of ``path`` only once it has been written whole."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    _remove_abandoned_drafts(path)
    with _reserve_draft(path) as draft:
        try:
            with draft.open("w+b") as file:
                with suppress(OSError):  # there is no old file, or the file system has no permissions
                    shutil.copymode(path, draft)
                    if os.name == "posix":
                        os.chown(draft, -1, path.stat().st_gid)
                yield file
                file.flush()
                os.fsync(file.fileno())
        except BaseException:
            draft.unlink(missing_ok=True)
            raise
        try:
            draft.replace(path)
        except OSError as error:
            kept = draft.rename(path.with_stem(f"{path.stem}.{uuid.uuid4().hex[:8]}"))
            message = f"{path} cannot be replaced ({error}). The new file is whole, and is kept as {kept}."
            raise type(error)(message) from error
