"""Runs the code blocks of each page in order, with a tiny model in place of the real one, and follows the links."""

import io
import re
import shlex
import subprocess
from itertools import pairwise
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from hf_quant_cache import cli

from .calibration.subjects import some_texts, tiny_model, tiny_tokenizer

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NOT_RUN = "<!-- Not run by the tests"  # With the reason, right before a block. Its syntax and flags are still checked.
ONLY_PARSED = ("bench", "doctor", "serve")  # They take minutes or never end, and have tests of their own.
TEXT_TOOLS = ("head", "tail", "echo")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text())


def run_shell(block, is_run):
    for line in block.replace("\\\n", " ").splitlines():
        words = shlex.split(line.removeprefix("scripts/in-venv "), comments=True)
        if words[:1] == ["hf-quant-cache"]:
            cli._parse(words[1:])
            if is_run and words[1] not in ONLY_PARSED:
                assert cli.main(words[1:]) == 0, line
        elif is_run and words and words[0] in TEXT_TOOLS:
            subprocess.run(line, shell=True, check=True)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Balancing did not help")
@each_page
def test_the_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = tiny_model()
    model.config.max_position_embeddings = 8192
    for part in (model, tiny_tokenizer()):
        part.save_pretrained(MODEL)  # A folder of that name is preferred to the hub.
    for name, lengths in {
        "texts.txt": [300] * 4,
        "manual.txt": [50] * 4,
        "wikitext-2-test.txt": [8] * 2600,
        "LICENSE": [50],
    }.items():
        Path(name).write_text("\n".join(some_texts(*lengths)))

    monkeypatch.setattr("sys.stdin", io.StringIO("w1 w2\n"))  # For `chat`.
    tokens, names = tokens_of(page), {}
    for before, token in pairwise(tokens):
        is_run = not before.content.startswith(NOT_RUN)
        if (token.type, token.info) == ("fence", "python"):
            code = compile("\n" * (token.map[0] + 1) + token.content, page, "exec")
            if is_run:
                exec(code, names)
        elif (token.type, token.info) == ("fence", "bash"):
            run_shell(token.content, is_run)


def anchors_of(page):
    tokens = tokens_of(page)
    headings = [text.content for start, text in pairwise(tokens) if start.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@each_page
def test_the_links_lead_somewhere(page):
    inlines = [child for token in tokens_of(page) for child in token.children or ()]
    for link in filter(None, (inline.attrGet("href") or inline.attrGet("src") for inline in inlines)):
        if not link.startswith("https://"):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            assert target.exists(), link
            assert not anchor or anchor in anchors_of(target), link
