"""A Markdown extension that turns formulas into MathML, which needs no script to be shown."""

import html
import re

from latex2mathml.converter import convert
from markdown import Extension, Markdown
from markdown.postprocessors import Postprocessor

_FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def _render(match: re.Match[str]) -> str:
    return convert(html.unescape(match[2]), display="block" if match[1] == "div" else "inline")


class _Formulas(Postprocessor):
    def run(self, text: str) -> str:
        return _FORMULA.sub(_render, text)


class _MathML(Extension):
    def extendMarkdown(self, md: Markdown) -> None:
        md.postprocessors.register(_Formulas(md), "mathml", 0)


def makeExtension() -> Extension:
    return _MathML()
