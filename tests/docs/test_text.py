"""What the pages point to is there: other pages, headings, files, flags and commands."""

import ast
import fnmatch
import re

import pytest

from elastic.checkpoint.cli import main as ckpt
from elastic.launcher.config.command_line import parse_flags
from elastic.rendezvous.daemon import cli as rendezvous
from tests.docs.enrolment import FOREIGN_FLAGS, LONG, NOT_RUN, RUN
from tests.docs.pages import BLOCKS, PAGES, PROGRAMS, ROOT, our_command
from tests.project.public_surface import programs

each_page = pytest.mark.parametrize("page", PAGES, ids=str)
PARSERS = {
    "elastic-run": lambda words: parse_flags(words, {}),
    "elastic-ckpt": ckpt._build_parser().parse_args,
    "elastic-rendezvous": rendezvous._build_parser().parse_args,
}
FLAGS = {
    name: {flag for action in parser._actions for flag in action.option_strings}
    for name, parser in programs().items()
}


def leads_somewhere(page, link):
    path, _, anchor = link.partition("#")
    target = (page.path.parent / path).resolve() if path else page.path.resolve()
    if not anchor:
        return target.exists()
    return any(other.path.resolve() == target and anchor in other.anchors() for other in PAGES)


@each_page
def test_its_links_lead_to_a_file_and_a_heading(page):
    relative = [link for link in page.links() if "://" not in link]

    assert [link for link in relative if not leads_somewhere(page, link)] == []


def test_the_readme_links_to_every_page():
    readme, *manual = PAGES
    linked = {link.partition("#")[0] for link in readme.links()}

    assert {str(page.path.relative_to(ROOT)) for page in manual} - linked == set()


@each_page
def test_the_files_that_it_names_exist(page):
    ours = r"(benchmarks|deploy|docs|elastic|examples|protos|tests)/[\w./-]+"
    named = [span for span in page.spans() if re.fullmatch(ours, span)]

    assert [path for path in named if not (ROOT / path).exists()] == []


@each_page
def test_the_flags_that_it_names_exist(page):
    def is_known(flag, span):
        owners = [name for name in FLAGS if f"{span} ".startswith(f"{name} ")] or FLAGS
        return any(fnmatch.filter(FLAGS[name], flag.replace("_", "-")) for name in owners)

    # Not those of a command that starts with another program.
    spans = [span for span in page.spans() if span.startswith(("-", *PROGRAMS))]
    named = [(flag, span) for span in spans for flag in re.findall(r"(?<!\S)--\w[\w*-]*", span)]
    unknown = {flag for flag, span in named if not is_known(flag, span)}

    assert unknown == set(FOREIGN_FLAGS.get(page.name, ())), "see tests/docs/enrolment.py"


def test_the_real_parsers_take_every_command_of_the_pages_and_the_examples():
    lines = [line for block in BLOCKS if block.language == "sh" for line in block.commands()]
    for path in (ROOT / "examples").glob("*.py"):
        lines += ast.get_docstring(ast.parse(path.read_text())).splitlines()[1:]
    commands = list(filter(None, map(our_command, lines)))

    assert {program for program, *_ in commands} == set(PROGRAMS)
    for program, *words in commands:
        print(program, *words)
        if words == ["--version"]:
            # Parsing it would exit.
            assert "--version" in FLAGS[program]
        else:
            PARSERS[program](words)


def test_the_enrolment_names_nothing_that_is_gone():
    for page, phrase in NOT_RUN:
        assert any(block.page == page and phrase in block.text for block in BLOCKS), (page, phrase)
    assert {*RUN, *LONG, *FOREIGN_FLAGS} <= {page.name for page in PAGES}
