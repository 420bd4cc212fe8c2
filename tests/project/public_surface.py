"""Reads the public surface from the code. Run as a module, it pins what is new."""

import argparse
import ast
import importlib
import inspect
import json
import re
import subprocess
import sys
import tempfile
from collections import UserDict
from dataclasses import replace
from pathlib import Path

import numpy as np
from prometheus_client.parser import text_string_to_metric_families

import elastic
from elastic import mesh
from elastic.checkpoint.cli import main as ckpt
from elastic.checkpoint.convert import rules_parser
from elastic.collectives import world
from elastic.launcher import errors
from elastic.launcher.config import command_line, rdzv_conf
from elastic.launcher.config import node as config
from elastic.rendezvous.daemon import cli as rendezvous
from elastic.rendezvous.daemon import metrics, status, web
from elastic.rendezvous.protocol import admin, messages
from elastic.runtime.parallel import plan
from elastic.v1 import rendezvous_pb2
from tests.docs.pages import PAGES
from tests.support.cluster import DEADLINE, read_events

PINS = Path(__file__).with_suffix(".txt")
PIN = "python -m tests.project.public_surface"
HEADER = f"""\
# What later versions must keep: docs/reference/public-surface.md. `{PIN}` adds to it.
# Remove or change no line by hand. `internal` marks a name that can be reached, and is not public.
"""
INTERNAL = "internal "
OUR_VARIABLE = re.compile(r"(ELASTIC|PET|PADDLE|TORCHELASTIC|TORCH_ELASTIC)_[A-Z_]*[A-Z]")

# As the user reaches each, and where it lives.
_OBJECTS = {
    "job": "elastic.runtime.job:Job",
    "job.mesh": "elastic.runtime.job_mesh:JobMesh",
    "step": "elastic.runtime.loop.step:Step",
    "group": "elastic.collectives.group:Group",
    "work": "elastic.collectives.group:Work",
    "elastic.mesh.Mesh": "elastic.mesh:Mesh",
    "elastic.mesh.MeshSpec": "elastic.mesh:MeshSpec",
}
_GIVEN = {"PYTHONPATH": str(Path(elastic.__file__).parents[1]), "LC_ALL": "C.UTF-8"}
# Or one would be made in the real home.
_GIVEN["ELASTIC_TOKEN"] = "any"
_LOOP = """
import torch, elastic
job = elastic.init()
for step in job.steps(1, {"weight": torch.ones(1)}):
    pass
assert job.generation > 1
"""
_FUNCTIONS = ("elastic.frameworks.paddle.fleet.hybrid_configs",)


def programs():
    """The real parser of each program and subcommand."""
    found = {"elastic-run": command_line.build_parser({})}
    for parser in (ckpt._build_parser(), rendezvous._build_parser()):
        (commands,) = (
            action for action in parser._actions if isinstance(action, argparse._SubParsersAction)
        )
        found[parser.prog] = parser
        found |= {f"{parser.prog} {name}": sub for name, sub in commands.choices.items()}
    return found


def read_surface():
    """One line for each thing. A line with parentheses is a signature."""
    parts = [_python, _commands, _vocabulary, _exit_codes, _variables]
    parts += [_a_job, _inspection, _daemon, _stored_records]
    return sorted({line for part in parts for line in part()})


def _python():
    for module in (elastic, elastic.checkpoint):
        for name in module.__all__:
            if name != "ShardedOptimizer":
                yield from _described(f"{module.__name__}.{name}", getattr(module, name))
    for framework in ("torch", "paddle"):
        kind = _imported(f"elastic.frameworks.{framework}.optim.sharded:ShardedOptimizer")
        yield from _described(f"elastic.ShardedOptimizer[{framework}]", kind)
    for name, kind in vars(importlib.import_module("elastic.collectives.errors")).items():
        if inspect.isclass(kind) and not name.startswith("_"):
            yield from _described(f"elastic.collectives.errors.{name}", kind)
    for name in _FUNCTIONS:
        yield from _described(name, _imported(":".join(name.rsplit(".", 1))))
    for name, home in _OBJECTS.items():
        yield from _members(name, _imported(home))


