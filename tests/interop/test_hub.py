"""Models by name, from a stand-in for the hub on loopback."""

import hashlib
import http.server
import os
import re
import shutil
import subprocess
import sys
import threading
import time

import huggingface_hub
import numpy as np
import pytest
import transformers

import attn_jax
from attn_jax.errors import UserError
from attn_jax.interop.hub import is_hub_name
from attn_jax.interop.opening import open_model
from tests.helpers import ROOT, USERS_ENVIRONMENT, free_port, read_lines
from tests.interop.test_families import Theirs
from tests.published import PREFIXES, change_json, save_tiny


class Hub(http.server.BaseHTTPRequestHandler):
    """Serves `server.folder / REPOSITORY / REVISION / FILE`."""

    def do_HEAD(self):
        repository, revision, name = re.fullmatch(r"/(.+?)/resolve/(.+?)/(.+)", self.path).groups()
        folder = self.server.folder / repository
        commits = {
            hashlib.sha1(f"{path}{path.stat().st_mtime_ns}".encode()).hexdigest(): path for path in folder.glob("*")
        }
        commit = next((key for key, path in commits.items() if revision in (key, path.name)), None)
        if repository.endswith("gated"):
            return self._answer(401, {"X-Error-Code": "GatedRepo"})
        if not commit:
            return self._answer(404, {"X-Error-Code": "RevisionNotFound" if commits else "RepoNotFound"})
        if not (commits[commit] / name).exists():
            return self._answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if name in self.server.failing:
            return self._answer(500, {})
        content = (commits[commit] / name).read_bytes()
        return self._answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}, content)

    do_GET = do_HEAD

    def _answer(self, status, headers, content=b""):
        self.server.asked.append(self.path.rpartition("/")[2])
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(content))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(content)

    def log_message(self, *_):
        pass


