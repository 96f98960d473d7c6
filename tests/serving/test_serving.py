"""`attn-jax serve`, as a real process on loopback, and its parts."""

import asyncio
import html
import http.client
import json
import random
import re
import shutil
import signal
import socket
import threading
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import lxml.html
import pytest
import requests
from libretranslatepy import LibreTranslateAPI

import attn_jax
from attn_jax.errors import UserError
from attn_jax.serving.batching import Batcher, QueueFullError
from attn_jax.serving.directions import Directions
from attn_jax.text.framing import Framing
from attn_jax.translation.documents.html import Document
from tests.helpers import ended, process, read_lines, wait_until

ENGINE = "runtime.engine=ctranslate2", "runtime.precision=float32"
FIELDS = {"source": "en", "target": "de", "api_key": "sésame"}
# Each call of the model waits for a line on standard input, and says so.
HELD = """
import sys
from attn_jax.serving import app
translate = app._quietly
def held(*arguments):
    print("held\\n", end="", file=sys.stderr, flush=True)
    sys.stdin.readline()
    return translate(*arguments)
app._quietly = held
"""


def read_until(child, words):
    while words not in (line := child.stderr.readline()):
        assert line, f"the server ended without saying {words}"
    return line


@contextmanager
def served(*words, until="serving ", **options):
    with process("serve", *words, "--port", 0, devices=1, **options) as child:
        yield re.search(r"http://127\.0\.0\.1:\d+", read_until(child, until))[0], child


@pytest.fixture(scope="module")
def url(finished_run):
    with served(finished_run, *ENGINE, "--api-key", FIELDS["api_key"], "--max-characters", 2000) as (url, _):
        yield url


@pytest.fixture(scope="module")
def translator(finished_run):
    return attn_jax.load(finished_run, *ENGINE)


@pytest.fixture(scope="module")
def sources(corpus):
    return read_lines(corpus / "train.en")[:64]


def post(url, q, path="translate", **fields):
    return requests.post(f"{url}/{path}", json={"q": q} | FIELDS | fields, timeout=60)


def test_libretranslates_client_works(url, translator, sources):
    client = LibreTranslateAPI(url, FIELDS["api_key"])
    assert client.translate(sources[0], "en", "de") == translator.translate(sources[0])
    assert client.translate(sources[1], "auto", "de-AT") == translator.translate(sources[1])
    assert client.languages() == [
        {"code": "de", "name": "German", "targets": []},
        {"code": "en", "name": "English", "targets": ["de"]},
    ]
    assert client.detect("Die Königin hat heute viele Bücher verkauft.")[0]["language"] == "de"
    for key in (None, "wrong"):
        with pytest.raises(urllib.error.HTTPError, match="403"):
            LibreTranslateAPI(url, key).translate(sources[0], "en", "de")


def test_json_forms_and_lists_give_the_same(url, translator, sources):
    first, second = translator.translate(sources[:2])
    answer = post(url, [sources[0], "", f" {sources[1]}\r\n"], source="auto", alternatives=2).json()
    assert answer["translatedText"] == [first, "", f" {second}\r\n"]
    assert [found["language"] for found in answer["detectedLanguage"]] == ["en"] * 3
    fields = FIELDS | {"q": sources[0]}
    saved_on_windows = f"\r\n{json.dumps(fields)}\r\n".encode("utf-8-sig")
    as_curl_sends_it = {"data": saved_on_windows, "headers": {"Content-Type": "application/x-www-form-urlencoded"}}
    for options in ({"data": fields}, {"files": {k: (None, v) for k, v in fields.items()}}, as_curl_sends_it):
        assert requests.post(f"{url}/translate", **options).json() == {"translatedText": first}
    assert post(url, []).json() == {"translatedText": []}


def test_many_clients_each_get_their_own(url, translator, sources):
    with ThreadPoolExecutor(16) as clients:
        found = list(clients.map(lambda text: post(url, text).json()["translatedText"], sources))
    assert found == translator.translate(sources)


