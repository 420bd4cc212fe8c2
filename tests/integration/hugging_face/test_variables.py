"""Which of a dataset's settings are found to be changed by a callback."""

from types import SimpleNamespace

import pytest

from elastic.frameworks.hugging_face.script_state.variables import ScriptVariables


class Passages:
    def __init__(self):
        self._length = 3

    @property
    def length(self):
        return self._length

    @length.setter
    def length(self, value):
        self._length = value


class ByProperty:
    def on_epoch_end(self, dataset):
        dataset.length = 5


class ByName:
    def on_epoch_end(self, dataset, name):
        setattr(dataset, name, 5)


class Reading:
    def on_epoch_end(self, dataset):
        print(dataset)


@pytest.mark.parametrize(
    ("callback", "is_found"), [(ByProperty(), True), (ByName(), True), (Reading(), False)]
)
def test_a_setting_is_followed_however_it_is_assigned(callback, is_found):
    variables = ScriptVariables(SimpleNamespace(train_dataset=Passages()), [callback])

    assert ("self.train_dataset._length" in variables) == is_found