def point_at(port, monkeypatch):
    address = f"http://127.0.0.1:{port}"
    monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", address)
    template = address + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    """It has someone/t5."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.asked, server.failing = tmp_path / "hub", [], []
        shutil.copytree(published("t5"), server.folder / "someone/t5/main")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        point_at(server.server_port, monkeypatch)
        own = {"HF_HUB_OFFLINE": False, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        for name, value in (own | {"HF_HUB_DISABLE_TELEMETRY": True}).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        yield server
        server.shutdown()


def test_a_second_start_neither_asks_the_hub_nor_converts(cli, hub):
    (hub.folder / "someone/t5/main/modeling_own.py").write_text("raise SystemExit")
    (hub.folder / "someone/t5/main/pytorch_model.bin").write_text("a second copy")
    command = "translate", "someone/t5", "--target-lang", "de"
    status, out, log = cli(*command, stdin=b"The child sees a dog.\n")
    assert (status, "downloading someone/t5" in log, "converting" in log) == (0, True, True), log
    assert not {"modeling_own.py", "pytorch_model.bin"} & set(hub.asked)
    hub.asked.clear()
    _, again, log = cli(*command, stdin=b"The child sees a dog.\n")
    assert (again, hub.asked, "converting" in log, "engine: CTranslate2" in log) == (out, [], False, True)


def test_a_revision_in_shards_is_fetched_and_then_works_offline(hub, training_text, monkeypatch):
    older = save_tiny("t5", hub.folder / "someone/t5/v1", *(x[1:] for x in training_text), max_shard_size="20KB")
    np.testing.assert_equal(open_model("someone/t5@v1").params, open_model(older).params)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    np.testing.assert_equal(open_model("someone/t5@v1").params, open_model(older).params)
    with pytest.raises(UserError, match="HF_HUB_OFFLINE is set"):
        open_model("someone/t5")


def test_a_mirror_without_the_hubs_error_codes_serves_too(hub, published, monkeypatch):
    def bare(self, status, headers, content=b"", answer=Hub._answer):
        answer(self, status, headers if status == 200 else {}, content)

    monkeypatch.setattr(Hub, "_answer", bare)
    np.testing.assert_equal(open_model("someone/t5").params, open_model(published("t5")).params)
    with pytest.raises(UserError, match="nor a model that the hub offers you"):
        open_model("someone/absent")


def test_a_download_that_was_cut_short_is_finished(hub, tmp_path):
    expected = open_model("someone/t5").params
    next(tmp_path.glob("cache/*/snapshots/*/model.safetensors")).unlink()
    np.testing.assert_equal(open_model("someone/t5").params, expected)


@pytest.mark.parametrize("fault", ["the weights fail", "it is refused"])
def test_an_update_that_fails_leaves_the_old_copy_in_use(hub, monkeypatch, fault):
    expected, main = open_model("someone/t5").params, hub.folder / "someone/t5/main"
    os.utime(main, (1, 1))  # which makes a new commit
    if fault == "it is refused":
        (main / "adapter_config.json").write_text("{}")
    hub.failing.append("model.safetensors")
    monkeypatch.setattr(time, "sleep", lambda _: None)  # the library tries again for a while
    with pytest.raises(UserError, match="describes an adapter" if fault == "it is refused" else "its download failed"):
        open_model("someone/t5@main")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    np.testing.assert_equal(open_model("someone/t5").params, expected)


def test_an_update_that_works_takes_the_old_copys_place(hub, training_text, monkeypatch):
    open_model("someone/t5")
    newer = save_tiny("t5", hub.folder / "someone/t5/main", *(x[1:] for x in training_text))
    os.utime(newer, (1, 1))
    open_model("someone/t5@main")
    hub.failing.append("config.json")  # so the cache's copy must do
    for name in ("someone/t5", "someone/t5@main"):
        np.testing.assert_equal(open_model(name).params, open_model(newer).params)


def test_added_tokens_are_fetched(hub):
    size = len(transformers.AutoTokenizer.from_pretrained(hub.folder / "someone/t5/main"))
    (hub.folder / "someone/t5/main/added_tokens.json").write_text(f'{{"<sep>": {size}}}')
    assert size in open_model("someone/t5").tokenizer.encode_one("A <sep> dog")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("someone/missing", {}, "someone/missing is neither a folder here nor a model that the hub offers you"),
        ("someone/gated", {}, "someone/gated is gated. Accept its terms"),
        ("someone/t5@v9", {}, "the hub has no such revision"),
        ("someone/t5", {"model_type": "llama"}, "has model_type=llama, but attn-jax runs the families of T5"),
        ("someone/t5", {"architectures": ["T5ForSequenceClassification"]}, "turn one text into another"),
        ("someone/t5", {"architectures": ["T5EncoderModel"]}, "turn one text into another"),
        ("someone/t5", {"quantization_config": {"bits": 4}}, "not quantised"),
        ("someone/t5", {"d_model": 2**20, "d_ff": 2**20}, "GB of memory or more"),
    ],
)
def test_a_model_that_cannot_run_is_refused_before_its_weights_are_fetched(cli, hub, name, change, message):
    change_json(hub.folder / "someone/t5/main/config.json", **change)
    status, out, log = cli("translate", name, stdin=b"A dog.\n")
    assert (status, out, message in log, "Traceback" in log) == (2, "", True, False), log
    assert set(hub.asked) == {"config.json"}


@pytest.mark.slow  # the library tries again for a while
def test_a_hub_that_cannot_be_reached_is_a_passing_fault(cli, hub, monkeypatch):
    point_at(free_port(), monkeypatch)
    status, _, log = cli("translate", "someone/t5", stdin=b"A dog.\n")
    assert (status, "Check the network" in log) == (75, True), log


def test_what_could_be_a_path_is_never_sent_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    names = ["mine/typo", "runs/typo", "./a/b", "/a/b", "a/b/c", "word", "gs://a/b", "~/a", tmp_path / "a/b"]
    assert [name for name in names if is_hub_name(name)] == []
    assert is_hub_name("google-t5/t5-small@refs/pr/1")


def test_the_real_t5_small_translates_without_pytorch():
    """The one test that downloads: 240 MB, once, into the hub's own cache."""
    code = "import sys; sys.modules['torch'] = None; from attn_jax.cli import main; main()"
    done = subprocess.run(
        [sys.executable, "-c", code, "translate", "google-t5/t5-small", "--target-lang", "de"],
        input="The house is wonderful.\n",
        env=USERS_ENVIRONMENT | {"ATTN_JAX_CACHE": os.environ["ATTN_JAX_CACHE"]},
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    if done.returncode == 75 or "HF_HUB_OFFLINE is set" in done.stderr:
        pytest.skip("the hub cannot be reached")
    assert done.stdout == "Das Haus ist wunderbar.\n", done.stderr  # as in transformers' manual


@pytest.fixture
def real_t5(on_the_hub):
    return on_the_hub("google-t5/t5-small")


@pytest.mark.parametrize("engine", [pytest.param("jax", marks=pytest.mark.slow), "ctranslate2"])
def test_a_letter_that_the_real_t5_small_lacks_is_put_back(real_t5, engine):
    translator, doubts = attn_jax.load(real_t5, f"runtime.engine={engine}"), []

    def translate(texts, **settings):
        return [x.text for [x] in translator.n_best(texts, 1, on_doubt=lambda *x: doubts.append(x), **settings)]

    german = translate(["Austria", "Oil is expensive.", "Doctors are expensive."], target_lang="de")
    assert german == ["Österreich", "Öl ist teuer.", "Ärzte sind teuer."]
    french = translate(["Are you sure?", "The heart is an island."], target_lang="fr")
    assert (french, doubts) == (["Êtes-vous sûr?", "Le cœur est une île."], [])
    assert translate(["translate English to German: Austria"]) == ["sterreich"]  # a prompt's answer is left as it is
    assert doubts == [(1, "the model cannot write a character here, and left it out")]


@pytest.mark.slow
def test_the_real_t5_small_fills_gaps_and_searches_as_in_transformers(real_t5, real_data):
    answer = attn_jax.load(real_t5).translate("The <extra_id_0> walks in <extra_id_1> park.")
    assert answer == "<extra_id_0> park offers <extra_id_1> the <extra_id_2> park."
    lines, theirs = read_lines(real_data / "wmt/newstest2013.en.gz")[:24], Theirs(real_t5, "t5")
    expected = theirs.texts(
        theirs.model.generate(**theirs.batch(lines), num_beams=4, early_stopping=True, max_length=300)
    )
    for engine in ("jax", "ctranslate2"):
        translator = attn_jax.load(real_t5, f"runtime.engine={engine}", target_lang="de")
        assert translator.translate([PREFIXES["de"] + line for line in lines], plain=True) == expected
