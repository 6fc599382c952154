"""How much memory a traced program needs on a platform, and the refusal of one that lacks it.

The estimate follows XLA: elementwise work is fused away, loops update their state in place, and a
buffer is freed after its last use. It is within a factor of two of XLA's own figure, which takes
seconds of compilation, and so settles only the close cases.
"""

import collections
import contextlib
import math
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax.extend import core

# These run as they are written, on operands and results in memory. Other operations are fused.
_UNFUSED = {"dot_general", "cholesky", "triangular_solve", "eigh", "lu", "sort", "fft"}
_LOOPS, _BRANCHES = {"while", "scan"}, {"cond", "shard_map"}


class _Step(NamedTuple):
    """One operation, with calls inlined: what it reads and writes, and its own peak besides."""

    name: str
    reads: list
    writes: list
    scratch: float = 0


class _Value:
    """An array of the program."""

    def __init__(self, variable: Any):
        aval = variable.aval
        self.size = math.prod(aval.shape) * getattr(aval.dtype, "itemsize", 0)


def _bytes(values: Iterable[_Value]) -> int:
    return sum(value.size for value in values)


def _is_outer(product: core.JaxprEqn) -> bool:
    summed = product.params["dimension_numbers"][0][0]
    return all(product.invars[0].aval.shape[axis] == 1 for axis in summed)  # type: ignore[attr-defined]


def _steps(jaxpr: Any, inputs: list, platform: str, outputs: list) -> Iterator[_Step]:
    """The operations of a jaxpr on these values. Its results are appended to `outputs`."""
    values = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(variable: Any) -> _Value:
        is_known = not isinstance(variable, core.Literal) and variable in values
        return values[variable] if is_known else _Value(variable)

    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        reads, inner = list(map(read, equation.invars)), list(core.jaxprs_in_params(params))
        if platforms := params.get("branches_platforms"):
            taken = next(i for i, names in enumerate(platforms) if not names or platform in names)
            name, reads, inner = "call", reads[1:], [inner[taken]]
        elif name == "dot_general" and _is_outer(equation):
            name = "mul"
        elif name == "custom_linear_solve":
            name, inner = "triangular_solve", [params["jaxprs"].solve.jaxpr]
        writes: list = []
        if len(inner) == 1 and name not in _UNFUSED | _LOOPS | _BRANCHES:
            yield from _steps(
                inner[0], reads[len(reads) - len(inner[0].invars) :], platform, writes
            )
        else:
            writes = list(map(_Value, equation.outvars))
            scratch = [
                peak_bytes(body, platform, is_loop=name in _LOOPS)
                - _bytes(map(_Value, body.invars + ([] if name in _LOOPS else body.outvars)))
                for body in inner
            ]
            yield _Step(name, reads, writes, max([0, *scratch]))
        values |= zip(equation.outvars, writes, strict=True)
    outputs += map(read, jaxpr.outvars)


def peak_bytes(jaxpr: Any, platform: str, *, is_loop: bool = False) -> float:
    """The most bytes that are held at once. A loop's body may write over its operands."""
    inputs, outputs = list(map(_Value, jaxpr.invars)), list[_Value]()
    steps = list(_steps(jaxpr, inputs, platform, outputs))
    held = {*inputs, *outputs}
    for step in steps:
        if step.name in _UNFUSED | _LOOPS | _BRANCHES:
            held.update(step.reads, step.writes)

    # A fused value is computed where it is used, so what it is made from lasts until then.
    last = dict.fromkeys(outputs if is_loop else inputs + outputs, len(steps))
    for time, step in reversed(list(enumerate(steps))):
        uses = [time if value in held else last[value] for value in step.writes if value in last]
        for value in step.reads if uses else ():
            last[value] = max(last.get(value, 0), *uses)

    freed: dict[int, int] = collections.Counter()
    total = _bytes(inputs)
    peak = float(total)
    for value in inputs:
        freed[last.get(value, len(steps))] += value.size
    for time, step in enumerate(steps):
        if any(value in last for value in step.writes):
            made = held.intersection(step.writes)
            reused = 0 if step.name in _UNFUSED else min(_bytes(made), freed[time])
            total += _bytes(made)
            peak = max(peak, total + step.scratch - reused)
            for value in made:
                freed[last.get(value, time)] += value.size
        total -= freed[time]
    return peak


def _host_limits() -> Iterator[int]:
    """The machine's memory, and on Linux what the process's control groups and limits leave it."""
    with contextlib.suppress(AttributeError, OSError):
        page = os.sysconf("SC_PAGE_SIZE")
        yield page * os.sysconf("SC_PHYS_PAGES")
        mapped = page * int(Path("/proc/self/statm").read_text().split()[0])
        for line in Path("/proc/self/limits").read_text().splitlines():
            if line.startswith("Max address space") and line.split()[3].isdigit():
                yield int(line.split()[3]) - mapped
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            group = Path(line.split(":", 2)[2].lstrip("/"))
            for folder in (group, *group.parents):
                for name in (f"{folder}/memory.max", f"memory/{folder}/memory.limit_in_bytes"):
                    with contextlib.suppress(OSError, ValueError):
                        yield int(Path("/sys/fs/cgroup", name).read_text())


def available_bytes(platform: str) -> float:
    """What a device of this platform has. It is infinite if that is unknown, or there is none."""
    if platform == "cpu":
        return min(_host_limits(), default=math.inf)
    try:
        devices = jax.local_devices(backend=platform)
    except RuntimeError:  # The program is being exported, for another machine.
        return math.inf
    return max((device.memory_stats() or {}).get("bytes_limit", math.inf) for device in devices)


def require_memory(
    jaxpr: core.Jaxpr, platform: str, advice: str, exact: Callable[[], float]
) -> None:
    """Refuses a program that the platform's devices have no room for."""
    needed = peak_bytes(jaxpr, platform)
    available = math.inf if needed < 2**27 else available_bytes(platform)
    if available / 2 < needed < 1.6 * available:
        needed = exact()
    if needed > available:
        raise ValueError(
            f"This call needs about {needed / 1e9:,.1f} GB, and the {platform} device has "
            f"{available / 1e9:,.1f} GB. {advice}"
        )
