"""Slips in a stakeholder's name do not make a new stakeholder."""

import subprocess
import sys
from collections import Counter

import pytest
from datasets import Dataset

from trl_cgao import Stakeholder
from trl_cgao.data.names import check_no_stray_name
from trl_cgao.data.rows import labels_of
from trl_cgao.names import clean_name
from trl_cgao.trainers.pairs.labels import find_stakeholders


def pairs_of(**counts):
    names = Counter(counts).elements()
    return Dataset.from_list([{"prompt": "p", "chosen": "c", "rejected": "r", "stakeholder": name} for name in names])


def names_found(train, held_out=None, given=None):
    return [stakeholder.name for stakeholder in find_stakeholders(given, train, held_out)]


@pytest.mark.parametrize(
    "name",
    [
        "\ufefflegal team",
        "\x1b[1;31mlegal team\x1b[0m",
        "le\u200bgal\u00a0team\u2060",
        "le\u00adgal \t\n team ",
        "\u202elegal \u200d team\ufe0f",
        "le\x1f\x00gal\x1b te\x9bam\x7f\u3164",
    ],
    ids=ascii,
)
def test_invisible_characters_are_no_part_of_a_name(name):
    assert clean_name(name) == Stakeholder(name).name == "legal team"
    assert labels_of({"stakeholder": name}) == labels_of({"preferences": {name: 1}}) == {"legal team": 1}
    assert names_found(pairs_of(**{name: 1, "legal team": 1})) == ["legal team"]


def test_visible_names_stay_as_they_are():
    names = ["Éditeur", "法务", "R&D (EU)", "فريق", "हिन्दी"]
    assert list(map(clean_name, names)) == names


def test_an_invisible_name_is_an_empty_one():
    with pytest.raises(ValueError, match="non-empty"):
        Stakeholder("\u200b")
    with pytest.raises(ValueError, match="`stakeholder` is empty"):
        labels_of({"stakeholder": "\u200b"})
    with pytest.raises(ValueError, match="no stakeholder's name"):
        labels_of({"preferences": {"\u200b": 1}})


def test_a_stakeholder_is_made_without_heavy_imports():
    script = "import sys, trl_cgao; trl_cgao.Stakeholder('a'); assert not {'torch', 'datasets'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_stray_name_is_refused_in_any_split_unless_it_is_listed():
    message = "'leagl' has only 1 row.*misspelling of 'legal', which has 30 rows.*`stakeholders`"
    with pytest.raises(ValueError, match=message):
        names_found(stray := pairs_of(legal=30, support=30, leagl=1))
    splits = {"train": pairs_of(legal=28, support=28), "test": pairs_of(legal=2, leagl=1)}
    with pytest.raises(ValueError, match=message):
        names_found(splits["train"], splits)
    with pytest.raises(ValueError, match="Unknown stakeholder 'leagl'.*misspelling of 'legal'"):
        names_found(stray, given=["legal", "support"])
    assert names_found(stray, given=["legal", "support", "leagl"]) == ["legal", "support", "leagl"]


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({"legal": 6, "support": 6, "suport": 1}, "'suport' has only 1 row.*'support'"),
        ({"legal": 400, "Legl": 12}, "'Legl' has only 12 rows.*'legal'"),
        ({"legal team": 40, "legal_team": 2}, "'legal_team' has only 2 rows.*'legal team'"),
        ({"legal": 100, "support": 100, "n/a": 3}, r"'n/a' has only 3 rows.*stakeholder\. Correct"),
        ({"legal": 20, "ｌｅｇａｌ": 19}, "letter case or width"),
        ({"legal": 20, "Legal": 19}, r"'legal' \(20 rows\) and 'Legal' \(19 rows\).*letter case"),
    ],
)
def test_slips_are_refused(counts, message):
    with pytest.raises(ValueError, match=message):
        names_found(pairs_of(**counts))


@pytest.mark.parametrize(
    "counts",
    [
        {"big": 400, "small": 40},
        {"female": 400, "male": 40},
        {"group 1": 4000, "group 2": 40},
        {"group1": 30, "group2": 3},
        {"team a": 4000, "team b": 40},
        {"legal": 2, "support": 1},
        {"legal": 1},
        {f"rater {number}": 1 + 60 // number for number in range(1, 100)},
    ],
    ids=lambda counts: next(iter(counts)),
)
def test_small_groups_are_stakeholders(counts):
    check_no_stray_name(Counter(counts), "the data")
