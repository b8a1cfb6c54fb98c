"""Output of other tools gives the reference log, or an error that names the cause."""

import bz2
import io
import json
import logging
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from morec_jax.data import prepared
from morec_jax.data.ids import IdIndex, id_texts
from morec_jax.data.prepare import prepare
from morec_jax.data.readers.incremental import parse_times, read_new_events
from morec_jax.data.readers.sources import MAX_COLUMNS, convert_to_pandas, is_in_memory_table
from morec_jax.data.tokens import encode_features
from morec_jax.errors import InputError

ROW_INDEX = np.arange(36)
LOG = pd.DataFrame(
    {
        "user_id": ROW_INDEX % 4 + 1,
        "item_id": ROW_INDEX % 6 + 10,
        "timestamp": 1_718_000_000 // 3600 * 3600 + ROW_INDEX * 3600,
        "click": (ROW_INDEX % 3 == 0).astype(int),
    }
)
TIMES = pd.to_datetime(LOG.timestamp, unit="s", utc=True)
ITEMS = pd.DataFrame({"item_id": range(10, 16), "category": ["a,b", "b", "c"] * 2})
IS_MISSING = ROW_INDEX % 3 == 1


def write_table(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if not isinstance(content, pd.DataFrame):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    elif path.suffix == ".parquet":
        content.to_parquet(path, index=False)
    else:
        content.to_csv(path, index=False)
    return path


def build_tar():
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(tarfile.TarInfo("log.json"))
    return archive.getvalue()


def format_with_notes(separator, notes):
    rows = LOG.assign(note=[notes.get(row, "ok") for row in ROW_INDEX]).astype(str)
    return "".join(separator.join(row) + "\n" for row in [rows.columns, *rows.to_numpy()])


@pytest.fixture(scope="module")
def reference():
    return prepare(LOG)


REJECTED_FILES = [
    ("a.tsv", format_with_notes("\t", {1: '"Top', 5: '27"'}), "line 3: note .* unbalanced quote"),
    ("a.csv", format_with_notes(",", {1: '"Top', 2: '27"'}), "line 3: note .* unbalanced quote"),
    ("a.parquet", LOG.assign(item_id=[[1, 2]] * 36), "row 1: item_id .* is a list"),
    ("a.csv", LOG.assign(item_id=[[1, 2]] * 36), "line 2: item_id .* is a list"),
    ("a.csv", LOG.assign(item_id=["\\N", *LOG.item_id[1:]]), "line 2: item_id .* a missing id"),
    ("a.csv", LOG.assign(user_id=np.where(IS_MISSING, "NULL", [f"u{i}" for i in ROW_INDEX])),
     "line 3: user_id 'NULL' stands for a missing id"),
    ("a.parquet", LOG.assign(user_id=np.where(IS_MISSING, " ", "u")), "row 2: user_id is missing"),
    ("a.csv", LOG.assign(user_id="1.2E+18"), "user_id .* scientific notation"),
    ("a.csv", LOG.assign(request_id="1e+05"), "request_id .* scientific notation"),
    ("a.csv", LOG.assign(user_id=np.where(IS_MISSING, "1.0", "1")), "'1.0' does not match"),
    ("a.csv", LOG.assign(timestamp=TIMES.dt.strftime("%Y%m%d%H")), "--time_format=%Y%m%d%H,"),
    ("a.csv", LOG.assign(timestamp=TIMES.dt.strftime("%y%m%d%H")), "--time_format=%y%m%d%H,"),
    ("a.csv", LOG.assign(timestamp=TIMES.dt.strftime("%F %T BST")), "zone abbreviation"),
    ("a.parquet", LOG.astype({"timestamp": "float32"}), "timestamp .* 32-bit float"),
    ("a.csv", LOG.to_csv(index=False) + "Total,,,12\n", "line 38: .* if it holds totals"),
    ("a.csv", LOG.to_csv(index=False, header=False), "Add a header row"),
    ("a.json", build_tar(), "is a tar archive"),
    ("a.csv", bz2.compress(b"text"), "is a bzip2"),
    ("a.csv", ",".join(map(str, range(MAX_COLUMNS + 1))), "1,001 columns, and the limit is 1,000"),
]  # fmt: skip


@pytest.mark.parametrize(
    ("name", "content", "message"), REJECTED_FILES, ids=range(len(REJECTED_FILES))
)
def test_file_is_rejected_with_its_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message):
        prepare(write_table(tmp_path / name, content))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"data": None}, "not NoneType"),
        ({"data": []}, "not list"),
        ({"data": pl.from_pandas(LOG).lazy()}, "not LazyFrame"),
        ({"items": LOG.item_id}, "not Series"),
        ({"out": 5}, "must be a path, got int"),
        ({"data": "gs://bucket/log.csv"}, "got the URL"),
        ({"users": Path("s3://bucket/users.csv")}, "got the URL"),
        ({"out": "gs://bucket/prepared"}, "got the URL"),
        ({"memory_gb": 1e30}, "memory_gb must be between"),
        ({"data": LOG.assign(user_id=2**25 + 1).astype({"user_id": "Float32"})}, "user_id .*float"),
        ({"data": LOG.assign(user_id=2.0**60).astype({"user_id": object})}, "user_id .*float"),
        ({"data": LOG.assign(user_id=2.0**60).astype({"user_id": "category"})}, "user_id .*float"),
        ({"items": ITEMS.assign(item_id=[*"1234", "Total", "5"])}, "row 4: item_id 'Total' is not"),
        ({"items": ITEMS.assign(item_id=ITEMS.item_id.map("{}.0".format))}, "'10.0' does not"),
        ({"items": ITEMS.assign(item_id=ITEMS.item_id.map("0{}".format))}, "'010' does not match"),
        (
            {
                "data": LOG.assign(timestamp="2024-06-01 10:00 BST"),
                "time_format": "%Y-%m-%d %H:%M %Z",
            },
            "zone abbreviation",
        ),
    ],
)
def test_argument_is_rejected_with_its_cause(arguments, message):
    with pytest.raises(InputError, match=message):
        prepare(**{"data": LOG} | arguments)


