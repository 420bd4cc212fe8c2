"""Which statements end the plan, and which leave the libraries after them warm."""

import sys
import textwrap
from pathlib import Path

import pytest

from elastic.launcher.config.command import WorkerCommand
from elastic.launcher.forkserver.analysis import reader
from elastic.launcher.forkserver.analysis.reader import plan_imports
from elastic.launcher.forkserver.import_plan import WarningFilter

PREAMBLE = "import contextlib, importlib, json, logging, os, sys, warnings\n"


@pytest.fixture
def plan(tmp_path, monkeypatch):
    installed = tmp_path / "site-packages"
    installed.mkdir()
    for name in ("library", "other", "datasets", "torch", "transformers", "accelerate"):
        (installed / f"{name}.py").touch()
    monkeypatch.setattr(sys, "path", [sys.path[0], str(installed), *sys.path[1:]])

    def of(source, **modules):
        for name, text in {"train": PREAMBLE + textwrap.dedent(source), **modules}.items():
            (tmp_path / f"{name}.py").write_text(text)
        return plan_imports(WorkerCommand("script", str(tmp_path / "train.py"), ()), {})

    return of


def modules(plan):
    return [planned.module for planned in plan.imports]


@pytest.mark.parametrize(
    "statement",
    [
        "library.load_settings()",
        "library.setenv(os.environ)",
        "library.setenv(target=os.environ)",
        "def setenv(e): e['A'] = '1'\nsetenv(os.environ)",
        "name = 'A'\ndef setenv(name): os.environ[name] = '1'\nsetenv('B')",
        "name = 'A'\nfor name in 'BC': os.environ[name] = '1'",
        "os.environ |= json.loads('{}')",
        "getattr(os, 'environ').update(A='1')",
        "[os.environ][0]['A'] = '1'",
        "importlib.import_module(sys.argv[1])",
        "sys.stderr = sys.stdout",
        "sys.stdout.reconfigure(encoding='ascii')",
        "with contextlib.redirect_stdout(None): pass",
        "os.chdir('/')",
        "from os import chdir as print; print('/')",
        "go = print\nif sys.argv: go = os.chdir\ngo('/')",
        "json.dumps = print",
        "del json.dumps",
        "setattr(json, 'dumps', print)",
        "for module in [json]: module.dumps = print",
        "library.SETTINGS['a'] = 1",
        "settings = library.SETTINGS; settings.update(a=1)",
        "settings = library.SETTINGS; settings |= {'a': 1}",
        "sys.argv.append('--flag')",
        "sys.modules['other'] = None",
        "open('settings', 'w').close()",
        "warnings.simplefilter('error')",
        "warnings.simplefilter(sys.argv[1])",
        "if sys.argv: warnings.simplefilter('ignore')",
        "class Settings: os.chdir('/')",
        "class Settings:\n  def __init__(self): os.chdir('/')\nSettings()",
        "class Options:\n  def parse_args(self): os.chdir('/')\nOptions().parse_args()",
        "def f(default=os.chdir('/')): pass",
        "def f(): f()\nf()",
        "@library.patch\ndef f(): pass",
        "if sys.argv: import other",
        "sys.path.append(sys.argv[1])\ntry: import settings\nexcept ImportError: pass",
        "from mine import set_up; set_up()",
    ],
)
def test_the_plan_ends_at_a_statement_that_may_matter(plan, statement):
    found = plan(
        f"import library\n{statement}\nimport datasets, torch",
        mine="import os\ndef set_up(): os.chdir('/')",
    )

    assert modules(found) == ["library"]
    assert found.caveat.startswith("torch is imported after ")


