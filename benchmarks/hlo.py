"""What a program compiled for a GPU will do, counted from its optimised HLO."""

import math
import re
from collections.abc import Callable
from typing import NamedTuple

# These only name memory, and launch nothing.
_FREE = {
    "parameter",
    "constant",
    "tuple",
    "get-tuple-element",
    "bitcast",
    "after-all",
    "opt-barrier",
}
_INSTRUCTION = re.compile(r"\s+(ROOT )?%?([\w.-]+) = (\(.*?\)|\S+) ([\w-]+)\((.*)")


class Counts(NamedTuple):
    """Kernel launches, times that the host waits for the device, and bytes written."""

    launches: int = 0
    waits: int = 0
    written: int = 0

    def plus(self, other: "Counts", times: int = 1) -> "Counts":
        return Counts(*(a + times * b for a, b in zip(self, other, strict=True)))


def _bytes(shape: str) -> int:
    """Scratch space for a library's routine, which is in bytes, does not count."""
    arrays = re.findall(r"\b(?:[fcsu]|bf)(16|32|64|128)\[([\d,]*)\]", shape)
    return sum(
        int(bits) // 8 * math.prod(map(int, re.findall(r"\d+", sizes))) for bits, sizes in arrays
    )


def count(text: str, choose: Callable = min) -> Counts:
    """The totals of one run, in which a loop with no known number of trips takes one.

    The host waits at each test of such a loop, and at each conditional. By default that takes its
    cheapest branch, since jaxgp's others are for matrices that are badly conditioned.
    """
    computations: dict[str, dict[str, tuple]] = {}
    for line in text.splitlines():
        if header := re.match(r"(ENTRY )?%?([\w.-]+) \(.*\{$", line):
            body = computations["ENTRY" if header[1] else header[2]] = {}
        elif found := _INSTRUCTION.match(line):
            body[found[2]] = body["ROOT" if found[1] else found[2]] = found.groups()[2:]

    def named(pattern: str, text: str) -> list[str]:
        return [
            name for part in re.findall(pattern, text) for name in re.findall(r"%([\w.-]+)", part)
        ]

    def written(body: dict, name: str) -> int:
        """An update in place writes only its slice."""
        shape, operation, rest = body[name]
        operands = named(r"^[^)]*", rest)
        if operation == "fusion":
            return written(computations[named(r"calls=\S+", rest)[0]], "ROOT")
        if operation in ("tuple", "bitcast"):
            return sum(written(body, operand) for operand in operands)
        if operation in ("dynamic-update-slice", "scatter"):
            return _bytes(body[operands[1 + (operation == "scatter")]][0])
        return _bytes(shape)

    def of(computation: str) -> Counts:
        body, total = computations[computation], Counts()
        for name, (_, operation, rest) in body.items():
            if name == "ROOT" or operation in _FREE or operation.endswith("-done"):
                continue
            if operation == "while":
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
                inner = of(named(r"body=\S+", rest)[0])
                total = (
                    total.plus(inner, int(trips[1]))
                    if trips
                    else total.plus(inner).plus(Counts(1, 2))
                )
            elif operation == "conditional":
                branches = named(r"branch_computations=\{.*?\}|\w+_computation=\S+", rest)
                total = total.plus(choose(map(of, branches))).plus(Counts(waits=1))
            elif operation == "call":
                total = total.plus(of(named(r"to_apply=\S+", rest)[0]))
            else:
                total = total.plus(Counts(1, 0, written(body, name)))
        return total

    return of("ENTRY")
