"""The HTML matrix, in headless Chromium."""

import shutil

import pytest
from reports.samples import BLOCKS, GROUPS, HOSTILE, case, kernel, kernel_case, method, run

from conformance.models.serving.published import published_models
from conformance.reports.matrix.model import Source, build_matrix
from conformance.reports.matrix.page import to_html
from conformance.reports.matrix.served import model_rows
from conformance.reports.matrix.speeds import Speed

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

OFFLINE = ["--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"]
OFFLINE += ["--disable-component-update", "--disable-sync"]
ERROR_MAP = {"output": "q", "shape": [4, 6], "cell": [2, 2], "cells": ["009", "003"]}
FAILURE = {"message": "drops the tail", "share": 40.0, "error_map": ERROR_MAP, "replay": "conformance replay it"}
FINDING = "It wraps. (docs/findings.md#wraps) See https://a.example/1, not (javascript:alert.md)."
RESULTS = run(
    case(),
    case(format="e5m2"),
    case("b", "failed", format="e5m2", **FAILURE),
    case(backend="two"),
    case(
        "c",
        "unsupported",
        backend="two",
        dtype="bfloat16",
        message="format e4m3fn is not claimed; dtype bfloat16 is not claimed",
    ),
    case("a", "known_failure", backend="two", format="e5m2", share=2.0, known_reason=FINDING),
    case("a", "known_failure", backend="two", format="e5m2", method="narrow", known_reason=FINDING),
    case("a", "gated", backend="three"),
    case("a", "unsupported", backend="three", format="e5m2"),
    case(op="gguf_matvec", format="Q4_K"),
    case("model", op="load_checkpoint", format=""),
    case("model", op="load_checkpoint", format="awq"),
    methods=[method(dtype=["float16"]), method("narrow", {"accumulator_bits": 14}, format=["e5m2"], dtype=["float16"])],
)
TIMED = {"op": "gguf_matvec", "backend": "one", "params": {"qtype": "Q4_K"}}
SPEEDS = [
    Speed(**TIMED, peer="ggml", speedup=1.5, median_seconds=0.002),
    Speed(op="fp8_quant", backend="two", params={"format": "e5m2"}, peer="one", speedup=0.006),
]
SERVING = run(
    *(kernel_case("fp8_quant", GROUPS, backend=name) for name in ("one", "two")),
    kernel_case("scaled_mm", BLOCKS, "normal", relative_error=0.0017),
    kernel_case("scaled_mm", BLOCKS, "normal", backend="two", relative_error=0.0042),
    kernel_case("scaled_mm", BLOCKS, "b", "known_failure", backend="two", known_reason=FINDING),
    methods=[kernel("fp8_quant"), kernel("scaled_mm")],
)
MODELS = [("Qwen3 8B", "FP8 blocks"), ("DeepSeek V3.2", "FP8 blocks, UE8M0, FP8 cache")]
PHONE = {"width": 360, "height": 500}
ALL_FORMATS = ["e4m3fn", "e5m2", "Q4_K", "awq"]

# Whether the corners of the focused element are on the screen, with nothing over them.
FOCUS_IS_SEEN = """() => {
  const node = document.activeElement, { left, right, top, bottom } = node.getBoundingClientRect();
  const corners = [[left + 4, top + 4], [right - 4, bottom - 4]];
  return corners.every((point) => node.contains(document.elementFromPoint(...point)));
}"""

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


def written(folder, results, title="Matrix", models=(), **page):
    path, matrix = folder / "matrix.html", build_matrix([Source([results])], SPEEDS, title=title)
    rows = model_rows({key: published_models()[key] for key in models}, matrix.columns)
    path.write_text(to_html(matrix, rows, **page), encoding="utf-8")
    return path


@pytest.fixture(scope="module")
def usual_page(tmp_path_factory):
    return written(tmp_path_factory.mktemp("page"), RESULTS)


@pytest.fixture
def show(browser, usual_page, tmp_path):
    """Opens a page. It must make no request and no error."""
    contexts, complaints = [], []

    def show(results=None, title="Matrix", drawn=None, **options):
        path = written(tmp_path, results, title, **drawn or {}) if results else usual_page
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


def follow(page, fragment):
    page.goto(f"{page.url.partition('#')[0]}#{fragment}")


