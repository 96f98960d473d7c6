"""The server's page, in a real browser."""

import re
import shutil
from contextlib import ExitStack, contextmanager

import pytest

import attn_jax
from attn_jax.serving.uploads import FileTask
from attn_jax.translation.documents.review import Review
from tests.helpers import free_port, read_lines, wait_until
from tests.serving.running import Gate, running, stalled_uploads

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")]
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=60_000)

WIDTH = 320  # of the narrowest phones


@pytest.fixture(scope="module")
def url(finished_run):
    with running(finished_run, api_key="k") as url:
        yield url


@pytest.fixture(scope="module")
def translator(finished_run):
    return attn_jax.load(finished_run, "runtime.engine=auto")


@pytest.fixture
def sources(corpus):
    return read_lines(corpus / "train.en")[:100]


@pytest.fixture(scope="module")
def browser():
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"))


@contextmanager
def opened(browser, url):
    """The page may ask nothing of another host, raise nothing, and be no wider than a phone."""
    asked, errors, permissions = [], [], ["clipboard-read", "clipboard-write"]
    with browser.new_page(viewport={"width": WIDTH, "height": 700}, permissions=permissions) as page:
        page.on("request", lambda request: asked.append(request.url.removeprefix("blob:")))
        page.on("pageerror", errors.append)
        page.goto(url)
        expect(page.locator("#status")).to_have_text("Ready.")
        yield page
        assert page.evaluate("document.documentElement.scrollWidth") <= WIDTH
    assert ([address for address in asked if not address.startswith(url)], errors) == ([], [])


@pytest.fixture
def page(browser, url):
    with opened(browser, url) as page:
        page.fill("#key", "k")
        yield page


@pytest.fixture
def model(page, monkeypatch):
    with Gate(monkeypatch, attn_jax.Translator, "n_best") as gate:
        yield gate


def drop(page, files):
    """Drops files, given by name, and returns their rows."""
    make = """files => {
        const transfer = new DataTransfer();
        for (const [name, bytes] of files) transfer.items.add(new File([new Uint8Array(bytes)], name));
        return transfer;
    }"""
    as_lists = [[name, list(x.encode() if isinstance(x, str) else x)] for name, x in files.items()]
    page.dispatch_event("#text", "drop", {"dataTransfer": page.evaluate_handle(make, as_lists)})
    return page.locator("#files > li").all()[-len(files) :]


def downloaded(row):
    with row.page.expect_download() as download:
        row.get_by_role("link").click()
    return download.value.suggested_filename, download.value.path().read_bytes()


def sent_after(page, action):
    with page.expect_request("**/translate") as sent:
        action()
    return sent.value.post_data_json["q"]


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


def test_a_sentence_over_a_line_break_is_sent_whole(page, model, translator):
    wrapped, other = "You must not\nsend the money today.", "The child sees a dog."
    page.fill("#text", f"\n{wrapped}\n \n{other}\n")
    expect(page.locator("#status")).to_have_text("Translated.")
    assert model.calls == [[wrapped, other]]
    assert page.text_content("#translation") == "\n{}\n \n{}\n".format(*translator.translate([wrapped, other]))
    assert sent_after(page, lambda: page.fill("#text", f"A cat.\n\n{wrapped}\n\n{other}")) == ["A cat."]


def test_a_long_paste_is_cut_only_between_sentences(page, model):
    sentences = [f"Mr.\nSmith and Prof.\nJones see approx.\nTwo\nhundred and {n} children." for n in range(40)]
    page.fill("#text", "\n".join(sentences))
    expect(page.locator("#status")).to_have_text("Translated.")
    assert ([text for call in model.calls for text in call], len(model.calls)) == (sentences, 2)
    page.locator("#text").press("Control+End")
    assert sent_after(page, lambda: page.keyboard.insert_text(" Yes")) == [f"{sentences[-1]} Yes"]


def test_nobody_waits_for_a_long_paragraph_that_was_deleted(page, model, translator):
    page.fill("#text", "the dog is held\n" * 100)
    while not model.held:
        page.wait_for_timeout(20)
    page.fill("#text", "A cat.")
    expect(page.locator("#translation")).to_have_text(translator.translate("A cat."))


