"""A folder of documentation, as a site's repository has it."""

import json
import subprocess
from pathlib import Path

import pytest

from offprints.mixcpt import mix
from offprints.mixcpt._adapters.folders import corpus_files
from offprints.mixcpt._adapters.sources import source_digest
from testkit.fuzz import assert_reads_or_refuses

PAGE = """<html><head><meta charset="windows-1250"><title>Site</title><style>p {}</style></head>
<body><div>Sidebar</div><main><nav>Home</nav><h1>Zawór<a class="headerlink">#</a></h1>
<p>Set <code>max_bar</code> &amp; <a href="x.html">wait</a>.</p><aside>Mind the lid.</aside>
<pre>if hot:
    stop()</pre><script>track()</script></main><footer>Legal</footer></body></html>"""
MDX = """import Tabs from '@theme/Tabs';
import {
  Item } from './item';

# Pumps {/* an anchor */}

<Tabs onChange={() => 1}>
<Item label="Linux">Use `<Pump />` with a List<String> if a < b.</Item>
</Tabs>

```jsx
import Pump from 'pump';

<Pump />
```
"""
NOTEBOOK = {
    "cells": [
        {"cell_type": "markdown", "source": ["# Gauges\n", "Read them."]},
        {"cell_type": "code", "source": "read()", "outputs": [{"text": "noise"}]},
    ]
}


def pdf(*pages):
    """The smallest PDF with these lines of text, one on each page."""
    font = "<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    kids = " ".join(f"{3 + 2 * number} 0 R" for number in range(len(pages)))
    parts = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Kids[{kids}]/Count {len(pages)}>>"]
    for text in pages:
        content, box = f"BT /F 12 Tf 20 50 Td ({text}) Tj ET", "/MediaBox[0 0 300 99]"
        parts.append(
            f"<</Type/Page/Parent 2 0 R{box}/Resources{font}/Contents {len(parts) + 2} 0 R>>"
        )
        parts.append(f"<</Length {len(content)}>>stream\n{content}\nendstream")
    body = "".join(f"{number} 0 obj\n{part}\nendobj\n" for number, part in enumerate(parts, 1))
    return f"%PDF-1.4\n{body}trailer<</Root 1 0 R>>\n%%EOF".encode()


def write(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def texts(folder="docs", **options):
    return sorted(mix(folder, **options).dataset["text"])


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        (
            "a.html",
            PAGE.encode("cp1250"),
            "# Zawór\n\nSet `max_bar` & wait.\n\nMind the lid.\n\n```\nif hot:\n    stop()\n```",
        ),
        ("a.htm", "<p>Żółć</p>", "Żółć"),
        ("a.pdf", pdf("Open V2.", "Close V3."), "Open V2.\n\nClose V3."),
        (
            "a.mdx",
            MDX,
            "# Pumps \n\nLinux\nUse `<Pump />` with a List<String> if a < b.\n\n"
            "```jsx\nimport Pump from 'pump';\n\n<Pump />\n```",
        ),
        ("a.ipynb", json.dumps(NOTEBOOK), "# Gauges\nRead them.\n\n```\nread()\n```"),
    ],
    ids=["html", "bare-html", "pdf", "mdx", "notebook"],
)
def test_a_document_gives_its_content_alone(name, content, text):
    write({f"docs/{name}": content})
    assert texts() == texts(f"docs/{name}") == [text]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [("a.pdf", pdf(""), "OCR"), ("a.pdf", "no", "Failed to load"), ("a.docx", "", "as PDF")],
    ids=["scan", "damaged", "word"],
)
def test_a_document_that_cannot_be_read_is_never_passed_over(name, content, words):
    write({f"docs/{name}": content, "docs/b.md": "b"})
    with pytest.raises(ValueError, match=f"{name}: .*{words}"):
        texts()
    assert texts(exclude=["a.*"]) == texts(drop_bad_rows=True) == ["b"]


def test_a_site_that_sphinx_built_gives_each_page_once():
    pages = ["_sources/index.rst.txt", "genindex-A.html", "index.html", "search.html"]
    write({f"docs/{name}": name for name in pages})
    assert texts() == pages
    write({"docs/searchindex.js": ""})
    assert texts() == ["index.html"]


def test_the_pages_of_a_pdf_that_have_no_text_are_listed(caplog):
    write({"docs/a.pdf": pdf("Open V2.", "", "Close V3.")})
    assert "Close V3." in texts()[0]
    assert caplog.messages == ["docs/a.pdf: skipped pages without text (1): 2"]


