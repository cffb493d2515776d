from collections import Counter

import pytest

from gymwright import GymwrightError
from gymwright.trl import Mix, OpenRewardSpec
from tests.support.lab import EVENTS, Exam, Lab


def with_tasks(*tasks):
    return type(
        "Listed", (Lab,), {"list_tasks": classmethod(lambda cls, split: [{"id": 0} | t for t in tasks])}
    )


def test_construction_does_no_io_and_checks_its_arguments():
    assert OpenRewardSpec("missing.py", num_tasks=3).reward_funcs is OpenRewardSpec(Lab).reward_funcs
    for options in (
        {"num_tasks": 1, "indices": [0]},
        {"reward": "mean"},
        {"group_size": 0},
        {"num_tasks": -1},
    ):
        with pytest.raises(ValueError, match=next(iter(options))):
            OpenRewardSpec(Lab, **options)


def test_rows_and_caching(place, make_spec):
    spec = make_spec(place(Lab), indices=[5, 0, 5])
    assert spec.train_dataset is spec.train_dataset and spec.environment_factory is spec.environment_factory
    assert spec.train_dataset[0] == {
        "prompt": [{"role": "user", "content": ""}],
        "task_index": 5,
        "id": "train-5",
    }
    assert EVENTS.count("setup") == EVENTS.count("teardown") == 2  # one probe for each distinct task
    assert len(make_spec(place(Lab), num_tasks=99).train_dataset) == 8


@pytest.mark.parametrize("options", [{"indices": [8]}, {"split": "dev"}, {"num_tasks": 0}])
def test_a_selection_of_nothing_is_a_clear_error(place, make_spec, options):
    with pytest.raises(GymwrightError, match=r"no (task|split)"):
        _ = make_spec(place(Lab), **options).train_dataset


@pytest.mark.parametrize(
    "values",
    [
        [1, "1", "two", None, [3], {"a": 4}, True, "null"],
        [[1], "ab"],
        [["x"], "ab"],
        [{"a": 1}, {"a": "x"}],
        [{"a": 1}, {"b": 2}],
        [[1, "a"], []],
        [{}, {}],
        [0.123456789012, "x"],
        [True, 2],
        [1.5, None, 2],
    ],
    ids=str,
)
def test_fields_of_any_type_read_back_as_they_were(place, make_spec, values):
    dataset = make_spec(place(with_tasks(*({"answer": value} for value in values)))).train_dataset
    assert [row["answer"] for row in dataset] == values


def test_an_integer_too_large_for_arrow_becomes_its_digits(make_spec):
    dataset = make_spec(with_tasks({"answer": 2**70}, {"answer": 1})).train_dataset
    assert [row["answer"] for row in dataset] == [str(2**70), 1]


def test_fields_that_trl_would_misread_are_renamed(place, make_spec):
    task = {"image": "python:3", "task_image": "kept", "environment": "prod", "task_spec": 1, "prompt": "raw"}
    spec = make_spec(place(with_tasks(task)))
    [row] = spec.train_dataset
    assert not {"image", "environment", "task_spec"} & row.keys()
    assert (row["task_task_image"], row["task_image"], row["task_environment"]) == (
        "python:3",
        "kept",
        "prod",
    )
    assert spec.environment_factory().reset(**row) == "Task 0"


def test_one_factory_plays_the_training_and_the_evaluation_set(place, make_spec):
    target = place(Lab)
    train, test = make_spec(target), make_spec(target, split="test")
    adapter = train.environment_factory()
    assert [adapter.reset(**spec.train_dataset[2]) for spec in (test, train)] == [
        "Task test-2",
        "Task train-2",
    ]


def test_a_mix_holds_its_shares_in_every_stretch(make_spec):
    specs = {"lab": make_spec(Lab), "exam": make_spec(Exam, num_tasks=2)}
    assert Counter(Mix(specs).train_dataset["environment"]) == {"lab": 8, "exam": 2}
    rows = Mix(specs, {"lab": 1, "exam": 3}, size=16).train_dataset.to_list()
    for first in range(0, 16, 4):
        assert Counter(row["environment"] for row in rows[first : first + 4]) == {"lab": 1, "exam": 3}
    assert Counter(row["task_index"] for row in rows if row["environment"] == "exam") == {0: 6, 1: 6}
    for weights in ({"lab": 1}, {"lab": 1, "exam": 0}):
        with pytest.raises(ValueError, match="weight"):
            Mix(specs, weights)
