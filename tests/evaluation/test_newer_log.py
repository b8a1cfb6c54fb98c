import numpy as np
import pandas as pd
import pytest
from planted import DAY, planted_log
from training_setup import TrainingSetup

from morec_jax import InputError, evaluate, prepare, train
from morec_jax.data.ranges import EVENT_COLUMNS, spread
from morec_jax.evaluation.newer_log import read_newer_log
from morec_jax.evaluation.off_policy.timeline import Timeline


@pytest.fixture(scope="module")
def setup(log):
    users = pd.DataFrame({"user_id": range(150), "region": ["north", "south"] * 75})
    return TrainingSetup(prepare(*log, users))


@pytest.fixture(scope="module")
def later():
    events = planted_log(users=160, days=3, seed=1)[0]
    return events.assign(timestamp=events.timestamp + 12 * DAY)


def assert_same(one, other):
    one, other = one.split.test, other.split.test
    for name in ("user_offsets", *EVENT_COLUMNS[:9]):
        np.testing.assert_array_equal(*(getattr(p.dataset.events, name) for p in (one, other)))
    np.testing.assert_array_equal(one.start, other.start)
    np.testing.assert_array_equal(one.dataset.users.tokens, other.dataset.users.tokens)


def test_the_runs_own_log_gives_its_test_period(log, setup):
    found = read_newer_log(setup, log[0].sample(frac=1, random_state=0))
    assert_same(found, setup)
    assert (
        f"{np.sum(setup.split.test.start - setup.split.training.start):,} are not after"
        in found.notes[0]
    )


def test_unusable_rows_are_counted_and_new_users_are_kept(setup, later):
    rows = pd.concat([later, later[:3]])
    found = read_newer_log(setup, rows)
    assert found.notes[0] == (
        f"{len(later):,} of the newer log's {len(rows):,} rows are usable: 3 repeat another row."
    )
    assert found.notes[1].startswith(f"{later.user_id[later.user_id >= 150].nunique()} of its")
    assert found.split.test.event_count == len(later)
    assert np.sum(found.split.test.start - found.split.training.start) == len(setup.dataset.events)


def test_what_training_knew_does_not_change(log, later):
    setup, untouched = (TrainingSetup(prepare(*log)) for _ in range(2))
    found = read_newer_log(setup, later)
    np.testing.assert_array_equal(
        found.builder.statistics.items.impressions, untouched.statistics.items.impressions
    )


def test_new_users_are_not_mistaken_for_known_ones(setup, later):
    timeline = Timeline(*read_newer_log(setup, later)[:2])
    user = timeline.users[timeline.moments.user[timeline.slates]]
    observed = timeline.observations.user[timeline.observations.visit]
    np.testing.assert_array_equal(observed, user)  # past the tables, which give zeros there
    assert (user >= 150).any()


def test_a_prepared_log_reads_as_its_frame_does(setup, later, tmp_path):
    users = pd.DataFrame(
        {"user_id": range(160), "region": np.where(np.arange(160) < 50, "east", "south")}
    )
    prepare(later, users=users[users.user_id.isin(later.user_id)], out=tmp_path / "later")
    found = read_newer_log(setup, later, users)
    assert_same(found, read_newer_log(setup, tmp_path / "later"))
    assert (found.split.test.dataset.users.tokens[150:] == setup.dataset.users.tokens[1]).all()


def test_late_feedback_does_not_reorder_or_split_a_served_slate(setup, tmp_path):
    (tmp_path / "served.csv").write_text(
        "user_id,item_id,timestamp,click,watch_seconds,rating,request_id,position,propensity,step\n"
        "7,003,2024-01-01T10:09:00.000Z,1,20,,a,1,0.5,1\n"
        "7,002,2024-01-01T10:00:00.000Z,0,0,,a,2,0.25,0\n"
        "7,001,2024-01-01T10:05:00.000Z,0,0,,b,1,0.125,0\n"
    )
    timeline = Timeline(*read_newer_log(setup, tmp_path / "served.csv")[:2])
    assert timeline.events.propensity[timeline.rows].tolist() == [0.5, 0.25, 0.125]
    assert timeline.slot[timeline.rows].tolist() == [0, 1, 0]


def test_a_log_that_is_not_newer_is_refused(log, setup):
    with pytest.raises(InputError, match=r"0 of .* are not after 2023-"):
        read_newer_log(setup, log[0].nsmallest(50, "timestamp"))


