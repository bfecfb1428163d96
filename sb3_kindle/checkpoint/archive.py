"""An SB3 zip with one more member: the agent's life."""

import io
import json
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch as th
from stable_baselines3.common.save_util import open_path

from sb3_kindle.checkpoint.bytecode import objects_without_foreign_code
from sb3_kindle.checkpoint.state import check_crcs, read_sealed, replacing, seal, unseal

# Not ".pth", which SB3 would take for the weights of a module.
LIFE_MEMBER = "kindle_life.pt"

type Location = str | Path | io.BufferedIOBase


def write_checkpoint(location: Location, save_sb3_zip: Callable[[Any], None], life: dict[str, Any]) -> None:
    """Write a checkpoint. At a path, the previous one stays whole until the new one is."""
    opened: Any = nullcontext(location)
    if isinstance(location, (str, Path)):
        path = Path(location)
        opened = replacing(path if path.suffix else Path(f"{path}.zip"))
    with opened as file:
        # Adding to a zip means reading it, which a caller's stream may not allow.
        target = file if file.readable() and file.seekable() else io.BytesIO()
        save_sb3_zip(target)
        with zipfile.ZipFile(target, "a") as archive, archive.open(LIFE_MEMBER, "w", force_zip64=True) as member:
            th.save(seal("model", life), member)
        if target is not file:
            file.write(target.getvalue())


def _describe_location(location: Location) -> str:
    return f"The file {location}" if isinstance(location, (str, Path)) else "The stream"


@contextmanager
def open_verified(location: Location) -> Iterator[io.BufferedIOBase]:
    """Open an SB3 zip or a file from ``torch.save`` for reading. As in SB3, a path may omit ``.zip``.

    A caller's stream is left open.

    :raises ValueError: If the file is truncated, or a member fails its CRC check.
    """
    file = open_path(location, "r", suffix="zip")
    try:
        check_crcs(file, _describe_location(location))
        yield file
    finally:
        if isinstance(location, (str, Path)):
            file.close()


def read_checkpoint(location: Location) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """The life, the model's attributes as JSON, and stand-ins for those that hold another Python's bytecode.

    The life is read first, so that a wrong file is refused before SB3 unpickles any of it.
    """
    source = _describe_location(location)
    with open_verified(location) as file, zipfile.ZipFile(file) as archive:
        if LIFE_MEMBER not in archive.namelist():
            raise ValueError(f"{source} was not saved by Kindle. Load it with the algorithm that saved it.")
        life = unseal("model", read_sealed(archive.read(LIFE_MEMBER), source), source)
        settings = json.loads(archive.read("data"))
        system_info = archive.read("system_info.txt").decode()
    return life, settings, objects_without_foreign_code(settings, system_info)
