"""`attn-jax serve`, as a real process on loopback, and its parts."""

import asyncio
import http.client
import json
import re
import signal
import socket
import urllib.error
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from types import SimpleNamespace

import pytest
import requests
from deep_translator import LibreTranslator
from libretranslatepy import LibreTranslateAPI
from starlette.exceptions import HTTPException

import attn_jax
from attn_jax.serving.admission import Downloads
from attn_jax.serving.directions import Directions, client_code, detect_languages, match_code
from attn_jax.text.framing import Framing
from tests.helpers import ended, process, read_lines, wait_until

ENGINE = "runtime.engine=ctranslate2", "runtime.precision=float32"
FIELDS = {"source": "en", "target": "de", "api_key": "sésame"}
# Each call of the model waits for a line on standard input, and says so.
HELD = """
import sys
from attn_jax.translation.engines.ctranslate2_engine import CTranslate2Engine as Engine
search = Engine.search
def held(*arguments, **options):
    if Engine.is_warm:
        print("held\\n", end="", file=sys.stderr, flush=True)
        sys.stdin.readline()
    return search(*arguments, **options)
Engine.search, Engine.is_warm = held, False
import attn_jax
attn_jax.Translator.warm_up = lambda self: setattr(Engine, "is_warm", True)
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
    with served(
        finished_run,
        *ENGINE,
        "--api-key",
        FIELDS["api_key"],
        "--max-characters",
        2000,
        "--max-file-mb",
        1,
        "--allow-origin",
        "moz-extension://a",
    ) as (url, _):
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
    page = '<p id="a > b">The <a href="/x?a=1&amp;b=2">child</a>\nsees &lt;script&gt; <code>a&lt;b</code>.</p><hr>'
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


@pytest.mark.parametrize(
    ("tags", "needs_tag", "expected"),
    [
        ([">>fra<<", ">>de<<"], True, "en to fr, en to de"),
        ([">>de<<", ">>en<<"], True, "en to de, de to en"),
        ([">>bt<<"], False, "en to de"),
        ([">>formal<<"], True, "en to de"),
        ([">>de<<", ">>med<<", ">>cmn_Hans<<", ">>cmn_Hant<<"], True, "en to de, en to zh-Hans, en to zh-Hant"),
    ],
)
def test_a_models_language_tags_are_its_directions(tags, needs_tag, expected):
    config = attn_jax.load_config("demo", f"decode.needs_tag={needs_tag}")
    directions = Directions(
        {"model": SimpleNamespace(config=config, tokenizer=SimpleNamespace(tags=tags, framing=Framing(), originals={}))}
    )
    assert str(directions) == expected
    assert directions.find("EN", "de").tag == (">>de<<" if ">>de<<" in tags else "")


@pytest.mark.parametrize(
    ("wanted", "served_as"),
    [("zh-TW", "zh-Hant"), ("zt", "zh-Hant"), ("zh", "zh-Hans"), ("no", "nb"), ("pt-br", "pt"), ("sr-Latn", None)],
)
def test_a_code_is_served_in_its_own_script_alone(wanted, served_as):
    assert match_code(wanted, map(client_code, ["zho_Hans", "zho_Hant", "nob_Latn", "por", "srp_Cyrl"])) == served_as


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("Jeg vet ikke hva du mener med dette.", "nb"),
        ("我們今天學習這個問題。", "zh-Hant"),
        ("我们今天学习这个问题。", "zh-Hans"),
    ],
)
def test_languages_are_detected_by_their_clients_codes(text, code):
    assert detect_languages(text, dict.fromkeys(["en", "nb", "zh-Hans", "zh-Hant"], 6))[0]["language"] == code


def test_text_in_the_target_language_comes_back_and_an_unserved_one_is_named(url):
    german = "Zwei Kinder spielen heute Nachmittag im Garten hinter dem Haus."
    answer = post(url, german, source="auto").json()
    assert (answer["translatedText"], answer["detectedLanguage"]["language"]) == (german, "de")
    assert post(url, german, source="de").json() == {"translatedText": german}
    refusal = post(url, "Deux enfants jouent dans le jardin derrière la maison.", source="auto").json()["error"]
    assert refusal.startswith("French (fr) to German (de) is not supported")


def test_other_clients_ways_of_asking(url, translator, sources):
    client = LibreTranslator("en", "de", api_key=FIELDS["api_key"], custom_url=f"{url}/")
    assert client.translate(sources[0]) == translator.translate(sources[0])
    raw = "source=en&target=de&format=&api_key=sésame&q=`café`".encode()  # as curl -d sends it
    assert requests.post(f"{url}/translate", raw).json() == {"translatedText": "`café`"}
    assert requests.get(f"{url}/spec").json()["info"]["title"] == "LibreTranslate"
    settings = requests.get(f"{url}/frontend/settings").json()
    assert (settings["apiKeys"], settings["language"]["target"]["code"]) == (True, "de")


def test_only_an_allowed_origin_may_read_answers(url):
    for origin, allowed in (("moz-extension://a", "moz-extension://a"), ("http://other.test", None)):
        asking = {
            "Origin": origin,
            "Access-Control-Request-Method": "POST",
            "Access-Control-Request-Headers": "content-type",
        }
        assert (
            requests.options(f"{url}/translate", headers=asking).headers.get("Access-Control-Allow-Origin") == allowed
        )


def upload(url, name, content, **fields):
    return requests.post(f"{url}/translate_file", FIELDS | fields, files={"file": (name, content)}, timeout=60)


def test_a_file_comes_back_by_its_link(url, translator, sources):
    link = upload(url, "../é b.md", f"# {sources[0]}\r\n\r\n    code\r\n").json()["translatedFileUrl"]
    answer = requests.get(link)
    assert answer.content.decode() == f"# {translator.translate(sources[0])}\r\n\r\n    code\r\n"
    assert answer.headers["Content-Disposition"] == "attachment; filename*=UTF-8''%C3%A9_b.de.md"
    assert requests.get(re.sub("[0-9a-f]{32}", "0" * 32, link)).status_code == 404
    refused = {
        (400, "format is not supported"): upload(url, "a.exe", "a"),
        (400, "a.json, line 1: not JSON"): upload(url, "a.json", "{"),
        (403, "API key"): upload(url, "a.txt", "a", api_key="no"),
        (413, "may have 1 MiB"): upload(url, "a.txt", "a" * (2**20 + 1)),
        (413, "40,000 characters"): upload(url, "a.txt", "a" * 40_001),
    }
    for (status, words), answer in refused.items():
        assert (answer.status_code, words in answer.json()["error"]) == (status, True), answer.text


def test_a_file_is_deleted_in_time():
    async def fetch_twice():
        name = (downloads := Downloads(seconds_kept=0)).add(b"text", "a.txt", "de")
        assert downloads.response(name).body == b"text"
        await asyncio.sleep(0.01)
        downloads.response(name)

    with pytest.raises(HTTPException, match="404"):
        asyncio.run(fetch_twice())


def test_a_client_that_hangs_up_frees_its_place(finished_run, sources):
    with served(finished_run, *ENGINE, "--max-queue", 1, before=HELD, stdin=-1) as (url, child):
        with closing(http.client.HTTPConnection(url.removeprefix("http://"))) as connection:
            connection.request("POST", "/translate", json.dumps(FIELDS | {"q": sources[0]}))
            read_until(child, "held")
            assert post(url, "12").status_code == 429
        wait_until(lambda: post(url, "12").status_code == 200, child)  # which needs no search, while that one is held


def test_a_failure_puts_no_text_in_the_log(finished_run):
    broken = (
        "import attn_jax; T = attn_jax.Translator; T.warm_up = "
        "lambda _: None; T.n_best = lambda _, q, *a, **k: {}[q[0]]"
    )
    with served(finished_run, *ENGINE, before=broken) as (url, child):
        assert post(url, "my secret").status_code == 500
        requests.post(f"{url}/translate", b"my secret", headers={"Content-Type": "multipart/form-data; boundary=x"})
        child.send_signal(signal.SIGTERM)
        _, log = ended(child)
    assert ("failed with KeyError" in log, "secret" in log) == (True, False)


def test_a_published_model_serves_each_of_its_directions(published, sources):
    translator = attn_jax.load(published("t5"), *ENGINE)
    with served(published("t5")) as (url, _), ThreadPoolExecutor(8) as threads:
        listed = requests.get(f"{url}/languages", timeout=60).json()
        assert {language["code"]: language["targets"] for language in listed}["en"] == ["de", "fr"]
        asked = [(text, code) for text in sources[:8] for code in ("de", "fr")]
        answers = threads.map(lambda x: post(url, x[0], target=x[1]).json()["translatedText"], asked)
        assert list(answers) == [translator.translate(text, target_lang=code) for text, code in asked]
        assert post(url, "A dog.", target="es").status_code == 400
