"""Imports run down the table in docs/architecture.md, and never in a circle."""

import ast
import graphlib
import re
from pathlib import Path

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