def _imported(home):
    module, name = home.split(":")
    return getattr(importlib.import_module(module), name)


def _described(name, thing):
    if inspect.ismodule(thing):
        yield name
    elif inspect.isclass(thing) and issubclass(thing, Exception):
        yield from (f"{name} derives from {base.__name__}" for base in thing.__mro__[1:-2])
        yield from _members(name, thing)
    elif inspect.isclass(thing):
        yield name + _signature(thing.__init__)
        yield from _members(name, thing)
    else:
        yield name + _signature(thing)


def _members(name, kind):
    ours = [base for base in kind.__mro__ if base.__module__.partition(".")[0] == "elastic"]
    names = {member for base in ours for member in [*vars(base), *_attributes(base)]}
    for member in sorted(attribute for attribute in names if not attribute.startswith("_")):
        value = getattr(kind, member, None)
        is_method = inspect.isfunction(value) or inspect.ismethod(value)
        yield f"{name}.{member}{_signature(value) if is_method else ''}"


def _attributes(kind):
    """Those that only an instance has."""
    yield from vars(kind).get("__annotations__", ())
    # An error that shows as `elastic`'s own has no source there.
    source = "" if kind.__module__ == "elastic" else inspect.getsource(kind)
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr


class _Sentinel:
    def __repr__(self):
        return "..."


def _signature(function):
    def bare(parameter):
        default = _Sentinel() if type(parameter.default) is object else parameter.default
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = inspect.signature(function).parameters.values()
    return str(
        inspect.Signature([bare(parameter) for parameter in parameters if parameter.name != "self"])
    )


def _commands():
    for name, parser in programs().items():
        needed = []
        for action in parser._actions:
            if not action.option_strings:
                needed.append(f"[{action.metavar}]" if action.nargs == "?" else action.metavar)
            elif action.required:
                needed.append(action.option_strings[0])
            for flag in set(action.option_strings) - {"-h", "--help"}:
                values = [""] if action.nargs == 0 else action.choices or ["VALUE"]
                yield from (f"{name} {flag} {value}".strip() for value in values)
        yield f"{name} needs {' '.join(needed) or 'nothing'}" if " " in name else name
    for key in rdzv_conf.ALL_KEYS:
        yield f"elastic-run --rdzv-conf {key}"


def _vocabulary():
    yield from (f"axis {name}" for name in (*mesh.AXES, *mesh._ALIASES))
    yield from (f"backend {name}" for name in world.BACKENDS)
    # The last two are each of one framework.
    yield from (f"role {name}" for name in (*plan._ROLES, "router", "loss"))
    for section, actions in rules_parser._ACTIONS.items():
        for action, settings in actions.items():
            yield f"[[{section}]] {action}"
            yield from (
                f"[[{section}]] {action} {key}" for key in (*settings, *rules_parser._SHARED)
            )


def _exit_codes():
    daemons = {name: getattr(rendezvous, name) for name in ("REFUSED", "BAD_USAGE", "UNREACHABLE")}
    for program, codes in [
        ("elastic-run", errors.ExitCode.__members__),
        ("elastic-ckpt", ckpt.ExitCode.__members__),
        ("elastic-rendezvous", daemons),
    ]:
        yield from (f"{program} exit {name.lower()} {int(code)}" for name, code in codes.items())


class _Asked(UserDict):
    """An empty environment, which notes what is looked for."""

    def __init__(self):
        super().__init__()
        self.names = set()

    def __missing__(self, name):
        self.names.add(name)
        raise KeyError(name)

    def __contains__(self, name):
        self.names.add(name)
        return False


def _variables():
    """Those whose names are put together from a flag's, and those that the source spells out."""
    asked = _Asked()
    config.read_config(command_line.parse_flags(["--insecure", __file__], asked), asked)
    for path in Path(elastic.__file__).parent.rglob("*.py"):
        asked.names.update(re.findall(r'"([A-Z_]+)"', path.read_text()))
    yield from (f"variable {name}" for name in asked.names if OUR_VARIABLE.fullmatch(name))


