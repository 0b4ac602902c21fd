import collections
import gzip
import itertools
import json

import pyarrow
import pyarrow.parquet
import pytest

from strop.data.settings import DataSettings
from strop.data.tasks import Tasks
from strop.errors import InputError

ROWS = [{"prompt": "Größe, bitte; danke", "answer": "1"}, {"prompt": 'Two\nlines, "quoted"', "answer": "007"}]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
CSV = 'prompt,answer\n"Größe, bitte; danke",1\n"Two\nlines, ""quoted""",007\n'


def load(source, **settings):
    return Tasks(DataSettings(train=source, **settings), "train")


def rows(path):
    return [task.row for task in load(path).all]


def numbered(count, name="n"):
    return ({"prompt": f"{name}{number}"} for number in range(count))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.encode()),
        ("a.JSONL", ("\ufeff" + LINES.replace("\n", "\r\n\r\n")).encode()),
        ("a.jsonl", LINES.strip().encode("utf-16")),
        ("a.json", json.dumps(ROWS, indent=2).encode("utf-8-sig")),
        ("a.json", LINES.encode()),
        ("a.csv", CSV.encode()),
        ("a.csv", CSV.encode("utf-32")),
        ("a.csv", ("\ufeff" + CSV).encode("utf-16-be")),
        ("a.csv.gz", gzip.compress(CSV.encode("utf-16"), mtime=0)),
        ("a.csv", 'sep=|\nprompt|answer\nGröße, bitte; danke|1\n"Two\nlines, ""quoted"""|007'.encode()),
        ("a.csv", ("sep=,\n" + CSV.replace('",1', '", 1')).encode()),
        (
            "a.csv",
            '\ufeffprompt;answer\r\n"Größe, bitte; danke";1\r\n\r\n"Two\nlines, ""quoted""";007\r\n;\r\n'.encode(),
        ),
        ("a.tsv", 'prompt\tanswer\nGröße, bitte; danke\t1\n"Two\nlines, ""quoted"""\t007'.encode("utf-16")),
    ],
)
def test_files_as_people_save_them_read_like_clean_ones(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    assert rows(tmp_path / name) == ROWS


def test_a_comma_in_a_columns_name_is_not_taken_for_the_delimiter(tmp_path):
    (tmp_path / "a.csv").write_text("prompt;answer;cost, EUR\nWhy?;a;1,5\n")
    assert rows(tmp_path / "a.csv") == [{"prompt": "Why?", "answer": "a", "cost, EUR": "1,5"}]


def test_parquet_gives_the_same_plain_rows_as_jsonl(tmp_path):
    call = {"function": {"name": "get", "arguments": {"ids": [3, 5]}}}
    history = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "content": "b"},
    ]
    mixed = [{"prompt": history, "info": {"x": 1}}, {"prompt": history[:1], "info": {"y": [1.5]}}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(mixed), tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, mixed)))
    assert rows(tmp_path / "a.parquet") == rows(tmp_path / "a.jsonl") == mixed
    assert load(tmp_path / "a.parquet").fingerprint == load(tmp_path / "a.jsonl").fingerprint


