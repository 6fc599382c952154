"""MkDocs hooks that bring the README, the changelog and the examples into the site.

The pages link to those as they lie in the repository, so that they also read well there.
"""

import re
from pathlib import Path
from typing import Any

import griffe
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).parent.parent


class Doctests(griffe.Extension):
    """Shows a docstring's doctest as code."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            fenced = r"```pycon\n\g<0>\n```"
            obj.docstring.value = re.sub(r"(?m)^>>> .*(?:\n.+)*", fenced, obj.docstring.value)


def on_files(files: Files, config: Any) -> Files:
    pages = {
        page: (ROOT / source).read_text().replace("](docs/", "](")
        for page, source in (("index.md", "README.md"), ("changelog.md", "CHANGELOG.md"))
    }
    for path in ROOT.glob("examples/*.py"):
        pages[f"examples/{path.stem}.md"] = f"# {path.name}\n\n```python\n{path.read_text()}```\n"
    for page, content in pages.items():
        files.append(File.generated(config, page, content=content))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(r"\]\(((?:\.\./)*)\.\./examples/(\w+)\.py\)", r"](\1examples/\2.md)", markdown)
