"""What ruff and the import contract cannot check of the source's layout."""

import ast
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCE = sorted((ROOT / "estimators").rglob("*.py"))


def imported_names(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("estimators"):
            yield from ([*node.module.split("."), name.name] for name in node.names)


def test_a_private_module_is_imported_only_within_its_package_and_a_private_name_never():
    trespasses = []
    for file in SOURCE:
        package = list(file.parent.relative_to(ROOT).parts)
        for parts in imported_names(file):
            private = [i for i, part in enumerate(parts) if part.startswith("_")]
            if private and parts[: private[-1]] != package:
                trespasses.append(f"{file.name} imports {'.'.join(parts)}")

    assert trespasses == []


def test_the_architecture_page_names_every_package():
    page = (ROOT / "docs" / "architecture.md").read_text()
    packages = [file.parent.name for file in (ROOT / "estimators").glob("*/__init__.py")]

    assert [name for name in packages if f"`{name}/`" not in page] == []
