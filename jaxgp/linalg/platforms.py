"""The one place where block sizes and algorithms are chosen for a platform."""

import contextlib
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
from jax import Array, lax
from jax.extend import core
from jax.interpreters import ad, batching, mlir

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
        lanes: The largest matrix of which a batch is factorised entry by entry, side by side.
        solve: The largest triangular system that is solved in one call.
        entries: How many kernel values are computed at a time when rows are streamed.
        filtered: How many matrix entries are filtered side by side, over all chunks of a series.
        chunks_per_root: The most chunks that a series of length n is cut into, over √n.
        pivoted: The most states for which chunks are always joined a pivot at a time.
        align: What the side of a streamed tile is a multiple of.
        fused_columns: The most columns whose squared differences are summed in straight-line code,
            which then fuses with the kernel, and with its derivative.
        long_sum: From this many terms, a sum beats a product with a vector.
        is_steered: Whether XLA needs steering to vectorised code: by barriers, by polynomials in
            place of its own functions, and by products in place of a broadcast's sums.
        is_wide: Whether a few large steps beat many small ones, even with far more arithmetic.
        is_coarse: Whether its triangular solves and eigenvectors fall short of working precision.
    """

    whole: int
    tile: tuple[int, int, int]
    leaf: int
    eliminate: bool
    unroll: int
    batch: int
    lanes: int
    solve: int
    entries: int
    filtered: int
    chunks_per_root: int
    pivoted: int
    align: int
    fused_columns: int
    long_sum: int
    is_steered: bool
    is_wide: bool
    is_coarse: bool = False


_GPU = Plan(
    whole=2048,
    tile=(2048, 2048, 4608),
    leaf=64,
    eliminate=False,
    unroll=8,  # cuBLAS then updates each tile in place, where a loop copies it in and out.
    batch=512,
    lanes=0,
    solve=2**31,
    entries=2**26,
    filtered=2**26,
    chunks_per_root=32,
    pivoted=8,
    align=256,
    fused_columns=32,
    long_sum=100_000,  # As on a CPU, which saves tracing both: XLA makes one sum of either here.
    is_steered=False,
    is_wide=True,
)
PLANS = {
    "default": _GPU,
    # The TPU compiler unrolls factorisations and solves, so their size must be bounded.
    "tpu": _GPU._replace(
        tile=(1024, 1024, 1024),
        unroll=0,
        solve=2048,
        entries=2**24,
        filtered=2**20,
        pivoted=2**31,
        is_coarse=True,
    ),
    "cpu": Plan(
        whole=192,
        tile=(128, 256, 512),
        leaf=32,
        eliminate=True,  # On larger blocks OpenBLAS wakes threads that spin and halve XLA's speed.
        unroll=0,
        batch=0,  # Batched LAPACK calls can deadlock in JAX 0.10.
        lanes=40,
        solve=2**31,
        entries=2**17,
        filtered=12_000,
        chunks_per_root=2,
        pivoted=2**31,
        align=8,
        fused_columns=0,  # Fused into the kernel's profile, the sum would not be vectorised.
        long_sum=100_000,  # A sum wakes threads, which takes some 50 µs, but then runs faster.
        is_steered=True,
        is_wide=False,
    ),
}

# The names of the plans that the program being traced may need, or None for all.
_targets = jax.make_user_context(None)


def only(*names: str) -> contextlib.AbstractContextManager:
    """A context in which programs are traced for these plans alone."""
    return _targets(names)


def only_local() -> contextlib.AbstractContextManager:
    """`only` this machine's plans: for a bare call, which cannot be exported for another."""
    platform = jax.devices()[0].platform
    return only("cpu", platform if platform in PLANS else "default")


def is_targeted() -> bool:
    """Whether `only` is in force."""
    return _targets.value is not None


def quick_compilation() -> dict[str, Any]:
    """XLA's options. On a CPU, JAX 0.10's older emitters compile in half the time.

    On large arrays their code is up to a third slower.
    """
    return {"xla_cpu_use_fusion_emitters": False} if jax.__version_info__ < (0, 11) else {}


def block_rows(n: int) -> int:
    """The height of a stored factor's block rows. It sets shapes, so all platforms share it."""
    return n if n <= 512 else even_split(n, max(384, -(-n // 6)))


def per_platform(function: Callable[[Any], T], choose: Callable[[Plan], Any]) -> T:
    """Returns `function(choose(plan))` for the platform that the program is compiled for.

    Where every platform makes the same choice, the function is traced only once.
    """
    choices = {name: choose(PLANS[name]) for name in _targets.value or PLANS}
    default = choices.get("default", [*choices.values()][-1])
    others = {name: partial(function, c) for name, c in choices.items() if c != default}
    if not others:
        return function(default)
    return lax.platform_dependent(default=partial(function, default), **others)


_steer = core.Primitive("steer")


def steered(trick: Callable[[Array], Array], array: Array) -> Array:
    """The array, through a `trick` that leaves its value alone, on platforms that need steering."""
    return _steer.bind(array, trick=trick)


def _lower_steer(context: Any, array: Any, *, trick: Callable) -> Any:
    platform = (context.platforms or context.module_context.platforms)[0]
    if not PLANS.get(platform, PLANS["default"]).is_steered:
        return [array]
    return mlir.lower_fun(trick, multiple_results=False)(context, array)


_steer.def_impl(lambda array, trick: array)
_steer.def_abstract_eval(lambda kind, trick: kind)
ad.deflinear2(_steer, lambda cotangent, _, trick: [steered(trick, cotangent)])
batching.defvectorized(_steer)
mlir.register_lowering(_steer, _lower_steer)


def even_split(n: int, most: int, align: int = 8) -> int:
    """The length of the fewest equal pieces, of about `most` or less, that cover `n`."""
    pieces = math.ceil(n / max(most, 1))
    return n if pieces <= 1 else align * math.ceil(n / pieces / align)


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
    sizes = [(plan.leaf * leaves, plan.leaf)]
    if plan.eliminate:
        sizes += [(plan.leaf * (leaves + step), plan.leaf) for step in (1, -1) if leaves + step]
        sizes += [
            (leaf * leaves, leaf)
            for leaf in range(plan.leaf - 1, plan.leaf * 3 // 4, -1)
            if leaf * leaves % 16 == 0
        ]
    # Odd leaves run a little slower, so they must save more than a fiftieth.
    side, leaf = min(sizes, key=lambda size: -n % size[0] + (size[1] != plan.leaf) * n / 50)
    return Tiling(side, leaf, plan.eliminate, hot and n <= side * plan.unroll)
