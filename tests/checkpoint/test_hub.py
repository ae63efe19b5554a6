"""`from_pretrained` against a stand-in for the hub on the loopback interface."""

import hashlib
import pickle
import re
import threading
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import torch
from huggingface_hub import HfApi, close_session, constants, hf_hub_download
from transformers import AutoModelForCausalLM

from hf_quant_cache import CompressedTensorsQuantizedCacheConfig as Config
from hf_quant_cache.checkpoint import files
from hf_quant_cache.integration.cache_request import resolve

from ..calibration.subjects import saved_model
from .builders import KEY_SCALES, VALUE_SCALES, checkpoint, head_scales, scheme, sharded_checkpoint

COMMITS = {"main": "a" * 40, "v2": "b" * 40}
WEIGHT = {"lm_head.weight": torch.zeros(2**16)}


class Handler(BaseHTTPRequestHandler):
    """Serves `root/REVISION/NAME` as the file `NAME` of the model `org/model`."""

    def do_GET(self):
        hub = self.server
        match = re.fullmatch(r"/org/model/resolve/(\w+)/(.+)", self.path)
        branch = match and next((name for name, commit in COMMITS.items() if match[1] in (name, commit)), None)
        if not branch or (hub.token and self.headers["Authorization"] != f"Bearer {hub.token}"):
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        headers, file = {"X-Repo-Commit": COMMITS[branch]}, hub.root / branch / match[2]
        if match[2] in hub.statuses:
            return self.answer(hub.statuses[match[2]], {})
        if not file.is_file():
            return self.answer(404, headers | {"X-Error-Code": "EntryNotFound"})
        body = file.read_bytes()
        headers["ETag"] = f'"{hashlib.sha256(body).hexdigest()}"'
        span = hub.serves_ranges and re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")
        body = body[int(span[1]) : int(span[2]) + 1] if span else body
        if self.command == "GET":
            hub.sent.append((match[2], len(body)))
        return self.answer(206 if span else 200, headers, body)

    do_HEAD = do_GET

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        with suppress(ConnectionError):
            self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root, server.sent, server.token, server.serves_ranges = tmp_path, [], None, True
        server.statuses = {}
        monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)  # Between retries.
        server.load = partial(Config.from_pretrained, "org/model", cache_dir=tmp_path / "cache", token=False)
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr("transformers.utils.hub.hf_api", lambda: HfApi(endpoint), raising=False)
        monkeypatch.setattr(files, "MAX_DOWNLOAD_BYTES", 2**16)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_only_files_that_hold_scales_are_fetched_and_then_work_offline(hub):
    sharded_checkpoint(hub.root / "main", {"weights.safetensors": WEIGHT, "scales.safetensors": head_scales()})
    with pytest.raises(ValueError, match="not cached"):
        hub.load(local_files_only=True)
    assert not hub.sent
    assert hub.load().key_scales == KEY_SCALES
    assert [name for name, _ in hub.sent] == ["config.json", "model.safetensors.index.json", "scales.safetensors"]
    assert hub.load(local_files_only=True).key_scales == KEY_SCALES
    assert len(hub.sent) == 3


@pytest.mark.parametrize("serves_ranges", [True, False])
def test_a_large_file_is_read_by_range_where_the_server_can(hub, serves_ranges):
    checkpoint(hub.root / "main", tensors=head_scales() | WEIGHT)
    hub.serves_ranges = serves_ranges
    assert hub.load().key_scales == KEY_SCALES
    assert (sum(size for _, size in hub.sent) < 2000) == serves_ranges


def test_a_cached_model_gets_its_scales_offline(hub):
    saved_model(hub.root / "main")
    cache = {"cache_dir": hub.root / "cache", "token": False}
    for name in ("config.json", "model.safetensors"):
        hf_hub_download("org/model", name, **cache)
    Config("fp8", KEY_SCALES, KEY_SCALES).save_pretrained(hub.root / "out", "org/model", local_files_only=True, **cache)
    assert Config.from_pretrained(hub.root / "out").value_scales == KEY_SCALES
    assert len(hub.sent) == 2


def test_revision_subfolder_and_token(hub):
    checkpoint(hub.root / "main" / "kv" / "8bit")
    checkpoint(hub.root / "v2" / "kv" / "8bit", scheme(type="int"), head_scales() | WEIGHT)
    hub.token = "made-up"
    with pytest.raises(ValueError, match="your token"):
        hub.load(subfolder="kv/8bit")
    assert hub.load(subfolder="kv/8bit", token="made-up").dtype == "fp8"
    assert hub.load(subfolder="kv/8bit", token="made-up", revision="v2").dtype == "int8"


def load_model(hub, **options):
    return AutoModelForCausalLM.from_pretrained("org/model", cache_dir=hub.root / "cache", **{"token": False} | options)


def test_a_model_gets_the_scales_of_its_revision_and_subfolder_with_its_token(hub, monkeypatch):
    for branch, subfolder in (("main", ""), ("main", "inner"), ("v2", ""), ("v2", "inner")):
        scales = KEY_SCALES if (branch, subfolder) == ("v2", "inner") else VALUE_SCALES
        Config("int8", scales, scales).save_pretrained(saved_model(hub.root / branch / subfolder))
    hub.token = "made-up"
    model = load_model(hub, revision="v2", subfolder="inner", token="made-up")
    assert not any("kv_cache" in name for name, _ in hub.sent)  # Loading alone fetches nothing more.
    monkeypatch.chdir(hub.root)
    saved_model(hub.root / "org" / "model")  # A folder of the same name.
    assert resolve(model, {})[0].key_scales == KEY_SCALES
    assert b"made-up" not in pickle.dumps(model)


@pytest.mark.parametrize("status", [403, 429, 500, 503])
def test_a_server_error_is_no_missing_file(hub, status):
    Config("int8", KEY_SCALES, KEY_SCALES).save_pretrained(saved_model(hub.root / "main"))
    model, hub.statuses = load_model(hub), {"kv_cache_config.json": status}
    for read in (hub.load, partial(resolve, model, {})):
        with pytest.raises(ValueError, match=str(status)):
            read()
    hub.statuses = {}
    assert resolve(model, {})[0].key_scales == KEY_SCALES


def test_a_mirrors_bare_404_is_a_missing_file(hub):
    checkpoint(hub.root / "main")
    hub.statuses = {"kv_cache_config.json": 404}
    assert hub.load().key_scales == KEY_SCALES


def test_without_a_network_a_cached_model_still_runs(hub):
    saved_model(hub.root / "main")
    model = load_model(hub)
    hub.shutdown()
    hub.server_close()
    close_session()  # It keeps its connections.
    assert resolve(model, {})[0].is_dynamic
    with pytest.raises(ValueError, match="hub was not reached"):
        hub.load()
    with pytest.raises(ValueError, match="Check the connection"):
        hub.load(cache_dir=hub.root / "empty")
