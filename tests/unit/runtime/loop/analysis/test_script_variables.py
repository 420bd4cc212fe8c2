"""Which of a loop's variables a script is told to keep in its state."""

import re
import runpy
import textwrap

import pytest

from elastic import TrainingError
from elastic.runtime.loop.analysis.script_variables import check_variables

PRELUDE = """
import itertools
import random
import time
from unittest.mock import Mock

torch = output = file = Mock()

class Scheduler:
    state_dict = step = lambda self: None

scheduler = Scheduler()
state = {"best": 9.0}

class Stopper:
    def __init__(self):
        self.best, self.bad, self.is_over = None, 0, False

    def __call__(self, loss):
        if self.best is None or loss < self.best:
            self.best, self.bad = loss, 0
        else:
            self.bad += 1
            if self.bad > 3:
                self.is_over = True

class Meter:
    def __init__(self):
        self.reset()

    def reset(self):
        self.total = 0

    def update(self, value):
        self.total += value

stopper, meter, stats = Stopper(), Meter(), {"best": 9.0}
"""


def advice_on(body, folder):
    found = []

    def steps(state):
        found.extend(check_variables(state))
        yield from range(2)

    script = folder / "train.py"
    script.write_text(PRELUDE + textwrap.dedent(body))
    runpy.run_path(str(script), {"steps": steps})
    return " ".join(found)


@pytest.mark.parametrize(
    ("body", "advice"),
    [
        ("best = 9.0\nfor n in steps(state):\n if n < best: best = n", "carries best from"),
        ("best = 9.0\nfor n in steps(state):\n best = min(best, n)", "carries best from"),
        ("def f():\n bad = 0\n for n in steps(state):\n  bad += 1\nf()", "carries bad from"),
        (
            "k, began = 0, time.time()\nfor n in steps(state):\n k += 1\n"
            " file.write(k / (time.time() - began))",
            "carries k from",
        ),
        ("k = 1\nfor n in steps(state):\n if n == 1: k = 2\n print(k)", "carries k from"),
        (
            "for n in steps([scheduler]):\n if n: scheduler = Scheduler()\n scheduler.step()",
            "carries scheduler from",
        ),
        ("for n in steps(\n state\n):\n loss = n\nprint(loss)", "sets loss for the code after"),
        ("for n in steps(state):\n meter.update(n)\n print(meter.total)", "Meter.total from"),
        ("k = itertools.count()\nfor n in steps(state):\n print(next(k))", "carries k from"),
        ("for n in steps(state):\n stats['best'] += n", "carries stats['best'] from"),
        (
            "k = 0\nfor n in steps(state):\n k += 1\n if k % 2: print(k)\n torch.save(n)",
            "carries k",
        ),
        (
            "new = True\nfor n in steps(state):\n if new: file.write('')\n new = False",
            "carries new",
        ),
        (
            "last = -1\nfor n in steps(state):\n if n != last: last, data = n, iter([output])\n"
            " next(data).backward()",
            "carries last from",
        ),
    ],
)
def test_what_a_restart_would_lose_is_named(tmp_path, body, advice):
    assert advice in advice_on(body, tmp_path)