def test_line_longer_than_the_csv_buffer_is_rejected(tmp_path):
    content = LOG.to_csv(index=False) + "x" * 40_000_000 + ",1,1718000000,1\n"
    with pytest.raises(InputError, match="line 38: a line may have at most 2,000,000 bytes"):
        prepare(write_table(tmp_path / "log.csv", content))


def test_multiline_text_is_not_taken_for_joined_rows(tmp_path):
    log = LOG.assign(text="5 stars\nsoft, warm, light, cheap, red")
    assert prepare(write_table(tmp_path / "log.csv", log)).fingerprint == prepare(log).fingerprint


def test_null_request_ids_do_not_form_one_request():
    expected = prepare(LOG.assign(request_id=None, session_id=None))
    assert (
        prepare(LOG.assign(request_id="NULL", session_id="NA")).fingerprint == expected.fingerprint
    )


def test_amazon_2023_is_rejected_with_the_mapping(tmp_path):
    path = write_table(tmp_path / "Toys.jsonl", '{"user_id": "u", "parent_asin": "b"}\n')
    with pytest.raises(InputError, match="--columns=item_id=parent_asin"):
        prepare(path, format="amazon")


@pytest.mark.parametrize("directory", ["user_id=7", "logs\\day[1]"])
def test_parent_directory_name_has_no_effect(tmp_path, reference, directory):
    path = write_table(tmp_path / directory / "log.parquet", LOG)
    assert prepare(path, out=path.with_name("out")).fingerprint == reference.fingerprint


def test_backslash_path_does_not_read_another_file(tmp_path):
    write_table(tmp_path / "logs" / "day1" / "log.csv", LOG[:3])
    with pytest.raises(InputError, match="backslash"):
        prepare(write_table(tmp_path / "logs\\day[1]" / "log.csv", LOG))


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_partitions_add_only_columns_that_a_file_lacks(tmp_path, reference, suffix):
    for click, rows in LOG.groupby("click"):
        write_table(tmp_path / f"click={click}/user_id=7/part{suffix}", rows.drop(columns="click"))
    assert prepare(tmp_path).fingerprint == reference.fingerprint
    assert read_new_events(tmp_path, reference)["click"].sum() == 12


def test_directory_follows_links_and_rejects_unknown_files(tmp_path, reference):
    directory = write_table(tmp_path / "log" / "a.csv", LOG[:10]).parent
    (directory / "link").symlink_to(write_table(tmp_path / "other" / "b.csv", LOG[10:]).parent)
    (directory / "cycle").symlink_to(directory)
    write_table(directory / "README.md", "A log.")
    assert prepare(directory).fingerprint == reference.fingerprint
    write_table(directory / "part-1", LOG)
    with pytest.raises(InputError, match="part-1 may hold rows"):
        prepare(directory)


@pytest.mark.parametrize("metadata", ["_delta_log/0.json", "metadata/v1.metadata.json"])
def test_tables_with_deleted_rows_are_rejected(tmp_path, metadata):
    write_table(tmp_path / metadata, "{}")
    for directory in (tmp_path, write_table(tmp_path / "data" / "a.parquet", LOG).parent):
        with pytest.raises(InputError, match="include deleted rows"):
            prepare(directory)


