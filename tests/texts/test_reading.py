import json

import pytest

from hf_quant_cache.texts import read_texts, reading

TEXTS = ["first café", "second\u2028still second", "third"]
CHAT = [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "hi"}]
SAVED_AS = {
    "clean": lambda lines: "\n".join(lines) + "\n",
    "byte-order mark": lambda lines: "\ufeff" + "\n".join(lines) + "\n",
    "CRLF": lambda lines: "\r\n".join(lines) + "\r\n",
    "CR": lambda lines: "\r".join(lines) + "\r",
    "blank lines": lambda lines: "\n" + "\n \t\n\n".join(lines) + "\n\n",
    "trailing spaces": lambda lines: "  \n".join(lines) + "\n",
    "no final newline": lambda lines: "\n".join(lines),
}


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("name", ["texts.txt", "texts.jsonl", "TEXTS.TXT"])
def test_files_as_people_save_them(tmp_path, name, saved_as):
    lines = [json.dumps({"text": text}, ensure_ascii=False) for text in TEXTS] if "jsonl" in name else TEXTS
    (tmp_path / name).write_bytes(SAVED_AS[saved_as](lines).encode())
    assert list(read_texts(tmp_path / name)) == TEXTS


def test_every_kind_of_row(tmp_path):
    rows = ["bare", {"text": "in a column"}, {"messages": CHAT}, CHAT, {"text": " "}, {"text": None}, []]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for source in (rows, iter(rows), str(tmp_path / "rows.jsonl")):
        assert list(read_texts(source)) == ["bare", "in a column", CHAT, CHAT]
    assert list(read_texts([{"text": "no", "body": "yes"}], "body")) == ["yes"]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "fine\n\ncafé\n".encode("cp1252"), "line 3 is not UTF-8"),
        ("a.txt", "text\n".encode("utf-16"), "line 1 is not UTF-8"),
        ("a.txt", "text\n".encode("utf-16-le"), "line 1 holds a NUL byte"),
        ("a.txt", b"fine\n" + b"x" * 101, "line 2 is longer than the limit"),
        ("a.jsonl", b'{"text": "fine"}\r\n\r\n{"text": "cut', "line 3 is not valid JSON"),
        ("a.jsonl", b'{"text": "fine"}\n{"body": "x"}', r"line 2 has no column 'text' or 'messages'.*\['body'\]"),
        ("a.jsonl", b'{"text": 7}', "line 1 must be a text"),
        ("a.jsonl", b'{"messages": ["hello"]}', "line 1 must be a text, or a list of messages"),
        ("a.jsonl", b'{"messages": [{"role": "user"}]}', "line 1 must be a text, or a list of messages"),
        ("a.jsonl", b'{"text": "\\ud83d"}', "line 1 holds half of a surrogate pair"),
        ("a.csv", b"text\nhello", r"not a \.txt or \.jsonl file"),
    ],
)
def test_a_bad_file_is_refused_before_any_text_is_used(tmp_path, monkeypatch, name, content, cause):
    monkeypatch.setattr(reading, "MAX_CHARACTERS", 100)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=cause):
        read_texts(tmp_path / name)


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        ("A sentence, not a path. " * 50, "goes in a list"),
        ({"train": [], "test": []}, "one split"),
        (None, "must be a list"),
        (["fine", 7], r"texts\[1\] must be a text"),
    ],
    ids=["sentence", "splits", "none", "number"],
)
def test_bad_arguments(texts, cause):
    with pytest.raises(ValueError, match=cause):
        list(read_texts(texts))
