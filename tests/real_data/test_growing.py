"""A second day of MovieLens, most of whose users are new."""

from benchmarks import growing


def test_growing_is_as_good_as_merging_by_hand_and_better_than_starting_over(shared_data):
    auc = growing.accuracy(shared_data / "movielens_small")

    assert auc["growing"] > auc["merged by hand"] - 0.002
    assert auc["growing"] > auc["starting over"] + 0.005
    assert auc["growing"] > auc["frozen"] + 0.03
