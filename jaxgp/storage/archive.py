"""The container: a NumPy archive whose entry `structure` is JSON."""

import json
import os
import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Any

import numpy as np


class Refusal(ValueError):
    """Why a file cannot be loaded, in words that follow its name."""


def write(path: str | os.PathLike, structure: dict, arrays: dict[str, Any]) -> None:
    """Writes a draft in a private folder beside the file, and then moves it into place."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise ValueError(f"{os.fspath(path)} is not a file, so save will not replace it.")
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".saving-") as folder:
            draft = Path(folder, "draft")
            with draft.open("wb") as file:
                np.savez(file, structure=np.bytes_(json.dumps(structure)), **arrays)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(path)) from None


def read(path: str | os.PathLike) -> tuple[Any, dict[str, np.ndarray]]:
    """The structure and arrays of a file."""
    with open(path, "rb") as file:
        try:
            arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
            return json.loads(bytes(arrays.pop("structure"))), arrays
        except (zipfile.BadZipFile, EOFError, KeyError, OSError, RuntimeError, ValueError) as error:
            raise Refusal("is truncated or damaged, or was not written by jaxgp.save.") from error