@pytest.mark.parametrize(
    "body",
    [
        "for n in steps(state):\n state['best'] = min(state['best'], n)",
        "total = 0\nfor n in steps(state):\n total = 0\n total += n",
        "k = 1\nfor n in steps(state):\n if n: k = 2\n else: k = 3\n print(k)",
        "k = 1\nfor n in steps(state):\n for m in range(2):\n  k = m\n print(k)",
        "last = time.time()\nfor n in steps(state):\n print(last)\n last = time.time()",
        "for n in steps({'all': [scheduler]}):\n scheduler.step()",
        "for k, n in enumerate(steps(state)):\n output(n).backward()",
        "rng = random.Random(0)\nfor n in steps([rng]):\n output(rng.random()).backward()",
        "rng = random.Random()\nfor n in steps(state):\n rng.seed(n)\n output(rng).backward()",
        "rng = random.Random()\nfor n in steps(state):\n torch.DataLoader(rng).backward()",
        "import io, tqdm\nbar = tqdm.tqdm(file=io.StringIO())\n"
        "for n in steps(state):\n bar.update(1)\n bar.set_postfix(n=n)\n"
        " torch.save(n)\nbar.close()",
        "for n in steps(state):\n loss = n\nloss = 3\nprint(loss)",
        "for n in steps(state):\n k = n\nprint([k for k in range(2)])",
        "loss = None\nfor n in steps(state):\n loss = n\nprint(loss)",
        "for n in steps([stopper]):\n stopper(n)\n if stopper.is_over: break",
        "for n in steps([stats]):\n if n < stats['best']: stats['best'] = n; torch.save(n)",
        "for n in steps(state):\n meter.reset()\n meter.update(n)\n torch.save(meter.total)",
        "for n in steps(state):\n meter.update(n)\n torch.save(meter.total)\n meter.reset()",
        "for n in steps(state):\n if n:\n  meter.update(n)\n  torch.save(meter.total)\n"
        "  meter.reset()",
        "seen = []\nfor n in steps(state):\n seen.append(n)\n torch.save(seen)\n seen.clear()",
        "for n in steps(state):\n meter = Meter()\n meter.update(n)\n torch.save(meter.total)",
        "spent = 0\nfor n in steps(state):\n spent += time.time()\n if spent > 9: break",
        "data = None\nfor n in steps(state):\n data = data or [output]\n data[0].backward()",
        "k = 0\nfor n in steps(state):\n if not k: k = state['best']\n state['best'] = k",
    ],
)
def test_a_script_that_loses_nothing_hears_nothing(tmp_path, body):
    assert advice_on(body, tmp_path) == ""


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("best = 9.0\nfor n in steps(state):\n if n < best: best = n; torch.save(n)", "best"),
        (
            "best = None\nfor n in steps(state):\n if not best or n < best:\n"
            "  best = n; torch.save(n)",
            "best",
        ),
        (
            "best = 0\nfor n in steps(state):\n is_best = n > best\n best = max(best, n)\n"
            " if is_best: torch.save(n)",
            "best",
        ),
        (
            "best = 0\ndef test(n):\n global best\n if n <= best: return\n best = n\n"
            " torch.save(n)\nfor n in steps(state):\n test(n)",
            "best",
        ),
        (
            "def f():\n bad = 0\n for n in steps(state):\n  bad += 1\n  if bad > 3: break\nf()",
            "bad",
        ),
        ("for n in steps(state):\n stopper(n)\n if stopper.is_over: break", "Stopper.b"),
        (
            "for n in steps(state):\n if n < stats['best']: stats['best'] = n; torch.save(n)",
            "stats['best']",
        ),
        (
            "for n in steps(state):\n if n > meter.total: meter.total = n; torch.save(n)",
            "meter.total",
        ),
        (
            "seen = []\nfor n in steps(state):\n seen.append(n)\n if n == min(seen): torch.save(n)",
            "seen",
        ),
        ("total = 0\nfor n in steps(state):\n total += n\nprint(total, file=file)", "total"),
        ("k = 0\nfor n in steps(state):\n k += 1\n for g in [{}]: g['lr'] = 1 / k", "k"),
        ("k = 0\nfor n in steps(state):\n k += 1\n state['best'] = k", "k"),
        ("k = 0\nfor n in steps(state):\n k += 1\n if n: torch.save(k); k = 0", "k"),
        ("k = 0\nfor n in steps(state):\n k += 1\n if n: continue\n torch.save(k); k = 0", "k"),
        ("k = 0\nfor n in steps(state):\n torch.save(k)\n k = 0\n if n: k = n", "k"),
        ("k = 1\nfor n in steps(state):\n torch.save(k)\n k = 0", "k"),
        ("for k, n in enumerate(steps(state)):\n output(k).backward()", "k"),
        ("k = itertools.count()\nfor n in steps(state):\n output(next(k)).backward()", "k"),
        ("rng = random.Random(0)\nfor n in steps(state):\n output(rng.random()).backward()", "rng"),
        (
            "def a(n): b(n)\ndef b(n): c(n)\ndef c(n): d(n)\ndef d(n): stopper(n); n and a(0)\n"
            "for n in steps(state):\n a(n)\n if stopper.is_over: break",
            "Stopper.b",
        ),
        (
            "kept = None\nfor n in steps(state):\n if n: kept = torch.state_dict()\n"
            "torch.load_state_dict(kept)",
            "kept",
        ),
    ],
)
def test_a_lost_variable_that_decides_a_file_or_the_training_is_refused(tmp_path, body, name):
    with pytest.raises(TrainingError, match=re.escape(f"would reset {name}")):
        advice_on(body, tmp_path)


