"""A loaded data set holds the file's rows, and its size follows the file's."""

import json
import random
from collections import Counter

import datasets
import numpy as np
import pytest
from scipy.sparse.csgraph import connected_components
from test_data import jsonl
from tiny import dpo_trainer, tiny_tokenizer

from trl_cgao import load_preferences, split_by_prompt
from trl_cgao.data import load, read_preferences
from trl_cgao.data.load import as_dataset, as_table
from trl_cgao.data.prompts import read_prompts
from trl_cgao.trainers.pairs.labels import LABELS, count_labels


def tool_row(name, options, **arguments):
    tool = {"name": name, "parameters": {"properties": {key: {"type": "string"} for key in arguments}}}
    call = {"role": "assistant", "tool_calls": [{"function": {"name": name, "arguments": arguments}}]}
    return {
        "prompt": [{"role": "user", "content": f"{name}?"}],
        "chosen": [call],
        "rejected": [{"role": "assistant", "content": "No idea"}],
        "tools": [tool],
        "chat_template_kwargs": options,
    }


TOOL_ROWS = [tool_row("tide", {"brief": True}, port="Hull"), tool_row("bus", {"language": "fr"}, stop="7")]
# Arrow cannot hold these: two types under one key, two orders of keys, a real null, and numbers that it would change.
MIXED_ROWS = [
    *TOOL_ROWS,
    tool_row("ssh", {}, port=22, wait=0.3, user=None),
    tool_row("scp", {}, wait=1, port=2**70),
]


@pytest.fixture
def saved(tmp_path):
    def saved(rows):
        (file := tmp_path / "rows.jsonl").write_text(jsonl(rows))
        return file

    return saved


def test_tool_calls_come_back_as_the_file_has_them(saved):
    loaded = load_preferences(saved(MIXED_ROWS))
    assert jsonl(loaded) == jsonl(split_by_prompt(loaded, 0, 0)["train"]) == jsonl(MIXED_ROWS)


def test_a_message_whose_content_has_parts_is_not_empty(saved):
    row = TOOL_ROWS[0] | {"prompt": [{"role": "user", "content": [{"type": "text", "text": "Tide?"}]}]}
    assert list(load_preferences(saved([row]))) == [row]


def test_the_trained_text_is_the_templates_of_the_files_row(saved, tiny_neo, tmp_path):
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = (
        "{{ tools | tojson }}{{ brief }}{% for m in messages %}<{{ m.role }}>{{ m.content }}"
        "{{ m.tool_calls | tojson if m.tool_calls }}{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
    )
    loaded = load_preferences(saved(MIXED_ROWS))
    trainer = dpo_trainer(tiny_neo, loaded, tmp_path, trainer_options={"processing_class": tokenizer})
    trainer.train()
    for row, ids in zip(MIXED_ROWS, trainer.train_dataset, strict=True):
        options = {"tools": row["tools"], "tokenize": False, **row["chat_template_kwargs"]}
        expected = tokenizer.apply_chat_template(row["prompt"] + row["chosen"], **options)
        assert tokenizer.decode(ids["prompt_ids"] + ids["chosen_ids"]) == expected


@pytest.mark.parametrize("on_hub", [False, True])
@pytest.mark.parametrize("padded", [False, True])
def test_arrows_padding_is_removed_and_its_json_is_kept(saved, tmp_path, monkeypatch, padded, on_hub):
    rows = TOOL_ROWS if padded else MIXED_ROWS
    dataset = datasets.Dataset.from_list(rows) if padded else load_preferences(saved(rows))
    dataset.to_parquet(file := tmp_path / "rows.parquet")
    monkeypatch.setattr(datasets, "load_dataset", lambda **_: dataset)
    assert list(load_preferences("someone/tools" if on_hub else file)) == rows


def test_a_null_that_columns_point_to_is_no_opinion(tmp_path):
    rows = [{"prompt": "p", "chosen": "c", "rejected": "r", "votes": {"a": a, "b": 1}} for a in (0, None)]
    datasets.Dataset.from_list(rows).to_parquet(file := tmp_path / "rows.parquet")
    loaded = load_preferences(file, columns={"probabilities": {"a": "votes.a", "b": "votes.b"}})
    assert loaded["preferences"] == [row["votes"] for row in rows]