def test_a_cell_opens_to_its_diagnosis_picture_and_replay_command_and_has_an_address(show):
    page = show()
    page.locator(".format .cell.failed").click()
    page.reload()
    details = page.get_by_role("dialog")
    expect(details.locator("h2")).to_have_text("fp8_quant e5m2")
    expect(details.locator("pre")).to_have_text(["drops the tail", "conformance replay it"])
    expect(details.locator(".share")).to_have_text(["4,000% of limit", "25% of limit"])
    expect(details.locator(".histogram span")).to_have_text(["1", "1"])
    expect(details.locator("figure rect:not(.right)")).to_have_count(2)
    details.get_by_role("button", name="Close").click()
    page.get_by_text("1.5×").click()
    expect(details.locator(".timings")).to_contain_text("2 ms–ggml3 ms1.50×")


def test_filters(show):
    page = show()
    assert formats_shown(page) == ALL_FORMATS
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


def test_filters_survive_reload_and_back(show):
    page = show()
    page.locator("#backend").select_option("two")
    page.locator(".chip.known_failure").click()
    page.locator("#search").press_sequentially("e5")
    page.reload()
    expect(page.locator("#search")).to_have_value("e5")
    assert formats_shown(page) == ["e5m2"]
    page.go_back()
    expect(page.locator("#search")).to_have_value("")
    assert formats_shown(page) == ["e5m2"]
    page.go_back()
    expect(page.locator("thead .name:visible")).to_have_text(["two"])
    assert formats_shown(page) == ALL_FORMATS
    page.go_back()
    expect(page.locator("#backend")).to_have_value("")
    expect(page.locator("thead .name:visible")).to_have_count(3)


def test_links_open_the_cell_that_they_name_or_say_what_is_not_there(show):
    page = show()
    page.locator("[data-op=load_checkpoint] .format[data-format=''] .passed").click()
    page.reload()
    expect(page.locator("dialog h2")).to_have_text("load_checkpoint default")
    for fragment, title in [
        ("load_checkpoint//one/Box", "load_checkpoint"),
        ("gguf_matvec/Q4_K/one", "gguf_matvec Q4_K"),
    ]:
        follow(page, fragment)
        expect(page.locator("dialog[open] h2")).to_have_text(title)
    page.keyboard.press("Escape")
    assert "#" not in page.url
    follow(page, "fp8_quant/e9%/one/Box?backend=four&state=odd")
    expect(page.get_by_role("alert")).to_contain_text("cell fp8_quant / e9% / one / Box; state odd; backend four")
    expect(page.get_by_role("dialog")).to_be_hidden()
    assert formats_shown(page) == ALL_FORMATS


def test_search_finds_widths_and_backends_and_the_counts_follow(show):
    page = show()
    expect(page.locator(".totals dd")).to_have_text(["3", "6", "2", "1"])
    page.locator("#search").fill("float8 quant")
    assert formats_shown(page) == ["e4m3fn", "e5m2"]
    expect(page.locator(".op .cell:visible")).to_have_count(3)
    page.locator("#search").fill("two e5m2")
    expect(page.locator("thead .name:visible")).to_have_text(["two"])
    expect(page.locator(".totals dd")).to_have_text(["1", "0", "2", "0"])
    expect(page.locator(".chip b")).to_have_text(["0", "0", "0", "1", "0", "0", "0"])
    expect(page.locator(".bar i:visible")).to_have_class(["known_failure"])
    expect(page.locator(".op:visible small")).to_have_text("1 of 2")
    expect(page.locator(".cell:visible")).to_have_count(1)


def test_the_panel_accounts_for_every_case_and_says_what_each_method_declares(show):
    page = show()
    cell = page.locator(".format .cell.known_failure")
    expect(cell.locator(".class")).to_contain_text("A/D")
    cell.click()
    expect(page.locator(".histogram .failed span")).to_have_text(["1", "1"])
    expect(page.locator(".precision tr").last).to_contain_text("narrow sums in an accumulator of 14 bits")
    expect(page.locator(".case .method")).to_have_text(["narrow", "quantize"])
    links = page.locator(".verdict a").evaluate_all("links => links.map(link => link.getAttribute('href'))")
    assert links == ["docs/findings.md#wraps", "https://a.example/1"]
    page.locator(".verdict p").last.hover(position={"x": 60, "y": 8})
    page.mouse.down()
    page.mouse.move(5, 200, steps=4)
    page.mouse.up()
    expect(page.get_by_role("dialog")).to_be_visible()
    assert "#fp8_quant" in page.url
    page.mouse.click(5, 200)
    expect(page.get_by_role("dialog")).to_be_hidden()
    page.locator(".format .cell.partial").click()
    page.locator(".case.unsupported").click()
    expect(page.locator(".case.unsupported pre")).to_have_text("dtype bfloat16 is not claimed")


