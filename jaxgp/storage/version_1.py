"""Reading format version 1, which named classes and their fields, as version 2.

With x64 off, version 1 computed in float32 on data less an origin and a level. Those offsets are
added back, and the model then computes in the default dtype.
"""

from typing import Any

import numpy as np

from jaxgp import Posterior, solvers
from jaxgp.extend import Program, evolve, frozen, prepared, slots
from jaxgp.storage.archive import Refusal

# Other classes had the names that are now their tags.
_TAGS = {
    "model.GP": "GP",
    "inference.Posterior": "Posterior",
    "tuning.Fit": "Fit",
    "parameters.Function": "function",
    "kernels.On": "kernels.on",
    "kernels.FromFunction": "kernels.from_function",
    "likelihoods.FromFunction": "likelihoods.from_function",
}
_FLOAT32, _prepared = np.dtype(np.float32), Program(prepared)
_STATUSES = np.array(["max_steps", "converged", "stalled", "non_finite", "interrupted"])


def _as_node(value: Any) -> Any:
    return {"list": list(map(_as_node, value))} if isinstance(value, list) else value


class Migration:
    """The object of a version 1 file.

    Attributes:
        node: The same object in version 2.
        arrays: The arrays that it names.
    """

    def __init__(self, node: Any, arrays: dict[str, np.ndarray]):
        self.arrays = dict(arrays)
        self._origin: np.ndarray | None = None
        floats = [array.dtype for array in arrays.values() if array.dtype.kind == "f"]
        self._was_float32 = all(dtype == _FLOAT32 for dtype in floats)
        try:
            self.node = self._convert(node)
        except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
            raise Refusal("is damaged: it is not laid out as version 1 was.") from error

    def _convert(self, node: Any) -> Any:
        match node:
            case {"class": str(name), "fields": dict(fields)}:
                tag = _TAGS.get(name, name)
                return {"tag": tag, "arguments": self._arguments(tag, dict(fields))}
            case {"own": name, "fields": dict(fields)}:
                return {"own": name, "arguments": self._arguments("", dict(fields))}
            case {"tuple": list(items)} | {"list": list(items)}:
                return {next(iter(node)): list(map(self._convert, items))}
            case {"dict": dict(items)}:
                return {"dict": {key: self._convert(item) for key, item in items.items()}}
        return node

    def _arguments(self, tag: str, fields: dict[str, Any]) -> dict[str, Any]:
        pairs = (pair["tuple"] for pair in fields.pop("marks", {"tuple": []})["tuple"])
        marks = {name: mark["fields"] for name, mark in pairs}
        if "origin" in marks and "points" in marks:  # Inducing, or a user's subclass of it.
            fields["points"] = self._restored(fields["points"], fields.pop("origin"))
        if tag == "Posterior":
            fields |= self._data(fields.pop("data")["fields"]) | {"size": fields.pop("used")}
        elif tag == "Fit":
            statuses = _STATUSES[self.arrays[fields.pop("status_code")["array"]]]
            fields |= {"status": _as_node(statuses.tolist()), "history": fields.pop("trace")}
        elif tag == "function":
            fields["function"] = fields.pop("callable")
        elif tag == "kernels.on" and fields.pop("is_slice"):
            fields["columns"] = {"slice": fields["columns"]["tuple"]}
        elif tag == "kernels.RandomFeatures" and self._was_float32:
            fields["dtype"] = {"dtype": "float32"}
        elif tag.startswith("solvers."):
            fields.pop("mesh", None)
            fields |= {"neighbours": 0} if tag == "solvers.Iterative" else {}  # It had none.
        arguments = {name: self._convert(node) for name, node in fields.items()}
        likelihood = arguments.get("likelihood") if tag == "GP" else None
        if likelihood and likelihood.get("tag") != "likelihoods.Gaussian":
            arguments["inference"] = {"tag": "Laplace", "arguments": {}}  # It was the only method.
        values = arguments["parameters"]["dict"] if tag == "function" else arguments
        for name in marks.keys() & values.keys():
            mark = marks[name]
            kept = {key: self._convert(mark[key]) for key in ("unset", "fixed", "bounds", "prior")}
            values[name] = {"value": values[name], "positive": mark["role"] == "positive"} | kept
        return arguments

    def _data(self, fields: dict[str, Any]) -> dict[str, Any]:
        self._was_float32 = self.arrays[fields["X"]["array"]].dtype == _FLOAT32
        origin, level = fields.get("origin"), fields.get("level")
        self._origin = origin and self.arrays[origin["array"]]
        rows = {name: fields.get(name) for name in ("y_var", "mask")}
        return rows | {
            "arguments": {"dict": {k: fields[k] for k in ["exposure"] if fields.get(k)}},
            "X": self._restored(fields["X"], origin),
            "y": self._restored(fields["y"], level),
        }

    def _restored(self, rows: Any, offset: Any) -> Any:
        """The node of some rows, in float64 with their offset added back if they have one."""
        if offset is not None:
            shift = self.arrays[offset["array"]].astype(float)[..., None, :]
            self.arrays[rows["array"]] = self.arrays[rows["array"]] + shift
        return rows

    def finish(self, obj: Any) -> Any:
        """The loaded object, with the inducing points that float32 chose, if it chose any.

        They were not stored, and float64 may break the ties between rows differently.
        """
        if not isinstance(obj, Posterior) or self._origin is None or self._origin.ndim > 1:
            return obj
        gp, data = obj.gp, obj.data
        if self._origin.any() and any(slot.mark.role == "center" for slot in slots(gp.kernel)):
            return obj  # float32 cannot evaluate such a kernel without its offset.
        if getattr(gp.solver, "points", ()) is not None:
            return obj
        rows = evolve(data, X=np.asarray(data.X) - self._origin)
        chosen = _prepared(
            _FLOAT32, frozen(evolve(gp, dtype=_FLOAT32), data.X.shape[1:], _FLOAT32), rows
        ).solver
        solver = solvers.map_points(lambda Z: np.asarray(Z, float) + self._origin, chosen)
        return Posterior.from_data(evolve(gp, solver=solver), data, obj.used, obj.columns)