def test_html_keeps_its_markup_and_its_text_stays_text(url):
    page = '<p title="a > b">The <a href="/x?a=1&amp;b=2">child</a>\nsees &lt;script&gt; <code>a&lt;b</code>.</p><hr>'
    found = post(url, page, format="html").json()["translatedText"]
    assert sorted(re.findall("<[^<]*>", found)) == sorted(re.findall("<[^<]*>", page))
    assert ("&lt;script&gt;" in found, "<code>a&lt;b</code>" in found, "sees" in found) == (True, True, False)


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (FIELDS, 400, "has no q"),
        (FIELDS | {"q": 5}, 400, "q should be a text or a list"),
        (FIELDS | {"q": "a", "format": "pdf"}, 400, "text or html"),
        (FIELDS | {"q": "a", "target": "fr"}, 400, "translates en to de"),
        (FIELDS | {"q": "a", "source": "auto", "target": "fr"}, 400, "translates en to de"),
        (FIELDS | {"q": "a", "target": None}, 400, "has no target"),
        (FIELDS | {"q": "\ud800"}, 400, "JSON object"),
        (FIELDS | {"q": "a" * 2001}, 413, "2,000 characters"),
        (FIELDS | {"q": [""] * 1001}, 413, "1,000 texts"),
        (b"[" * 50_000, 400, "JSON object"),
        ('{"q": "é"}'.encode("cp1252"), 400, "UTF-8"),
    ],
    ids=range(11),
)
def test_a_bad_request_is_answered_with_its_cause(url, body, status, words):
    answer = requests.post(f"{url}/translate", **{"data" if isinstance(body, bytes) else "json": body})
    assert (answer.status_code, words in answer.json()["error"]) == (status, True), answer.text


def test_a_huge_request_is_refused_before_it_is_sent(url):
    connection = http.client.HTTPConnection(url.removeprefix("http://"), timeout=30)
    connection.request("POST", "/translate", headers={"Content-Length": str(10**10)})
    assert connection.getresponse().status == 413
    connection.close()


def test_this_engine_has_no_attention_view(url):
    assert requests.get(f"{url}/frontend/settings").json()["attention"] is False
    assert "does not offer attention weights" in post(url, "A dog.", "attention").json()["error"]


def test_a_full_queue_gets_429_and_a_signal_lets_the_rest_finish(finished_run, translator, sources):
    with (
        served(finished_run, *ENGINE, "--max-queue", 2, before=HELD, stdin=-1) as (url, child),
        ThreadPoolExecutor(3) as clients,
    ):
        first = clients.submit(post, url, sources[0])
        read_until(child, "held")
        others = [clients.submit(post, url, sources[1]) for _ in range(2)]
        wait_until(lambda: any(other.done() for other in others), child)
        refused, waiting = sorted(others, key=lambda other: not other.done())
        assert (refused.result().status_code, refused.result().headers["Retry-After"]) == (429, "1")

        child.send_signal(signal.SIGTERM)
        read_until(child, "stopping")
        status, log = ended(child)  # which closes its input, and so lets the model go on
        assert [x.result().json()["translatedText"] for x in (first, waiting)] == translator.translate(sources[:2])
    assert (status, "Traceback" in log) == (0, False)


def test_it_is_not_healthy_until_it_is_warm(finished_run):
    slow = "import sys, attn_jax; attn_jax.Translator.warm_up = lambda self: sys.stdin.readline()"
    with served(finished_run, *ENGINE, until="warming up", before=slow, stdin=-1) as (url, child):
        assert (requests.get(f"{url}/health").status_code, post(url, "A dog.").status_code) == (503, 503)
        print(file=child.stdin, flush=True)
        read_until(child, "serving ")
        assert (requests.get(f"{url}/health").status_code, post(url, "A dog.").status_code) == (200, 200)


def test_a_start_that_cannot_work_says_why(cli, finished_run):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        starts = {
            "Choose another --host or --port": [finished_run, "--port", taken.getsockname()[1]],
            "both translate en to de": [finished_run, finished_run / "model", *ENGINE, "--port", 0],
            "no model is named": ENGINE,
            "--api-key is empty": [finished_run, "--api-key", ""],
        }
        for words, arguments in starts.items():
            status, _, log = cli("serve", *arguments)
            assert (status, words in log) == (2, True), log


def test_requests_that_wait_share_a_call_and_one_fault_fails_one():
    calls, go_on = [], threading.Event()

    def translate(texts):
        calls.append(texts)
        go_on.wait()
        if "bad" in texts:
            raise UserError("bad")
        return [text.upper() for text in texts]

    async def clients():
        batcher = Batcher(translate, 4)
        tasks = [asyncio.create_task(batcher(["a"]))]
        while not calls:
            await asyncio.sleep(0.001)
        tasks += [asyncio.create_task(batcher(texts)) for texts in (["b", "c"], ["bad"], ["d"], ["too many"])]
        await asyncio.sleep(0)
        go_on.set()
        return [
            type(x) if isinstance(x, Exception) else x for x in await asyncio.gather(*tasks, return_exceptions=True)
        ]

    assert asyncio.run(clients()) == [["A"], ["B", "C"], UserError, ["D"], QueueFullError]
    assert calls[:2] == [["a"], ["b", "c", "bad", "d"]]


