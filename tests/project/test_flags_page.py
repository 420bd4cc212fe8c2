"""The reference of flags is made from the table of flags."""

from tests.project import flags_page


def test_the_page_is_up_to_date():
    assert flags_page.PAGE.read_text() == flags_page.render(), f"run {flags_page.COMMAND}"
