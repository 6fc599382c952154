"""Imports run down the table in docs/architecture.md, and no part tests the classes of another."""

import ast
import graphlib
import importlib
import re
from pathlib import Path

import jaxgp

ROOT = Path(__file__).parent.parent


def test_imports_run_one_way():
    table = (ROOT / "docs" / "architecture.md").read_text().split("## ")[0]
    cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    depth = {name: i for i, cell in enumerate(cells) for name in re.findall(r"`(\w+)", cell)}
    graph = {}
    for path in (ROOT / "jaxgp").rglob("*.py"):
        parts = path.relative_to(ROOT).with_suffix("").parts
        nodes = [n for n in ast.walk(ast.parse(path.read_text())) if isinstance(n, ast.ImportFrom)]
        names = {f"{node.module}.{alias.name}" for node in nodes for alias in node.names}
        names = {name for name in names if name.startswith("jaxgp.")}
        graph[".".join(parts)] = names | {name.rpartition(".")[0] for name in names}
        if parts[1] != "__init__":
            # A name that is not in the table is part of the public API, which is for the edges.
            upward = {name for name in names if depth.get(name.split(".")[1], 0) < depth[parts[1]]}
            assert not upward, path
    graphlib.TopologicalSorter(graph).prepare()


def nodes_of(kind, *patterns):
    paths = [path for pattern in patterns for path in (ROOT / "jaxgp").glob(pattern)]
    found = [(path, node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    return [(path, node) for path, node in found if isinstance(node, kind)]


def test_the_edges_import_public_names_alone():
    edges = "sklearn.py", "plot/*.py", "acquisition/*.py", "testing.py", "storage/*.py"
    for path, node in nodes_of(ast.ImportFrom, *edges):
        is_own = node.module.startswith(f"jaxgp.{path.parent.name}")
        if node.module.startswith("jaxgp") and not is_own:
            public = getattr(importlib.import_module(node.module), "__all__", ())
            assert {alias.name for alias in node.names} <= set(public), path


def test_only_solvers_test_a_solvers_class_and_tuning_tests_no_kernels():
    for path, call in nodes_of(ast.Call, "**/*.py"):
        if getattr(call.func, "id", "") in ("isinstance", "issubclass"):
            names = set(re.findall(r"(?<!nn\.)\b\w+", ast.unparse(call.args[1])))
            assert "solvers" in path.parts or not names & set(jaxgp.solvers.__all__), path
            assert "tuning" not in path.parts or not names & set(jaxgp.kernels.__all__), path