@pytest.mark.parametrize(
    ("function", "change", "name"),
    [
        ("lambda step: factor", "if n == 1: factor = 0.1", "factor"),
        ("lambda step: 0.1 if is_late else 1", "if n == 1: is_late = True", "is_late"),
        ("lambda step: stats['best']", "stats['best'] /= 2", "stats['best']"),
        ("rate", "factor /= 2", "factor"),
    ],
)
@pytest.mark.parametrize("holder", ["lr_lambdas = [{}]", "lr_lambda = {}"], ids=["torch", "paddle"])
def test_a_lost_variable_that_a_schedule_reads_is_refused(tmp_path, holder, function, change, name):
    script = (
        "factor, is_late = 1.0, False\ndef rate(step): return factor / (step + 1)\n"
        f"scheduler.{holder.format(function)}\n"
        "for n in steps([scheduler]):\n {}\n scheduler.step()"
    )
    with pytest.raises(TrainingError, match=re.escape(f"would reset {name}")):
        advice_on(script.format(change), tmp_path)
    # A file is parsed only once.
    (tmp_path / "other").mkdir()
    assert advice_on(script.format("factor = 1 / (n + 1)"), tmp_path / "other") == ""


@pytest.mark.parametrize("effect", ["if stopper.is_over: break", "pass"])
def test_a_librarys_object_is_read_too(tmp_path, effect):
    library = tmp_path / "site-packages" / "stopping.py"
    library.parent.mkdir()
    library.write_text(PRELUDE)
    script = (
        f"import runpy\nstopper = runpy.run_path({str(library)!r})['Stopper']()\n"
        f"for n in steps(state):\n stopper(n)\n {effect}"
    )
    if effect == "pass":
        assert advice_on(script, tmp_path) == ""
    else:
        with pytest.raises(TrainingError, match=r"would reset Stopper\.b"):
            advice_on(script, tmp_path)


@pytest.mark.parametrize(
    "fill",
    [
        "target.load_state_dict(model.state_dict())",
        "for p, q in zip(target.parameters(), model.parameters()): p.data.copy_(q)",
        "for p, q in zip(target.parameters(), model.parameters()): p.data = q.clone()",
    ],
)
def test_a_model_that_is_filled_from_another_must_be_saved_if_it_is_used_later(tmp_path, fill):
    def advice(name, kept, body):
        script = (
            "from torch import nn, ones\nmodel, target = nn.Linear(1, 1), nn.Linear(1, 1)\n"
            f"for n in steps([{kept}]):\n{body}"
        )
        (tmp_path / name).mkdir()
        return advice_on(script, tmp_path / name)

    use = " target(ones(1)).backward()\n"
    with pytest.raises(TrainingError, match="would reset target"):
        advice("stale", "model", f"{use} if n:\n  {fill}")
    assert advice("saved", "model, target", f"{use} if n:\n  {fill}") == ""
    assert advice("fresh", "model", f" {fill}\n{use}") == ""


@pytest.mark.parametrize(
    ("filled_if", "between", "used_if", "is_stale"),
    [
        ("n % 5 == 0", "pass", "n % 5 == 0", False),
        ("n % 5 == 0", "pass", "n % every == 0 and n > 3", False),
        ("n % 5 == 0 or n == 7", "pass", "n == 7", False),
        ("n % 5 == 0", "pass", "n % 3 == 0", True),
        ("n % 5 == 0", "n += 1", "n % 5 == 0", True),
        ("random.random() < 0.5", "pass", "random.random() < 0.5", True),
    ],
)
def test_a_copy_may_be_used_wherever_it_has_just_been_filled(
    tmp_path, filled_if, between, used_if, is_stale
):
    script = f"""
        from torch import nn, ones
        model, copy, every = nn.Linear(1, 1), nn.Linear(1, 1), 10
        for n in steps([model]):
            if {filled_if}:
                copy.load_state_dict(model.state_dict())
            {between}
            if {used_if}:
                file.write(copy(ones(1)))
    """
    if is_stale:
        with pytest.raises(TrainingError, match="would reset copy"):
            advice_on(script, tmp_path)
    else:
        assert advice_on(script, tmp_path) == ""


def test_a_copy_that_is_filled_under_a_further_test_may_be_stale(tmp_path):
    script = """
        from torch import nn, ones
        model, copy = nn.Linear(1, 1), nn.Linear(1, 1)
        for n in steps([model]):
            if n < 50:
                if n % 5 == 0:
                    copy.load_state_dict(model.state_dict())
            if n % 5 == 0:
                file.write(copy(ones(1)))
    """
    with pytest.raises(TrainingError, match="would reset copy"):
        advice_on(script, tmp_path)


CONTAINERS = """
import array
from unittest.mock import MagicMock
import numpy as np
import pandas as pd

output = MagicMock()
table, cells, by_key, numbers = pd.DataFrame({"a": []}), np.zeros(9), {}, array.array("i")
state["weights"] = np.zeros(9)
rows = []
view = state["weights"][3:]
"""


