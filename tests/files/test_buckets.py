"""Runs in gs://, through the real gcsfs against an emulator on loopback."""

import http.server
import importlib.util
import json
import socket
import subprocess
import sys
import threading
import urllib.request
from contextlib import ExitStack

import pytest

from tests.helpers import ended, finish, free_port, process, wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (importlib.util.find_spec("gcsfs") and importlib.util.find_spec("gcp_storage_emulator")),
        reason="needs gcsfs and gcp-storage-emulator",
    ),
]


def talking_only_to(port):
    """Without these, gcsfs would look for credentials and for Google's own hosts."""
    return {
        "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}",
        "FSSPEC_GCS": '{"token": "anon"}',
        "NO_GCE_CHECK": "true",
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
    }


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    port = free_port()
    command = [sys.executable, "-m", "gcp_storage_emulator", "start", "--host=127.0.0.1", f"--port={port}"]
    command += ["--in-memory", "--default-bucket=bucket", "--quiet"]

    def is_listening():
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, cwd=tmp_path_factory.mktemp("emulator"), stderr=subprocess.DEVNULL) as emulator:
        try:
            wait_until(is_listening, seconds=60)
            yield port
        finally:
            emulator.kill()


def upload(port, name, text=""):
    url = f"http://127.0.0.1:{port}/upload/storage/v1/b/bucket/o?uploadType=multipart"
    parts = f'Content-Type: application/json\n\n{{"name": "{name}"}}', f"Content-Type: text/plain\n\n{text}"
    body = "".join(f"--part\n{part}\n" for part in parts) + "--part--"
    headers = {"Content-Type": 'multipart/related; boundary="part"'}
    urllib.request.urlopen(urllib.request.Request(url, body.encode(), headers)).close()


def download(port, name):
    with urllib.request.urlopen(f"http://127.0.0.1:{port}/download/storage/v1/b/bucket/o/{name}?alt=media") as reply:
        return reply.read()


def test_a_run_in_a_folder_from_the_console_stops_resumes_and_ends_as_one_on_a_disk(port, tiny_words, finished_run):
    upload(port, "runs/one/")
    command, environment = ("train", "base", *tiny_words, "--run", "gs://bucket/runs/one"), talking_only_to(port)
    status, log = finish(*command, "train.max_minutes=0.001", env=environment)
    assert status == 75, log
    upload(port, "runs/one/.lock", "of a job that was killed")
    impatient = "from attn_jax.files import locks; locks._RENEW_SECONDS = 0.5"
    status, log = finish(*command, env=environment, before=impatient)
    assert (status, "from step 1" in log, "warning" in log) == (0, True, False), log
    assert download(port, "runs/one/model/weights.npz") == (finished_run / "model/weights.npz").read_bytes()
    assert download(port, "runs/one/metrics.jsonl").count(b"valid_bleu") == 4

    upload(port, "runs/one/checkpoints/20/step.json", "torn")
    status, log = finish(*command, env=environment)
    assert (status, "from step 15" in log, "is now 20.damaged" in log) == (0, True, True), log
    assert finish("eval", "gs://bucket/runs/one", env=environment)[0] == 0


def test_two_hosts_share_a_bucket_with_sets_that_they_hold_out(port, tiny_words):
    for steps in (5, 10):
        cluster = f"cluster.coordinator=127.0.0.1:{free_port()}", "cluster.hosts=2"
        words = *tiny_words, "data.valid=null", "data.test=null", f"train.steps={steps}", *cluster
        command = "train", "base", *words, "--run", "gs://bucket/two [hosts]"
        with ExitStack() as stack:
            options = {"devices": 2, "env": talking_only_to(port)}
            hosts = [stack.enter_context(process(*command, f"cluster.index={i}", **options)) for i in (0, 1)]
            statuses, logs = zip(*map(ended, hosts), strict=True)
        assert statuses == (0, 0), logs
    assert "from step 5" in logs[0]


@pytest.mark.parametrize(("code", "expected"), [(401, 2), (403, 2), (503, 75)])
def test_a_refusal_is_one_line_and_an_outage_asks_for_another_go(tiny_words, code, expected):
    class Refusing(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            body = json.dumps({"error": {"code": code, "message": "No."}}).encode()
            self.send_response(code)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    impatient = "import attn_jax.files.retrying as r, asyncio; r._FIRST_PAUSE_SECONDS = 0.01\n"
    impatient += "sleep = asyncio.sleep; asyncio.sleep = lambda seconds: sleep(seconds / 100)"
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        command = "train", "base", *tiny_words, "--run", "gs://bucket/run"
        status, log = finish(*command, env=talking_only_to(server.server_port), before=impatient)
        server.shutdown()
    [line] = [line for line in log.splitlines() if "trying again" not in line]
    assert (status, line.startswith("error: gs://bucket/run")) == (expected, True), log
