"""Makes `docs/reference/flags.md` from the table of flags. Run as a module, it writes the page."""
# ruff: noqa: E501

import itertools
import re
from pathlib import Path

from elastic.launcher.config import paddle_flags, rdzv_conf
from elastic.launcher.config.flags import GROUPS

PAGE = Path(__file__).parents[2] / "docs/reference/flags.md"
COMMAND = "python -m tests.project.flags_page"

_INTRODUCTION = f"""\
# Flags and variables of `elastic-run`

<!-- Made by `{COMMAND}` from elastic/launcher/config/flags.py. Do not edit. -->

Flags go before the script, and everything after the script is the script's own. As with torchrun,
a flag may be abbreviated, or spelled with underscores. `--version` prints the versions of Elastic,
Python and the frameworks.

- Every flag has a `PET_` variable: `--nproc-per-node` is `PET_NPROC_PER_NODE`. The tables show only
  other variables. A flag outranks its `PET_` variable, which outranks the others.
- `SECONDS` is a number, or a time with a unit: `90s`, `10m`, `2h`.
- `~` is the home folder in every `FILE`, `DIR` and `PATH`.
"""
_TITLES = {
    "the state of job.steps": "Checkpoints and snapshots",
    "etcd": "etcd",
    "as for paddle.distributed.launch": "Paddle's flags",
}
_NOTES = {
    "the state of job.steps": "These are for `job.steps`. Their `ELASTIC_` variables also work "
    "with no launcher.",
    "security": "`elastic-rendezvous` takes these too.",
    "etcd": "These need `--rdzv-backend etcd`. `elastic-rendezvous` takes them too.",
    "as for paddle.distributed.launch": "These are the flags of `paddle.distributed.launch`.",
}
_OTHER_VARIABLES = """\
## Other variables

| Variable | Meaning |
|---|---|
| `ELASTIC_LOG` | `debug`, `info`, `warning` or `error`. The launcher, its helper processes and the workers log to stderr from that level up. `debug` shows each decision. The other two commands read it too. |
| `XDG_CONFIG_HOME` | The folder of [the default token](../guides/security.md#your-own-token), in place of `~/.config`. |
| `ELASTIC_DEBUG` | If set, a bug in the launcher shows its traceback. |
| `PYTHON_EXEC` | The interpreter that runs the script. |
| `TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE` | The prefix of each line of the workers' output, with `${rank}`, `${local_rank}` and `${role_name}`. |
| `TORCHELASTIC_ERROR_FILE` | A file to which the launcher writes the cause of a failed job. |
"""
# Flags, variables, keys and calls, which the page shows as code.
_CODE = re.compile(r"--[a-z][a-z-]+|\$?\b\w+_[\w.]*\w(=0)?|job\.steps|python -m|etcd://")


def render():
    """Returns the text of the page."""
    sections = [_INTRODUCTION]
    for group, options in GROUPS.items():
        sections.append(f"## {_TITLES.get(group, group.capitalize())}\n")
        if group in _NOTES:
            sections.append(_NOTES[group] + "\n")
        sections.append(_table("Flag", options))
        if group == "rendezvous":
            sections += ["### Keys of `--rdzv-conf`\n", _table("Key", rdzv_conf.KEYS)]
            sections.append(_torchrun_keys())
    return "\n".join([*sections, _OTHER_VARIABLES])


def _table(heading, options):
    """Has no column that would be empty, and one row for hidden flags that mean the same."""
    rows = []
    for _, alike in itertools.groupby(options, key=lambda option: option.help):
        first, *others = alike
        names = [*first.spellings, *(other.flag for other in others)]
        if first.placeholder and not first.hidden and heading == "Flag":
            names[-1] += f" {first.placeholder}"
        variables = filter(None, [first.variable, paddle_flags.VARIABLES.get(first.flag)])
        default = first.shown_default
        if default and " " not in default:
            default = _code([default])
        meaning = _prose(first.help)
        if not meaning.startswith(("etcd", "torchrun", "forkserver")):
            meaning = meaning[0].upper() + meaning[1:]
        rows.append([_code(names), _code(variables), default, f"{meaning}."])

    columns = zip([heading, "Variable", "Default", "Meaning"], *rows, strict=True)
    header, *rows = zip(*(column for column in columns if any(column[1:])), strict=True)
    lines = [_line(header), "|---" * len(header) + "|", *map(_line, rows)]
    return "\n".join(lines) + "\n"


def _torchrun_keys():
    etcd_keys = [
        f"`{key}` for `--{flag.replace('_', '-')}`" for key, flag in rdzv_conf.ETCD_KEYS.items()
    ]
    return (
        f"torchrun's keys for etcd stand for our flags: {', '.join(etcd_keys)}. `protocol=https` "
        f"turns TLS to etcd on.\n\nThese are accepted and unused: {_code(rdzv_conf.UNUSED_KEYS)}. "
        "`store_type` can only be `tcp`.\n"
    )


def _line(cells):
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def _code(words):
    return ", ".join(f"`{word}`" for word in words)


def _prose(text):
    return _CODE.sub(lambda match: f"`{match[0]}`", text)


if __name__ == "__main__":
    PAGE.parent.mkdir(exist_ok=True)
    PAGE.write_text(render())