def test_int96_timestamps_are_utc(tmp_path, reference):
    table = pa.Table.from_pandas(LOG.assign(timestamp=TIMES))
    pq.write_table(table, tmp_path / "log.parquet", use_deprecated_int96_timestamps=True)
    dataset = prepare(tmp_path / "log.parquet", timezone="Asia/Tokyo")
    assert dataset.events.time_ms.tolist() == reference.events.time_ms.tolist()


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_durations_are_converted_to_seconds(tmp_path, unit):
    log = LOG.assign(watch_seconds=pd.to_timedelta(LOG.item_id, unit="s").dt.as_unit(unit))
    pl.from_pandas(log).write_parquet(tmp_path / "polars.parquet")
    arrow_backed = log.astype({"watch_seconds": f"duration[{unit}][pyarrow]"})
    files = write_table(tmp_path / "log.parquet", log), tmp_path / "polars.parquet"
    for data in (*files, pa.Table.from_pandas(log), arrow_backed):
        dataset = prepare(data)
        assert (dataset.events.watch_seconds == dataset.items.ids[dataset.events.item]).all()


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
def test_arrow_tables_equal_pandas_frames(convert):
    log = LOG.assign(
        timestamp=TIMES.dt.tz_convert("Asia/Tokyo"), user_id=LOG.user_id.map("u{}".format)
    )
    expected = prepare(log, ITEMS)
    table, items, bad = convert(log), convert(ITEMS), convert(LOG.assign(click=ROW_INDEX))
    assert parse_times(table["timestamp"], expected).tolist() == (LOG.timestamp * 1000).tolist()
    assert id_texts(table["user_id"]).tolist() == log.user_id.tolist()
    assert is_in_memory_table(table)
    assert convert_to_pandas(table).user_id.tolist() == log.user_id.tolist()
    assert read_new_events(table, expected)["user_id"].tolist() == log.user_id.tolist()
    assert prepare(table, items).fingerprint == expected.fingerprint
    with pytest.raises(InputError, match="events frame, row 2: click '2'"):
        prepare(bad)


def test_arrow_dates_are_read():
    items = ITEMS.assign(released=pd.to_datetime(["2023-01-05", "2024-02-11"] * 3))
    arrow_items = items.astype({"released": "date32[pyarrow]"})
    assert prepare(LOG, arrow_items).fingerprint == prepare(LOG, items).fingerprint


def test_bytes_ids_match_their_text(tmp_path):
    ids = ["é".encode(), b"u3", b"\xff\\'a\x00", b"7"]
    log = LOG.assign(user_id=ids * 9)
    dataset = prepare(write_table(tmp_path / "log.parquet", log))
    assert dataset.fingerprint == prepare(log).fingerprint
    assert dataset.users.ids[IdIndex(dataset.users.ids).find(ids)][[0, 1, 3]].tolist() == [
        "é",
        "u3",
        "7",
    ]


@pytest.mark.parametrize("separator", ["|", "; "])
def test_category_separators(separator):
    items = ITEMS.assign(category=ITEMS.category.str.replace(",", separator))
    assert prepare(LOG, items).fingerprint == prepare(LOG, ITEMS).fingerprint


def test_vocabulary_with_unsplit_categories_still_matches():
    entities = prepare(LOG, ITEMS.assign(category=[["a|b"], ["c"]] * 3)).items
    _, tokens = encode_features(ITEMS[:1].assign(category="a|b"), entities, "item_id")
    assert entities.vocabulary[tokens[0, 0]] == ("category", "a|b")


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
def test_vectors_are_not_tokenized(tmp_path, caplog, suffix):
    items = ITEMS.assign(embedding=[[0.5, -1.0], [0.5, 2.0]] * 3)
    dataset = prepare(LOG, write_table(tmp_path / f"items{suffix}", items))
    assert {column for column, _ in dataset.items.vocabulary} == {"category"}
    assert "embedding is not used: it holds vectors" in caplog.text


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"watch_seconds": 30}, ["no duration_seconds"]),
        ({"watch_seconds": 30_000, "duration_seconds": 60}, ["watch_seconds may be in milli"]),
        ({"watch_seconds": 30, "duration_seconds": 60_000}, ["duration_seconds may be in milli"]),
        ({"watch_seconds": 30, "duration_seconds": 60}, []),
    ],
)
def test_unusable_watch_time_gives_a_warning(caplog, columns, expected):
    caplog.set_level(logging.WARNING, "morec_jax")
    prepare(LOG.assign(**columns))
    assert all(part in text for part, text in zip(expected, caplog.messages, strict=True))


@pytest.mark.parametrize("has_crc", [True, False])
def test_overwritten_large_array_is_detected(tmp_path, monkeypatch, has_crc):
    monkeypatch.setattr(prepared, "_CACHED_CRC_BYTES", 0)
    prepare(LOG, out=tmp_path / "log")
    if not has_crc:  # as format 1 stores a large file
        manifest = json.loads((tmp_path / "log" / prepared.MANIFEST).read_text())
        del manifest["files"]["events.item.npy"]["crc32"]
        write_table(tmp_path / "log" / prepared.MANIFEST, json.dumps(manifest))
        assert len(prepared.load_dataset(tmp_path / "log").events) == 36
    path = tmp_path / "log" / "events.item.npy"
    path.write_bytes(path.read_bytes()[:-40] + bytes(40))
    with pytest.raises(InputError, match="is damaged"):
        prepared.load_dataset(tmp_path / "log")


def test_permission_error_is_not_reported_as_damage(tmp_path, monkeypatch):
    def deny_access(path):
        raise PermissionError(13, "Permission denied")

    prepare(LOG, out=tmp_path / "log")
    monkeypatch.setattr(Path, "read_bytes", deny_access)
    with pytest.raises(InputError, match=r"^Cannot read .*: Permission denied\.$"):
        prepared.load_dataset(tmp_path / "log")
