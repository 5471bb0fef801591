import os
from concurrent.futures import ThreadPoolExecutor

import boto3
import pytest
from moto.server import ThreadedMotoServer

import pooldeck
from pooldeck.client import versions


@pytest.fixture
def client(tracker, tmp_path, monkeypatch):
    monkeypatch.setenv("POOLDECK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(versions, "_in_use", {})
    return pooldeck.Client(tracker.url, tracker.token)


def test_a_script_uses_what_it_has_just_logged_and_lineage_follows(tracker, client, tmp_path):
    (folder := tmp_path / "data/inner").mkdir(parents=True), (folder / "a").write_text("1")
    output = tracker.run_script(f"""
        run = pooldeck.init()
        for _ in range(2):
            run.log_dataset({str(folder.parent)!r}, "data")
        print("read", (run.use_dataset("data") / "inner/a").read_text())
        run.log_model({str(folder / "a")!r}, "net", aliases="best")
        run.log_model("missing", "net"), run.log_model(".", "a/b")
    """)
    assert "read 1" in output and "no file or folder" in output and "is no name" in output
    assert client.use_model("net@best").read_text() == "1"
    entries = {one["name"]: one["last_number"] for one in tracker.get("registry/entries/")["results"]}
    assert (entries["data"], entries["net"]) == (1, 1)
    version = tracker.post("registry/uses/", reference="net")["id"]
    assert "data:1" in [node["label"] for node in tracker.get(f"registry/versions/{version}/lineage/")["nodes"]]


def test_ranks_download_once_a_changed_copy_is_replaced_and_the_cache_is_bounded(tracker, client, monkeypatch):
    tracker.run_script("""
        run = pooldeck.init()
        for text in "ab":
            open("w", "w").write(text * 1000), run.log_model("w", "big")
    """)
    downloads, download = [], versions.download
    monkeypatch.setattr(versions, "download", lambda *given, **more: (downloads.append(1), download(*given, **more)))
    with ThreadPoolExecutor(8) as pool:
        (path,) = set(pool.map(client.use_model, ["big:1"] * 8))
    assert len(downloads) == 1
    path.chmod(0o600), path.write_text("x" * 1000), os.utime(path, (1, 1))
    assert client.use_model("big:1").read_text() == "a" * 1000
    monkeypatch.setenv("POOLDECK_CACHE_SIZE", "1KB")
    versions._in_use.popitem()[1].close()
    assert client.use_model("big:2").exists() and not path.exists()


def test_damaged_content_is_refused(tracker, client):
    tracker.run_script("open('w', 'w').write('precious'); pooldeck.init().log_model('w', 'damaged')")
    (blob,) = (path for path in tracker.home.glob("server/blobs/*/*/*") if path.read_bytes() == b"precious")
    blob.write_text("previous")
    with pytest.raises(pooldeck.PooldeckError, match="does not match its hash"):
        client.use_model("damaged")


def test_a_folder_that_has_changed_since_it_was_registered_is_refused(tracker, client, tmp_path):
    (folder := tmp_path / "my data").mkdir(), (folder / "a").write_text("1")
    tracker.run_script(f"pooldeck.init().log_dataset({folder.as_uri()!r}, 'in place')")
    assert client.use_dataset("in place") == folder
    (folder / "b").touch()
    with pytest.raises(pooldeck.PooldeckError, match="b is changed, new or missing"):
        client.use_dataset("in place")


def test_a_prefix_in_s3_is_fetched_only_as_it_was(tracker, client, monkeypatch, tmp_path):
    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{server.get_host_and_port()[1]}")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "testing")
    try:
        (s3 := boto3.client("s3", "us-east-1")).create_bucket(Bucket="data")
        for key in ("set/a", "set-other/b"):
            s3.put_object(Bucket="data", Key=key, Body=b"1")
        tracker.run_script("pooldeck.init().log_dataset('s3://data/set', 'remote')")
        assert [path.name for path in client.use_dataset("remote").iterdir()] == ["a"]
        s3.put_object(Bucket="data", Key="set/a", Body=b"2")
        monkeypatch.setenv("POOLDECK_CACHE", str(tmp_path / "another"))
        with pytest.raises(pooldeck.PooldeckError, match="has changed in S3"):
            client.use_dataset("remote")
    finally:
        server.stop()
