"""Every block of every page is run here, and every flag must be ours, except for these."""

# Pages whose blocks another test runs, as {"page.md": "tests/that_test.py"}. Their links and flags
# are still checked here, and the real parsers read their commands.
RUN_ELSEWHERE = {}

# A page, a phrase that only one of its blocks has, and why that block is not run.
NOT_RUN = {
    ("README.md", "make demo"): "CI is `make test`, and test_examples.py runs the demo",
    ("quick-start.md", "pip install"): "tests/test_packaging.py installs the package",
    ("launcher.md", "[FLAGS]"): "it is a synopsis",
    ("collectives.md", "make test-gpu"): "it needs a GPU",
}

# Flags that a page's prose names, and that are another program's.
FOREIGN_FLAGS = {}