def test_errors_are_compared_across_backends_and_findings_are_linked_under_the_base(show):
    page = show(SERVING, drawn={"base_url": "https://a.example/repo/"})
    follow(page, "scaled_mm/e4m3fn/two")
    expect(page.locator(".errors tr")).to_have_text(
        ["Backendbfloat16", "one (Box)1.7e-3 (1.7e-3)", "two (Box)4.2e-3 (4.2e-3)"]
    )
    links = page.locator(".verdict a").evaluate_all("links => links.map(link => link.href)")
    assert links == ["https://a.example/repo/docs/findings.md#wraps", "https://a.example/1"]


def test_the_view_by_model_has_an_address_and_leads_to_the_cases_and_back(show):
    page = show(SERVING, drawn={"models": MODELS}, viewport=PHONE)
    page.get_by_role("button", name="By model").click()
    page.reload()
    expect(page.locator(".cell:visible .word")).to_have_text(["passed", "known", "partly", "known"])
    expect(page.locator(".chip b")).to_have_text(["1", "1", "2"])
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    page.locator("#search").fill("deepseek two")
    page.locator(".cell:visible").click()
    page.reload()
    details = page.get_by_role("dialog")
    expect(details.locator(".kernel.known_failure")).to_contain_text("It wraps.")
    expect(details.locator(".kernel.unsupported").first).to_contain_text("indexer_logits is not implemented")
    expect(details).to_contain_text("indexer: no op has its paged cache")
    assert details.evaluate("node => node.scrollWidth") <= 360
    details.locator(".kernel.known_failure button").click()
    expect(details.locator("h2")).to_have_text("scaled_mm e4m3fn")
    details.get_by_role("button", name="Close").click()
    expect(details.locator("h2")).to_contain_text("DeepSeek V3.2")
    page.go_back()
    expect(page.locator(".cell:visible")).to_be_focused()
    page.go_back()
    page.go_back()
    expect(page.locator("tbody:visible th")).to_have_text(["fp8_quant e4m3fn", "scaled_mm e4m3fn"])


def test_a_page_can_start_on_its_models(show):
    page = show(SERVING, drawn={"models": MODELS, "by_model": True})
    assert formats_shown(page) == [form for _, form in MODELS]
    page.get_by_role("button", name="By op").click()
    assert page.url.endswith("#?by=op") and formats_shown(page) == ["e4m3fn"] * 2


def test_it_works_by_keyboard(show):
    page = show()
    page.locator(".chip").last.focus()
    for key in ("Tab", "ArrowDown", "ArrowRight", "Enter"):
        page.keyboard.press(key)
    expect(page.locator(".verdict")).to_contain_text("no dtype bfloat16")
    page.keyboard.press("Escape")
    expect(page.locator(".format .cell.partial")).to_be_focused()
    for key in ("ArrowUp", "Home", "Enter"):
        page.keyboard.press(key)
    assert formats_shown(page) == ["Q4_K", "awq"]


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
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")
    assert page.evaluate(LEAST_CONTRAST) >= 4.5


def test_on_a_phone_nothing_is_cut_off_focus_stays_in_sight_and_back_closes_a_cell(show):
    page = show(viewport=PHONE)
    assert page.evaluate("document.documentElement.scrollWidth") == 360
    assert page.locator(".cell").evaluate_all("cells => cells.every(cell => cell.scrollWidth <= cell.clientWidth)")
    page.locator(".chip").last.focus()
    for key in ("Tab", "ArrowRight", "End", "PageDown", "ArrowLeft", "ArrowLeft", "PageUp"):
        page.keyboard.press(key)
        assert page.evaluate(FOCUS_IS_SEEN), key
    page.locator(".format .cell.failed").click()
    assert page.get_by_role("dialog").evaluate("node => node.scrollWidth") <= 360
    page.go_back()
    expect(page.get_by_role("dialog")).to_be_hidden()
    expect(page.locator(".format .cell.failed")).to_be_focused()
    assert page.evaluate(FOCUS_IS_SEEN)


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
