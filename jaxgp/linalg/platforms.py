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
        tile: The smallest and largest side of a tile of a larger one.
        leaf: The largest block that goes to the platform's own Cholesky routine.
        batch: The largest matrix for which a batched routine beats a loop.
        solve: The largest triangular system that is solved in one call.
        entries: How many kernel values are computed at a time when rows are streamed.
        lanes: How many stretches of a time series are filtered side by side.
    """

    whole: int
    tile: tuple[int, int]
    leaf: int
    batch: int
    solve: int
    entries: int
    lanes: int


PLANS = {
    # leaf: on larger blocks OpenBLAS wakes threads that spin against XLA's and halve its speed.
    # batch: batched LAPACK calls can deadlock in JAX 0.10.
    "cpu": Plan(192, (128, 512), leaf=32, batch=0, solve=2**31, entries=2**17, lanes=512),
    # solve: the TPU compiler unrolls a triangular solve, so its size must be bounded.
    "tpu": Plan(1024, (512, 1024), leaf=1024, batch=1024, solve=2048, entries=2**24, lanes=2**14),
    "default": Plan(
        2048, (1024, 4096), leaf=4096, batch=512, solve=2**31, entries=2**26, lanes=2**15
    ),
}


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
    """The side of a matrix's tiles, and of the blocks within them that are factorised whole."""

    side: int
    leaf: int


def tiling(n: int, plan: Plan) -> Tiling:
    """Aims at eight tiles a side: fewer waste flops on the diagonal, and smaller ones run slowly."""
    if n <= plan.whole:
        return Tiling(n, n)
    smallest, largest = plan.tile
    side = even_split(n, min(max(math.ceil(n / 8), smallest), largest))
    if side <= plan.leaf:
        return Tiling(side, side)
    # The side must be a whole number of leaves: take the one that pads the matrix least.
    sides = [plan.leaf * (round(side / plan.leaf) + step) for step in (0, 1, -1, 2)]
    return Tiling(min(sides, key=lambda side: -n % side), plan.leaf)
