"""The HTML matrix, in headless Chromium."""

import shutil

import pytest
from reports.samples import HOSTILE, case, run

from conformance.reports.matrix.model import Source, build_matrix
from conformance.reports.matrix.page import to_html
from conformance.reports.matrix.speeds import Speed

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

OFFLINE = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
OFFLINE += ["--disable-component-update", "--disable-sync"]
ERROR_MAP = {"output": "q", "shape": [4, 6], "cell": [2, 2], "cells": ["009", "003"]}
FAILURE = {"message": "drops the tail", "share": 40.0, "error_map": ERROR_MAP, "replay": "conformance replay it"}
RESULTS = run(
    case(),
    case(format="e5m2"),
    case("b", "failed", format="e5m2", **FAILURE),
    case(backend="two"),
    case("c", "unsupported", backend="two", dtype="bfloat16", message="dtype bfloat16 is not claimed"),
    case("a", "known_failure", backend="two", format="e5m2", share=2.0),
    case("a", "gated", backend="three"),
    case("a", "unsupported", backend="three", format="e5m2"),
    case(op="gguf_matvec", format="Q4_K"),
)
SPEED = Speed(op="gguf_matvec", backend="one", params={"qtype": "Q4_K"}, peer="ggml", speedup=1.5)

# The least contrast, as WCAG defines it, of any cell's word against what lies behind it.
LEAST_CONTRAST = """() => {
  const parts = (colour) => colour.match(/[\\d.]+/g).map(Number);
  const light = (colour) => parts(colour).slice(0, 3).map((part) => part / 255)
    .map((part) => (part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4))
    .reduce((sum, part, index) => sum + part * [0.2126, 0.7152, 0.0722][index], 0.05);
  const behind = (node) => {
    const colour = getComputedStyle(node).backgroundColor;
    return parts(colour)[3] === 0 ? behind(node.parentNode) : colour;
  };
  return Math.min(...[...document.querySelectorAll(".cell")].map((cell) => {
    const ratio = light(getComputedStyle(cell).color) / light(behind(cell));
    return Math.max(ratio, 1 / ratio);
  }));
}"""


@pytest.fixture(scope="module")
def browser():
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    if program is None:
        pytest.skip("there is no chromium on PATH")
    with playwright.sync_playwright() as driver:
        launched = driver.chromium.launch(executable_path=program, args=OFFLINE)
        yield launched
        launched.close()


@pytest.fixture
def show(browser, tmp_path):
    """Opens a page. It must make no request and no error."""
    contexts, complaints = [], []

    def show(results=RESULTS, title="Matrix", **options):
        path = tmp_path / "matrix.html"
        path.write_text(to_html(build_matrix([Source([results])], [SPEED], title=title)), encoding="utf-8")
        contexts.append(browser.new_context(offline=True, **options))
        page = contexts[-1].new_page()
        page.on("request", lambda request: request.is_navigation_request() or complaints.append(request.url))
        for event in ("pageerror", "console", "dialog"):
            page.on(event, lambda what: complaints.append(what))
        page.goto(path.as_uri())
        return page

    yield show
    for context in contexts:
        context.close()
    assert not complaints


def formats_shown(page):
    return page.locator("tbody tr:visible").evaluate_all("rows => rows.map(row => row.dataset.format).filter(Boolean)")


def test_a_cell_opens_to_its_diagnosis_picture_and_replay_command_and_has_an_address(show):
    page = show()
    page.locator(".format .cell.failed").click()
    page.reload()
    details = page.get_by_role("dialog")
    expect(details.locator("h2")).to_have_text("fp8_quant e5m2")
    expect(details.locator("pre")).to_have_text(["drops the tail", "conformance replay it"])
    expect(details.locator(".share")).to_have_text(["40× of limit", "25% of limit"])
    expect(details.locator(".histogram span")).to_have_text(["1", "1"])
    expect(details.locator("figure rect:not(.right)")).to_have_count(2)
    details.get_by_role("button", name="Close").click()
    page.get_by_text("1.5×").click()
    expect(details.locator(".timings")).to_contain_text("1.50× ggml")


def test_filters(show):
    page = show()
    assert formats_shown(page) == ["e4m3fn", "e5m2", "Q4_K"]
    page.locator("#search").fill("GGUF q4")
    assert formats_shown(page) == ["Q4_K"]
    page.locator("#search").fill("")
    page.locator(".chip.failed").click()
    assert formats_shown(page) == ["e5m2"]
    page.locator("#backend").select_option("two")
    expect(page.locator("#empty")).to_be_visible()
    page.locator(".chip.failed").click()
    expect(page.locator("thead .name:visible")).to_have_text(["two"])
    page.locator("#fold").click()
    assert formats_shown(page) == ["Q4_K"]


def test_it_works_by_keyboard(show):
    page = show()
    page.locator(".chip").last.focus()
    for key in ("Tab", "ArrowDown", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".verdict")).to_contain_text("no bfloat16")
    page.keyboard.press("Escape")
    expect(page.locator(".format .cell.partial")).to_be_focused()
    for key in ("ArrowUp", "Home", "Enter"):
        page.keyboard.press(key)
    assert formats_shown(page) == ["Q4_K"]


def test_each_state_has_its_own_word_and_sign_and_both_themes_are_legible(show):
    page = show(color_scheme="dark")
    looks = page.locator(".cell").evaluate_all(
        "cells => cells.map(c => [c.querySelector('use').getAttribute('href'), c.querySelector('.word').textContent])"
    )
    assert len({sign for sign, _ in looks}) == len({word for _, word in looks}) == 7
    expect(page.locator("thead .tag")).to_have_text(["untested"])
    expect(page.locator("body")).to_have_css("background-color", "rgb(13, 17, 23)")
    assert page.evaluate(LEAST_CONTRAST) >= 4.5
    page.get_by_role("button", name="Light theme").click()
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")
    assert page.evaluate(LEAST_CONTRAST) >= 4.5


def test_on_a_phone_only_the_table_scrolls_sideways(show):
    page = show(viewport={"width": 360, "height": 740})
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.locator(".format .cell.failed").click()
    assert page.get_by_role("dialog").evaluate("node => node.scrollWidth") <= 360


def test_a_backends_text_stays_text(show):
    texts = dict.fromkeys(["backend", "format", "message", "replay", "method", "op", "cause", "check"], HOSTILE)
    page = show(run(case("a", "failed", **texts, error_map={"cells": HOSTILE}), hardware=HOSTILE), title=HOSTILE)
    page.locator(".cell").click()
    expect(page.locator("dialog pre").first).to_contain_text("</script><img src=x onerror=alert(1)>")
    expect(page.locator("img")).to_have_count(0)
    expect(page.locator("script")).to_have_count(2)


def test_many_cases_make_few_elements(show):
    page = show(run(*(case(index, backend=f"b{index % 2}") for index in range(20_000))))
    page.locator(".cell").first.click()
    expect(page.locator("dialog h3").last).to_contain_text("10,000")
    assert page.locator("*").count() < 1000
    page.get_by_role("button", name="Show more").click()
    expect(page.locator(".case")).to_have_count(100)
    page.locator("dialog input").fill("float16-19998")
    expect(page.locator(".case")).to_have_count(1)
