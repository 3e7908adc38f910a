"""A small HTML builder that escapes every string, except the markup that it built itself."""

from html import escape

from trainstack.common.table import printable


class Markup(str):
    """HTML that is already escaped, and so goes into a page as it is."""


def tag(name: str, *children: str, **attributes: object) -> Markup:
    """An element. In attribute names, `class_` becomes `class` and `text_anchor` becomes `text-anchor`."""
    given = "".join(f' {key.rstrip("_").replace("_", "-")}="{_text(str(value))}"' for key, value in attributes.items())
    inner = "".join(child if isinstance(child, Markup) else _text(child) for child in children)
    return Markup(f"<{name}{given}>{inner}</{name}>")


def _text(text: str) -> str:
    return escape("\n".join(printable(line.expandtabs(4)) for line in text.split("\n")))
