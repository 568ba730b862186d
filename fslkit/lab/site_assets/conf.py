"""Sphinx's settings for the site. A page may ask the network for nothing, and is read from disk."""

import re
import sys
import textwrap
from typing import Any

from pygments.lexers.special import TextLexer

from fslkit import __version__

# jsonschema would spend seconds on this import, to check a format that notebooks do not have.
sys.modules.setdefault("rfc3987_syntax", None)  # type: ignore[arg-type]

project = html_title = "fslkit"
version = release = __version__
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
smartquotes = False  # they would turn --flag into a dash
suppress_warnings = ["misc.highlighting_failure"]  # what cannot be coloured is plain text

nb_execution_mode = "off"
myst_enable_extensions = ["dollarmath", "strikethrough"]
myst_disable_syntax = ["myst_line_comment", "myst_role"]  # Jupyter and GitHub show these as text
myst_dmath_allow_labels = False
myst_dmath_double_inline = True
myst_heading_anchors = 4

mathjax_path = "mathjax.js"
mathjax3_config = {
    "tex": {"packages": {"[-]": ["noundefined", "noerrors"]}},  # a mistake shows as one
    "options": {"enableMenu": False},  # its entries load files that the site does not hold
}

default_role = "literal"  # docstrings mark code as Markdown does
napoleon_use_ivar = True  # attributes as one list, and not as entries of their own
add_module_names = False
autodoc_member_order = "bysource"
autodoc_preserve_defaults = True  # as written, so that none is a path on this machine
python_maximum_signature_line_length = 80
python_use_unqualified_type_names = True
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_static_path = ["site.css"]
html_css_files = ["site.css"]
html_copy_source = html_show_sourcelink = html_show_copyright = False
html_show_search_summary = False  # a page that is read from disk may not fetch another
html_domain_indices = html_use_index = False


def _tidy(app: Any, kind: str, name: str, value: Any, options: Any, lines: list[str]) -> None:
    """In a docstring, link "docs/codecs.md", and head a bare list of "name: meaning" as Args."""
    text = re.sub(r"(?<![`/])\bdocs/([\w-]+)\.md", r":doc:`/docs/\1`", "\n".join(lines))
    bare_list = r"(?<=\n\n)(\w+: .*\n( +.*\n)*){2,}"
    text = re.sub(bare_list, lambda found: "Args:\n" + textwrap.indent(found[0], "    "), text)
    lines[:] = text.split("\n")


def setup(app: Any) -> None:
    app.add_lexer("csv", TextLexer)
    app.connect("autodoc-process-docstring", _tidy, priority=400)  # before napoleon reads them
