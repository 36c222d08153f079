import contextlib
import itertools
import json
import shutil
import socket
import socketserver
import sys
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from reference import assert_same_hits

import treeletcl as tcl
from treeletcl.builder.landscape import landscape
from treeletcl.files.addresses import Address
from treeletcl.remote import objects

pytest.importorskip("obstore")


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    backoff = objects._RETRY["backoff"]
    monkeypatch.setitem(backoff, "max_backoff", backoff["init_backoff"] * 1.1)


@contextlib.contextmanager
def relay(url, meddle):
    """A proxy to one of our servers. `meddle(answer)` gives the bytes to pass on before it hangs up."""

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with (
                contextlib.suppress(OSError),
                socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as server,
            ):
                server.sendall(self.request.recv(65536).replace(b"\r\n", b"\r\nConnection: close\r\n", 1))
                self.request.sendall(meddle(server.makefile("rb").read()))

    class Server(socketserver.ThreadingTCPServer):
        request_queue_size, daemon_threads = 256, True

    with Server(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_address[1]}"
        proxy.shutdown()


@pytest.mark.parametrize("memory", [None, "40 KiB"])
def test_a_scene_on_a_web_server_answers_as_the_file_does(nginx, served, downward, memory):
    with tcl.open(f"{nginx}/land.tlt", memory) as scene, tcl.open(served / "land.tlt") as local:
        assert scene._store.remote.fetched_bytes == 8192
        assert_same_hits(downward[1], scene.cast(*downward[0]))
        assert scene._store.remote.fetched_bytes <= 1.5 * scene.stats.bytes_uploaded
        np.testing.assert_array_equal(scene.voxels().coords, local.voxels().coords)
        assert (scene.path.name, repr(scene).count("127.0.0.1")) == ("land.tlt", 1)


def test_a_world_of_many_addresses_holds_few_connections(nginx, downward):
    descriptors, (origins, directions) = Path("/proc/self/fd"), downward[0]
    if not descriptors.exists():
        pytest.skip("needs /proc to count sockets")
    before = len(list(descriptors.iterdir()))
    with tcl.World() as world:
        for index in range(60):
            world.add(f"{nginx}/land.tlt?tile={index}", np.eye(4) - 1000 * index * np.outer(*np.eye(4)[2:]))
        assert len(list(descriptors.iterdir())) < before + 30
        np.testing.assert_allclose(world.cast(origins, directions).t, downward[1].t, rtol=1e-5)


def test_frames_never_wait_for_the_server_and_settle_on_the_same_picture(nginx, served):
    gate = threading.Event()
    gate.set()
    with relay(nginx, lambda answer: gate.wait(60) and answer) as url, tcl.open(f"{url}/land.tlt") as scene:
        renderer, camera = (
            tcl.Renderer(scene, (96, 64), samples=1),
            tcl.Camera((200, -60, 120), (190, 190, 0)),
        )
        renderer.step(camera, 0)
        gate.clear()
        assert not any(renderer.step(camera).settled for _ in range(10))
        gate.set()
        while not (frame := renderer.step(camera)).settled:
            time.sleep(0.002)
    with tcl.open(served / "land.tlt") as local:
        np.testing.assert_array_equal(
            frame.color, tcl.Renderer(local, (96, 64), samples=1).render(camera).color
        )


def test_every_reading_command_takes_an_address(nginx, served, tmp_path):
    from treeletcl.cli import app

    def run(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        assert "right" not in result.output
        return result.stdout

    url = f"{nginx}/signed/land.tlt?token=right"
    count = json.loads(run("info", url, "--json"))["voxel_count"]
    assert f"is sound: {count:,} voxels" in run("verify", url)
    run("export", url, "-o", tmp_path / "land.npz")
    run("render", url, "-o", tmp_path / "land.png", "--size", "32x24")
    run("build", url, "-o", tmp_path / "again.tlt")
    with tcl.open(url) as scene:
        scene.save_copy(tmp_path / "copy.tlt")
    assert len(np.load(tmp_path / "land.npz")["coords"]) == count
    assert (
        tcl.verify(tmp_path / "again.tlt").voxel_count
        == tcl.verify(tmp_path / "copy.tlt").voxel_count
        == count
    )


def test_a_user_and_password_in_the_address_are_sent(nginx):
    with tcl.open(nginx.replace("//", "//me:right@") + "/basic/land.tlt") as scene:
        assert "right" not in f"{scene!r} {scene.path} {scene.path!r}"


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/whole/land.tlt?token=hush", "does not serve byte ranges"),
        ("/signed/land.tlt?token=hush", "answers 403 Forbidden; check the credentials"),
        ("/basic/land.tlt", "answers 401"),
        ("/none.tlt?token=hush", "answers 404 Not Found"),
    ],
)
def test_a_refusal_is_named_without_the_credentials(nginx, path, message):
    with pytest.raises(tcl.SceneFileError, match=message) as refusal:
        tcl.open(nginx.replace("//", "//me:hush@") + path)
    assert str(refusal.value).startswith(f"{nginx}{path.partition('?')[0]} cannot be read")
    assert refusal.value.__context__ is None
    assert "hush" not in "".join(traceback.format_exception_only(refusal.value))