@pytest.mark.parametrize(
    "statement",
    [
        "logger = logging.getLogger(__name__); logger.setLevel(logging.INFO)",
        "logging.basicConfig(handlers=[logging.StreamHandler(sys.stdout)])",
        "sys.path.insert(0, os.path.dirname(os.path.abspath(__file__)))",
        "from pathlib import Path\nROOT = str(Path(__file__).resolve().parents[1])\n"
        "if ROOT not in sys.path: sys.path.append(ROOT)",
        "try: import missing\nexcept ImportError: missing = None; print('no', file=sys.stderr)",
        "try: import missing\nexcept ImportError: import other",
        "try: import library\nexcept ImportError: import other",
        "try: import library; found = True\nexcept ImportError as e: raise RuntimeError from e",
        "with contextlib.suppress(ImportError): import missing",
        "warnings.filterwarnings('ignore', message='old', category=FutureWarning)",
        "debug = os.environ.get('DEBUG', '').lower() in ('1', 'true') or 'CI' in os.environ",
        "saved = {**os.environ}, dict(os.environ)",
        "with open('settings') as file: settings = json.load(file)",
        "from dataclasses import dataclass, field\n@dataclass(frozen=True)\n"
        "class Settings: sizes: list = field(default_factory=list)\nsettings = Settings()",
        "KINDS = {}\ndef register(f): KINDS[f.__name__] = f; return f\n@register\ndef f(): pass",
        "import argparse; parser = argparse.ArgumentParser(); args = parser.parse_args()",
        "def unused(): os.chdir('/')",
        "import mine",
    ],
)
def test_the_plan_goes_on_after_an_ordinary_statement(plan, statement):
    mine = """if True:
        import torch
        torch.backends.cudnn.benchmark = True
        device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        class Model(torch.nn.Module):
            @torch.no_grad()
            def predict(self): pass
        if __name__ == "__main__": Model().predict()
    """

    found = plan(f"{statement}\nimport datasets, torch", mine=mine)

    assert {"datasets", "torch", "torch._dynamo"} <= set(modules(found))
    assert found.caveat == ""


@pytest.mark.parametrize(
    "statement",
    [
        "os.environ |= {'A': '1'}",
        "importlib.import_module('mine')",
        "def set_up(): os.environ['A'] = '1'\nset_up()",
    ],
)
def test_a_constant_variable_is_replayed(plan, statement):
    found = plan(f"{statement}\nimport library", mine="import os; os.environ['A'] = '1'")

    assert found.imports[0].variables == {"A": "1"}


def test_a_variable_after_a_return_is_not_certain(plan):
    source = "def f():\n  if sys.argv: return\n  os.environ['A'] = '1'\nf()\nimport library"

    (planned,) = plan(source).imports

    assert (planned.variables, planned.unknown_variables) == ({}, ("A",))


def test_a_warning_filter_lasts_as_long_as_its_block(plan):
    inside, after = plan("""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            import library
        import other
    """).imports

    assert inside.warning_filters == (WarningFilter("ignore", category="builtins.FutureWarning"),)
    assert after.warning_filters == ()


@pytest.mark.parametrize(
    ("statement", "warm"),
    [
        ("library.train()", True),
        ("import subprocess; subprocess.run('ls', env=os.environ)", True),
        ("library.setenv(os.environ)", False),
        ("def later(): library.load_dotenv()", False),
    ],
)
def test_what_torch_imports_later_is_warm_unless_any_variable_may_be_set(plan, statement, warm):
    found = plan(f"import library, torch\n{statement}")

    assert ("torch._dynamo" in modules(found)) == warm
    assert found.caveat.startswith("torch._dynamo is imported after train.py:3") != warm


@pytest.mark.parametrize(
    ("statement", "warm"),
    [
        ("def build(model): return torch.compile(model)", True),
        ("library.Model().compile()", True),
        ("from torch import compile as fast", True),
        ("library.Arguments(torch_compile=True)", True),
        ("import re; re.compile('compile')", False),
    ],
)
def test_inductor_is_warm_only_for_a_script_that_may_compile(plan, statement, warm):
    found = plan(f"import library, torch\n{statement}")

    assert ("elastic.frameworks.torch.compile.preloaded" in modules(found)) == warm


