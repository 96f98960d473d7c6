"""Downloads from a server on loopback that drops connections."""

import hashlib
import http.server
import random
import threading

import pytest

from attn_jax.corpus import downloads
from attn_jax.errors import UserError
from attn_jax.files import retrying

CONTENT = random.Random(0).randbytes(2**20)
SHA256 = hashlib.sha256(CONTENT).hexdigest()


@pytest.fixture
def server(monkeypatch):
    """Each request takes the next of `server.plan`: a status to fail with, or the byte at which to break off."""

    class Flaky(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if server.takes_ranges else 0
            server.starts.append(start)
            fate = server.plan.pop(0) if server.plan else len(CONTENT)
            if fate < 600:
                self.send_error(fate)
                return
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(CONTENT) - start))
            self.end_headers()
            self.wfile.write(CONTENT[start:fate])

        def log_message(self, *_):
            pass

    monkeypatch.setattr(retrying, "_FIRST_PAUSE_SECONDS", 0)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Flaky) as server:
        server.plan, server.starts, server.takes_ranges = [], [], True
        server.url = f"http://127.0.0.1:{server.server_port}/corpus.tgz"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("takes_ranges", [True, False])
def test_a_download_that_drops_goes_on_from_where_it_was(server, tmp_path, takes_ranges):
    server.plan, server.takes_ranges = [2**18, 503, 2**19], takes_ranges
    assert downloads.downloaded(server.url, SHA256, tmp_path).read_bytes() == CONTENT
    assert server.starts == ([0, 2**18, 2**18, 2**19] if takes_ranges else [0] * 4)


def test_one_that_keeps_failing_is_kept_for_the_next_command(server, tmp_path):
    server.plan = [2**19, *[503] * 7]
    with pytest.raises(UserError, match="the same command will go on") as failure:
        downloads.downloaded(server.url, SHA256, tmp_path)
    assert downloads.downloaded(server.url, SHA256, tmp_path).read_bytes() == CONTENT
    assert (failure.value.status, server.starts[-1]) == (75, 2**19)


def test_it_shows_its_progress_and_says_when_there_is_no_checksum(server, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("attn_jax.progress._SECONDS_BETWEEN_LINES", -1)
    with caplog.at_level("INFO", "attn_jax"):
        downloads.downloaded(server.url, None, tmp_path)
    assert "no checksum is published for corpus.tgz" in caplog.text
    assert "kB 524/1,048" in caplog.text


def test_a_damaged_download_in_the_cache_is_fetched_again(server, tmp_path):
    (tmp_path / "corpus.tgz").write_bytes(CONTENT[:1000])
    assert downloads.downloaded(server.url, SHA256, tmp_path, is_cache=True).read_bytes() == CONTENT
