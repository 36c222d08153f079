"""Printing recorded calls as a Python script."""

import ast
import inspect
import itertools
import re
import sys
import textwrap
from collections.abc import Mapping
from pathlib import Path
from types import FrameType, ModuleType

import numpy as np
import pyopencl as cl

from treeletcl.testing.calls import Call

_LONGEST_LOOP = 4
_MOST_COMMENTS = 3


def script(calls: list[Call]) -> str:
    """Return a script that makes these calls. Comments give the calls that reached the user's class."""
    imports = _Imports()
    first, *steps = calls
    name = first.method.__name__.removeprefix("Checked").lower()
    lines = [f"with {imports.name(first.method)}({_arguments(first, imports)}) as {name}:"]
    code = [f"{name}.{call.method.__name__}({_arguments(call, imports)})" for call in steps]
    start = 0
    while start < len(code):
        length, times = _loop(code, start)
        start += length * times
        if times > 1:
            lines.append(f"    for _ in range({times}):")
        for index in range(start - length, start):
            indent, reached = " " * (8 if times > 1 else 4), steps[index].reached[-_MOST_COMMENTS:]
            lines += [indent + code[index]] + [f"{indent}# {call}" for call in reached]
    body = "\n".join(lines if steps else [*lines, "    pass"])
    header = ["import numpy as np"] * ("np." in body) + list(imports.lines)
    return "\n".join([*dict.fromkeys(header), "", body, ""])


def _loop(code: list[str], start: int) -> tuple[int, int]:
    """Return the length of the stretch at `start` that repeats, and how many times it is there."""
    for length in range(1, _LONGEST_LOOP + 1):
        stretch, times = code[start : start + length], 1
        while code[start + times * length : start + (times + 1) * length] == stretch:
            times += 1
        if times > 2:
            return length, times
    return 1, 1


def _arguments(call: Call, imports: "_Imports") -> str:
    texts, defaults = [], call.defaults
    for name in inspect.signature(call.method).parameters:
        if name in call.arguments and name not in defaults:
            texts.append(_literal(call.arguments[name], imports))
        elif name in call.arguments and call.arguments[name] is not defaults[name]:
            texts.append(f"{name}={_literal(call.arguments[name], imports)}")
    return ", ".join(texts)


def _literal(value: object, imports: "_Imports") -> str:
    if isinstance(value, np.ndarray) and value.dtype == np.int64 and value.ndim == 1:
        return _numbers(value.tolist())
    if isinstance(value, np.dtype):
        return f"np.{value!r}" if value.subdtype or value.names else repr(value.str)
    if isinstance(value, Mapping):
        has_arrays = any(isinstance(each, np.ndarray) for each in value.values())
        if has_arrays and (name := imports.find(value)):
            return name
        texts = (imports.name(v) if has_arrays else _literal(v, imports) for v in value.values())
        return f"{{{', '.join(f'{key!r}: {text}' for key, text in zip(value, texts, strict=True))}}}"
    if isinstance(value, tuple | list):
        return ("({},)" if isinstance(value, tuple) else "[{}]").format(
            ", ".join(_literal(each, imports) for each in value)
        )
    if isinstance(value, cl.CommandQueue):
        return "'real'"
    if isinstance(value, Path):
        return repr(str(value))
    return repr(value) if isinstance(value, int | float | str | None) else imports.name(value)


def _numbers(numbers: list[int]) -> str:
    """Write evenly spaced stretches as slices of ``np.r_``."""
    parts, start = [], 0
    while start < len(numbers):
        stop, step = start + 1, numbers[min(start + 1, len(numbers) - 1)] - numbers[start]
        while step and stop < len(numbers) and numbers[stop] - numbers[stop - 1] == step:
            stop += 1
        if stop - start > 3:
            end = numbers[stop - 1] + (1 if step > 0 else -1)
            parts.append(f"{numbers[start]}:{end}" + f":{step}" * (step != 1))
        else:
            parts.append(str(numbers[start]))
            stop = start + 1
        start = stop
    return f"{'np.r_' * (len(parts) < len(numbers))}[{', '.join(parts)}]"