def test_reward_columns_come_back_as_the_file_has_them(saved):
    rows = [
        {"prompt": "p", "answer": 3, "solution": "42", "checks": {"contains": "x"}},
        {"prompt": "q", "answer": 2.5, "solution": 42, "checks": {"longest": 7}},
    ]
    assert jsonl(as_table(read_prompts(saved(rows))[0])) == jsonl(rows)


def test_plain_data_stays_in_arrows_own_types(saved):
    rows = [{"prompt": [{"role": "user", "content": text}], "answer": text} for text in "pq"]
    assert as_table(read_prompts(saved(rows))[0]).features == datasets.Dataset.from_list(rows).features


def rated(count, **more):
    return [{"prompt": "p", "response": str(i), "a": i % 5} | more for i in range(count)]


def test_few_replies_are_all_compared(saved):
    rows, dropped = read_preferences(saved(rated(21)), columns={"ratings": {"a": "a"}})
    assert (len(rows), dropped) == (21 * 20 / 2, {})


@pytest.mark.parametrize("count", [22, 1000])
def test_each_of_many_replies_meets_twenty_whatever_the_files_order(saved, count):
    replies, columns = rated(count), {"ratings": {"a": "a"}}
    rows, dropped = read_preferences(saved(replies), columns=columns)
    pairs = np.array([[int(row["chosen"]), int(row["rejected"])] for row in rows])
    assert Counter(pairs.flat) == dict.fromkeys(range(count), 20)
    assert dropped == {"further pairs of many rated replies": count * (count - 1) / 2 - 10 * count}
    assert [row["preferences"]["a"] for row in rows] == list((np.sign(pairs[:, 0] % 5 - pairs[:, 1] % 5) + 1) / 2)
    compared = np.zeros((count, count))
    compared[*pairs.T] = 1
    assert connected_components(compared, directed=False)[0] == 1
    # Two replies drawn by chance lie a third of the file apart.
    assert np.ptp(pairs, axis=1).mean() / count == pytest.approx(1 / 3, abs=0.03)
    random.Random(0).shuffle(replies)
    assert read_preferences(saved(replies), columns=columns)[0] == rows


def test_a_stakeholder_who_rated_few_of_many_replies_keeps_its_pairs(saved):
    replies = rated(500, b=None)
    for index in (3, 200, 444):
        replies[index]["b"] = index
    rows, _ = read_preferences(saved(replies), columns={"ratings": {"a": "a", "b": "b"}})
    assert sum("b" in row["preferences"] for row in rows) == 3


def test_replies_that_recur_are_compared_with_the_others(saved):
    replies = [reply | {"response": "xy"[i % 2]} for i, reply in enumerate(rated(400, a=1))]
    rows, _ = read_preferences(saved(replies), columns={"ratings": {"a": "a"}})
    assert len(rows) == pytest.approx(2000, rel=0.1)


def test_sparse_labels_are_not_padded(monkeypatch, tiny_neo, tmp_path):
    monkeypatch.setattr(load, "_MOST_NULLS", 1000)
    rows = [{"prompt": "p", "chosen": "c", "rejected": "r", "preferences": {f"s{i % 500}": 0.3}} for i in range(1000)]
    dataset = as_dataset(rows)
    assert list(dataset) == rows
    assert dataset.data.nbytes < len(json.dumps(rows))
    assert count_labels(dataset, "data", []) == {f"s{i}": 2 for i in range(500)}
    trainer = dpo_trainer(tiny_neo, dataset.take(30), tmp_path)
    batch = trainer.data_collator([trainer.train_dataset[0]])
    assert batch[LABELS][0].tolist() == pytest.approx([0.3] + [np.nan] * 29, nan_ok=True)


def test_a_table_of_prompts_has_a_limited_number_of_columns(saved):
    with pytest.raises(ValueError, match="more than 1,000 columns"):
        read_prompts(saved([{"prompt": "p", f"key {i}": 1} for i in range(1001)]))
