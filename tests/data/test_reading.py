"""Files as people save them give the same data, or a message that names the line and the cause."""

import gzip
import logging
import random
import re
import zlib

import duckdb
import pandas as pd
import pytest

from morec_jax.data.prepare import prepare
from morec_jax.data.readers import staging
from morec_jax.errors import InputError

HEADER = "user_id,item_id,timestamp,click,watch_seconds\n"
CLEAN = (
    HEADER + "#é,10,2024-03-01 10:00:00,1,2.5\n"
    "007,9,2024-03-01 11:00:00,0,0\n"
    "007,10,2024-03-14 12:00:00,1,1200.25\n"
)
TIME = r"(\d{4})-(\d\d)-(\d\d) (\d\d):00:00"


def write(folder, content, name="log.csv"):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def times(spell):
    return re.sub(TIME, lambda match: str(spell(pd.Timestamp(match[0], tz="UTC"))), CLEAN)


def check_is_clean(data):
    assert data.users.ids.tolist() == ["#é", "007"]
    assert data.items.ids[data.events.item].tolist() == [10, 9, 10]
    assert data.events.time_ms.tolist() == [1709287200000, 1709290800000, 1710417600000]
    assert data.events.click.tolist() == [1, 0, 1]
    assert data.events.watch_seconds.tolist() == [2.5, 0, 1200.25]