class _Imports:
    """The lines that give a script the user's classes and functions."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._frames = [info.frame for info in inspect.stack(0)]
        self._modules = [sys.modules["__main__"], *map(_module_of, self._frames)]

    def name(self, value: object) -> str:
        """Return a name for a value, and add the lines that define it, or else one to fill in."""
        if not (name := self.find(value)):
            name = "your_" + re.sub(r"\W", "", getattr(value, "__name__", type(value).__name__))
            self.lines.append(f"{name} = ...  # Put yours here: it has no name to import it by.")
        return name

    def find(self, value: object) -> str | None:
        """Look for a value in its module and among the callers, and add the lines that define it."""
        home = inspect.getmodule(value if hasattr(value, "__qualname__") else type(value))
        if home and home.__name__.startswith("treeletcl.testing."):
            home = sys.modules["treeletcl.testing"]
        self._modules.insert(0, home)
        for module in filter(None, self._modules):
            for name in _names(vars(module), value):
                if module.__name__ != "__main__":
                    self._import(module, name)
                    return name
                if self._copy(module, [name]):
                    return name
        candidates = [(home, getattr(value, "__qualname__", "").split(".<locals>."))]
        for frame in self._frames:
            scopes = frame.f_code.co_qualname.split(".<locals>.")
            candidates += [(_module_of(frame), [*scopes, name]) for name in _names(frame.f_locals, value)]
        for owner, path in candidates:
            if owner and not owner.__name__.startswith("treeletcl.") and self._copy(owner, path):
                return str(path[-1])
        return None

    def _import(self, module: ModuleType, name: str) -> None:
        file = Path(getattr(module, "__file__", None) or sys.prefix)
        if not module.__name__.startswith("treeletcl.") and not file.is_relative_to(sys.prefix):
            folder = file.parents[module.__name__.count(".") + (file.stem == "__init__")]
            self.lines += ["import sys", f"sys.path.append({str(folder)!r})"]
        self.lines.append(f"from {module.__name__} import {name}")

    def _copy(self, module: ModuleType, path: list[str]) -> bool:
        """Copy the statements that define a name, and those that they need, from a module's source.

        A function's classes cannot be imported, and importing a main program would run it again.
        """
        try:
            source = inspect.getsource(module)
        except (OSError, TypeError):
            return False
        statements = body = ast.parse(source).body
        for scope in path[:-1]:
            body = next((s.body for s in body if isinstance(s, ast.FunctionDef) and s.name == scope), [])
            statements = statements + body
        needed, chosen = {path[-1]}, list[ast.stmt]()
        while more := [s for s in statements if s not in chosen and _bound(s) & needed]:
            chosen += more
            needed |= {n.id for n in itertools.chain(*map(ast.walk, more)) if isinstance(n, ast.Name)}
        for each in sorted(chosen, key=statements.index):
            first = min(node.lineno for node in [each, *getattr(each, "decorator_list", [])])
            self.lines.append(textwrap.dedent("\n".join(source.split("\n")[first - 1 : each.end_lineno])))
        return bool(chosen)


def _bound(statement: ast.stmt) -> set[str]:
    """Return the names that a definition, an import or an assignment gives a value."""
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if isinstance(statement, ast.Import | ast.ImportFrom):
        return {alias.asname or alias.name.partition(".")[0] for alias in statement.names}
    if isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
        return {n.id for n in itertools.chain(*map(ast.walk, targets)) if isinstance(n, ast.Name)}
    return set()


def _names(variables: Mapping[str, object], value: object) -> list[str]:
    return [name for name, bound in variables.items() if bound is value]


def _module_of(frame: FrameType) -> ModuleType | None:
    return sys.modules.get(frame.f_globals.get("__name__", ""))
