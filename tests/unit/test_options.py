"""The value parsers, and the order in which an option looks for its text."""

import pytest

from elastic.options import Option, OptionError, duration, whole_number


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), (" 1.5 ", 1.5), ("90s", 90), ("10m", 600), ("0.5h", 1800)]
)
def test_a_duration_may_have_a_unit(text, seconds):
    assert duration("--wait", text) == seconds


@pytest.mark.parametrize("text", ["", "m", "-1m", "10ms", "1d", "nan", "inf", "infs", "soon"])
def test_a_bad_duration_is_refused(text):
    with pytest.raises(OptionError, match="--wait must be a number of seconds, 0 or more"):
        duration("--wait", text)


def test_a_flag_outranks_its_variable_which_outranks_the_default():
    option = Option("--keep-last", "N", "", whole_number, default="3", variable="KEEP")

    assert option.read({"keep_last": "1"}, {"KEEP": "2"}) == 1
    assert option.read({"keep_last": None}, {"KEEP": "2"}) == 2
    assert option.read({}, {"KEEP": ""}) == 3


def test_an_error_names_where_the_text_came_from():
    option = Option("--keep-last", "N", "", whole_number, variable="KEEP")

    with pytest.raises(OptionError, match=r"^--keep-last must"):
        option.read({"keep_last": ""}, {"KEEP": "2"})
    with pytest.raises(OptionError, match=r"^KEEP must"):
        option.read({}, {"KEEP": "many"})