def test_after_a_failure_the_old_answer_looks_stale_until_the_failure_passes(page, sources, translator):
    page.fill("#text", "\n\n".join(sources[:30]))
    expect(page.locator("#status")).to_have_text("Translated.")
    page.route("**/translate", lambda route: route.abort())
    page.locator("#text").press("Control+End")
    page.keyboard.type(" dog")
    page.mouse.wheel(0, 5000)
    expect(page.locator("#status")).to_contain_text("cannot be reached")
    expect(page.locator("#status")).to_be_in_viewport()
    stale = page.locator("#translation .stale")
    expect(stale).to_have_text(translator.translate(sources[29]))
    expect(stale).to_have_css("text-decoration-line", "line-through")
    expect(page.get_by_text("This translation is out of date.")).to_be_visible()
    expect(page.locator("#copy")).to_be_disabled()

    assert sent_after(page, lambda: page.unroute("**/translate")) == [f"{sources[29]} dog"]
    expect(page.locator("#status")).to_have_text("Translated.")
    assert (stale.count(), page.is_visible("#stale-note")) == (0, False)


@pytest.mark.parametrize("text", ["", " \n"])
def test_copying_nothing_leaves_the_clipboard_alone(page, text):
    page.evaluate("navigator.clipboard.writeText('mine')")
    page.fill("#text", text)
    page.click("#copy", force=True)
    assert page.evaluate("navigator.clipboard.readText()") == "mine"


def test_the_view_is_of_the_sentence_at_the_cursor_and_all_in_sight(page):
    page.click("#show")
    expect(page.locator("#view-status")).to_contain_text("in a sentence first")
    page.fill("#text", "The dog sees a cat.\n\nA queen buys\na book. MR. SMITH SEES THE CHILD.")
    with page.expect_request("**/attention") as sent:
        page.click("#show")
    assert sent.value.post_data_json["q"] == "A queen buys\na book. MR. SMITH SEES THE CHILD."
    keys = page.frame_locator("#view").locator("#keys")
    expect(keys).to_contain_text("child")
    assert ("mr" in keys.inner_text().lower(), "queen" in keys.inner_text()) == (True, False)
    assert keys.bounding_box()["x"] + keys.bounding_box()["width"] <= WIDTH
    expect(page.frame_locator("#view").get_by_role("note")).to_be_hidden()
    page.fill("#text", "A dog.")
    expect(page.locator("#view-note")).to_be_visible()


def test_the_view_explains_its_stand_ins(page):
    page.fill("#text", "The child sees {name} and <code><img src=x></code>.")
    page.click("#show")
    view = page.frame_locator("#view")
    expect(view.get_by_role("note")).to_contain_text("stands for “<code><img src=x></code>”")
    [stand_in] = re.findall(r"“(\w+)” stands for “{name}”", view.get_by_role("note").inner_text())
    assert stand_in in view.locator("#keys bdi").all_text_contents()


def long_file(held_at):
    return "\n\n".join(f"The child {'is held by' if n == held_at else 'sees'} {n} dogs." for n in range(400))


def test_typing_goes_on_while_a_file_shows_its_progress_and_after_its_end(page, model, translator):
    [row] = drop(page, {"a.txt": long_file(held_at=399)})
    expect(row.get_by_role("status")).to_have_text(re.compile(r"Translating: [1-9]\d* of 400 done"))
    assert 0 < row.get_by_role("progressbar").evaluate("bar => bar.position") < 1
    page.locator("#text").press_sequentially("The child")
    expect(page.locator("#translation")).to_have_text(translator.translate("The child"))
    model.open()
    expect(row.get_by_role("link")).to_be_visible()
    page.keyboard.type(" sees a dog.")
    assert page.input_value("#text") == "The child sees a dog."


def test_cancelling_a_file_stops_the_servers_work_and_it_can_be_sent_again(page, model, monkeypatch):
    stopped, stop = [], FileTask.stop
    monkeypatch.setattr(FileTask, "stop", lambda task: stop(task) or stopped.append(task))
    [row] = drop(page, {"a.txt": "The dog is held."})
    expect(row).to_contain_text("0 of 1 done")
    row.get_by_role("button", name="Cancel").click()
    expect(row.get_by_role("status")).to_have_text("Cancelled.")
    wait_until(lambda: stopped, seconds=60)
    model.open()
    row.get_by_role("button", name="Translate again").click()
    expect(row.get_by_role("link")).to_be_visible()


def test_each_file_has_its_own_name_state_and_link(page, translator):
    long_name = "minutes_of_the_meeting_" * 3
    rows = drop(page, {f"{long_name}.txt": "A dog.", "<img src=x>.json": "{", "b.txt": "A cat."})
    expect(rows[1].get_by_role("status")).to_contain_text("<img src=x>.json, line 1: not JSON")
    assert downloaded(rows[0]) == (f"{long_name}.de.txt", translator.translate("A dog.").encode())
    assert downloaded(rows[2]) == ("b.de.txt", translator.translate("A cat.").encode())
    states = [row.inner_text() for row in rows]
    page.fill("#text", "A queen.")
    expect(page.locator("#status")).to_have_text("Translated.")
    assert [row.inner_text() for row in rows] == states
    assert (rows[1].get_by_role("link").count(), page.locator("img").count()) == (0, 0)

    rows[1].get_by_role("button", name="Remove").click()
    page.set_input_files("#file", [{"name": x, "mimeType": "", "buffer": b"A dog."} for x in ("c.txt", "d.md")])
    expect(page.locator("#files .name")).to_have_text([f"{long_name}.txt", "b.txt", "c.txt", "d.md"])
    expect(page.locator("#files").get_by_role("link")).to_have_count(4)


