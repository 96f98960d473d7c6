"""The server's page, in a real browser."""

import shutil

import pytest

import attn_jax
from tests.helpers import read_lines
from tests.serving.test_serving import served

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")]
expect = pytest.importorskip("playwright.sync_api").expect


@pytest.fixture(scope="module")
def url(finished_run):
    with served(finished_run, "--api-key", "k") as (url, _):
        yield url


@pytest.fixture(scope="module")
def translator(finished_run):
    return attn_jax.load(finished_run, "runtime.engine=auto")


@pytest.fixture
def sources(corpus):
    return read_lines(corpus / "train.en")[:100]


@pytest.fixture
def page(url):
    """At a phone's width. It may ask nothing of another host, and raise nothing."""
    from playwright.sync_api import sync_playwright

    asked, errors = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(
            viewport={"width": 390, "height": 700}, permissions=["clipboard-read", "clipboard-write"]
        )
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", errors.append)
        page.goto(url)
        page.fill("#key", "k")
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert ([address for address in asked if not address.startswith(url)], errors) == ([], [])


def test_text_stays_text_and_is_copied_by_keyboard(page, translator, sources):
    text = f"{sources[0]} <img src=x onerror=window.hacked=1>"
    page.fill("#key", "")
    page.fill("#text", text)
    expect(page.locator("#status")).to_contain_text("API key")
    page.fill("#key", "k")
    expect(page.locator("#translation")).to_have_text(translator.translate(text))
    page.locator("#text").focus()
    for key in ("Tab", "Tab", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#status")).to_have_text("Copied.")
    assert page.evaluate("navigator.clipboard.readText()") == translator.translate(text)
    assert (page.evaluate("window.hacked"), page.locator("img").count()) == (None, 0)
    page.reload()
    expect(page.locator("#text")).to_have_value(text)


def test_only_a_changed_line_is_sent_and_a_failure_is_in_sight_and_passes(page, sources):
    page.fill("#text", "\n".join(sources))
    expect(page.locator("#status")).to_have_text("Translated.", timeout=60_000)
    page.route("**/translate", lambda route: route.abort())
    page.locator("#text").press("Control+End")
    page.keyboard.type(" dog")
    page.mouse.wheel(0, 5000)
    expect(page.locator("#status")).to_contain_text("cannot be reached")
    expect(page.locator("#status")).to_be_in_viewport()
    page.unroute("**/translate")
    with page.expect_request("**/translate") as sent:
        expect(page.locator("#status")).to_have_text("Translated.")
    assert sent.value.post_data_json["q"] == [f"{sources[-1]} dog"]


def test_the_view_is_of_the_sentence_at_the_cursor_and_all_in_sight(page):
    page.click("#show")
    expect(page.locator("#status")).to_contain_text("in a sentence first")
    page.fill("#text", "The dog sees a cat.\nA queen buys a book. MR. SMITH SEES THE CHILD.")
    page.click("#show")
    keys = page.frame_locator("#view").locator("#keys")
    expect(keys).to_contain_text("child", timeout=60_000)
    assert ("mr" in keys.inner_text().lower(), "queen" in keys.inner_text()) == (True, False)
    assert keys.bounding_box()["x"] + keys.bounding_box()["width"] <= 390
    page.keyboard.press("Shift+Tab")
    page.fill("#text", "A dog.")
    expect(page.locator("#view-note")).to_be_visible()


def test_a_dropped_file_comes_back_translated(page, translator, sources):
    make = "text => { const files = new DataTransfer(); files.items.add(new File([text], 'a.csv')); return files; }"
    expect(page.locator("#status")).to_have_text("Ready.")
    page.dispatch_event("#text", "drop", {"dataTransfer": page.evaluate_handle(make, f"id;said\n1;{sources[0]}\n")})
    expect(page.locator("#status")).to_contain_text("Its column")
    page.fill("#column", "said")
    page.keyboard.press("Enter")
    expect(page.locator("#download")).to_be_focused()
    with page.expect_download() as download:
        page.keyboard.press("Enter")
    assert download.value.suggested_filename == "a.de.csv"
    assert download.value.path().read_text() == f"id;said;de\n1;{sources[0]};{translator.translate(sources[0])}\n"
