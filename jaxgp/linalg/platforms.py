"""The one place where block sizes and algorithms are chosen for a platform."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

from jax import lax

T = TypeVar("T")


class Plan(NamedTuple):
    """How one platform likes its work cut up.

    Attributes:
        whole: The largest matrix that is factorised in one piece.
        tile: The least side of a tile of a larger one, the least that runs at full speed, and the
            greatest.
        leaf: The side of the blocks that a tile's factor is inverted from.
        eliminate: Whether those blocks are all that the platform's Cholesky routine is given.
        unroll: The most tiles a side that are swept by straight-line code instead of loops.
        batch: The largest matrix for which a batched routine beats a loop.
        solve: The largest triangular system that is solved in one call.
        entries: How many kernel values are computed at a time when rows are streamed.
        filtered: How many matrix entries are filtered side by side, over all chunks of a series.
        chunks_per_root: The most chunks that a series of length n is cut into, over √n.
    """

    whole: int
    tile: tuple[int, int, int]
    leaf: int
    eliminate: bool
    unroll: int
    batch: int
    solve: int
    entries: int
    filtered: int
    chunks_per_root: int


_GPU = Plan(
    whole=2048,
    tile=(2048, 2048, 4608),
    leaf=64,
    eliminate=False,
    unroll=8,  # cuBLAS then updates each tile in place, where a loop copies it in and out.
    batch=512,
    solve=2**31,
    entries=2**26,
    filtered=2**20,
    chunks_per_root=32,
)
PLANS = {
    "default": _GPU,
    # The TPU compiler unrolls factorisations and solves, so their size must be bounded.
    "tpu": _GPU._replace(tile=(1024, 1024, 1024), unroll=0, solve=2048, entries=2**24),
    "cpu": Plan(
        whole=192,
        tile=(128, 256, 512),
        leaf=32,
        eliminate=True,  # On larger blocks OpenBLAS wakes threads that spin and halve XLA's speed.
        unroll=0,
        batch=0,  # Batched LAPACK calls can deadlock in JAX 0.10.
        solve=2**31,
        entries=2**17,
        filtered=12_000,
        chunks_per_root=2,
    ),
}

# From this many terms a sum beats a product with a vector. Only a CPU tells them apart.
LONG_SUM = 100_000


def block_rows(n: int) -> int:
    """The height of a stored factor's block rows. It sets shapes, so all platforms share it."""
    return n if n <= 512 else even_split(n, max(384, -(-n // 6)))


def per_platform(function: Callable[[Any], T], choose: Callable[[Plan], Any]) -> T:
    """Returns `function(choose(plan))` for the platform that the program is compiled for.

    Where every platform makes the same choice, the function is traced only once.
    """
    choices = {platform: choose(plan) for platform, plan in PLANS.items()}
    default = choices["default"]
    others = {name: partial(function, c) for name, c in choices.items() if c != default}
    if not others:
        return function(default)
    return lax.platform_dependent(default=partial(function, default), **others)


def even_split(n: int, most: int) -> int:
    """The length of the fewest equal pieces, of about `most` or less, that cover `n`."""
    pieces = math.ceil(n / max(most, 1))
    return n if pieces <= 1 else 8 * math.ceil(n / pieces / 8)


class Tiling(NamedTuple):
    """How one matrix is swept: the side of its tiles, and the choices of `Plan` that apply."""

    side: int
    leaf: int = 0
    eliminate: bool = False
    unrolled: bool = False


def tiling(n: int, plan: Plan, *, hot: bool = False) -> Tiling:
    """Aims at eight tiles a side: fewer waste flops on the diagonal, and smaller ones run slowly.

    A `hot` sweep is expected to run many times, so it trades compile time for speed: it is tiled
    sooner, and may be unrolled.
    """
    if n <= plan.whole * (3 if hot else 5) // 3:
        return Tiling(n)
    least, fast, greatest = plan.tile
    wanted = min(max(math.ceil(n / 8), min(math.ceil(n / 4), fast), least), greatest)
    leaves = math.ceil(even_split(n, wanted) / plan.leaf)
    # A side is a whole number of leaves. Of those nearby, take the one that pads the least.
    sides = [plan.leaf * (leaves + step) for step in ((0, 1, -1) if plan.eliminate else (0,))]
    side = min(filter(None, sides), key=lambda side: -n % side)
    return Tiling(side, plan.leaf, plan.eliminate, hot and n <= side * plan.unroll)