def test_a_hub_id_goes_to_the_datasets_library(tmp_path, monkeypatch):
    """The hub is simulated by a local dataset folder, which the real library loads."""
    import datasets

    (tmp_path / "test.jsonl").write_text(LINES)
    real, asked = datasets.load_dataset, []

    def load_dataset(name, subset, split):
        asked.append((name, subset))
        return real(str(tmp_path), split=split, cache_dir=str(tmp_path / ".cache"))

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert rows({"use": "some/name", "subset": "main", "split": "test"}) == ROWS
    assert asked == [("some/name", "main")]
    with pytest.raises(InputError, match=r"(?s)nor does it load from the hub.*split"):
        load("some/name")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES * 3 + '{"prompt": "cut', r"a.jsonl line 7: not valid JSON"),
        ("a.jsonl", LINES + '\n{"promt": "x"}', r"line 4: the row has no field 'prompt'.*Did you mean 'promt'"),
        ("a.jsonl", '{"prompt": " "}', "line 1: the field 'prompt' is empty"),
        ("a.jsonl", '{"prompt": 3}', "must be text or a list of messages"),
        ("a.jsonl", '{"prompt": [{"role": "robot", "content": "x"}]}', "needs a role"),
        ("a.jsonl", '{"prompt": [{"role": "assistant", "content": "x"}]}', "must end with a user"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', "'prompt' twice"),
        ("a.jsonl", '{"prompt": "\\ud800"}', "surrogate"),
        ("a.jsonl", '{"prompt": "a", "tools": [{"type": "function"}]}', "tools_field: null"),
        ("a.jsonl", "[1]", "a row is an object"),
        ("a.jsonl", "\n", "has no rows"),
        pytest.param("a.jsonl", '{"a": ' + "[" * 40 + "]" * 40 + "}", "nested more than 32", id="deep"),
        pytest.param("a.jsonl", "[" * 10**6, "nested more than 32", id="very deep"),
        pytest.param("a.jsonl", '{"prompt": "' + "x" * 17_000_000 + '"}', "line 1: .* larger than 16 MB", id="large"),
        ("a.csv", CSV + "a,b,c\n", "line 5: 3 cells"),
        ("a.csv", "sep=;\nprompt;a;a\n", "line 2: two columns are called 'a'"),
        ("a.jsonl", '{"prompt": "a", "Tools": []}', "no field 'tools'.*Did you mean 'Tools'"),
        ("a.csv", 'prompt\n"never closed\nb\n', "line 2: not valid CSV"),
        ("a.csv", "prompt\ncafé\n".encode("cp1252"), "line 2: it is not UTF-8"),
        ("a.parquet", "PAR1", "not a readable Parquet file"),
        ("a.xlsx", "x", "not a readable Excel workbook"),
        ("a.docx", "x", "is not a .jsonl"),
    ],
)
def test_bad_data_is_named_by_file_and_line(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(InputError, match=message):
        load(tmp_path / name)


def test_own_field_names_a_system_prompt_and_examples():
    example = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    row = {"ask": [{"role": "system", "content": "Row."}, {"role": "user", "content": "Hi"}], "use": "a, b"}
    [task] = load(lambda: [row], prompt_field="ask", tools_field="use", system_prompt="All.", examples=example).all
    assert task.prompt == [{"role": "system", "content": "All.\n\nRow."}, *example, row["ask"][1]]
    assert (task.row, task.tools) == (row, ["a", "b"])


def test_each_task_comes_once_per_epoch_and_a_position_is_enough_to_resume():
    tasks = load([{"use": numbered, "args": {"count": 7}}, {"use": numbered, "args": {"count": 3, "name": "m"}}])
    order = [task.row["prompt"] for task in itertools.islice(tasks.order(5), 30)]
    assert sorted(order[:10]) == sorted(order[10:20]) == sorted(task.row["prompt"] for task in tasks.all)
    assert order[:10] != order[10:20]
    assert [task.row["prompt"] for task in itertools.islice(tasks.order(5), 30)] == order
    assert [task.row["prompt"] for task in itertools.islice(tasks.order(6), 30)] != order


def test_weights_set_each_sources_share():
    small = {"use": numbered, "args": {"count": 2, "name": "m"}, "weight": 3}
    order = load([{"use": numbered, "args": {"count": 50}}, small]).order(0)
    assert collections.Counter(task.row["prompt"][0] for task in itertools.islice(order, 40)) == {"m": 30, "n": 10}


def test_a_generator_that_fails_or_never_ends_is_named():
    with pytest.raises(InputError, match=r"(?s)numbered failed.*count"):
        load(numbered)
    with pytest.raises(InputError, match="has to end"):
        load(lambda: itertools.repeat(ROWS[0]))