def _run(program, *words, folder=None, code=0):
    command = [Path(sys.executable).with_name(program), *words]
    options = {"capture_output": True, "text": True, "timeout": DEADLINE}
    done = subprocess.run(command, cwd=folder, env=_GIVEN, **options)
    assert done.returncode == code, done.stderr
    return done.stdout


def _a_job():
    """What the workers, `--events` and `--log-dir` of real jobs get. Each fails once."""
    worker = "import os; print(*os.environ); os._exit(os.environ['ELASTIC_GENERATION'] == '1')"
    words = ["--run-mode=collective", "--nproc-per-node=2", "--max-restarts=1", "--events=events"]
    words += ["--log-dir=logs", "--no-python", sys.executable, "-uSc", worker]
    with tempfile.TemporaryDirectory() as folder:
        output = _run("elastic-run", *words, folder=folder)
        Path(folder, "loop.py").write_text(_LOOP)
        words = ["--max-restarts=1", "--events=events", "--checkpoint-dir=saved", "loop.py"]
        _run("elastic-run", *words, folder=folder)
        _run("elastic-run", "--events=events", "--rescue-dir=.", "loop.py", folder=folder, code=1)
        events = read_events(Path(folder, "events"))
        for path in Path(folder).glob("logs/*/generation_2/rank_1/*.log"):
            yield f"log generation_N/rank_R/ {path.name}"
    names = set(re.findall(r"\b[A-Z]\w+", output)) - _GIVEN.keys()
    yield from (f"worker's variable {name}" for name in names)
    yield from (f"event {kind.name.lower()}" for kind in messages.JobEventKind)
    for event in events:
        yield from (f"event {event['event']} {path}" for path in _paths(event))


def _inspection():
    with tempfile.TemporaryDirectory() as folder:
        elastic.checkpoint.save({"weight": np.ones(1), "step": 1}, f"{folder}/saved", alone=True)
        output = _run("elastic-ckpt", "inspect", "--json", "saved", folder=folder)
    yield from (f"inspect --json {path}" for path in _paths(json.loads(output)))


def _daemon():
    for node in ast.walk(ast.parse(inspect.getsource(web))):
        if isinstance(node, ast.Constant) and re.fullmatch(r"/[\w./-]*", str(node.value)):
            yield f"route {node.value}"
    node = admin.NodeView("node", "127.0.0.1", 1, "member")
    generation = admin.GenerationView(1, 1.0, 1, 1, "dp=1", "")
    training = admin.TrainingView(1, 1.0, 1.0, 1, 1.0)
    job = admin.JobView(
        "job", "", "running", "", 1, 1, "", 0, 0, 0, (node,), (generation,), training
    )
    departure = admin.Departure("id", "node", 1.0, "lost", "")
    overview = admin.Overview((replace(job, departures=(departure,)),))
    yield from (f"status --json {path}" for path in _paths(json.loads(status.as_json(overview))))
    yield from (f"status --json job's state {state}" for state in admin.JOB_STATES)
    yield from (f"status --json node's state {state}" for state in admin.NODE_STATES)
    for family in text_string_to_metric_families(metrics.render(overview).decode()):
        for sample in family.samples:
            yield f"metric {family.type} {{{','.join(sorted(sample.labels))}}} {sample.name}"


def _stored_records(message=rendezvous_pb2.StoredJob.DESCRIPTOR, path="job"):
    """The JSON in etcd and in --data-dir has these fields, and these values of enums, by name."""
    for field in message.fields:
        name = f"{path}.{field.name}"
        yield f"stored {name}, of type {field.type}"
        if field.message_type:
            yield from _stored_records(field.message_type, name)
        if field.enum_type:
            yield from (f"stored {name} {value.name}" for value in field.enum_type.values)


def _paths(value):
    if isinstance(value, list):
        yield from (path for item in value for path in _paths(item))
    elif isinstance(value, dict):
        for key, item in value.items():
            yield key
            yield from (f"{key}.{path}" for path in _paths(item))


