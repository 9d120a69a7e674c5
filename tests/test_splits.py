"""The splits that the commands make."""

import pytest
from datasets import Dataset
from tiny import random_pairs

from trl_cgao.cli.data_options import DataOptions
from trl_cgao.cli.held_out_options import HeldOutOptions
from trl_cgao.data.splits import split_pairs, warn_of_too_few


def pairs_of(**counts):
    rows = (
        row | {"prompt": f"{name} {i}", "stakeholder": name}
        for name, n in counts.items()
        for i, row in enumerate(random_pairs(n))
    )
    return Dataset.from_list(list(rows))


def count(pairs, name):
    return list(pairs["stakeholder"]).count(name)


def test_a_small_stakeholder_gets_twenty_held_out_prompts_or_a_fifth_of_its_own(caplog):
    splits = split_pairs(pairs_of(big=1000, small=120, tiny=30), validation=0.05, test=0.05)
    assert (
        sum(map(len, splits.values())) == len({prompt for own in splits.values() for prompt in own["prompt"]}) == 1150
    )
    for name in ("validation", "test"):
        assert count(splits[name], "small") == 20
        assert 30 < count(splits[name], "big") < 70
    assert count(splits["validation"], "tiny") == 6
    warn_of_too_few(splits["test"], ["big", "small", "tiny"], "the test split")
    assert "Too few prompts in the test split to tell a gain from noise: tiny (" in caplog.text


def test_many_raters_with_a_few_rows_each_keep_their_training_rows():
    splits = split_pairs(pairs_of(**{f"rater{i}": 20 for i in range(50)}), validation=0.05, test=0.05)
    assert len(splits["train"]) > 870


def test_evaluation_finds_the_test_split_of_training(tmp_path):
    pairs_of(big=300, small=60).to_json(file := tmp_path / "pairs.jsonl")
    test = DataOptions(data=[str(file)]).load_pairs()[0]["test"]
    assert HeldOutOptions(data=[str(file)], test_fraction=0.05).load_held_out(None)["prompt"][:] == test["prompt"][:]


@pytest.mark.parametrize("load", [DataOptions.load_pairs, DataOptions.load_prompts])
def test_a_source_with_its_own_splits_is_not_split_again(tmp_path, load):
    for name, size in {"train": 100, "validation": 12, "test": 30}.items():
        pairs_of(**{name: size}).remove_columns("stakeholder").add_column("stakeholder", ["a"] * size).to_json(
            tmp_path / f"{name}.jsonl"
        )
    splits, _ = load(DataOptions(data=[str(tmp_path)]))
    assert {name: len(own) for name, own in splits.items()} == {"train": 100, "validation": 12, "test": 30}
    assert all(prompt.startswith(name) for name, own in splits.items() for prompt in own["prompt"])