def test_ties_are_ordered_as_prepare_does(log, later):
    run, tied = (rows[["user_id", "item_id", "timestamp", "click"]] for rows in (log[0], later))
    tied = tied[tied.user_id == tied.user_id.min()].drop_duplicates("item_id")
    tied = tied.assign(timestamp=tied.timestamp.max())
    setup = TrainingSetup(prepare(run, log[1]))
    found = read_newer_log(setup, tied)
    rows = spread(found.split.test.start, found.split.test.end)
    items = found.split.test.dataset.events.item[rows].tolist()
    assert items == prepare(pd.concat([run, tied]), log[1]).events.item[rows].tolist()
    assert items != sorted(items)
    found = read_newer_log(setup, tied, format="movielens")
    assert found.split.test.dataset.items.ids[
        found.split.test.dataset.events.item[rows]
    ].tolist() == [*tied.item_id]


def test_misdated_row_is_rejected(setup, later):
    rows = pd.concat([later, later[:1].assign(timestamp=4_070_908_800)])
    with pytest.raises(InputError, match=r"item_id '0.* on 2099-01-01"):
        read_newer_log(setup, rows)
    assert read_newer_log(setup, rows, end_date="2024-01-01").split.test.event_count == len(later)


def test_log_without_click_values_is_rejected(setup, later):
    for rows in (later[["user_id", "item_id", "timestamp"]], later.assign(click=np.nan)):
        with pytest.raises(InputError, match="needs the column click"):
            read_newer_log(setup, rows)


def test_unknown_items_count_and_missing_reward_columns_withhold_the_reward(log, later, tmp_path):
    run = train(*log, model="random", out=tmp_path, evaluate=False, refit=False)
    is_new = later.item_id < "020"
    later = later.assign(item_id=later.item_id.mask(is_new, "new" + later.item_id))
    later["click"] |= is_new
    items = pd.DataFrame({"item_id": later.item_id[is_new].unique()})
    results = evaluate(run, later.drop(columns="watch_seconds"), items=items)
    values = results.set_index(["model", "metric", "estimator"]).value
    assert values["logging", "ctr", ""] == pytest.approx(later.click.mean())
    assert values["random", "coverage", ""] == 1
    assert not results.metric.str.contains("reward|session_return|concordance").any()
    assert "the log has no watch_seconds" in (tmp_path / "newer_log/report.html").read_text("utf-8")
    assert not (tmp_path / "results.csv").exists()

    found = read_newer_log(run, later)
    assert (found.offered_count, found.missing_columns) == (60, ())
    assert f"{is_new.sum():,} rows name items that the run lacks" in found.notes[1]
    [missing] = read_newer_log(run, later.drop(columns="duration_seconds")).missing_columns
    assert missing.startswith("duration_seconds")


def test_export_is_read_without_the_runs_options(log, tmp_path):
    events = log[0].assign(item_id="é" + log[0].item_id)
    setup = TrainingSetup(prepare(events, encoding="cp1252", decimal=","), "popular")
    (tmp_path / "served.csv").write_text(
        "user_id,item_id,timestamp,click,propensity,model_step\n"
        "7,é003,2024-01-01T10:09:00.000Z,1,0.125,20\n",
        encoding="utf-8",
    )
    test = read_newer_log(setup, tmp_path / "served.csv").split.test
    row = spread(test.start, test.end)[0]
    assert (test.dataset.events.item[row], test.dataset.events.propensity[row]) == (3, 0.125)


def test_numbers_in_profiles_go_into_the_runs_buckets(log, later, tmp_path):
    known = pd.DataFrame({"user_id": [0, 1], "age": [20, 40]})
    setup = TrainingSetup(prepare(*log, known))
    later = later[:2].assign(user_id=[900, 901])
    users = pd.DataFrame({"user_id": [900, 901], "age": [21, 45]})
    prepare(later, users=users, out=tmp_path / "later")
    for data, options in ((later, {"encoding": "utf-8"}), (tmp_path / "later", {})):
        found = read_newer_log(setup, data, users, **options)
        assert found.split.test.dataset.users.tokens[-2:].tolist() == [[0], [1]]
    assert "buckets of age that the run lacks" in read_newer_log(setup, tmp_path / "later").notes[2]
