"""`load` from a folder, and from a hub that this file serves on the loopback interface."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
import torch
from checkpoints import saved
from huggingface_hub import constants, hf_api
from layers import same_bits

import moesaic

REPOSITORY, COMMIT = "some-org/tiny-moe", "c0ffee" * 6 + "abcd"


class Hub(BaseHTTPRequestHandler):
    def answer(self):
        path, files = urlsplit(self.path).path, self.server.files
        if path.startswith(f"/api/models/{REPOSITORY}/tree/"):
            listing = [{"type": "file", "path": name, "size": len(data), "oid": "0"} for name, data in files.items()]
            return json.dumps(listing).encode()
        if path.startswith(f"/api/models/{REPOSITORY}"):
            siblings = [{"rfilename": name} for name in files]
            return json.dumps({"id": REPOSITORY, "sha": COMMIT, "siblings": siblings}).encode()
        if path.startswith(f"/{REPOSITORY}/resolve/"):
            self.server.requested.add(name := path.rpartition("/")[2])
            return files.get(name)
        return None

    def do_HEAD(self):
        body = self.answer()
        self.send_response(404 if body is None else 200)
        if body is None:
            self.send_header("X-Error-Code", "RepoNotFound")
        body = body or b""
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha1(body).hexdigest()}"')
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    saved("mixtral").model.save_pretrained(tmp_path / "repository", max_shard_size="1MB")
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder = tmp_path / "repository"
        server.files, server.requested = {path.name: path.read_bytes() for path in server.folder.iterdir()}, set()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(hf_api.api, "endpoint", endpoint)
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_a_hub_id_downloads_only_the_layers_shards(hub, device, monkeypatch):
    shard_of = json.loads(hub.files["model.safetensors.index.json"])["weight_map"]
    needed = {shard for name, shard in shard_of.items() if "layers.1.block_sparse_moe" in name}
    assert needed < set(shard_of.values())

    x = saved("mixtral").inputs()[0].to(device)
    expected = moesaic.load(hub.folder, 1, device)(x)
    assert same_bits(moesaic.load(REPOSITORY, layer=1, device=device)(x), expected)
    assert hub.requested == needed | {"config.json", "model.safetensors.index.json"}

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert same_bits(moesaic.load(REPOSITORY, layer=1, device=device)(x), expected)


def test_what_is_neither_here_nor_there_is_named(hub, tmp_path):
    for name in ("some-org/absent", str(tmp_path / "absent"), tmp_path / "absent"):
        with pytest.raises(ValueError, match="absent"):
            moesaic.load(name, layer=0)
    with pytest.raises(ValueError, match="7"):
        moesaic.load(REPOSITORY, layer=7)
    assert not any(name.endswith(".safetensors") for name in hub.requested)


@pytest.mark.parametrize("family", ["gpt-oss", "deepseek-v4-hash", "qwen2"])
def test_a_loaded_block_can_be_saved_and_restored(family, device):
    checkpoint = saved(family)
    block, other = checkpoint.load(device), checkpoint.load("cpu").to("meta").to_empty(device=device)
    other.load_state_dict(block.state_dict())
    assert checkpoint.error_of(other) == checkpoint.error_of(block) < 0.01


@pytest.mark.parametrize(
    ("error", "message", "arguments"),
    [
        (TypeError, "layer must be an integer", {"layer": "1"}),
        (ValueError, "tpu", {"layer": 1, "device": "tpu"}),
        (ValueError, "meta", {"layer": 1, "device": torch.device("meta")}),
        (ValueError, "cuda:99", {"layer": 1, "device": "cuda:99"}),
        (ValueError, "revision", {"layer": 1, "revision": "main"}),
    ],
)
def test_bad_arguments_are_refused(error, message, arguments):
    with pytest.raises(error, match=message):
        moesaic.load(saved("mixtral").folder, **arguments)
