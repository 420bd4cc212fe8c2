"""Tells the planner what one statement's calls and stores may do to the imports that follow."""

import ast
from typing import NamedTuple

from elastic.launcher.forkserver.analysis.allowlist import is_allowed_call, is_allowed_method
from elastic.launcher.forkserver.analysis.scopes import Data, Imported, Instance, Scope
from elastic.launcher.forkserver.import_plan import ImportPlanner, WarningFilter

_ENVIRONMENTS = ("os.environ", "os.environb")
_IMPORT_STATE = (*_ENVIRONMENTS, "sys.path", "sys.modules", "sys.meta_path")
_CALLS_THAT_AFFECT_IMPORTS = (
    *("builtins.exec", "os.sched_setaffinity", "site.addsitedir"),
    *("sys.meta_path.insert", "sys.setdlopenflags"),
)
# They are read when an operator runs, and not at import.
_ALLOWED_SETTINGS = "torch.backends."


class Effects(NamedTuple):
    """Interprets parts of a statement. `certain` is false for a part that may not run."""

    statement: ast.stmt
    scope: Scope
    planner: ImportPlanner
    certain: bool

    def call(self, call: ast.Call) -> None:
        """Interprets a call of anything but the user's own code."""
        callee = self.scope.dotted(call.func)
        planner = self.planner
        if callee == "logging.basicConfig" or getattr(call.func, "attr", "") == "addHandler":
            planner.has_set_up_logging = True
        match callee, call.args:
            case "os.environ.setdefault", [name, value]:
                self._set_variable(name, value, is_default=True)
            case "os.environ.pop" | "os.putenv" | "os.unsetenv", [name, *_]:
                self._set_variable(name, None)
            case "os.environ.update", [ast.Dict() as changes] if not call.keywords:
                self._set_variables(changes)
            case "os.environ.update", []:
                for keyword in call.keywords:
                    self._set_variable(ast.Constant(keyword.arg), keyword.value)
            case "sys.path.append", [folder] if self.scope.text(folder):
                planner.path_back.append(self.scope.text(folder) or "")
            case "sys.path.append" | "sys.path.extend", [_]:
                planner.path_is_known = False
            case "sys.path.insert", [_, folder] if self.scope.text(folder) is not None:
                # Even if it may not happen: a module found there is then left to the worker.
                planner.path_front.insert(0, self.scope.text(folder) or "")
            case "sys.path.insert", _:
                planner.stop_all("changes sys.path")
            case "builtins.open", [_, *modes]:
                modes += [keyword.value for keyword in call.keywords if keyword.arg == "mode"]
                if modes and self.scope.text(modes[0]) not in ("r", "rb", "rt"):
                    planner.stop("writes a file")
            case "warnings.filterwarnings", _:
                self._filter_warnings(call, WarningFilter._fields)
            case "warnings.simplefilter", _:
                self._filter_warnings(call, ("action", "category"))
            case "warnings.catch_warnings", _ if call.keywords:
                self._filter_warnings(call, ())
            case _ if not is_allowed_call(callee):
                self._unlisted_call(call.func, callee)

    def store(self, target: ast.Name | ast.Attribute | ast.Subscript) -> None:
        """Interprets an assignment to the target, or its deletion."""
        in_place = isinstance(self.statement, ast.AugAssign)
        if isinstance(target, ast.Name) and not (in_place and self.scope.dotted(target)):
            return
        changed = self.scope.dotted(target.value if isinstance(target, ast.Subscript) else target)
        match target, changed, self.statement:
            case ast.Subscript(slice=name), "os.environ", ast.Assign(targets, value):
                self._set_variable(name, value if target in targets else None)
            case ast.Subscript(slice=name), "os.environ", _:
                self._set_variable(name, None)
            case _, "os.environ", ast.AugAssign(op=ast.BitOr(), value=ast.Dict() as changes):
                self._set_variables(changes)
            case ast.Attribute(), "sys.path", ast.AugAssign():
                self.planner.path_is_known = False
            case _ if changed in _IMPORT_STATE:
                self.planner.stop_all(f"changes {changed}")
            case _ if not (self._is_in_own_object(target) or changed.startswith(_ALLOWED_SETTINGS)):
                self.planner.stop(f"changes {ast.unparse(target)}")

    def load(self, node: ast.expr, parent: ast.AST) -> None:
        """Interprets a use of a name, which matters if `os.environ` or the like escapes by it."""
        name = self.scope.dotted(node)
        if name in _IMPORT_STATE and self._escapes(node, parent):
            self.planner.stop_all(f"hands on {name}")

    def _unlisted_call(self, function: ast.expr, callee: str) -> None:
        is_of_data = isinstance(self.scope.meaning(function), Data)
        if callee.rpartition(".")[0] in _ENVIRONMENTS or "dotenv" in callee:
            self.planner.stop_all("may set any variable")
        elif callee in _CALLS_THAT_AFFECT_IMPORTS:
            self.planner.stop_all(f"calls {ast.unparse(function)}")
        elif not is_allowed_method(getattr(function, "attr", ""), of_data=is_of_data):
            self.planner.stop(f"calls {ast.unparse(function)}")

    def _is_in_own_object(self, target: ast.expr) -> bool:
        owner = getattr(target, "value", None)
        if not isinstance(owner, ast.Name):
            return False
        return isinstance(self.scope.meaning(owner), Data | Instance)

    def _escapes(self, node: ast.expr, parent: ast.AST) -> bool:
        """Whether the object gets to where a change to it would go unnoticed."""
        match parent:
            case ast.Attribute() | ast.Subscript() | ast.Compare() | ast.BinOp() | ast.Starred():
                return False
            case ast.For() | ast.comprehension() | ast.FormattedValue() | ast.Assign([ast.Name()]):
                return False
            case ast.Dict(keys, values):
                return (None, node) not in zip(keys, values, strict=True)
            case ast.Call(function, _, keywords):
                callee = self.scope.dotted(function)
                is_unpacked = any(k.arg is None and k.value is node for k in keywords)
                only_reads = callee.startswith(("builtins.", "json.", "copy."))
                only_reads = only_reads and is_allowed_call(callee)
                return not (is_unpacked or only_reads or callee.startswith("subprocess."))
        return True

    def _set_variables(self, changes: ast.Dict) -> None:
        for name, value in zip(changes.keys, changes.values, strict=True):
            self._set_variable(name, value)

    def _set_variable(
        self, name: ast.expr | None, value: ast.expr | None, is_default: bool = False
    ) -> None:
        variable = self.scope.text(name)
        if variable:
            text = self.scope.text(value) if self.certain else None
            self.planner.set_variable(variable, text, is_default=is_default)
        else:
            self.planner.stop_all("may set any variable")

    def _filter_warnings(self, call: ast.Call, positional: tuple[str, ...]) -> None:
        given = dict(zip(positional, call.args, strict=False))
        given |= {keyword.arg or "": keyword.value for keyword in call.keywords}
        fields = {}
        for name in given.keys() & WarningFilter._fields:
            match self.scope.meaning(given[name]):
                case Data(str(text)):
                    fields[name] = text
                case Imported(dotted) if name == "category":
                    fields[name] = dotted
        is_understood = len(fields) == len(call.args) + len(call.keywords)
        # In a worker the script's filters outrank those that libraries add, so an error would be
        # fatal where a library had meant to hide the warning.
        if not is_understood or fields.get("action", "error") == "error":
            self.planner.stop("changes what warnings do")
        elif not self.certain:
            self.planner.stop("may filter warnings")
        elif not self.planner.stopped_at:
            self.planner.warning_filters.append(WarningFilter(**fields))
