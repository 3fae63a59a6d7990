"""The docs quote real messages, list every public name, and have no broken link.

The source is parsed and never imported, so no engine or framework need be installed.
"""

import ast
import functools
import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote

import pytest

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src/qrefit"
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]
FIELD = "..."  # How troubleshooting.md writes a field of an f-string.


def parse(path: Path) -> ast.Module:
    return ast.parse(path.read_text(encoding="utf-8"))


def prose(page: Path) -> str:
    """The page without its fenced code, in which `#` starts no heading and `a[0](b)` is no link."""
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


def first_column(page: Path) -> list[str]:
    """The code with which each row of the page's tables starts."""
    return re.findall(r"^\| `([^`]+)`", prose(page), flags=re.MULTILINE)


def strings(node: ast.AST) -> list[str]:
    """The strings under a node, but for docstrings. The parser has already joined adjacent literals."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return []
    if isinstance(node, ast.Constant):
        return [node.value] if isinstance(node.value, str) else []
    if isinstance(node, ast.JoinedStr):
        return ["".join(part.value if isinstance(part, ast.Constant) else FIELD for part in node.values)]
    return [text for child in ast.iter_child_nodes(node) for text in strings(child)]


def test_troubleshooting_quotes_messages_of_the_source():
    page = DOCS / "troubleshooting.md"
    fragments = first_column(page)
    rows = re.findall(r"^\| (?!Message \|)", prose(page), flags=re.MULTILINE)
    assert len(fragments) == len(rows) > 0, "Each row must start with a message in backticks."
    messages = "\0".join(text for path in SOURCE.rglob("*.py") for text in strings(parse(path)))
    assert [fragment for fragment in fragments if fragment not in messages] == []


def assigned(path: Path, name: str) -> list[str]:
    """The items of the literal that a module assigns to `name`, or none."""
    for node in parse(path).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == name:
            return list(ast.literal_eval(node.value))
    return []


def public_names() -> set[str]:
    """The public names, spelled as in reference.md."""
    names = {*assigned(SOURCE / "__init__.py", "_HOMES"), *assigned(SOURCE / "compat.py", "__all__")}
    for node in parse(SOURCE / "_link/link.py").body:
        if isinstance(node, ast.ClassDef) and node.name == "Link":
            methods = [each.name for each in node.body if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)]
            names |= {f"Link.{method}" for method in methods if not method.startswith("_")}
    for path in [*SOURCE.glob("engines/[a-z]*"), *SOURCE.glob("integrations/[a-z]*")]:
        exported = assigned(path / "__init__.py" if path.is_dir() else path, "__all__")
        names |= {f"{path.stem}.{name}" for name in exported} or {path.stem}
    return names


def test_the_reference_lists_the_public_names_and_no_others():
    listed = {code.partition("(")[0] for code in first_column(DOCS / "reference.md")}
    assert listed == public_names() | {"Recipe.load"}


@functools.cache
def anchors(page: Path) -> set[str]:
    """The anchors that GitHub gives the page's headings. It numbers those that repeat."""
    found, seen = set(), Counter()
    for heading in re.findall(r"^#{1,6} +(.+?) *$", prose(page), flags=re.MULTILINE):
        text = re.sub(r"\[([^\]]*)\]\([^)]*\)", r"\1", heading)
        slug = re.sub(r"[^\w\- ]", "", text.lower()).replace(" ", "-")
        found.add(f"{slug}-{seen[slug]}" if seen[slug] else slug)
        seen[slug] += 1
    return found


def resolves(page: Path, link: str) -> bool:
    path, _, anchor = unquote(link).partition("#")
    target = (page.parent / path).resolve() if path else page
    if not target.exists():
        return False
    return not anchor or target.suffix != ".md" or anchor in anchors(target)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    links = re.findall(r"\]\(([^)\s]+)[^)]*\)", text)
    relative = [link for link in links if not re.match(r"[a-z]+:", link)]
    assert [link for link in relative if not resolves(page, link)] == []


def test_a_link_needs_its_file_and_its_heading(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# Export\n\n## `export`\n\n## verl's helpers\n\n```sh\n# comment\n```\n")
    assert all(resolves(page, link) for link in ("page.md", "#export", "page.md#export-1", "#verls-helpers"))
    assert not any(resolves(page, link) for link in ("other.md", "#export-2", "#comment"))
