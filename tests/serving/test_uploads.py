"""What the server does with a file: its limits, its report, and its end when the client leaves."""

import asyncio
import http.client
import json
import logging
from contextlib import ExitStack, closing

import pytest
import requests
from starlette.exceptions import HTTPException

import attn_jax
from attn_jax.serving.admission import Arrivals
from attn_jax.serving.sharing import Scheduler
from attn_jax.serving.uploads import FileTask
from attn_jax.translation.documents.document import Document
from tests.helpers import wait_until
from tests.serving.running import Gate, running
from tests.serving.test_serving import FIELDS, upload


@pytest.fixture(scope="module")
def url(finished_run):
    with running(finished_run, api_key=FIELDS["api_key"]) as url:
        yield url


def started_upload(url, content, **fields):
    """Sends a file, and returns the connection without waiting for the answer."""
    form = requests.Request("POST", url, data=FIELDS | fields, files={"file": ("a.txt", content)}).prepare()
    connection = http.client.HTTPConnection(url.removeprefix("http://"))
    connection.request("POST", "/translate_file", form.body, dict(form.headers))
    return closing(connection)


def test_a_file_gets_the_same_result_and_report_as_from_the_command(url, finished_run, cli, tmp_path, caplog):
    content = "# The child sees a dog.\n\nA secret queen buys 4711 books.\n\n    code\n"
    with caplog.at_level(logging.DEBUG, "attn_jax"):
        answer = upload(url, "a.md", content).json()
    assert ("secret" in caplog.text, "4711" in caplog.text) == (False, False)

    (tmp_path / "a.md").write_text(content)
    status, _, log = cli("translate", finished_run, "--input", "a.md", "--output", "b.md", "--report", "r.jsonl")
    entries = [
        x for x in map(json.loads, (tmp_path / "r.jsonl").read_text().splitlines()) if x.pop("status") == "check"
    ]
    assert (status, requests.get(answer["translatedFileUrl"]).content) == (0, (tmp_path / "b.md").read_bytes())
    assert "{translated} translated, {kept} kept on purpose, {check} to check".format_map(answer["counts"]) in log
    assert answer["toCheck"] == entries != []


def test_a_file_is_read_in_its_real_languages(url, monkeypatch):
    jobs, read = [], Document.__init__
    monkeypatch.setattr(Document, "__init__", lambda *given: jobs.append(given[3]) or read(*given))
    german = "Zwei Kinder spielen heute Nachmittag im Garten hinter dem Haus."
    link = upload(url, "a.txt", german, source="auto").json()["translatedFileUrl"]
    assert (jobs[-1].source_lang, jobs[-1].target_lang, requests.get(link).text) == ("de", "de", german)
    upload(url, "a.txt", "A dog.", target="pb")
    assert jobs[-1].target_lang == "pt-BR"


@pytest.mark.parametrize("encoding", ["punycode", "undefined", "hex", "no such", "a\0"])
def test_only_an_encoding_of_files_is_taken(url, encoding):
    answer = upload(url, "a.txt", "A dog.", encoding=encoding)
    assert (answer.status_code, "encoding should be" in answer.json()["error"]) == (400, True)


def test_a_file_keeps_its_place_until_its_work_has_stopped(url, monkeypatch):
    stopped, stop = [], FileTask.stop
    monkeypatch.setattr(FileTask, "stop", lambda task: stop(task) or stopped.append(task))
    with Gate(monkeypatch, Document, "__init__") as reading, Gate(monkeypatch, attn_jax.Translator, "n_best") as model:
        with ExitStack() as clients:
            for _ in range(4):
                clients.enter_context(started_upload(url, "The dog is held."))
            wait_until(lambda: len(reading.held) == 4)
        wait_until(lambda: len(set(stopped)) == 4)
        assert upload(url, "a.txt", "A dog.").status_code == 429
        reading.open()
        wait_until(lambda: upload(url, "a.txt", "A dog.").ok)
        assert model.held == []


def test_no_more_of_a_file_is_searched_once_its_client_has_left(url, monkeypatch):
    dropped, drop = [], Scheduler.drop
    monkeypatch.setattr(Scheduler, "drop", lambda *given: drop(*given) or dropped.append(given))
    content = "\n\n".join(["The dog is held.", *(f"The child sees {number} dogs." for number in range(1000))])
    with Gate(monkeypatch, attn_jax.Translator, "n_best") as model:
        with started_upload(url, content, progress_id="mine"):
            wait_until(lambda: model.held)
        wait_until(lambda: dropped)
        assert requests.get(f"{url}/progress/mine").json() == {"done": 0, "total": 1001}
        assert requests.get(f"{url}/progress/other").json() == {}
        model.open()
        wait_until(lambda: requests.get(f"{url}/progress/mine").json() == {})
    assert len(model.calls) == 1


def test_uploads_that_stall_give_way_to_a_new_one():
    async def arrive():
        arrivals, go_on = Arrivals(10), asyncio.Event()

        async def chunks(first, *rest):
            yield first
            for chunk in rest:
                await go_on.wait()
                yield chunk

        older, newer = (asyncio.create_task(arrivals.read(chunks(x, b"."))) for x in (b"aaaa", b"bbbb"))
        await asyncio.sleep(0)
        assert await arrivals.read(chunks(b"cccc")) == b"cccc"
        go_on.set()
        with pytest.raises(HTTPException, match="429"):
            await older
        assert (await newer, await arrivals.read(chunks(b"d" * 10))) == (b"bbbb.", b"d" * 10)

    asyncio.run(arrive())
