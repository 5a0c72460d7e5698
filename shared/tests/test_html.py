from offprints.shared.io.html import write_page

TEMPLATE = '{% extends "layout.html" %}{% block body %}{{ table(header, rows) }}{% endblock %}'


def test_users_text_stays_text(tmp_path):
    text = "<script>χ"
    write_page(tmp_path / "a.html", TEMPLATE, title=text, header=[text], rows=[[text]])
    page = (tmp_path / "a.html").read_text("utf-8")
    assert "<script" not in page
    assert page.count("&lt;script&gt;χ") == 4