def test_a_file_ends_with_its_counts_and_its_places_to_check(page, monkeypatch):
    def add_document(review, *_):
        review.add("line 1", "A dog.", "Ein Hund.", [])
        review.add("line 2", "<img src=x>", "<b>Bild</b>", ["it looks <odd>"])
        for place in ("line 3", "line 4"):
            review.add(place, "yyyy", "yyyy", ["it is a pattern"], "kept")

    monkeypatch.setattr(Review, "add_document", add_document)
    [row] = drop(page, {"a.txt": "A dog."})
    expect(row.get_by_role("status")).to_have_text("1 translated, 2 kept on purpose, 1 to check.")
    row.get_by_text("Places to check").click()
    assert re.split("\n+", row.locator("li").inner_text()) == ["line 2: it looks <odd>", "<img src=x>", "<b>Bild</b>"]


def test_the_column_is_asked_for_each_table(page, translator):
    table = "id;said\n1;A dog.\n"
    [first] = drop(page, {"a.csv": table})
    expect(first.get_by_role("status")).to_contain_text("Give its name or its number below.")
    first.get_by_label("Column").fill("said")
    page.keyboard.press("Enter")
    assert downloaded(first) == ("a.de.csv", f"id;said;de\n1;A dog.;{translator.translate('A dog.')}\n".encode())
    [second] = drop(page, {"b.csv": table})
    expect(second.get_by_role("status")).to_contain_text("Give its name or its number below.")
    expect(second.get_by_label("Column")).to_have_value("")


def test_a_key_is_taken_with_a_space_after_it(page, translator):
    page.fill("#key", "k ")
    page.fill("#text", "A dog.")
    expect(page.locator("#translation")).to_have_text(translator.translate("A dog."))


def test_the_page_offers_the_encoding_that_a_file_needs(page, model):
    [row] = drop(page, {"a.txt": "The café sees a dog.".encode("cp1252")})
    expect(row.get_by_role("status")).to_contain_text("name its encoding below.")
    row.get_by_label("Encoding").select_option("cp1252")
    row.get_by_role("button", name="Translate again").click()
    expect(row.get_by_role("link")).to_be_visible()
    assert model.calls[0] == ["The café sees a dog."]


def test_uploads_without_the_key_take_nobodys_place(page, url):
    with stalled_uploads(url, 4), page.expect_response("**/translate_file") as answer:
        [row] = drop(page, {"a.txt": "A dog."})
    assert answer.value.status == 200
    expect(row.get_by_role("link")).to_be_visible()


def test_a_file_waits_for_a_busy_server(page):
    busy = {"status": 429, "headers": {"Retry-After": "1"}, "json": {"error": "the server is busy."}}
    page.route("**/translate_file", lambda route: route.fulfill(**busy))
    [row] = drop(page, {"a.txt": "A dog."})
    expect(row.get_by_role("status")).to_contain_text("busy")
    page.unroute("**/translate_file")
    expect(row.get_by_role("link")).to_be_visible()


def test_an_open_page_notices_a_restart(browser, finished_run, translator, tmp_path):
    port, settings = free_port(), shutil.copytree(finished_run / "model", tmp_path / "french") / "model.json"
    settings.write_text(settings.read_text().replace('"target_lang": "de"', '"target_lang": "fr"'))
    with ExitStack() as stack:
        with running(finished_run, port) as url:
            page = stack.enter_context(opened(browser, url))
            page.fill("#text", "A dog.")
            expect(page.locator("#status")).to_have_text("Translated.")
            [row] = drop(page, {"a.txt": "A cat."})
            expect(row.get_by_role("link")).to_be_visible()
        with running(finished_run, port, api_key="new"):  # in the same languages, it may still be another model
            expect(page.locator("#status")).to_have_text("Enter the right API key.")
            assert sent_after(page, lambda: page.fill("#key", "new")) == ["A dog."]
            expect(page.locator("#status")).to_have_text("Translated.")
            assert downloaded(row) == ("a.de.txt", translator.translate("A cat.").encode())
        with running(settings.parent, port):
            expect(page.locator("#target option")).to_have_text(["French (fr)"])
            expect(page.get_by_text("restarted with other languages")).to_be_visible()
            expect(page.locator("#key")).to_be_hidden()
            expect(page.locator("#status")).to_have_text("Translated.")
