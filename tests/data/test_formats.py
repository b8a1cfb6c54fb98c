"""KuaiRand and KuaiRec, and the recipes that download them, on made-up files in their layouts."""

import functools
import gzip
import hashlib
import http.server
import logging
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from data_prep import amazon, kuairand, kuairec, movielens, sequences
from morec_jax.data.log import HOUR_MS, PAD
from morec_jax.data.prepare import prepare
from morec_jax.data.prepared import load_dataset
from morec_jax.errors import InputError

REAL = os.environ.get("MOREC_DATA_DIR")
HEADER = "user_id,video_id,date,time_ms,is_click,is_like,play_time_ms,duration_ms\n"


def write_kuairand(root, edition="pure", parts=("", "")):
    folder = root / "KuaiRand" / "data"
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        f"log_standard_4_08_to_4_21_{edition}{parts[0]}": HEADER
        + "0,1,20220101,1650000000500,1,0,9000,4000\n" * 2,
        f"log_standard_4_22_to_5_08_{edition}{parts[1]}": HEADER
        + "0,2,20220101,1651000000000,0,0,0,0\n1,3,20220101,1651000000000,0,0,250,0\n",
        f"log_random_4_22_to_5_08_{edition}": HEADER + "2,3,20220101,1651000000000,1,0,10,20\n",
        f"video_features_basic_{edition}": "video_id,author_id,video_duration,music_type,tag\n"
        '1,50,4000.0,9.0,"3,4"\n2,50,7000.0,9.0,3\n3,51,,4.0,\n',
        f"video_features_statistic_{edition}": "video_id,play_cnt\n1,5\n2,5\n3,9\n",
        f"user_features_{edition}": "user_id,is_live_streamer,onehot_feat4\n"
        "0,-124,1.0\n1,-124,1\n2,1,2.0\n",
    }
    for name, content in files.items():
        (folder / f"{name}.csv").write_text(content)
    return folder


def write_kuairec(root):
    folder = root / "KuaiRec 2.0" / "data"
    folder.mkdir(parents=True)
    header = "\ufeffuser_id,video_id,play_duration,video_duration,time,date,timestamp,watch_ratio\n"
    rows = "0,1,9000,4000,x,1,1593878903.438,2.25\n0,2,8000,4000,x,1,1593878990.001,2.0\n"
    (folder / "big_matrix.csv").write_text(header + rows * 2, "utf-8")
    (folder / "small_matrix.csv").write_text(header + rows + "5,1,10,4000,,,,0.1\n", "utf-8")
    (folder / "item_categories.csv").write_text(
        '\ufeffvideo_id,feat\n1,[8]\n2,"[27, 8]"\n', "utf-8"
    )
    return folder


@pytest.mark.parametrize(
    ("edition", "parts"), [("pure", ("", "")), ("1k", ("", "")), ("27k", ("_part1", "_part2"))]
)
def test_kuairand(tmp_path, edition, parts):
    write_kuairand(tmp_path, edition, parts)
    data = prepare(tmp_path, format="kuairand")
    assert data.events.time_ms.tolist() == [1650000000500, 1651000000000, 1651000000000]
    assert data.events.click.tolist() == [1, 0, 0]
    assert data.events.watch_seconds.tolist() == [9, 0, 0.25]
    assert_array_equal(data.events.duration_seconds, [4, 7, np.nan])
    assert data.utc_offset_ms == 8 * HOUR_MS
    assert data.items.tags.tolist() == [[0, 1], [0, PAD], [PAD, PAD]]
    assert {name for name, _ in data.items.vocabulary} == {
        "author",
        "category",
        "duration_seconds",
        "music_type",
    }
    assert data.users.vocabulary == (("onehot_feat4", "1"),)


def test_kuairand_random_log_and_wrong_folders(tmp_path):
    with pytest.raises(InputError, match="no file named log_standard"):
        prepare(tmp_path, format="kuairand")
    folder = write_kuairand(tmp_path)
    data = prepare(folder / "log_random_4_22_to_5_08_pure.csv", format="kuairand")
    assert data.events.user_offsets.tolist() == [0, 0, 0, 1]
    write_kuairand(tmp_path, "1k")
    with pytest.raises(InputError, match="mixes the editions 1k, pure"):
        prepare(tmp_path, format="kuairand")


