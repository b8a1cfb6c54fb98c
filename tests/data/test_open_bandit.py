import numpy as np
import pytest

from morec_jax import InputError, prepare

HEADER = (
    ",timestamp,item_id,position,click,propensity_score,"
    "user_feature_0,user_feature_1,user_feature_2,user_feature_3,user-item_affinity_0\n"
)
ROWS = (
    "0,2020-03-01 00:00:01.250000+00:00,2,1,0,0.5,aa,bb,cc,dd,0.0\n"
    "1,2020-03-01 00:00:01.250000+00:00,0,2,1,0.25,aa,bb,cc,dd,0.0\n"
    "2,2020-03-01 00:00:09.000000+00:00,1,3,0,0.125,aa,bb,cc,ee,1.0\n"
)


@pytest.fixture
def campaign(tmp_path):
    (tmp_path / "men.csv").write_text(HEADER + ROWS)
    items = ",item_id,item_feature_0,item_feature_1\n0,0,-0.5,x\n1,1,0.5,x\n2,2,1.5,y\n3,3,0.1,y\n"
    (tmp_path / "item_context.csv").write_text(items)
    return tmp_path


def test_each_page_view_is_a_user_with_its_profile(campaign):
    dataset = prepare(campaign, format="open_bandit")
    events, order = dataset.events, np.argsort(dataset.events.position)
    assert sorted(np.diff(events.user_offsets)) == [1, 2] and len(dataset.items) == 4
    assert dataset.items.ids[events.item[order]].tolist() == [2, 0, 1]
    assert events.propensity[order].tolist() == [0.5, 0.25, 0.125]
    assert events.click[order].tolist() == [0, 1, 0]
    assert all(column.startswith("user_feature") for column, _ in dataset.users.vocabulary)


def test_a_bad_propensity_names_its_line(campaign):
    (campaign / "men.csv").write_text(HEADER + ROWS.replace("0.125", "7"))
    with pytest.raises(InputError, match="line 4: propensity_score '7'"):
        prepare(campaign, format="open_bandit")
