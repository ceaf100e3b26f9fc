import shutil

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

import hallucination_lens as hl
from hallucination_lens import report
from hallucination_lens.report.page import compute_risk_coverage

MARKUP = '😀 </div><script>document.title = "ran"</script> <img src=x> {{ 1 + 1 }} &amp; $x$\n' + "w" * 200


def build_scored_table(row_count):
    scores = np.random.default_rng(0).random(row_count)
    table = pd.DataFrame({"question": MARKUP, "answer": MARKUP, "sequence_likelihood": scores})
    table["correct"] = np.arange(row_count) % 2 == 0
    table["spans"] = [[{"start": 2, "end": 16, "probability": 0.8}]] * row_count
    table.attrs["summary"] = MARKUP
    return table


def test_risk_coverage_keeps_tied_scores_together():
    coverage, risk = compute_risk_coverage(np.array([3, 1, 2, 2]), np.array([1, 0, 1, 0]))
    np.testing.assert_allclose([coverage, risk], [[1 / 4, 3 / 4, 1], [0, 1 / 3, 1 / 2]])


def test_notebook_shows_the_most_doubtful_rows_as_text(monkeypatch):
    displayed = []
    monkeypatch.setattr("hallucination_lens.report.page.display", displayed.append)
    table = build_scored_table(3).assign(sequence_likelihood=[np.nan, 1, 2])
    report.show_answers(table, limit=2)
    html = displayed[0].data
    assert html.index("row 3") < html.index("row 2")
    assert "row 1" not in html
    assert "<script" not in html
    assert html.count(">&lt;/div&gt;&lt;script&gt;</mark>") == 2


@pytest.mark.parametrize("grades", [[True, True], ["yes", "no"], [None, None]])
def test_report_omits_plots_without_both_classes(tmp_path, grades):
    report.write_report(build_scored_table(2).assign(correct=grades), tmp_path / "report.html")
    assert "<svg" not in (tmp_path / "report.html").read_text("utf-8")


def test_spans_outside_the_answer_are_rejected(tmp_path):
    with pytest.raises(hl.LensError, match="Row 1: invalid spans"):
        report.write_report(build_scored_table(1).assign(answer="short"), tmp_path / "report.html")


@pytest.mark.site
def test_large_report_in_chromium_at_phone_width_in_both_themes(tmp_path):
    table, path = build_scored_table(10_000), tmp_path / "report.html"
    report.write_report(table, path)
    chromium = shutil.which("chromium") or shutil.which("google-chrome")
    arguments = ["--disable-background-networking", "--disable-component-update"]
    with (
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=chromium, args=arguments) as browser,
    ):
        page, urls = browser.new_page(viewport={"width": 360, "height": 740}, offline=True), []
        page.on("request", lambda request: urls.append(request.url))
        page.goto(path.as_uri())
        assert (urls, page.title()) == ([path.as_uri()], "Scored answers")
        assert [page.locator(name).count() for name in (".row", "svg", "script, img")] == [10_000, 2, 0]
        assert page.locator(".answer").first.text_content() == MARKUP
        assert page.locator("mark").first.text_content() == MARKUP[2:16]
        assert f"row {table.sequence_likelihood.argmax() + 1} " in page.locator("small").first.text_content()
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        for theme, color in (("light", "rgb(0, 0, 0)"), ("dark", "rgb(255, 255, 255)")):
            page.emulate_media(color_scheme=theme)
            assert page.locator("mark").first.evaluate("node => getComputedStyle(node).color") == color
            assert page.locator("svg text").first.evaluate("node => getComputedStyle(node).fill") == color
