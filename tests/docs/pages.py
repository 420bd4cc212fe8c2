"""The README and the manual, cut into prose and blocks."""

import re
import shlex
import textwrap
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
PROGRAMS = ("elastic-run", "elastic-ckpt", "elastic-rendezvous")

_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
_SPAN = re.compile(r"`([^`]+)`")


@dataclass(frozen=True)
class Block:
    page: str
    line: int
    tag: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def language(self):
        """With no tag, it is `sh` if a line starts with one of our programs, and else `text`."""
        if self.tag in ("sh", "bash", "shell", "console"):
            return "sh"
        has_ours = re.search(rf"^(\$ )?({'|'.join(PROGRAMS)}) ", self.text, re.MULTILINE)
        return self.tag or ("sh" if has_ours else "text")

    def commands(self):
        """Where there are prompts, the other lines are output."""
        lines = self.text.replace("\\\n", " ").splitlines()
        typed = [line[2:] for line in lines if line.startswith("$ ")]
        return [line.strip() for line in typed or lines if line.strip()[:1] not in ("", "#")]


class Page:
    def __init__(self, path):
        self.path = path
        self.name = path.name
        text = path.read_text()
        self.prose = _FENCE.sub("", text)
        self.blocks = [
            Block(
                self.name,
                text.count("\n", 0, fence.start()) + 1,
                fence[1],
                textwrap.dedent(fence[2]),
            )
            for fence in _FENCE.finditer(text)
        ]

    def __str__(self):
        return self.name

    def spans(self):
        return _SPAN.findall(self.prose)

    def code(self):
        return [*self.spans(), *(block.text for block in self.blocks)]

    def links(self):
        return re.findall(r"\]\(([^)\s]+)\)", _SPAN.sub("", self.prose))

    def anchors(self):
        """As GitHub makes them."""
        found = []
        for title in re.findall(r"^#+ (.*)", self.prose, re.MULTILINE):
            found.append(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-"))
        numbers = (found[:at].count(anchor) for at, anchor in enumerate(found))
        return {f"{anchor}-{n}" if n else anchor for anchor, n in zip(found, numbers, strict=True)}


PAGES = [Page(path) for path in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]]
BLOCKS = [block for page in PAGES for block in page.blocks]


def find_block(page, phrase):
    (block,) = [block for block in BLOCKS if block.page == page and phrase in block.text]
    return block


def our_command(line):
    """The words from one of our programs on, also behind `srun` or `VARIABLE=1`; or None."""
    if not any(f"{program} " in line for program in PROGRAMS):
        return None
    words = shlex.split(line, comments=True)
    for at, word in enumerate(words[:-1]):
        if (program := word.rpartition("/")[2]) in PROGRAMS:
            rest = words[at + 1 :]
            ends = (n for n, word in enumerate(rest) if re.fullmatch(r"[&|;]+|\d?[<>].*", word))
            return [program, *rest[: next(ends, None)]]
    return None
