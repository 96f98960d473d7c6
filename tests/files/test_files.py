import contextlib
import errno
import fcntl
import io
import itertools
import os
import shutil
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec.implementations.dirfs
import numpy as np
import pytest

import attn_jax
from attn_jax.errors import UserError
from attn_jax.files import buckets, locks
from attn_jax.files.cache import cached
from attn_jax.files.writing import write_text, writing_file, writing_folder
from attn_jax.storage.weights import read_any
from tests.helpers import contents, stop_after


def test_a_failed_write_leaves_the_old_file_and_folder_and_nothing_else(tmp_path):
    write_text(tmp_path / "file", "old")
    with writing_folder(tmp_path / "folder") as folder:
        write_text(folder / "inner", "old")

    with pytest.raises(KeyboardInterrupt), writing_file(tmp_path / "file") as file:
        file.write(b"half")
        raise KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt), writing_folder(tmp_path / "folder") as folder:
        write_text(folder / "inner", "new")
        raise KeyboardInterrupt

    assert (tmp_path / "file").read_text() == (tmp_path / "folder/inner").read_text() == "old"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["file", "folder"]


def test_links_and_pipes_are_written_through(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "real")
    write_text(tmp_path / "link", "text")
    assert (tmp_path / "real").read_text() == "text"

    os.mkfifo(tmp_path / "pipe")
    reader = os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK)
    write_text(tmp_path / "pipe", "text")
    assert os.read(reader, 10) == b"text"
    os.close(reader)


def test_callers_at_once_build_a_cache_entry_once(tmp_path):
    builds = []

    def build(folder):
        builds.append(folder)
        time.sleep(0.1)
        (folder / "result").write_text("whole")

    with ThreadPoolExecutor(4) as threads:
        found = list(threads.map(lambda _: (cached(tmp_path, "test", [], build) / "result").read_text(), range(4)))
    assert (found, len(builds)) == (["whole"] * 4, 1)


@pytest.mark.parametrize("damage", [lambda x: x[: len(x) // 2], lambda x: x[: len(x) // 2].ljust(len(x), b"\0"), None])
def test_any_damaged_file_of_the_cache_is_made_again(cli, tiny_words, tmp_path, damage):
    cache, command = tmp_path / "cache", ("prepare", "base", *tiny_words, "data.cache_dir=cache")
    assert cli(*command)[0] == 0
    whole = {path: content for path, content in contents(cache).items() if content}
    assert {path.parts[-3] for path in whole} == {"indexes", "verdicts", "looks", "tokenizers", "tokens"}
    for path, content in whole.items():
        path.write_bytes(damage(content)) if damage else path.unlink()
        assert (cli(*command)[0], path.read_bytes()) == (0, content), path


@pytest.fixture(params=["none", "local to each host"])
def poor_locks(request, monkeypatch):
    def flock(*_):
        if request.param == "none":
            raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "_RENEW_SECONDS", 0.1)


def test_without_locks_the_first_whole_cache_entry_wins(poor_locks, tmp_path):
    def fill(seconds):
        def build(folder):
            (folder / "first").write_text(str(seconds))
            time.sleep(seconds)
            (folder / "second").write_text(str(seconds))

        folder = cached(tmp_path, "test", [], build)
        return (folder / "first").read_text(), (folder / "second").read_text()

    with ThreadPoolExecutor(3) as threads:
        assert set(threads.map(fill, (0.1, 0.6, 0.7))) == {("0.1", "0.1")}


def test_without_locks_a_live_trainer_is_seen_and_a_dead_one_is_not_waited_for(poor_locks, tmp_path, monkeypatch):
    with locks.sole_trainer(tmp_path):
        lease = (tmp_path / ".lease").read_bytes()
        monkeypatch.setattr(socket, "gethostname", lambda: "another-host")
        with pytest.raises(UserError, match="another process is training"), locks.sole_trainer(tmp_path):
            pass
    (tmp_path / ".lease").write_bytes(lease)  # as a kill leaves it
    with locks.sole_trainer(tmp_path):
        assert (tmp_path / ".lease").read_text().startswith("another-host")


def test_a_trainer_that_wakes_to_find_its_folder_taken_stops(poor_locks, tmp_path):
    with locks.sole_trainer(tmp_path) as lease:
        lease.check()
        with lease._renewing:  # as a pause holds up all of its threads
            time.sleep(0.25)
            write_text(tmp_path / ".lease", "another-host 123")
        with pytest.raises(UserError, match="took over"):
            lease.check()
        time.sleep(0.25)
    assert (tmp_path / ".lease").read_text() == "another-host 123"


def test_it_then_writes_nothing_more_to_the_run(run_with, tmp_path, monkeypatch):
    monkeypatch.setattr(locks, "_RENEW_SECONDS", 0.5)
    is_time, before = stop_after(4), {}

    def pause():
        if is_time():
            for _ in range(30):
                write_text(tmp_path / "run/.lease", "another-host 123")
                time.sleep(0.05)
            before.update(contents(tmp_path / "run"))

    with pytest.raises(UserError, match="took over"):
        run_with(on_progress=pause)
    assert contents(tmp_path / "run") == before


class Killed(BaseException):
    pass


class Upload(io.BytesIO):
    """Appears when it is closed, unless it is first marked as closed."""

    closed = False

    def __init__(self, path):
        self.path = path

    def close(self):
        if not self.closed:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self.path.write_bytes(self.getvalue())
        self.closed = True


class FolderAsBucket(fsspec.implementations.dirfs.DirFileSystem):
    def _join(self, path):
        return super()._join(path.removeprefix("gs://"))

    def open(self, path, mode):
        return Upload(Path(self._join(path))) if mode == "wb" else super().open(path, mode)


@pytest.mark.parametrize("how", ["interrupted", "killed", "in a bucket"])
def test_a_save_that_ends_at_any_point_leaves_the_old_model_or_the_new(finished_run, tmp_path, monkeypatch, how):
    saved = read_any(finished_run)
    folder = "gs://bucket/model" if how == "in a bucket" else tmp_path / "model"
    monkeypatch.setattr(buckets, "_file_system", lambda: FolderAsBucket(tmp_path, fsspec.filesystem("file")))

    def save(mark):
        params = saved.params | {"embedding": np.full_like(saved.params["embedding"], mark)}
        attn_jax.save(folder, saved.model, params, saved.tokenizer, saved.config)

    def ending_after(calls, function):
        def ending(*arguments, **options):
            if (left := next(calls)) == 0 or (left < 0 and how != "interrupted"):  # the dead tidy nothing up
                raise Killed
            return function(*arguments, **options)

        return ending

    save(old := 0)
    for new in itertools.count(1):
        with pytest.MonkeyPatch.context() as patch:
            calls = itertools.count(new - 1, -1)
            for owner, name in [(Path, "rename"), (shutil, "copyfileobj"), (buckets.BucketPath, "unlink")]:
                patch.setattr(owner, name, ending_after(calls, getattr(owner, name)))
            with contextlib.suppress(Killed):
                save(new)
                break
        found = read_any(folder).params["embedding"][0, 0]
        assert found in (old, new)
        old = found
    assert new > 2
    assert read_any(folder).params["embedding"][0, 0] == new
    assert [path for path in tmp_path.rglob("*") if path.is_file() and ".spare" in str(path)] == []
