"""Finds where our source uses another library's private names."""

import ast
import re
from pathlib import Path

PACKAGE = Path(__file__).parents[2] / "elastic"
_PRIVATE = re.compile(r"_[A-Za-z]\w*")
# Documented, in spite of the underscore.
_STANDARD = {"_exit", "_asdict", "_fields", "_make", "_replace"}
# The ending of public operators such as `randn_like`.
_STANDARD |= {"_like"}
# No framework's attributes: a key in saved state, a symbol of C++'s, and a field of our groups.
_STANDARD |= {"_last_lr", "_ZSt13set_terminatePFvvE", "_recent"}


def used_in(path):
    """Each private name that is not the file's own, with a line that has it."""
    found = {}
    for node in ast.walk(ast.parse(path.read_text())):
        for name in _names_in(node):
            if _PRIVATE.fullmatch(name) and not name.startswith("_elastic"):
                found.setdefault(name, node.lineno)
    return {name: line for name, line in found.items() if name not in _STANDARD}


def defined_in(paths):
    """The methods and attributes that the classes in these files give themselves."""
    names = set()
    for path in paths:
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
                names.add(node.name)
            elif _is_on_self(node) and isinstance(node.ctx, ast.Store):
                names.add(node.attr)
    return names


def _names_in(node):
    if isinstance(node, ast.Attribute) and not _is_on_self(node):
        return [node.attr]
    if isinstance(node, ast.Import):
        return [part for alias in node.names for part in alias.name.split(".")]
    if isinstance(node, ast.ImportFrom) and not node.module.startswith("elastic"):
        return [*node.module.split("."), *(alias.name for alias in node.names)]
    if isinstance(node, ast.Constant) and re.fullmatch(r"[\w.]+", str(node.value)):
        # For getattr, vars and import_module.
        return str(node.value).split(".")
    return []


def _is_on_self(node):
    return isinstance(node, ast.Attribute) and getattr(node.value, "id", None) in ("self", "cls")


def outside_compat(framework):
    """Uses in a framework's folder that belong in its `_compat`, as "file:line name"."""
    files = sorted((PACKAGE / "frameworks" / framework).rglob("*.py"))
    others = [path for path in files if path.name != "_compat.py"]
    ours = defined_in([*others, *(PACKAGE / "runtime").rglob("*.py")]) | {"_compat"}
    return [
        f"{path.relative_to(PACKAGE)}:{line} {name}"
        for path in others
        for name, line in used_in(path).items()
        if name not in ours
    ]


def without_probe(framework, probes):
    """The private names that a framework's `_compat` uses, and no probe is named after."""
    probed = {word for name in probes for word in re.findall(r"\w+", name)}
    return sorted(used_in(PACKAGE / "frameworks" / framework / "_compat.py").keys() - probed)