# Comparing


def name_of(line):
    return line.partition("(")[0]


def read_pins():
    """The public lines, and the internal names."""
    lines = [line for line in PINS.read_text().splitlines() if line and not line.startswith("#")]
    internal = {line.removeprefix(INTERNAL) for line in lines if line.startswith(INTERNAL)}
    return [line for line in lines if not line.startswith(INTERNAL)], internal


def broken(pinned, surface):
    """A sentence for each pinned line that a user can no longer rely on."""
    now = {name_of(line): line for line in surface}
    for line in pinned:
        if (today := now.get(name_of(line))) is None:
            yield f"{line}: is gone"
        elif today != line and (why := _incompatible(line, today)):
            yield f"{line}: {why}. It is now {today}"


def _incompatible(old, new):
    if "(" not in old or "(" not in new:
        return "is no longer used in the same way"
    before = _parameters(old)
    after = _parameters(new)
    for name, (place, default) in before.items():
        if name not in after:
            return f"{name} is gone"
        if place is not None and after[name][0] != place:
            return f"{name} has moved"
        if default is not None and after[name][1] != default:
            return f"the default of {name} has changed"
    needed = [
        name for name, (_, default) in after.items() if default is None and name not in before
    ]
    return f"{needed[0]} is new and has no default" if needed else None


def _parameters(line):
    """Each one's position and default, or None for what it lacks."""
    given = ast.parse(f"def f({line.partition('(')[2]}: pass").body[0].args
    defaults = [None] * (len(given.args) - len(given.defaults)) + given.defaults
    places = [*range(len(given.args)), *[None] * len(given.kwonlyargs)]
    rows = zip(given.args + given.kwonlyargs, places, defaults + given.kw_defaults, strict=True)
    return {
        argument.arg: (place, default and ast.unparse(default)) for argument, place, default in rows
    }


def unpinned(pinned, internal, surface):
    return [line for line in surface if line not in pinned and name_of(line) not in internal]


def undocumented(lines):
    """Those whose name no page shows as code. A flag may be spelled with underscores."""
    code = " ".join(text for page in PAGES for text in page.code())
    shown = {
        token for word in (r"\w+", r"[\w.-]+", r"/[\w.-]+") for token in re.findall(word, code)
    }
    shown |= {word.replace("_", "-") for word in shown}
    # The manual gives a rule for the variables of flags, and no list.
    names = [word[2:].replace("-", "_").upper() for word in shown if word.startswith("--")]
    shown |= {f"{prefix}_{name}" for prefix in ("PET", "ELASTIC") for name in names}
    shown.add(None)
    return [line for line in lines if _name_to_show(line) not in shown]


def _name_to_show(line):
    match name_of(line).removesuffix(" VALUE").split():
        case ["stored", *_] | [_, "exit", *_] | ["route", "/"]:
            return None
        case ["route" | "log", *_, name] | [_, name, "needs", *_] | [_, _, "--dtype" as name, _]:
            return name
        case [name, "derives", "from", _] | [*_, name]:
            return name.rpartition(".")[2].partition("[")[0]


def main():
    (pinned, internal) = read_pins()
    surface = read_surface()
    if problems := list(broken(pinned, surface)):
        sys.exit("Nothing was pinned, since this breaks what is:\n  " + "\n  ".join(problems))
    new = unpinned(pinned, internal, surface)
    missing = undocumented(new)
    lines = {name_of(line): line for line in [*pinned, *new] if line not in missing}
    # Those that are gone need no mark any more.
    marks = [INTERNAL + name for name in sorted(internal & set(map(name_of, surface)))]
    PINS.write_text("\n".join([HEADER, *sorted(lines.values()), "", *marks, ""]))
    print(*(f"pinned {line}\n" for line in new if line not in missing), sep="", end="")
    if missing:
        advice = f"No page shows these. Document each, or add `{INTERNAL}NAME` to {PINS.name}:"
        sys.exit("\n  ".join([advice, *missing]))


if __name__ == "__main__":
    main()
