"""Runs a page's examples as they are written, except that what is large gets small and what is remote gets local."""

import json
import re
import runpy
import shlex
import subprocess
from configparser import ConfigParser
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from hf_quant_cache import cli

from .calibration.subjects import some_texts
from .cli.servers import serving
from .processes import run_ranks

ROOT = Path(__file__).parents[1]
_TOOLS = ("head", "tail", "echo", "cat", "curl")
# These take minutes. The first is what runs this file, and the others have tests of their own.
_TESTED_ELSEWHERE = ("pytest", "scripts/wheels.py", "scripts/gpu_suite.py", "hf_quant_cache.bench.machine_code")
_ADDRESS = re.compile(r"http://(127\.0\.0\.1|localhost):\d+")
_LARGEST = 32  # Of any size that `bench` is given.


class Reader:
    """One who follows a page from its top. A server runs until the next one starts."""

    def __init__(self, monkeypatch):
        self._monkeypatch, self._names, self._address, self.servers = monkeypatch, {}, None, ExitStack()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(cli.doctor, "HEADS", 1)
        monkeypatch.setattr(cli.bench, "run", partial(_run_small_benchmark, cli.bench.run))

    def python(self, source, page, is_run):
        code = compile(self._local(source) if is_run else source, page, "exec")
        if is_run and (ranks := re.search(r"^# torchrun --nproc-per-node (\d)", source, re.MULTILINE)):
            used = {name: self._names[name] for name in code.co_names if name in self._names and name != "model"}
            run_ranks(int(ranks[1]), exec, source, used)
        elif is_run:
            exec(code, self._names)

    def shell(self, block, is_run):
        for line in block.replace("\\\n", " ").splitlines():
            words = shlex.split(line.removeprefix("scripts/in-venv "), comments=True)
            while words and (words[0] == "export" or "=" in words[0]):
                if (word := words.pop(0)) != "export":
                    self._monkeypatch.setenv(*word.split("=", 1))
            match words:
                case ["hf-quant-cache", *arguments]:
                    cli._parse(arguments)
                    if is_run:
                        self._command(*arguments)
                case ["pip", "install", *_]:  # tests/test_packaging.py installs.
                    (setup := ConfigParser()).read(ROOT / "setup.cfg")
                    extras = re.findall(r"[\w-]+", line.partition("[")[2].partition("]")[0])
                    assert {*extras} <= {*setup["options.extras_require"]}, line
                case _ if not words or not is_run or {*words[:3]} & {*_TESTED_ELSEWHERE}:
                    pass
                case ["python", "-m", *arguments]:
                    self._monkeypatch.setattr("sys.argv", arguments)
                    runpy.run_module(arguments[0], run_name="__main__")
                case ["python", *arguments]:
                    self._monkeypatch.setattr("sys.argv", arguments)
                    runpy.run_path(ROOT / arguments[0], run_name="__main__")
                case [tool, *_]:
                    assert tool in _TOOLS, f"Add {tool} to the tools that a page may use."
                    subprocess.run(self._local(line).replace("curl ", "curl --fail ", 1), shell=True, check=True)

    def _local(self, text):
        assert self._address or not _ADDRESS.search(text), "The page has started no server."
        return _ADDRESS.sub(self._address or "", text)

    def _command(self, command, *flags):
        if command == "serve":
            self.servers.close()
            model, *flags = _without(_without(flags, "--port"), "--host")
            server = self.servers.enter_context(serving(Path(model), *flags))
            self._address = _ADDRESS.match(str(server.client.base_url))[0]
            return
        if command == "lm-eval":
            flags = *flags, *self._local_task(flags[flags.index("--tasks") + 1])
        assert cli.main([command, *flags]) == 0

    def _local_task(self, name):
        """The flags that put a task of one question in place of the real one."""
        tasks = pytest.importorskip("lm_eval.tasks")
        self._monkeypatch.setattr(tasks, "TaskManager", partial(tasks.TaskManager, include_defaults=False))
        self._monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
        self._monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        Path("rows.jsonl").write_text(json.dumps({"text": some_texts(100)[0]}))
        files = {"data_files": {"test": "rows.jsonl"}, "cache_dir": "datasets"}
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
        task |= {"output_type": "loglikelihood", "doc_to_text": "text", "doc_to_target": " w1"}
        Path("task.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "acc"}]}))
        return "--include_path", ".", "--device", "cpu"


def _without(words, flag):
    return [word for before, word in zip((None, *words), words, strict=False) if flag not in (before, word)]


def _run_small_benchmark(run, arguments):
    for name, value in list(vars(arguments).items()):
        if isinstance(value, list) and value and isinstance(value[0], tuple):  # Such as 1x8000.
            setattr(arguments, name, [tuple(min(size, _LARGEST) for size in value[0])])
    arguments.prefill = [_LARGEST] * bool(arguments.prefill)
    if arguments.gpu:
        del arguments.caches[1:]  # Triton compiles for each.
    arguments.model, arguments.rounds = "random-toy", 2
    run(arguments)
