"""`laguna-rt` and Python's `huggingface_hub` share one cache."""

import hashlib
import os
import socket
import subprocess
from pathlib import Path

import pytest
from conftest import BINARY, ROOT
from huggingface_hub import constants, hf_hub_download, scan_cache_dir, snapshot_download
from huggingface_hub.errors import EntryNotFoundError
from huggingface_hub.utils import WeakFileLock
from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store
from loopback_hub import MODEL, LoopbackHub, blob_name

WEIGHTS = "model.safetensors"
RUN = "run --backend cpu --max-model-len 256 --prompt Hello! --max-tokens 8 --temperature 0".split()
SOURCE = ROOT / "runtime/builtin/target"


class SharedCache:
    """One cache, with both of its clients."""

    def __init__(self, hub, folder):
        self.hub, self.folder = hub, folder
        self.options = {"cache_dir": folder, "endpoint": hub.url, "token": False}

    def start(self, *arguments, **variables):
        unwanted = ("HF_", "HUGGING", "TRANSFORMERS_", "RUST_LOG")
        kept = {name: value for name, value in os.environ.items() if not name.startswith(unwanted)}
        ours = {"HF_ENDPOINT": self.hub.url, "HF_HOME": str(self.folder.parent)}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [BINARY, *arguments], env=kept | ours | variables, text=True, **pipes
        )

    def laguna(self, *arguments, **variables):
        process = self.start(*arguments, **variables)
        printed, log = process.communicate()
        assert process.returncode == 0, log
        return printed.strip()

    def pull(self, *arguments):
        return Path(self.laguna("pull", MODEL, *arguments))

    def python_download(self, **options):
        return Path(snapshot_download(MODEL, **self.options, **options))

    def move_to_shared_store(self, snapshot):
        """What Python does after a download from Xet, whose protocol this hub does not speak."""
        blob = Path(os.path.normpath(snapshot / (snapshot / WEIGHTS).readlink()))
        xet_hash, size = hashlib.sha256(b"any other hash").hexdigest(), blob.stat().st_size
        assert publish_blob_to_shared_store(
            blob_path=str(blob), xet_hash=xet_hash, cache_dir=self.folder, expected_size=size
        )
        assert blob.is_symlink()

    def prune(self, snapshot):
        scan_cache_dir(self.folder).delete_revisions(snapshot.name).execute()
        assert not snapshot.exists()

    def assert_both_use(self, snapshot):
        """It is whole, and is all that either client needs of `main`, with the hub or without."""
        self.hub.take_fetched()
        assert {path.name: path.read_bytes() for path in snapshot.iterdir()} == self.hub.files
        scan = scan_cache_dir(self.folder)
        assert not scan.warnings
        assert [repo.refs["main"].snapshot_path for repo in scan.repos] == [snapshot]
        answer = self.laguna(*RUN, SOURCE)
        assert answer
        assert self.laguna(*RUN, MODEL, HF_HUB_OFFLINE="1") == answer
        assert self.laguna(*RUN, MODEL) == answer
        assert self.python_download(local_files_only=True) == snapshot
        assert self.python_download() == snapshot
        assert self.pull() == snapshot
        assert self.hub.take_fetched() == set()


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch):
    look_up = socket.getaddrinfo

    def look_up_loopback(host, *arguments, **options):
        assert host == "127.0.0.1", f"a request would have left this machine, for {host}"
        return look_up(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up_loopback)
    monkeypatch.setenv("NO_PROXY", "*")
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture
def cache(tmp_path, monkeypatch):
    with LoopbackHub({path.name: path.read_bytes() for path in SOURCE.iterdir()}) as hub:
        # The library has read its variables by now.
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", False)
        yield SharedCache(hub, tmp_path.resolve() / "hub")
        hub.shutdown()


def upload_new_settings(hub):
    hub.upload({"generation_config.json": hub.files["generation_config.json"] + b"\n"})


def test_a_cache_that_python_wrote_is_used_without_a_download(cache):
    snapshot = cache.python_download()
    assert cache.hub.take_fetched() == set(cache.hub.files)
    with pytest.raises(EntryNotFoundError):
        hf_hub_download(MODEL, "absent.json", **cache.options)
    assert (snapshot.parents[1] / ".no_exist").is_dir()
    cache.assert_both_use(snapshot)


def test_so_is_one_without_symbolic_links(cache, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_SYMLINKS", True)
    snapshot = cache.python_download()
    assert not (snapshot / WEIGHTS).is_symlink()
    cache.assert_both_use(snapshot)


def test_python_uses_our_cache_without_a_download(cache):
    snapshot = cache.pull()
    assert cache.hub.take_fetched() == set(cache.hub.files)
    cache.assert_both_use(snapshot)


def test_python_finds_our_tag_and_our_blobs_for_a_later_commit(cache):
    cache.hub.refs["v1"] = cache.hub.refs["main"]
    upload_new_settings(cache.hub)
    tagged = cache.pull("--revision", "v1")
    assert cache.python_download(revision="v1", local_files_only=True) == tagged
    cache.hub.take_fetched()
    newest = cache.python_download()
    assert cache.hub.take_fetched() == {"generation_config.json"}
    cache.prune(tagged)
    cache.assert_both_use(newest)


@pytest.mark.parametrize("is_in_shared_store", [False, True])
def test_our_commit_survives_when_python_prunes_its_older_one(cache, is_in_shared_store):
    older = cache.python_download()
    if is_in_shared_store:
        cache.move_to_shared_store(older)
    upload_new_settings(cache.hub)
    cache.hub.take_fetched()
    newer = cache.pull()
    assert cache.hub.take_fetched() == {"generation_config.json"}
    cache.prune(older)
    cache.assert_both_use(newer)


def test_a_link_straight_into_the_shared_store_is_mended_before_a_prune(cache):
    older = cache.python_download()
    cache.move_to_shared_store(older)
    upload_new_settings(cache.hub)
    newer = cache.python_download()
    (newer / WEIGHTS).unlink()
    (newer / WEIGHTS).symlink_to(os.path.relpath((older / WEIGHTS).resolve(), newer))
    cache.laguna(*RUN, MODEL)
    cache.prune(older)
    cache.assert_both_use(newer)


def test_a_damaged_file_that_python_kept_is_replaced(cache):
    snapshot = cache.python_download()
    weights = cache.hub.files[WEIGHTS]
    (snapshot / WEIGHTS).write_bytes(weights[:-1] + bytes([weights[-1] ^ 1]))
    cache.move_to_shared_store(snapshot)
    cache.hub.take_fetched()
    cache.laguna(*RUN, MODEL)
    assert cache.hub.take_fetched() == {WEIGHTS}
    cache.assert_both_use(snapshot)


def test_a_file_that_python_is_downloading_is_waited_for(cache):
    snapshot = cache.python_download(ignore_patterns=WEIGHTS)
    repository, weights = snapshot.parents[1], cache.hub.files[WEIGHTS]
    blob = blob_name(WEIGHTS, weights)
    cache.hub.take_fetched()
    with WeakFileLock(cache.folder / ".locks" / repository.name / f"{blob}.lock"):
        process = cache.start("pull", MODEL)
        assert any("waiting for another process" in line for line in process.stderr)
        (repository / "blobs" / blob).write_bytes(weights)
    _, log = process.communicate()
    assert process.returncode == 0, log
    assert cache.hub.take_fetched() == set()
    cache.assert_both_use(snapshot)
