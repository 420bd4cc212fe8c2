"""HTML in which any plain string is text, whatever it looks like."""

import html


class Markup(str):
    """HTML of our own."""


def tag(name: str, /, *children: str | None, **attributes: object) -> Markup:
    """`name` may have classes, as in `div.card.wide`."""
    name, *classes = name.split(".")
    named = ({"class": " ".join(classes)} if classes else {}) | attributes
    head = "".join(
        f' {key.replace("_", "-")}="{html.escape(str(value))}"' for key, value in named.items()
    )
    body = "".join(it if isinstance(it, Markup) else html.escape(it) for it in children if it)
    return Markup(f"<{name}{head}>{body}</{name}>")
