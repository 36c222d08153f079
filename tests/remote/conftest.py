"""Real servers on loopback: nginx, and SeaweedFS for S3. A test is skipped where its server is missing."""

import contextlib
import getpass
import json
import os
import shutil
import socket
import subprocess
import time

import numpy as np
import pytest

import treeletcl as tcl
from treeletcl.builder.landscape import landscape

NGINX = """
daemon off; master_process off; user {user}; pid nginx.pid; error_log stderr crit;
events {{}}
http {{
    access_log off;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
    server {{
        listen 127.0.0.1:{port};
        root {root};
        location /whole/ {{ alias {root}/; max_ranges 0; }}
        location /signed/ {{ alias {root}/; if ($arg_token != "right") {{ return 403; }} }}
        location /basic/ {{
            alias {root}/;
            if ($http_authorization != "Basic bWU6cmlnaHQ=") {{ return 401; }}
        }}
        location /busy/ {{ alias {root}/; if (-f {root}/busy) {{ return 503; }} }}
    }}
}}
"""
ACCESS_KEY, SECRET_KEY = "tester", "secret-of-the-test"


def free_ports(count):
    with contextlib.ExitStack() as stack:
        return [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)
        ]


@contextlib.contextmanager
def running(program, arguments, port, folder):
    if not (path := shutil.which(program, path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")):
        pytest.skip(f"{program} is not installed")
    with subprocess.Popen(
        [path, *arguments], cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                    break
                time.sleep(0.02)
            assert server.poll() is None, f"{program} did not start"
            yield f"http://127.0.0.1:{port}"
        finally:
            server.kill()


@pytest.fixture(autouse=True)
def no_cloud_settings(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("AWS_", "AZURE_", "GOOGLE_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


@pytest.fixture(scope="package")
def served(tmp_path_factory):
    """The folder that the servers serve, with land.tlt in it."""
    folder = tmp_path_factory.mktemp("served")
    tcl.build(landscape(384), folder / "land.tlt", treelet_bytes=1024)
    return folder


@pytest.fixture(scope="package")
def downward(served):
    """Rays onto the land, and their hits in the local file."""
    origins = np.random.default_rng(0).uniform((0, 0, 500), (384, 384, 501), (3000, 3))
    with tcl.open(served / "land.tlt") as scene:
        return (origins, (0, 0, -1)), scene.cast(origins, (0, 0, -1))


@pytest.fixture(scope="package")
def nginx(served, tmp_path_factory):
    folder, (port,) = tmp_path_factory.mktemp("nginx"), free_ports(1)
    (folder / "nginx.conf").write_text(NGINX.format(user=getpass.getuser(), port=port, root=served))
    with running("nginx", ["-p", str(folder), "-c", "nginx.conf", "-e", "stderr"], port, folder) as url:
        yield url


@pytest.fixture(scope="package")
def seaweed(served, tmp_path_factory):
    """The endpoint of an S3 server, on which the tester may read s3://scenes/a b/land.tlt."""
    from obstore.store import S3Store

    folder, ports = tmp_path_factory.mktemp("seaweed"), free_ports(8)
    identity = {
        "name": "tester",
        "credentials": [{"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}],
        "actions": ["Admin", "Read", "Write"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [f"{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    arguments = ["server", "-s3", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3.config=s3.json"]
    arguments += [
        "-master.raftHashicorp",
        "-master.telemetry=false",
        "-s3.port.iceberg=0",
        "-master.volumeSizeLimitMB=16",
    ]
    arguments += [f"-{name}={port}" for name, port in zip(names, ports, strict=True)]
    with running("weed", arguments, ports[0], folder) as endpoint:
        keys = {"access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY}
        store = S3Store("scenes", endpoint=endpoint, client_options={"allow_http": True}, **keys)
        store.put("a b/land.tlt", served / "land.tlt")
        yield endpoint