SEMICOLONS = CLEAN.replace(",", ";").replace(".", ",")
ORDINARY = {
    "clean": (CLEAN, {}),
    "mark and crlf": ("\ufeff" + CLEAN.replace("\n", "\r\n"), {}),
    "tabs": (CLEAN.replace(",", "\t"), {}),
    "decimal commas": ("sep=;\n" + SEMICOLONS, {}),
    "thousands": (SEMICOLONS.replace("1200", "1.200"), {"decimal": ","}),
    "quoted thousands": (CLEAN.replace("1200.25", '"1,200.25"'), {"decimal": "."}),
    "spaces": (CLEAN.replace(",", " , ").replace("user_id", "User ID"), {}),
    "titles and blanks": ("Export, March,,,\n\n" + CLEAN.replace("2.5\n", "2.5\n,,,,\n\n"), {}),
    "edited by hand": (CLEAN.replace("2.5\n", "2.5\r\n  \r\n \n") + " ", {}),
    "trailing separator": (CLEAN.replace("\n", ",\n"), {}),
    "booleans": (CLEAN.replace(",1,", ",TRUE,").replace(",0,", ",false,"), {}),
    "renamed": (CLEAN.replace("user_id", "it's \"me"), {"columns": "user_id=It's \"me"}),
    "utf-16": (CLEAN.encode("utf-16"), {"encoding": "utf-16"}),
    "cp1252": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "zones": (times(lambda t: t.tz_convert("Asia/Kolkata").isoformat()), {"timezone": "UTC-5"}),
    "seconds": (times(lambda t: t.timestamp()), {}),
    "milliseconds": (times(lambda t: t.value // 10**6), {}),
    "nanoseconds": (times(lambda t: t.value), {}),
    "day first": (times(lambda t: f"{t:%d/%m/%Y %H}"), {"time_format": "%d/%m/%Y %H"}),
    "spreadsheet": (times(lambda t: t.timestamp() / 86400 + 25569), {"time_format": "excel"}),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_ordinary_csv(name, tmp_path):
    content, options = ORDINARY[name]
    check_is_clean(prepare(write(tmp_path, content), **options))


def test_every_container_gives_the_same_fingerprint(tmp_path, caplog):
    caplog.set_level(logging.INFO, "morec_jax")
    expected = prepare(write(tmp_path, CLEAN)).fingerprint
    frame = pd.read_csv(tmp_path / "log.csv", dtype={"user_id": str})
    frame.to_json(tmp_path / "log.jsonl.gz", orient="records", lines=True)
    typed = frame.assign(timestamp=pd.to_datetime(frame.timestamp, utc=True), click=frame.click > 0)
    with duckdb.connect() as connection:
        connection.from_df(typed).to_parquet(str(tmp_path / "log.parquet"))
    parts = tmp_path / "it's [a] *folder"
    parts.mkdir()
    write(parts, gzip.compress(frame[1:].iloc[:, ::-1].to_csv().encode()), "b[1].CSV.GZ")
    write(parts, frame[:1].to_csv() + ",,,,,\n", "a.csv")
    write(parts, "", "_SUCCESS")
    for data in (frame, typed, tmp_path / "log.jsonl.gz", tmp_path / "log.parquet", parts):
        assert prepare(data).fingerprint == expected
    assert "a.csv: skipped 1 blank row" in caplog.text


ROW = "1,2,2024-01-01,1,3\n"
BAD = [
    ("", "log.csv is empty"),
    (HEADER, "the log is empty"),
    ("uid,video_id,ts\n1,2,3\n", "--columns=user_id=uid,item_id=video_id,timestamp=ts"),
    ("user_id,User ID,item_id,timestamp\n", "two columns named user_id"),
    (HEADER + ROW + ",2,2024-01-01,1,3\n", "line 3: user_id is missing"),
    (HEADER + ROW + "1,2,,1,3\n", "line 3: timestamp is missing"),
    (HEADER + "1,2,01/02/24,1,3\n", "line 2: timestamp '01/02/24' .*--time_format"),
    (HEADER + "1,2,20240102,1,3\n", "line 2: timestamp '20240102' .*--time_format"),
    (HEADER + "1,2,2024-01-02 3:00:00 PM,1,3\n", "line 2: timestamp"),
    (HEADER + "1,2,45352.4,1,3\n", "--time_format=excel"),
    (HEADER + "1,2,2024-01-01,2,3\n", "line 2: click '2' must be 0, 1, true or false"),
    ("Title\n" + HEADER + '"a\nb",2,2024-01-01,1,3\n\n1,2,2024-01-01,1,-3\n', "line 6: .*negative"),
    (HEADER + '1,2,2024-01-01,1,"1,234"\n', "line 2: .*--decimal"),
    (SEMICOLONS.replace("1200,25", "1.200"), "line 4: .*--decimal"),
    (
        HEADER + ROW + "1,2,2024-01-01,1,3,4\n" + ROW,
        "line 3: Expected Number of Columns: 5 Found: 6",
    ),
    (HEADER + ROW + "1,2,2024-01-01\n", "line 3: Expected Number of Columns: 5 Found: 3"),
    ("user_id,item_id,timestamp,propensity\n1,2,3,0\n", "line 2: propensity '0' must be"),
    ("user_id,item_id,timestamp,position\n1,2,3,40000\n", "line 2: position '40000' must be"),
    (HEADER + ROW + " \r\n" + "1,2,2024-01-01,1,x\n", "line 4: watch_seconds 'x'"),
    (HEADER + "x" * 300_000 + ROW + "1,2,,1,3\n", "line 3: timestamp is missing"),
    (HEADER + ROW + "x" * 2_000_000 + ROW, "line 3: Maximum line size of 2000000"),
    ("x" * 3_000_000, "line 1: a line may have at most 2,000,000 bytes"),
    (CLEAN.encode("cp1252"), "--encoding"),
    (CLEAN.encode("utf-16-le"), "--encoding"),
    ((HEADER + ROW * 2000 + "é" + ROW).encode("cp1252"), "line 2002: .*--encoding"),
]


@pytest.mark.parametrize(("content", "message"), BAD, ids=range(len(BAD)))
def test_bad_csv(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        prepare(write(tmp_path, content))


def test_other_bad_sources(tmp_path):
    frame = pd.DataFrame({"user_id": [1.0, 2.0**60], "item_id": 1, "timestamp": 5})
    lines = '{"user_id": 1, "item_id": 1, "timestamp": 5}\n\n{"user_id": 1, "timestamp": 5}\n'
    parts = tmp_path / "parts"
    parts.mkdir()
    write(parts, CLEAN, "a.csv")
    write(parts, "user_id,item_id,timestamp\n1,2,3\n", "b.csv")
    for data, message in [
        (tmp_path / "absent.csv", "no such file"),
        (frame, "events frame, row 1: user_id .* too large"),
        (frame[:0], "the log is empty"),
        ({"user_id": [1]}, "not dict"),
        (write(tmp_path, lines, "log.jsonl"), "line 3: item_id is missing"),
        (write(tmp_path, "PAR1", "log.parquet"), "log.parquet"),
        (write(tmp_path, "PK", "log.xlsx"), "save it as CSV"),
        (write(tmp_path, gzip.compress(CLEAN.encode())[:-20], "cut.csv.gz"), "cut.csv.gz"),
        (parts, "has click, watch_seconds"),
    ]:
        with pytest.raises(InputError, match=message):
            prepare(data)


@pytest.mark.parametrize("line", ['{"user_id": 1,', "oops", "[1]", "long"])
def test_a_bad_json_line_is_named(tmp_path, line):
    good = '{"user_id": 1, "item_id": 1, "timestamp": 5}\n'
    line = good.replace("5", "5" + " " * 40_000_000) if line == "long" else line
    with pytest.raises(InputError, match=r"log\.jsonl, line 4: (this is not|a record may)"):
        prepare(write(tmp_path, f"{good}\n{good}{line}\n{good}", "log.jsonl"))


def test_too_large_a_catalog_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(staging, "MAX_IDS", 1)
    with pytest.raises(InputError, match="2 values of item_id, and the most is 1"):
        prepare(write(tmp_path, CLEAN))


def test_cut_gzip_is_refused_however_long(tmp_path):
    rows = "".join(f"{i},2,2024-01-01,1,3\n" for i in range(20_000))
    # A full flush ends the stream at a row boundary, so only the gzip trailer is missing.
    compressor = zlib.compressobj(wbits=31)
    cut = compressor.compress((HEADER + rows).encode()) + compressor.flush(zlib.Z_FULL_FLUSH)
    with pytest.raises(InputError, match=r"cut\.csv\.gz"):
        prepare(write(tmp_path, cut, "cut.csv.gz"))


@pytest.mark.parametrize("seed", range(15))
def test_damaged_csv_is_read_whole_or_refused(seed, tmp_path):
    rng = random.Random(seed)
    content = bytearray(CLEAN.encode())
    for _ in range(2):
        content[rng.randrange(len(HEADER), len(content))] = rng.choice(b'",;\0\xff-e.7 ')
    try:
        data = prepare(write(tmp_path, bytes(content)))
    except InputError as error:
        assert "log.csv" in str(error)
    else:
        assert len(data.events) == 3