def test_kuairec(tmp_path, caplog):
    caplog.set_level(logging.INFO, "morec_jax")
    folder = write_kuairec(tmp_path)
    data = prepare(tmp_path, format="kuairec")
    assert data.events.time_ms.tolist() == [1593878903438, 1593878990001]
    assert data.events.click.tolist() == [1, 0]
    assert data.events.watch_seconds.tolist() == [9, 8]
    assert data.items.tag_names == ("27", "8")
    assert prepare(folder / "small_matrix.csv", format="kuairec").fingerprint == data.fingerprint
    assert "skipped 1 row(s) without a time" in caplog.text


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """The address of a loopback server for the folder `tmp_path`/site."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(logging, "basicConfig", lambda **settings: None)

    class Handler(http.server.SimpleHTTPRequestHandler):
        def send_head(self):  # like Zenodo, rejects the default User-Agent of requests
            is_named = "morec-jax" in self.headers["User-Agent"]
            return super().send_head() if is_named else self.send_error(403)

    handler = functools.partial(Handler, directory=tmp_path / "site")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_kuairand_recipe(tmp_path, mirror, capsys):
    write_kuairand(tmp_path / "source")
    archive = Path(shutil.make_archive(tmp_path / "site" / "k", "gztar", tmp_path / "source"))
    flags = [f"--url={mirror}/k.tar.gz", f"--cache={tmp_path}/cache", f"--out={tmp_path}/out"]
    assert kuairand.main(flags) == 1  # not the published checksum
    assert "does not match" in capsys.readouterr().err
    flags.append(f"--checksum=md5:{hashlib.md5(archive.read_bytes()).hexdigest()}")
    assert kuairand.main(flags) == 0
    assert len(load_dataset(tmp_path / "out").events) == 3
    archive.unlink()  # from here on, the cache serves
    assert kuairand.main([*flags, "--random", f"--out={tmp_path}/random"]) == 0
    assert len(load_dataset(tmp_path / "random").events) == 1
    assert kuairand.main([*flags, "--paper_filters"]) == 1
    assert "No user has 10 events" in capsys.readouterr().err


def test_kuairec_recipe(tmp_path, mirror):
    write_kuairec(tmp_path / "source")
    shutil.make_archive(tmp_path / "site" / "k", "zip", tmp_path / "source")
    flags = [f"--cache={tmp_path}/cache", f"--out={tmp_path}/out"]
    assert kuairec.main([*flags, f"--url={mirror}/absent.zip"]) == 1
    assert kuairec.main([*flags, f"--url={mirror}/k.zip"]) == 0
    assert load_dataset(tmp_path / "out").events.click.tolist() == [1, 0]


@pytest.mark.parametrize(
    ("recipe", "download"), [(movielens, "all.zip"), (sequences, "all.zip"), (amazon, "r.json.gz")]
)
def test_review_recipes(tmp_path, mirror, recipe, download):
    (tmp_path / "source").mkdir()
    (tmp_path / "source" / "u.data").write_text("1\t7\t5\t881250949\n")
    (tmp_path / "source" / "Beauty.txt").write_text("1 7\n")
    shutil.make_archive(tmp_path / "site" / "all", "zip", tmp_path / "source")
    review = b'{"reviewerID": "R", "asin": "7", "overall": 5, "unixReviewTime": 881250949}'
    (tmp_path / "site" / "r.json.gz").write_bytes(gzip.compress(review))
    flags = [f"--url={mirror}/{download}", f"--cache={tmp_path}/cache", f"--out={tmp_path}/out"]
    assert recipe.main(flags) == 0
    assert load_dataset(tmp_path / "out").items.ids.astype(str).tolist() == ["7"]


@pytest.mark.skipif(not REAL, reason="MOREC_DATA_DIR is not set")
@pytest.mark.parametrize("name", ["kuairand", "kuairec"])
def test_real_files(name):
    data = prepare(Path(REAL, name), format=name)
    assert data.feedback == ("click", "watch_seconds")
    assert 0.05 < data.events.click.mean() < 0.6
    assert 5 < np.nanmedian(data.events.duration_seconds) < 300
    assert data.items.tokens.shape[1] <= 8
    assert len(data.items.tag_names) > 20
