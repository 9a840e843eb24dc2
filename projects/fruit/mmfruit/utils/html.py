"""HTML from template strings, with every interpolated value escaped."""

from base64 import b64encode
from collections.abc import Iterable, Sequence
from html import escape
from string.templatelib import Template

_STYLE = """
body { font: 15px/1.4 system-ui, sans-serif; margin: 2rem auto; max-width: 70rem; padding: 0 1rem; color: #222 }
table { border-collapse: collapse; margin-bottom: 1rem } td, th { padding: .2rem .7rem; border-bottom: 1px solid #ddd }
td { overflow-wrap: anywhere } .numbers td + td, .numbers th + th { text-align: right } th { text-align: left }
.grid { display: grid; grid-template-columns: repeat(auto-fill, minmax(19rem, 1fr)); gap: 1rem; align-items: start }
figure { margin: 0 } figcaption { font-size: 13px; overflow-wrap: anywhere }
"""


def render_document(title: str, style: str, body: Template) -> str:
    """Render a self-contained page, whose content security policy blocks external resources.

    Args:
        title: The page's title and heading.
        style: Trusted CSS, which is added to the base style.
        body: The content below the heading.

    Returns:
        The HTML document.
    """
    return _render_template(t"""<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title><style>{Template(_STYLE + style)}</style>
<h1>{title}</h1>
{body}
</html>
""")


def _render_template(template: Template) -> str:
    return "".join(part if isinstance(part, str) else _render_value(part.value, part.format_spec) for part in template)


def _render_value(value: object, format_spec: str) -> str:
    """Escape `value`, unless it is a template or a list of templates."""
    if isinstance(value, Template):
        return _render_template(value)
    if isinstance(value, list):
        return "".join(map(_render_template, value))
    return escape(format(value, format_spec))


def render_table_rows(rows: Iterable[Sequence[str]], tag: str = "td") -> list[Template]:
    """Return a `<tr>` template for each of `rows`, with its cells in `tag` elements."""
    return [t"<tr>{[t'<{tag}>{cell}</{tag}>' for cell in row]}</tr>\n" for row in rows]


def to_data_url(content: bytes, image_format: str) -> str:
    """Return a data URL for `content`, an image file's bytes in `image_format`, such as "png"."""
    return f"data:image/{image_format};base64,{b64encode(content).decode()}"
