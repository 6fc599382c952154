"""`save` and `load`: one NumPy archive, with the structure as JSON and no pickle.

A solver's factorisation is not stored. Loading conditions the model on its data again, which keeps
files O(n) and lets solvers change without a new format.
"""

import os
from typing import Any

import numpy as np

from jaxgp import GP, Fit, Posterior
from jaxgp.acquisition import Search
from jaxgp.extend import is_traced
from jaxgp.storage import archive, probes, version_1
from jaxgp.storage.archive import Refusal
from jaxgp.storage.nodes import Reader, Writer

VERSION = 2
Saved = GP | Posterior | Fit | Search


def save(path: str | os.PathLike, obj: Saved) -> None:
    """Writes a model, posterior, fit or search to exactly this path, whole or not at all.

    It holds the structure, values, marks and data, with all their digits. It holds no code:
    functions, priors and classes of your own are stored by name, and given again to `load`. A file
    that is replaced keeps its permissions, and a symbolic link is followed.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     jaxgp.save(f"{folder}/model.npz", jaxgp.GP(kernels.RBF(2.0)))
    ...     jaxgp.load(f"{folder}/model.npz").kernel
    RBF(lengthscale=2, variance=1)
    """
    if not isinstance(obj, Saved):
        raise TypeError(
            "save(path, obj) takes a GP, Posterior or Fit, or a Search, but obj is a "
            f"{type(obj).__name__}."
        )
    if is_traced(obj):
        raise TypeError("obj is traced, so it has no values. Call save outside jit, grad and vmap.")
    if np.any(getattr(obj, "overflowed", False)):
        raise ValueError("This posterior lost rows when a traced update outgrew its capacity.")
    writer = Writer()
    node = writer.encode(obj, type(obj).__name__.lower())
    probe = writer.encode(probes.record(obj), "probe") if writer.needs else None
    structure = {"format": "jaxgp", "version": VERSION, "needs": writer.needs, "object": node}
    archive.write(path, structure | {"probe": probe}, writer.arrays)


def _decode(structure: Any, arrays: dict[str, np.ndarray], like: GP | None) -> Any:
    match structure:
        case {"format": "jaxgp", "version": int(version)} if version > VERSION:
            raise Refusal(
                f"has format version {version}, newer than the {VERSION} that this jaxgp reads. "
                "Upgrade jaxgp."
            )
        case {"format": "jaxgp", "needs": [_, *_] as needs} if like is None:
            raise Refusal(
                f"needs code of your own: {'; '.join(map(str, needs))}. Build the model as you "
                "did before, and call load(path, like=gp)."
            )
        case {"format": "jaxgp", "version": 1, "object": node}:
            migration = version_1.Migration(node, arrays)
            return migration.finish(Reader(migration.arrays, like).decode(migration.node))
        case {"format": "jaxgp", "version": 2, "object": node}:
            reader = Reader(arrays, like)
            obj, probe = reader.decode(node), reader.decode(structure.get("probe"), None, "probe")
            if probe is not None:
                probes.require_same(obj, probe)
            return obj


def load(path: str | os.PathLike, *, like: GP | None = None) -> Any:
    """Reads what `save` wrote. It runs no code from the file, and imports nothing that it names.

    A posterior or fit is conditioned on its data again, at the cost of one call of `posterior`.

    Args:
        path: The file.
        like: For a model with functions, networks, priors or classes of your own: a `GP` built in
            the same way. Only that code is taken from it; values and weights come from the file.

    Returns:
        The `GP`, `Posterior`, `Fit` or `Search`.

    Raises:
        ValueError: If the file is truncated, foreign or newer, or needs code that `like` lacks or
            that computes something else.
    """
    if like is not None and not isinstance(like, GP):
        raise TypeError(f"like must be a jaxgp.GP, but is a {type(like).__name__}.")
    try:
        obj = _decode(*archive.read(path), like)
        if not isinstance(obj, Saved):
            raise Refusal("was not written by jaxgp.save.")
    except Refusal as error:
        raise ValueError(f"{os.fspath(path)} {error}") from error.__cause__
    return obj
