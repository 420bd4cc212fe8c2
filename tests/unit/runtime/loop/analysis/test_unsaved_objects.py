"""Which objects outside the state are refused, and which are only named."""

import runpy

import pytest

from elastic import TrainingError
from elastic.runtime.loop.analysis.unsaved_objects import UnsavedObjects

PRELUDE = """
import copy
import torch

model = torch.nn.Linear(2, 2)
other = copy.deepcopy(model)
other.load_state_dict(model.state_dict())
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
scaler = torch.amp.GradScaler("cpu", enabled=is_scaled)
state = {"optimizer": optimizer, kept: globals()[kept]}

def follow(teacher, student):
    teacher.load_state_dict(student.state_dict())

for n in steps(state):
    optimizer.zero_grad()
    scaler.scale(model(torch.ones(2)).sum() * factors[n]).backward()
    scaler.step(optimizer)
    scaler.update()
"""
EACH_WEIGHT = "for p, q in zip(other.parameters(), model.parameters()): "


def advice_on(line, folder, *, kept="model", is_scaled=False, factors=(1, 1, 1)):
    found = []

    def steps(state):
        unsaved = UnsavedObjects(state)
        for number in range(3):
            yield number
            found.extend(unsaved.advice(is_last=True))

    script = folder / "train.py"
    script.write_text(f"{PRELUDE}    {line}\n")
    given = {"steps": steps, "kept": kept, "is_scaled": is_scaled, "factors": factors}
    runpy.run_path(str(script), given)
    return found


@pytest.mark.parametrize(
    "line",
    [
        "other.load_state_dict(model.state_dict())",
        "follow(other, model)",
        EACH_WEIGHT + "p.data.copy_(q)",
    ],
)
def test_a_copy_is_named_and_the_model_that_trains_is_refused(tmp_path, line):
    (advice,) = advice_on(line, tmp_path)
    assert "changes other" in advice
    with pytest.raises(TrainingError, match="changes model"):
        advice_on(line, tmp_path, kept="other")


@pytest.mark.parametrize("update", ["p.data.lerp_(q, 0.5)", "p.data.copy_((p.data + q) / 2)"])
def test_an_average_is_refused_whatever_else_the_script_copies(tmp_path, update):
    with pytest.raises(TrainingError, match="changes other"):
        advice_on(EACH_WEIGHT + update, tmp_path)


def test_a_scaler_is_refused_once_it_has_had_to_back_off(tmp_path):
    (advice,) = advice_on("", tmp_path, is_scaled=True)
    assert "changes scaler" in advice
    with pytest.raises(TrainingError, match="changes scaler"):
        advice_on("", tmp_path, is_scaled=True, factors=(1, 1, 1e38))


@pytest.mark.parametrize("is_saved", [False, True])
def test_depth_hides_no_model(tmp_path, is_saved):
    script = tmp_path / "train.py"
    script.write_text(
        "import torch\n"
        "class Box:\n"
        "    def __init__(self, inner): self.inner = inner\n"
        "box = Box({'a': [Box(Box(Box(torch.nn.Linear(1, 1))))]})\n"
        "unsaved = Unsaved([box] if is_saved else [])\n"
        "box.inner['a'][0].inner.inner.inner.weight.data += 1\n"
    )
    given = {"Unsaved": UnsavedObjects, "is_saved": is_saved}
    variables = runpy.run_path(str(script), given)
    unsaved = variables["unsaved"]

    if is_saved:
        assert unsaved.advice(is_last=True) == []
    else:
        with pytest.raises(TrainingError, match=r"changes box\.inner\['a'\]\[0\]"):
            unsaved.advice(is_last=True)
