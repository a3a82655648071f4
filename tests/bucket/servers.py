"""Real storage servers on loopback, and the environment that points a client at them.

`python -m tests.bucket.servers` installs them: MinIO from conda-forge, and Azurite from npm.
"""

import base64
import hashlib
import hmac
import http.client
import os
import shutil
import socket
import subprocess
import tempfile
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from email.utils import formatdate
from pathlib import Path

from filelock import FileLock

from tests.bucket.relay import Relay

MINIO = "minio-server=2025.01.20.14.49.07"
AZURITE = "azurite@3.35.0"

ACCESS_KEY, SECRET_KEY = "moeconv-test", "not-a-real-secret"
ACCOUNT, ACCOUNT_KEY = "moeconv", base64.b64encode(b"not-a-real-secret").decode()
BUCKET = "models"

CACHE = Path(os.environ.get("MOECONV_TEST_STORAGE") or Path(__file__).parents[2] / ".cache/servers")


def _installed(pin, program, tools, arguments):
    folder = CACHE / pin.replace("=", "-").replace("@", "-")
    if not (folder / "installed").exists():
        if not (tool := next(filter(None, map(shutil.which, tools)), None)):
            raise RuntimeError(f"The bucket tests need {' or '.join(tools)}, to install {pin}.")
        CACHE.mkdir(parents=True, exist_ok=True)
        with FileLock(CACHE / "lock"):
            if not (folder / "installed").exists():
                shutil.rmtree(folder, ignore_errors=True)
                subprocess.run([tool, *arguments, "--prefix", folder, pin], check=True)
                (folder / "installed").touch()
    return folder / program


def minio_program():
    arguments = ["create", "--quiet", "--yes", "--override-channels", "--channel", "conda-forge"]
    return _installed(MINIO, "bin/minio", ("micromamba", "mamba", "conda"), arguments)


def azurite_program():
    quiet = ["--silent", "--no-audit", "--no-fund", "--no-update-notifier", "--ignore-scripts"]
    return _installed(AZURITE, "node_modules/.bin/azurite-blob", ("npm",), ["install", *quiet])


def closed_environment() -> dict[str, str]:
    """Fixed keys and a dead loopback port for every cloud, so that no client looks for others."""
    nowhere = "http://127.0.0.1:9"
    return {
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": nowhere,
        "AWS_CONFIG_FILE": "/dev/null/config",
        "AWS_SHARED_CREDENTIALS_FILE": "/dev/null/credentials",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_METADATA_ENDPOINT": nowhere,
        "AZURE_STORAGE_ACCOUNT_NAME": ACCOUNT,
        "AZURE_STORAGE_ACCOUNT_KEY": ACCOUNT_KEY,
        "AZURE_STORAGE_ENDPOINT": f"{nowhere}/{ACCOUNT}",
        "AZURE_MSI_ENDPOINT": nowhere,
        "GOOGLE_BASE_URL": nowhere,
        "GOOGLE_BEARER_TOKEN": SECRET_KEY,
        **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP"), nowhere.removeprefix("http://")),
        "NO_PROXY": ",".join(filter(None, ["127.0.0.1", os.environ.get("NO_PROXY")])),
    }


def close_environment() -> None:
    """For this process and its children. The user's own cloud settings are dropped."""
    for name in [n for n in os.environ if n.startswith(("AWS_", "AZURE_", "GOOGLE_"))]:
        del os.environ[name]
    os.environ.pop("SERVICE_ACCOUNT", None)  # obstore reads it for GCS
    os.environ.update(closed_environment())


@dataclass(frozen=True)
class Server:
    scheme: str
    port: int

    def environment(self, relay: Relay | None = None) -> dict[str, str]:
        url = relay.url if relay else f"http://127.0.0.1:{self.port}"
        endpoints = {"s3": {"AWS_ENDPOINT_URL": url}}
        endpoints["az"] = {"AZURE_STORAGE_ENDPOINT": f"{url}/{ACCOUNT}"}
        return closed_environment() | endpoints[self.scheme]

    def new_prefix(self) -> str:
        return f"{self.scheme}://{BUCKET}/{uuid.uuid4().hex[:8]}"


@contextmanager
def minio(data: Path | None = None) -> Iterator[Server]:
    """With the bucket BUCKET. Its data lies in a new folder under `data`."""
    settings = {
        "MINIO_ROOT_USER": ACCESS_KEY,
        "MINIO_ROOT_PASSWORD": SECRET_KEY,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_CALLHOME_ENABLE": "off",
    }
    program, port = minio_program(), _free_port()
    with tempfile.TemporaryDirectory(prefix="minio-", dir=data) as home:
        Path(home, "data", BUCKET).mkdir(parents=True)
        command = [program, "server", "--quiet", "--address", f"127.0.0.1:{port}", "data"]
        with _running(command, home, settings, lambda: _ask(port, "GET", _READY) == 200):
            yield Server("s3", port)


_READY = "/minio/health/cluster"


@contextmanager
def azurite() -> Iterator[Server]:
    program, port = azurite_program(), _free_port()
    command = [program, "--blobHost", "127.0.0.1", "--blobPort", str(port), "--silent"]
    command += ["--disableTelemetry", "--inMemoryPersistence", "--skipApiVersionCheck"]
    settings = {"AZURITE_ACCOUNTS": f"{ACCOUNT}:{ACCOUNT_KEY}"}
    with (
        tempfile.TemporaryDirectory(prefix="azurite-") as home,
        _running(command, home, settings, lambda: _create_container(port) == 201),
    ):
        yield Server("az", port)


def _create_container(port):
    headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
    lines = ["PUT", *[""] * 11, *(f"{name}:{value}" for name, value in headers.items())]
    lines += [f"/{ACCOUNT}/{ACCOUNT}/{BUCKET}", "restype:container"]
    digest = hmac.digest(base64.b64decode(ACCOUNT_KEY), "\n".join(lines).encode(), hashlib.sha256)
    headers["Authorization"] = f"SharedKey {ACCOUNT}:{base64.b64encode(digest).decode()}"
    return _ask(port, "PUT", f"/{ACCOUNT}/{BUCKET}?restype=container", headers)


def _ask(port, method, path, headers=None):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=10)
    try:
        connection.request(method, path, headers=headers or {})
        return connection.getresponse().status
    except OSError:
        return None
    finally:
        connection.close()


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def _running(command, home, settings, is_ready):
    if os.environ.get("MOECONV_TEST_QUICK"):
        raise RuntimeError("The quick tier starts no server.")
    env, log = {"PATH": os.environ["PATH"], "HOME": home, **settings}, Path(home, "log")
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=home, env=env, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 120
        while not is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()}")
            time.sleep(0.05)
        yield
    finally:
        process.kill()
        process.wait()


if __name__ == "__main__":
    minio_program()
    azurite_program()
