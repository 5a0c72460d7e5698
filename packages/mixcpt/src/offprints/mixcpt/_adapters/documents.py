"""The text of HTML, PDF, MDX and notebook files. Headings, tables and code stay as Markdown."""

import json
import logging
import re
from collections.abc import Callable
from pathlib import Path

from offprints.shared.errors import first_line, require_extra
from offprints.shared.io.pairs import RowError
from offprints.shared.io.text import read_text

logger = logging.getLogger(__name__)

_NOT_CONTENT = (
    "head, script, style, template, noscript, svg, img, nav, [role=navigation], [role=search], "
    "body > header, body > footer, [role=contentinfo], a.headerlink, a.hash-link, "
    "main[hidden]"
)
# The converter takes these blocks for inline text, and would join their words to the next.
_BLOCKS = ["address", "aside", "details", "figure", "footer", "header", "legend", "summary"]
# Inline code, which stays; or a comment; or the tag of a component, whose name is capitalised.
_MDX_MARKUP = re.compile(
    r"(?P<code>`[^`\n]+`)|\{/\*.{0,4000}?\*/\}"
    r"|(?<!\w)<[A-Z][\w.]*(?P<attributes>(?:\s(?:\"[^\"]*+\"|=>|[^<>\"])*+)?)/?>|</[A-Z][\w.]*>",
    flags=re.DOTALL,
)
# Attributes that a reader sees, such as a card's title, or the name of an API's parameter.
_MDX_ATTRIBUTE = re.compile(
    r"(?<![\w-])(?:(?P<property>type|default)|title|label|description|caption|summary"
    r"|name|path|query|body|header)=(?P<quote>[\"'])(?P<text>.*?)(?P=quote)",
    flags=re.DOTALL,
)


def _html_text(path: Path) -> str:
    """The page's main content, without the menus that every page of a site repeats."""
    require_extra("bs4", "lxml", "markdownify", package="mixcpt", extra="docs")
    from bs4 import BeautifulSoup
    from markdownify import MarkdownConverter

    page = BeautifulSoup(path.read_bytes(), "lxml")  # A page may declare its own encoding.
    for element in page.select(_NOT_CONTENT):
        element.extract()
    content = page.select_one("main, [role=main]") or page
    for element in content.find_all(_BLOCKS):
        element.name = "div"
    for element in content.find_all(["sup", "sub"]):  # As in Markdown. Else 10³ would become 103.
        if element.get_text().strip():
            element.insert(0, f"<{element.name}>")
            element.append(f"</{element.name}>")
    converter = MarkdownConverter(
        heading_style="atx", strip=["a"], escape_asterisks=False, escape_underscores=False
    )
    try:
        return converter.convert_soup(content).strip()
    except RecursionError:
        raise RowError("its tags are nested too deeply") from None


def _pdf_text(path: Path) -> str:
    require_extra("pypdfium2", package="mixcpt", extra="docs")
    import pypdfium2

    try:
        with pypdfium2.PdfDocument(path) as document:
            pages = [page.get_textpage().get_text_bounded() for page in document]
    except pypdfium2.PdfiumError as error:
        raise RowError(first_line(error).rstrip(".")) from error
    # PDFium marks a hyphen at the end of a line with a control character.
    text = "\n\n".join(pages).replace("\r\n", "\n").replace("\x02", "").strip()
    if not text:
        raise RowError("this PDF has no text, so it needs OCR")
    if blank := [str(number) for number, page in enumerate(pages, 1) if not page.strip()]:
        shown = ", ".join([*blank[:9], "..."] if blank[9:] else blank)
        logger.warning("%s: skipped pages without text (%d): %s", path, len(blank), shown)
    return text


def _mdx_text(path: Path) -> str:
    """The Markdown, without imports and the tags of components. Code is left as it is."""
    require_extra("markdown_it", package="mixcpt", extra="docs")
    from markdown_it import MarkdownIt

    lines, parts, done = read_text(path).split("\n"), [], 0
    for block in MarkdownIt("commonmark", {"html": False}).disable("code").parse("\n".join(lines)):
        start, end = block.map or (0, 0)
        is_script = block.type == "paragraph_open" and re.match("(im|ex)port ", lines[start])
        if block.type == "fence" or is_script:
            parts.append(_without_components("\n".join(lines[done:start])))
            parts.append("" if is_script else "\n".join(lines[start:end]))
            done = end
    parts.append(_without_components("\n".join(lines[done:])))
    return "\n\n".join(part.strip("\n") for part in parts if part.strip())


def _without_components(text: str) -> str:
    def kept(markup: re.Match[str]) -> str:
        return markup["code"] or "".join(
            f"{shown['property']}: {shown['text']}\n" if shown["property"] else f"{shown['text']}\n"
            for shown in _MDX_ATTRIBUTE.finditer(markup["attributes"] or "")
        )

    return re.sub(r"\n\s*\n", "\n\n", _MDX_MARKUP.sub(kept, text))


def _notebook_text(path: Path) -> str:
    """The cells of a Jupyter notebook, without their outputs."""
    try:
        cells = json.loads(read_text(path))["cells"]
        sources = [(cell["cell_type"], "".join(cell["source"])) for cell in cells]
    except (json.JSONDecodeError, KeyError, TypeError):
        raise RowError("this is no Jupyter notebook") from None
    return "\n\n".join(f"```\n{text}\n```" if kind == "code" else text for kind, text in sources)


def _unsupported(path: Path) -> str:
    raise RowError(f"{path.suffix} files cannot be read, so it needs saving as PDF or Markdown")


# By suffix. Each raises `RowError` for a document whose text it cannot give.
READERS: dict[str, Callable[[Path], str]] = {
    **dict.fromkeys((".html", ".htm", ".xhtml"), _html_text),
    ".pdf": _pdf_text,
    ".mdx": _mdx_text,
    ".ipynb": _notebook_text,
    **dict.fromkeys((".doc", ".docx", ".odt", ".rtf", ".epub", ".ppt", ".pptx"), _unsupported),
}