@pytest.mark.parametrize(
    ("body", "name"),
    [
        ("table.loc[len(table)] = [n]\ntable.to_csv(file)", "table"),
        ("table = pd.concat([table, pd.DataFrame([n])])\n torch.save(table)", "table"),
        ("cells[n] = 1\n torch.save(cells)", "cells"),
        ("cells[n] += 1\n output(cells[n]).backward()", "cells"),
        ("cells = 0.9 * cells + n\n output(cells).backward()", "cells"),
        ("cells += n\n if n: torch.save(cells); cells.fill(0)", "cells"),
        ("by_key[n] = 1\ntorch.save(by_key)", "by_key"),
        ("by_key[n] = by_key.get(n, 0) + 1\n torch.save(by_key[n])", "by_key"),
        ("for row, loss in zip(*output(n)): by_key[row] = loss\n torch.save(by_key)", "by_key"),
        ("for row in output(n): cells[row] = 1\n output(cells).backward()", "cells"),
        ("for key in 'ab': by_key[n, key] = 1\ntorch.save(by_key)", "by_key"),
        ("rows.append((n, time.time()))\n torch.save(rows)", "rows"),
        ("numbers.append(n)\n torch.save(numbers)", "numbers"),
    ],
)
def test_a_container_that_the_passes_fill_is_refused(tmp_path, body, name):
    pytest.importorskip("pandas")

    with pytest.raises(TrainingError, match=f"would reset {name}"):
        advice_on(f"{CONTAINERS}for n in steps(state):\n {body}", tmp_path)


@pytest.mark.parametrize(
    "body",
    [
        "if n not in by_key: by_key[n] = output(n)\n by_key[n].backward()",
        "try: x = by_key[n]\n except KeyError: x = by_key[n] = output(n)\n x.backward()",
        "by_key[n] = n\n torch.save(by_key[n])",
        "for key in 'ab': by_key[key] = n\n torch.save(by_key)",
        "for key, value in output(n).items(): by_key[key] = value\n torch.save(by_key)",
        "batch = output(n)\n for key in batch: by_key[key] = batch[key]\n torch.save(by_key)",
        "for i, value in enumerate(output(n)): cells[i] = value\n torch.save(cells)",
        "cells[:] = n\n cells += 1\n output(cells).backward()",
        "cells[:n] = n\n output(cells[:n]).backward()",
        "cells += n\n torch.save(cells)\n cells.fill(0)",
        "cells += n\n torch.save(cells)\n cells = np.zeros(9)",
        "cells = cells.astype(float)\n output(cells).backward()",
        "view += n\n torch.save(view)",
    ],
)
def test_a_cache_or_a_buffer_is_not(tmp_path, body):
    pytest.importorskip("pandas")

    assert advice_on(f"{CONTAINERS}for n in steps(state):\n {body}", tmp_path) == ""


def test_a_generators_seed_may_be_written_down(tmp_path):
    script = """
        from torch import Generator
        g = Generator()
        for n in steps(state):
            file.write(g.initial_seed())
    """
    assert advice_on(script, tmp_path) == ""


def test_a_number_in_a_list_is_a_variable_too(tmp_path):
    script = "best = [9.0]\nfor n in steps(state):\n if n < best[0]: best[0] = n; torch.save(n)"
    with pytest.raises(TrainingError, match=r"would reset best\[0\]"):
        advice_on(script, tmp_path)


@pytest.mark.parametrize(
    "loop",
    [
        "while (n := next(it, None)) is not None:\n {}",
        "while True:\n try: n = next(it)\n except StopIteration: break\n {}",
        "n = next(it)\nwhile n is not None:\n {}\n n = next(it, None)",
        "for _ in range(2):\n n = next(it)\n {}",
        "def fetch(): return next(it, None)\nwhile (n := fetch()) is not None:\n {}",
    ],
)
def test_a_loop_that_calls_next_is_read_too(tmp_path, loop):
    script = f"best, it = 9.0, steps(state)\n{loop}"
    (tmp_path / "lost").mkdir()

    with pytest.raises(TrainingError, match="would reset best"):
        advice_on(script.format("if n < best: best = n; torch.save(n)"), tmp_path / "lost")
    assert advice_on(script.format("torch.save(n)"), tmp_path) == ""


def test_a_range_beside_next_starts_again(tmp_path):
    script = "it = steps(state)\nfor i in range(2):\n next(it)\n torch.save(i)"
    with pytest.raises(TrainingError, match="would reset i,"):
        advice_on(script, tmp_path)
