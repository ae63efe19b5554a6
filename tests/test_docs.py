"""Runs the code blocks of each page in order, with a tiny model in place of the real one, and follows the links.

Of the pages in docs/internals, only the syntax and the flags are checked.
"""

import io
import re
from itertools import pairwise
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

from hf_quant_cache._compat import HAS_CONTINUOUS_BATCHING

from .calibration.subjects import some_texts, tiny_model, tiny_tokenizer
from .examples import Reader

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NOT_RUN = "<!-- Not run by the tests"  # With the reason, right before a block. Its syntax and flags are still checked.

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def tokens_of(page):
    return MarkdownIt().enable("table").parse(page.read_text())


@pytest.mark.slow
@pytest.mark.skipif(not HAS_CONTINUOUS_BATCHING, reason="the examples are for the current transformers")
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
    reader = Reader(monkeypatch)
    with reader.servers:
        for before, token in pairwise(tokens_of(page)):
            is_run = page.parent.name != "internals" and not before.content.startswith(NOT_RUN)
            if (token.type, token.info) == ("fence", "python"):
                reader.python("\n" * (token.map[0] + 1) + token.content, page, is_run)
            elif (token.type, token.info) == ("fence", "bash"):
                reader.shell(token.content, is_run)
            elif token.type == "fence":
                assert token.info in ("text", "json"), "No example may escape by the name of its language."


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
