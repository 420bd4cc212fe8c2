"""A forked worker against its oracle, a new interpreter."""

import json
import re
import subprocess
import sys

import pytest

from tests.support.cluster import PUPPET

LIBRARIES = {"PYTHONPATH": "site-packages"}
NO_PREFIX = {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": ""}
# Run first by a script, this says which of some libraries were imported for it.
WHAT_IS_WARM = "import sys; print('warm:', [m for m in {} if m in sys.modules])\n"

INTROSPECTION = """
    '''The docstring.'''
    import atexit, json, os, signal, sys, threading
    import __main__
    print(json.dumps({
        "names": sorted(vars(__main__)), "same": vars(__main__) is globals(),
        "name": __name__, "file": __file__, "doc": __doc__, "package": __package__,
        "spec": __spec__ and __spec__.name, "loader": type(__loader__).__name__,
        "argv": sys.argv, "orig_argv": sys.orig_argv, "path": sys.path, "flags": str(sys.flags),
        "streams": [(s.encoding, s.errors, s.seekable(), s.write_through) for s in (sys.stdout, sys.stderr)],
        "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "handlers": [str(signal.getsignal(s)) for s in (signal.SIGCHLD, signal.SIGTERM, signal.SIGPIPE)],
        "wakeup": signal.set_wakeup_fd(-1), "stdin": sys.stdin.read(),
        "inheritable": os.popen("ls /proc/self/fd").read(),
    }, indent=1))
    sys.stdout.reconfigure(encoding="utf-16")
    sys.stdout.reconfigure(encoding="utf-8")
    atexit.register(print, "atexit ran")
    threading.Thread(target=lambda: (threading.main_thread().join(), print("thread ran"))).start()
"""  # noqa: E501


def long(*cases):
    return [pytest.param(case, marks=pytest.mark.long) for case in cases]


def both_ways(cluster, *command, stdin=b"", env=None):
    """The output and exit code of a forked worker, which must be those of `python -u`."""
    env = LIBRARIES | NO_PREFIX | (env or {})
    source = cluster.write("stdin", stdin.decode())
    with open(source) as text:
        fresh = cluster.launch("-u", *command, program=[sys.executable], stdin=text, env=env)
    with open(source) as text:
        warm = cluster.launch("--events=events.jsonl", *command, stdin=text, env=env)
    fresh_code = fresh.wait()
    warm_code = warm.wait()
    assert warm.stdout == fresh.stdout
    assert warm.stderr.partition("[elastic]")[0].partition("elastic-run:")[0] == fresh.stderr
    events = map(json.loads, (cluster.folder / "events.jsonl").read_text().splitlines())
    failure = next((event for event in events if event["event"] == "failure"), None)
    assert warm_code == (1 if failure else 0)
    assert fresh_code == ((failure["exit_code"] or -failure["signal"]) if failure else 0)
    return warm


@pytest.mark.parametrize(
    "command", [["app/train.py"], ["./link.py"], ["-m", "app.train"], ["-m", "app"]]
)
def test_a_worker_sees_what_a_new_interpreter_sees(cluster, command):
    for name in ("train.py", "__main__.py"):
        cluster.write(f"app/{name}", INTROSPECTION)
    (cluster.folder / "link.py").symlink_to("app/train.py")

    warm = both_ways(cluster, *command, "--nnodes", "-m", "", "a b", "--", stdin=b"typed")

    assert warm.stdout.endswith("thread ran\natexit ran\n")


@pytest.mark.parametrize(
    "source",
    [
        "import sys; sys.exit(42)",
        "import sys; sys.exit(256)",
        "import sys; sys.exit('a message')",
        "def f(): raise KeyError(1)\ntry: f()\nexcept KeyError as e: raise ValueError from e",
        "raise KeyboardInterrupt",
        "def broken(:",
        "import missing_library",
        "import sys; sys.excepthook = lambda *a: (print(a[2].tb_lineno), sys.exit(0)); 1 / 0",
        "import os\nif os.fork() == 0: raise SystemExit(3)\nprint(os.wait()[1])",
        "import os; os.closerange(3, 100); print(1); raise SystemExit(5)",
        "# coding: latin-1\nprint(ascii('é'))",
        "def f(x: print('evaluated')): pass",
    ],
)
def test_a_worker_ends_as_a_new_interpreter_ends(cluster, source):
    both_ways(cluster, cluster.write("train.py", source + "\n"))


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_multiprocessing_finds_the_scripts_own_classes(cluster, method):
    cluster.write("site-packages/library.py", "import multiprocessing.pool")
    script = """
        import multiprocessing, sys, library
        class Square:
            def __init__(self, x): self.value = x * x
        if __name__ == "__main__":
            with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
                print([square.value for square in pool.map(Square, range(4))])
                pool.close(); pool.join()
    """
    assert both_ways(cluster, cluster.write("train.py", script), method).stdout == "[0, 1, 4, 9]\n"


@pytest.mark.parametrize(
    "setting",
    [
        "os.environ['MODE'] = 'fast'",
        "os.environ.setdefault('MODE', 'fast')",
        "os.environ['MODE'] = os.environ['HOME']",
        "if len(sys.argv) > 5: os.environ['MODE'] = 'fast'",
        "def set_up(): os.environ['MODE'] = 'fast'\nset_up()",
        "import my_settings",
        "import setter; setter.configure()",
        "import eager_setter",
        "import eager_setter; os.environ.setdefault('MODE', 'fast')",
        "os.environ['MODE'] = 'fast'; import eager_setter",
        "try: import missing; os.environ['MODE'] = 'fast'\nexcept ImportError: pass",
        "sys.path.insert(0, os.path.join(os.path.dirname(__file__), 'vendor'))",
        *long(
            "os.environ.update(MODE=str(1))",
            "len(sys.argv) > 5 and os.environ.setdefault('MODE', 'fast')",
            "for name in ['MODE']: os.environ[name] = 'fast'",
            "from os import environ as e; e['MODE'] = 'fast'",
            "import importlib; importlib.import_module('my_settings')",
            "import setter; setter.fill(os.environ)",
            "e = os.environ; e |= {'MODE': 'fast'}",
            "if len(sys.argv) < 5: import eager_setter",
            "sys.path.insert(0, ''.join(['ven', 'dor']))",
            "sys.path[:0] = ['vendor']",
        ),
    ],
)
def test_an_import_sees_what_the_script_did_before_it(cluster, setting):
    cluster.write("site-packages/reader.py", "import os; mode = os.getenv('MODE'); print('hello')")
    setter = "import os\ndef fill(e): e['MODE'] = 'x'\ndef configure(): fill(os.environ)"
    cluster.write("site-packages/setter.py", setter)
    cluster.write("site-packages/eager_setter.py", "import setter; setter.configure()")
    cluster.write("vendor/reader.py", "mode = 'vendored'")
    cluster.write("my_settings.py", "import os; os.environ['MODE'] = 'mine'")
    script = (
        f"import os, sys\n{setting}\nimport reader\nprint(reader.mode, os.getenv('MODE'), sys.path)"
    )

    both_ways(cluster, cluster.write("train.py", script))


@pytest.mark.parametrize(
    "setting",
    [
        "import setter; setter.configure()",
        "import setter; setter.fill(os.environ)",
        "os.environ |= {'OPENBLAS_NUM_THREADS': '1'}",
        "import importlib; importlib.import_module('my_' + 'settings'.lower())",
    ],
)
def test_a_well_known_library_is_no_exception(cluster, setting):
    setter = "import os\ndef fill(e): e['OPENBLAS_NUM_THREADS'] = '1'\n"
    cluster.write("site-packages/setter.py", setter + "def configure(): fill(os.environ)")
    cluster.write("my_settings.py", "import setter; setter.configure()")
    cluster.write(
        "site-packages/scipy.py", "import os; threads = os.getenv('OPENBLAS_NUM_THREADS')"
    )
    script = f"import os\n{setting}\nimport scipy\nprint(scipy.threads)"

    assert both_ways(cluster, cluster.write("train.py", script)).stdout == "1\n"


@pytest.mark.parametrize(
    "before",
    [
        "sys.stderr = sys.stdout",
        "os.chdir('site-packages')",
        "import wanderer",
        "json.marker = 'patched'",
        "warnings.simplefilter('error')",
    ],
)
def test_an_import_sees_other_changes_too(cluster, before):
    library = """
        import json, os, sys, warnings
        seen = [sys.stderr.fileno(), os.getcwd(), getattr(json, "marker", None)]
        try: warnings.warn("old", PendingDeprecationWarning)
        except Warning: seen.append("raised")
    """
    cluster.write("site-packages/reader.py", library)
    cluster.write("site-packages/wanderer.py", "import os; os.getenv('RANK'); os.chdir('/')")
    script = f"import json, os, sys, warnings\n{before}\nimport reader\nprint(reader.seen)"

    both_ways(cluster, cluster.write("train.py", script))


def test_a_warning_filter_applies_to_an_import_that_stays_warm(cluster):
    library = """
        import os, warnings
        pid = os.getpid()
        warnings.warn("hidden", FutureWarning)
        warnings.warn("shown")
        warnings.filterwarnings("ignore", "its own")
    """
    cluster.write("site-packages/noisy.py", library)
    script = """
        import os, warnings
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
        warnings.filterwarnings("ignore", category=FutureWarning)
        import noisy
        warnings.warn("its own")
        if noisy.pid != os.getpid(): open("warm", "w").close()
    """

    warm = both_ways(cluster, cluster.write("train.py", script))

    assert "shown" in warm.stderr
    assert "hidden" not in warm.stderr
    assert (cluster.folder / "warm").exists()


@pytest.mark.parametrize(
    ("module", "seed", "draw"),
    [
        ("random", "random.seed(7)", "random.random()"),
        ("numpy", "numpy.random.seed(7)", "numpy.random.rand()"),
        pytest.param(
            "torch", "torch.manual_seed(7)", "torch.rand(1).item()", marks=pytest.mark.long
        ),
    ],
)
def test_a_seed_that_a_library_sets_is_kept(cluster, module, seed, draw):
    cluster.write("site-packages/seeder.py", f"import {module}; {seed}")

    both_ways(cluster, cluster.write("train.py", f"import seeder, {module}; print({draw})"))


def test_a_library_draws_from_the_seed_that_the_script_set(cluster):
    cluster.write("site-packages/drawer.py", "import random; drawn = random.random()")
    script = "import random; random.seed(7); import drawer; print(drawer.drawn, random.random())"

    both_ways(cluster, cluster.write("train.py", script))


def test_the_launcher_itself_has_nothing_to_warn_of(cluster):
    node = cluster.run(cluster.write("train.py", "pass"), env={"PYTHONWARNINGS": "error"})

    assert node.output == ""


def test_the_report_of_a_crash_has_only_the_scripts_frames(cluster):
    crash = "import ctypes, resource as r; r.setrlimit(r.RLIMIT_CORE, (0, 0)); ctypes.string_at(0)"
    script = cluster.write("train.py", crash)

    report = cluster.run(script, code=1).stderr.partition("first failure")[2]

    assert re.findall(r'(\w+\.py)", line', report) == ["__init__.py", "train.py"]


@pytest.mark.parametrize("flags", [[], ["--local-nodes=2"]])
def test_libraries_are_warm_and_the_users_modules_are_not(cluster, flags):
    for name in ("direct", "through_mine", "in_a_branch"):
        cluster.write(f"site-packages/{name}.py", "import os; os.getenv('MODE')")
    cluster.write("mine/__init__.py", "from . import model")
    cluster.write("mine/model.py", "import through_mine")
    names = ["direct", "through_mine", "in_a_branch", "mine", "numpy"]
    script = WHAT_IS_WARM.format(names) + (
        "import os\nos.environ['MODE'] = 'fast'\nimport direct, mine\n"
        "def later(): import numpy\nlater()\nif len(sys.argv) > 5: import in_a_branch\n"
    )

    node = cluster.run(*flags, cluster.write("train.py", script), env=LIBRARIES)

    lines = [f"[rank{rank}]: warm: ['direct', 'through_mine', 'numpy']" for rank in (0, 1)]
    assert sorted(node.stdout.splitlines()) == lines[: 1 + len(flags)]
    assert "left to" not in node.stderr if flags else not node.stderr


@pytest.mark.parametrize(
    ("library", "reason"),
    [
        ("value = os.getenv('RANK')", "reads RANK"),
        ("value = os.environb.get(b'LOCAL_RANK', b'').decode()", "reads LOCAL_RANK"),
        ("kept = dict(os.environ); value = kept.get('RANK')", "reads ELASTIC_GENERATION"),
        ("threading.Thread(target=threading.Event().wait, daemon=True).start()", "starts a thread"),
        ("device = open('/dev/zero')", "keeps /dev/zero open"),
        ("os.posix_spawnp('sleep', ['sleep', '600'], {})", "starts a process"),
        ("import logging; logging.basicConfig()", "configures logging"),
        ("import mine", "imports /"),
    ],
)  # fmt: skip
@pytest.mark.long
def test_an_import_that_cannot_be_shared_is_left_to_each_worker(cluster, library, reason):
    source = f"import os, threading\nprint('importing')\n{library}\n"
    cluster.write("site-packages/tricky.py", source + "def get(): return globals().get('value')")
    cluster.write("site-packages/plain.py", "import os; [v for v in os.environ.items()]")
    cluster.write("mine.py", "")
    script = WHAT_IS_WARM.format(["tricky", "plain"]) + "import tricky, plain; print(tricky.get())"

    # A scheduler may have set RANK for the launcher, to something else.
    env = LIBRARIES | {"RANK": "99"}
    node = cluster.run("--nproc-per-node=2", cluster.write("train.py", script), env=env)

    for rank in (0, 1):
        lines = [line[9:] for line in node.stdout.splitlines() if line.startswith(f"[rank{rank}]")]
        assert lines == ["warm: ['plain']", "importing", str(rank if "value" in library else None)]
    assert f"tricky {reason}" in node.stderr


def test_a_variable_for_native_code_reaches_it_even_if_it_differs_by_rank(cluster):
    script = WHAT_IS_WARM.format(["numpy"]) + (
        "import os\nos.environ['OPENBLAS_NUM_THREADS'] = os.environ['WORLD_SIZE']\nimport numpy"
    )

    node = cluster.run(cluster.write("train.py", script))

    assert node.stdout == "[rank0]: warm: []\n"
    assert "numpy may read OPENBLAS_NUM_THREADS" in node.stderr


def test_a_file_that_hides_a_standard_module_wins_as_it_would_anywhere(cluster):
    cluster.write("json.py", "mine = True")

    node = cluster.run(cluster.write("train.py", "import json; print(json.mine)"))

    assert node.stdout == "[rank0]: True\n"
    assert "json.py hides a module" in node.stderr


def test_edits_between_restarts_take_effect(cluster):
    cluster.write("site-packages/reader.py", "import os; mode = os.getenv('MODE')")
    body = "import os\nos.environ['MODE'] = {!r}\nimport reader, mine\n"
    body += f"import runpy; runpy.run_path({PUPPET!r}, {{{{'seen': [reader.mode, mine.value]}}}})"
    cluster.write("mine.py", "value = 1")
    script = cluster.write("train.py", body.format("old"))
    cluster.launch("--max-restarts=1", script, env=LIBRARIES)
    worker = cluster.wait_for_generation(1).workers[0]
    assert worker.ask("seen") == ["old", 1]

    cluster.write("mine.py", "value = 222")
    cluster.write("train.py", body.format("newer"))
    worker.do("sys.exit(1)")

    assert cluster.wait_for_generation(2).workers[0].ask("seen") == ["newer", 222]


def test_a_library_that_pip_has_put_in_another_folder_is_warm(cluster):
    cluster.write("target/library/__init__.py", "")
    cluster.write("target/library-1.0.dist-info/RECORD", "library/__init__.py,,")
    script = cluster.write("train.py", WHAT_IS_WARM.format(["library"]) + "import library")

    assert (
        cluster.run(script, env={"PYTHONPATH": "target"}).stdout == "[rank0]: warm: ['library']\n"
    )


def test_spawn_starts_a_new_interpreter(cluster):
    script = cluster.write("train.py", WHAT_IS_WARM.format(["numpy"]) + "import numpy")

    assert cluster.run("--start-method=spawn", script).stdout == "[rank0]: warm: []\n"


def test_a_library_that_crashes_on_import_is_the_workers_failure(cluster):
    cluster.write("site-packages/crash.py", "import os; os.kill(os.getpid(), 9)")

    node = cluster.run(cluster.write("train.py", "import crash"), env=LIBRARIES, code=1)

    assert "rank 0 (local rank 0" in node.stderr
    assert "was killed by SIGKILL" in node.stderr


def test_torch_workers_draw_their_own_numbers_and_can_load_data(cluster):
    script = """
        import sys
        warm = "torch._dynamo" in sys.modules
        import json, random, numpy.random, torch
        class Squares(torch.utils.data.Dataset):
            def __len__(self): return 4
            def __getitem__(self, index): return index * index
        if __name__ == "__main__":
            draws = [random.random(), numpy.random.rand(), torch.rand(1, dtype=torch.double).item()]
            loader = torch.utils.data.DataLoader(Squares(), batch_size=2, num_workers=2)
            torch.manual_seed(7)
            seeded = torch.rand(1).item()
            print(json.dumps([warm, draws, [batch.tolist() for batch in loader], seeded]))
    """
    node = cluster.run("--nproc-per-node=2", cluster.write("train.py", script), env=NO_PREFIX)
    oracle = "import torch; torch.manual_seed(7); print(torch.rand(1).item())"
    seeded = float(subprocess.check_output([sys.executable, "-c", oracle]))

    first, second = map(json.loads, node.stdout.splitlines())
    assert all(a != b for a, b in zip(first[1], second[1], strict=True))
    for warm, _, batches, drawn in (first, second):
        assert (warm, batches, drawn) == (True, [[0, 1], [4, 9]], seeded)