def test_what_is_no_documentation_is_skipped_and_listed_by_kind(caplog):
    kept = ["a.md", "build/guide.md", "drafts/final.md"]
    others = ["node_modules/p/a.md", "_build/a.txt", "site/index.html", "drafts/old.md"]
    write({f"docs/{name}": name for name in [*kept, *others, "x.png", "y.png", "secret.md"]})
    write({"docs/.gitignore": "secret.*", "docs/copy.html": "<p>a.md</p>"})
    write({"docs/_category_.json": '{"label": 1}', "docs/tsconfig.json": "{// no\n}"})
    write({"docs/sizes.csv": "a,b\n1,2\n", "docs/rows.json": '[{"text": "row"}, {"text": "row"}]'})
    write({"docs/.github/notes.md": "notes", "docs/node_modules/.cache": ""})
    Path("docs/moved.md").symlink_to("gone.md")
    assert texts(exclude=["drafts/*", "!final.md"]) == [*kept, "row", "row"]
    assert [message.removeprefix("docs: skipped ") for message in caplog.messages] == [
        ".png files (2): x.png, y.png",
        "broken links and special files (1): moved.md",
        "dependencies and build output (3): _build/a.txt, node_modules/p/a.md, site/index.html",
        "duplicates (1): copy.html",
        "excluded (1): drafts/old.md",
        "hidden files and folders (1): .github",
        "ignored by git (1): secret.md",
        "tables with other columns (3): _category_.json, sizes.csv, tsconfig.json",
    ]
    assert "site/index.html" in texts(exclude=["!site"])


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"a.json": '[{"body": "a"}]'}, "no column 'text'"),
        ({"a.jsonl": '{"body": "a"}', "README.md": "b"}, "no column 'text'"),
        ({"a.json": '[{"text": "a"}, {"te', "README.md": "b"}, "not valid JSON"),
    ],
)
def test_a_data_set_with_a_fault_does_not_pass_for_a_stray_file(files, words):
    write({f"docs/{name}": content for name, content in files.items()})
    with pytest.raises(ValueError, match=words):
        texts()


def test_the_files_are_those_that_git_would_add():
    names = [
        "a.md",
        "a.log",
        "keep.log",
        "tmp/b.md",
        "sub/c.md",
        "sub/d.md",
        "sub/e.log",
        "gen/f.md",
    ]
    write({f"docs/{name}": name for name in names} | {"data/a.log": "a", "data/gen/b.md": "b"})
    write({".gitignore": "*.log\n!keep.log\n/docs/gen/\n/data\n", "docs/.gitignore": "tmp/"})
    write({"docs/sub/.gitignore": "/c.md\n!e.log\n"})
    subprocess.run(["git", "init", "--quiet"], check=True)
    listing = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore", "docs"]
    listed = subprocess.check_output(listing, text=True).split()
    expected = sorted(Path(name) for name in listed if not name.endswith(".gitignore"))
    assert corpus_files(Path("docs"), ())[0] == expected and len(expected) == 4
    assert len(corpus_files(Path("data"), ())[0]) == 2  # It was asked for by name.


def test_a_run_depends_only_on_the_files_that_are_read():
    write({"docs/a.md": "a"})
    before = source_digest("docs", "domain", None, ["b.md"])
    write({"docs/b.md": "b", "docs/node_modules/c.md": "c", "docs/copy.md": "a"})
    assert source_digest("docs", "domain", None, ["b.md"]) == before
    write({"docs/d.pdf": pdf("d")})
    assert source_digest("docs", "domain", None, ["b.md"]) != before


def test_the_command_takes_exclude(command):
    outcome = command("mix", "--json", "--exclude", "0.md", "1.md", domain="docs")
    assert json.loads(outcome.out)["data"]["domain"]["rows"] == 4
    assert "skipped excluded (2)" in outcome.err


@pytest.mark.parametrize(("name", "content"), [("a.mdx", MDX), ("a.ipynb", json.dumps(NOTEBOOK))])
def test_damaged_documents_are_read_or_refused(name, content):
    write({name: content})
    assert_reads_or_refuses(lambda: texts(name), Path(name))


@pytest.mark.parametrize(
    ("name", "content", "text"),
    [
        ("a.html", "<p>10<sup>3</sup> is 11<sub>9</sub></p>", "10<sup>3</sup> is 11<sub>9</sub>"),
        ("a.html", "<code>2<sup>32</sup></code><sup><img></sup>", "`2<sup>32</sup>`"),
        ("a.html", "<details><summary>Why</summary>Heat</details>", "Why\n\nHeat"),
        ("a.html", "<main hidden>Loading</main><main>Pumps</main>", "Pumps"),
        (
            "a.mdx",
            '<ParamField path="wait_ms" type="int" default="30">How long.</ParamField>',
            "wait_ms\ntype: int\ndefault: 30\nHow long.",
        ),
        ("a.mdx", "<Card title='Oil' icon='drop' description=\"It's red\" />", "Oil\nIt's red"),
    ],
)
def test_markup_that_carries_a_fact_keeps_it(name, content, text):
    write({name: content})
    assert texts(name) == [text]
