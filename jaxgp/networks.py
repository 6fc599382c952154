"""Flax and Equinox networks as fixed functions of one point, and which of their arrays to tune."""

import copy
import sys
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx
import jax


def dotted(path: tuple) -> str:
    """A pytree's path, as in "layers.0.weight"."""
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _is(value: Any, module: str, name: str) -> bool:
    """`isinstance`, for a library that only a user would have imported."""
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _apply(module: Any, variables: Any, *args: Any, **keywords: Any) -> Any:
    return module.apply(
        variables if "params" in variables else {"params": variables}, *args, **keywords
    )


def as_pytree(function: Callable, trees: dict[str, Any]) -> Callable:
    """A callable pytree in inference mode, which holds a function's or a network's arrays.

    Args:
        function: A function or a module.
        trees: Containers of arrays that it takes by keyword; or a Linen module's variables.
    """
    if _is(function, "flax.linen", "Module"):
        linen: Any = function
        if len(trees) != (linen.scope is None):
            raise TypeError(
                "Pass a Linen module as module.bind(variables), or with params=variables."
            )
        module, variables = (linen, *trees.values()) if trees else linen.unbind()
        return eqx.Partial(_apply, module, variables)
    if _is(function, "flax.nnx", "Module"):
        function = copy.deepcopy(function)
        function.eval()  # type: ignore[attr-defined]
    elif isinstance(function, eqx.Module):
        function = eqx.nn.inference_mode(function)
    return eqx.Partial(function, **trees) if trees else function


def _is_state(node: Any) -> bool:
    is_variable = _is(node, "flax.nnx", "Variable") and not _is(node, "flax.nnx", "Param")
    return is_variable or isinstance(node, eqx.nn.State | eqx.nn.StateIndex)


def state_paths(weights: Any) -> frozenset[str]:
    """The paths of the arrays that are not parameters, such as batch norm's running statistics."""

    def is_collections(node: Any) -> bool:
        return isinstance(node, Mapping) and isinstance(node.get("params"), Mapping)

    found = set()
    for path, node in jax.tree.leaves_with_path(
        weights, lambda n: _is_state(n) or is_collections(n)
    ):
        for inner, _ in jax.tree.leaves_with_path(node):
            if _is_state(node) or is_collections(node) and inner[0].key != "params":
                found.add(dotted(path + inner))
    return frozenset(found)