def test_the_example_is_wholly_warm():
    script = Path(__file__).parents[4] / "examples" / "ddp.py"

    found = plan_imports(WorkerCommand("script", str(script), ()), {})

    assert {"transformers", "torch._dynamo", "transformers.modeling_utils"} <= set(modules(found))
    assert found.caveat == ""


def test_what_transformers_imports_on_first_use_of_a_name_comes_ahead(plan):
    found = plan("import transformers as hf\ndef main(): hf.Trainer(hf.logging).train()\nmain()")

    names = [planned.names for planned in found.imports if planned.module == "transformers"]
    assert names == [(), ("Trainer",)]


def test_accelerate_brings_datasets_along_unless_that_is_the_users(plan):
    assert modules(plan("import accelerate")) == ["accelerate", "datasets"]
    assert modules(plan("import accelerate", datasets="")) == ["accelerate"]


def test_an_installed_distribution_is_a_library_wherever_it_lies(plan, tmp_path):
    # As `pip install --target .` leaves it, beside an editable install's record.
    for name, record in {"big": "big/__init__.py,,\nsmall.py,,\n", "mine": "mine.pth,,\n"}.items():
        (tmp_path / f"{name}-1.0.dist-info").mkdir()
        (tmp_path / f"{name}-1.0.dist-info" / "RECORD").write_text(record)
    (tmp_path / "big").mkdir()
    (tmp_path / "big" / "__init__.py").write_text("unknown()")

    found = plan("import big, small, bigger, mine", small="", bigger="", mine="import library")

    assert modules(found) == ["big", "small", "library"]


def test_reading_stops_in_time_and_says_so(plan, monkeypatch):
    monkeypatch.setattr(reader, "_MOST_SECONDS", 0.3)

    found = plan("import torch, mine, library", mine="print(1)\n" * 50_000)

    assert modules(found) == ["torch"]
    assert found.caveat.startswith("there is too much of your own code to read")


def needs_python(*version):
    return pytest.mark.skipif(sys.version_info < version, reason=f"the syntax of {version}")


@pytest.mark.parametrize(
    "statement",
    [
        pytest.param("type Pair[T] = tuple[T, T]", marks=needs_python(3, 12)),
        pytest.param("def first[T](items: list[T]) -> T: ...", marks=needs_python(3, 12)),
        pytest.param("class Box[T = int]: ...", marks=needs_python(3, 13)),
        pytest.param("greeting = t'hello {sys.argv}'", marks=needs_python(3, 14)),
        pytest.param("try: pass\nexcept KeyError, OSError: pass", marks=needs_python(3, 14)),
        pytest.param("flat = [*row for row in [[1]]]", marks=needs_python(3, 15)),
        pytest.param("lazy import other", marks=needs_python(3, 15)),
    ],
)
@pytest.mark.any_stack
def test_newer_syntax_leaves_a_later_import_warm(plan, statement):
    assert modules(plan(f"{statement}\nimport library")) == ["library"]


@pytest.mark.any_stack
@needs_python(3, 14)
def test_a_call_in_a_template_string_is_seen(plan):
    assert modules(plan("t'{os.chdir('/')}'\nimport library")) == []


@pytest.mark.any_stack
@needs_python(3, 15)
@pytest.mark.parametrize("statement", ["lazy import torch as name", "lazy from torch import name"])
def test_a_lazy_import_is_planned_where_it_is_first_used(plan, statement):
    planned = plan(f"{statement}\nos.environ['A'] = '1'\nprint(name)").imports[0]

    assert (planned.module, planned.variables) == ("torch", {"A": "1"})


@pytest.mark.any_stack
@needs_python(3, 15)
def test_a_list_of_lazy_modules_ends_the_plan(plan):
    assert modules(plan("__lazy_modules__ = ['library']\nimport library")) == []