def test_several_threads_share_the_waiting_requests_out():
    both_are_running, sizes = threading.Barrier(2, timeout=60), []

    def translate(texts):
        sizes.append(len(texts))
        both_are_running.wait()
        return texts

    async def clients():
        batcher = Batcher(translate, 100, threads=2)
        return await asyncio.gather(*(batcher([str(number)]) for number in range(6)))

    assert (asyncio.run(clients()), sizes) == ([[str(number)] for number in range(6)], [3, 3])


@pytest.mark.parametrize(
    ("tags", "needs_tag", "expected"),
    [
        ([">>fra<<", ">>de<<"], True, "en to fra, en to de"),
        ([">>de<<", ">>en<<"], True, "en to de, de to en"),
        ([">>bt<<"], False, "en to de"),
        ([">>formal<<"], True, "en to de"),
    ],
)
def test_a_models_language_tags_are_its_directions(tags, needs_tag, expected):
    config = attn_jax.load_config("demo", f"decode.needs_tag={needs_tag}")
    directions = Directions(
        {"model": SimpleNamespace(config=config, tokenizer=SimpleNamespace(tags=tags, framing=Framing()))}
    )
    assert str(directions) == expected
    assert directions.find("EN", "de").tag == (">>de<<" if ">>de<<" in tags else "")


def random_html(dice, depth=0):
    words = ["dog", "a & b", "<i>", "x0_1", "<x0_0/>", "{x1_0}", '"so"', "é"]
    parts = []
    for _ in range(dice.randint(1, 4)):
        tag = dice.choice(["div", "b", "span", "code", "img", "", ""] if depth < 3 else [""])
        if tag == "img":
            parts.append('<img alt="a > b">')
        elif tag:
            parts.append(f"<{tag} id='{dice.randint(0, 99)}'>{random_html(dice, depth + 1)}</{tag}>")
        else:
            parts.append(html.escape(dice.choice(words), quote=False))
    return dice.choice(["", " "]).join(parts)


@pytest.mark.parametrize("seed", range(30))
def test_a_document_comes_back_whole_and_a_translation_cannot_add_markup(seed):
    source = random_html(random.Random(seed))
    document = Document(source)
    assert document.with_texts(document.texts) == source

    def elements(text):
        return [(x.tag, dict(x.attrib)) for x in lxml.html.fragment_fromstring(text, create_parent=True).iter()]

    assert elements(document.with_texts([f"<u onclick=1>{text}<!--" for text in document.texts])) == elements(source)


@pytest.mark.parametrize("rest", ["<a " * 16_000, "<!-- b", "AT&T"], ids=["tags", "comment", "entity"])
def test_what_never_closes_is_text(rest):
    assert Document(f"<p>a {rest}").texts == [f"a {rest}".strip()]


def test_what_is_not_prose_is_not_translated():
    source = (
        "<!doctype html><title>One</title><style>a > b {}</style><!-- c --><p>Two\n  three<br/>Four "
        '<span translate="no">Five <span>x</span></span><pre>a\n&lt;b</pre><script>if (a < b) {}'
    )
    document = Document(source)
    assert [re.sub(r"\{\w+\}", "_", text) for text in document.texts] == ["One", "Two three", "Four _"]
    assert document.with_texts(document.texts) == source.replace("\n  ", " ")


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_the_page_in_a_browser(finished_run, sources):
    from playwright.sync_api import expect, sync_playwright

    text, asked, errors = f"{sources[0]} <img src=x onerror=window.hacked=1>", [], []
    with served(finished_run, "--api-key", "k") as (url, _), sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", errors.append)
        page.goto(url)
        page.fill("#text", text)
        expect(page.locator("#problem")).to_contain_text("API key")
        page.fill("#key", "k")
        expect(page.locator("#translation")).to_have_text(attn_jax.load(finished_run).translate(text))
        page.locator("#text").press("Control+Home")
        page.click("#show")
        expect(page.frame_locator("#view").locator("#keys")).to_contain_text(sources[0].split()[1], timeout=60_000)
        assert (page.evaluate("window.hacked"), page.locator("img").count()) == (None, 0)
    assert ([address for address in asked if not address.startswith(url)], errors) == ([], [])


def test_a_published_model_serves_each_of_its_directions(published, sources):
    translator = attn_jax.load(published("t5"), *ENGINE)
    with served(published("t5")) as (url, _), ThreadPoolExecutor(8) as threads:
        listed = requests.get(f"{url}/languages", timeout=60).json()
        assert {language["code"]: language["targets"] for language in listed}["en"] == ["de", "fr"]
        asked = [(text, code) for text in sources[:8] for code in ("de", "fr")]
        answers = threads.map(lambda x: post(url, x[0], target=x[1]).json()["translatedText"], asked)
        assert list(answers) == [translator.translate(text, target_lang=code) for text, code in asked]
        assert post(url, "A dog.", target="es").status_code == 400