@pytest.mark.parametrize(
    "url", ["https://me:p/a?s#s@host/a.tlt", "https://key@host/a.tlt", "https://host/a.tlt?k=a@b"]
)
def test_odd_credentials_stay_out_of_an_address_as_text(url):
    assert str(Address(url)) == "https://host/a.tlt"


def test_a_busy_server_is_retried_and_then_named(nginx, served, downward):
    with tcl.open(f"{nginx}/busy/land.tlt") as scene:
        (served / "busy").touch()
        with pytest.raises(tcl.SceneFileError, match="503 Service Unavailable, also to retries"):
            scene.cast(*downward[0])
        threading.Timer(0.15, (served / "busy").unlink).start()
        assert_same_hits(downward[1], scene.cast(*downward[0]))


@pytest.mark.parametrize("kept", [0, 40, -300], ids=["nothing", "in the headers", "in the body"])
def test_dropped_connections_are_retried_or_named(nginx, downward, kept):
    turns, period = itertools.count(1), 7

    def meddle(answer):
        return answer if next(turns) % period else answer[:kept]

    with relay(nginx, meddle) as url, tcl.open(f"{url}/land.tlt", "60 KiB") as scene:
        origins = downward[0][0][:40]
        np.testing.assert_array_equal(scene.cast(origins, (0, 0, -1)).t, downward[1].t[:40])
        period = 1
        with pytest.raises(tcl.SceneFileError, match="connection keeps dropping"):
            scene.cast(*downward[0])


def test_bytes_that_change_on_the_way_are_an_error(nginx, downward):
    with (
        relay(
            nginx,
            lambda answer: (
                answer if b"\x89TLT" in answer or len(answer) < 1000 else answer[:-9] + b"123456789"
            ),
        ) as url,
        tcl.open(f"{url}/land.tlt") as scene,
        pytest.raises(tcl.SceneFileError, match="fails its checksum"),
    ):
        scene.cast(*downward[0])


@pytest.mark.parametrize("side", [128, 448])
def test_a_file_that_is_replaced_is_an_error_and_one_that_is_saved_to_is_not(nginx, served, downward, side):
    path = shutil.copy(served / "land.tlt", served / f"{side}.tlt")
    with tcl.open(f"{nginx}/{side}.tlt", "40 KiB") as scene:
        with tcl.open(path, writable=True) as writer:
            writer.carve(tcl.Sphere((100, 100, 20), 30))
        assert_same_hits(downward[1], scene.cast(*downward[0]))
        tcl.build(landscape(side, seed=5), path, treelet_bytes=1024)
        with pytest.raises(tcl.SceneFileError, match="was replaced on the server while open"):
            scene.cast(*downward[0])


def test_what_cannot_work_is_refused_before_any_request(monkeypatch):
    with pytest.raises(ValueError, match="an address starts with http://"):
        tcl.open("ftp://127.0.0.1/a.tlt")
    with pytest.raises(tcl.SceneError, match="cannot be edited on its server"):
        tcl.open("http://127.0.0.1:1/a.tlt", writable=True)
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(tcl.SceneFileError, match=r"treeletcl\[remote\]"):
        tcl.open("http://127.0.0.1:1/a.tlt")


def test_s3_with_and_without_credentials(seaweed, downward, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", seaweed)
    # Were the metadata service asked, it would be this server, and the error another.
    monkeypatch.setenv("AWS_METADATA_ENDPOINT", seaweed)
    with pytest.raises(tcl.SceneFileError, match="403 Forbidden"):
        tcl.open("s3://scenes/a b/land.tlt")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "tester")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret-of-the-test")
    with tcl.open("s3://scenes/a b/land.tlt", "100 KiB") as scene:
        assert_same_hits(downward[1], scene.cast(*downward[0]))


def test_azure_without_credentials_asks_only_its_endpoint(nginx, served, downward, monkeypatch):
    (served / "container").mkdir()
    shutil.copy(served / "land.tlt", served / "container")
    for name, value in {
        "STORAGE_ACCOUNT_NAME": "me",
        "STORAGE_ENDPOINT": nginx,
        "MSI_ENDPOINT": nginx,
    }.items():
        monkeypatch.setenv(f"AZURE_{name}", value)
    with tcl.open("az://container/land.tlt") as scene:
        assert_same_hits(downward[1], scene.cast(*downward[0]))


def test_google_storage_through_its_base_url(nginx, served, downward, monkeypatch):
    (served / "bucket").mkdir()
    shutil.copy(served / "land.tlt", served / "bucket")
    account = {
        "gcs_base_url": nginx,
        "disable_oauth": True,
        "client_email": "",
        "private_key": "",
        "private_key_id": "",
    }
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(account))
    monkeypatch.setenv("GOOGLE_ALLOW_HTTP", "true")
    with tcl.open("gs://bucket/land.tlt") as scene:
        assert_same_hits(downward[1], scene.cast(*downward[0]))
