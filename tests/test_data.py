import csv
import gzip
import inspect
import io
import json
from collections import Counter

import datasets
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trl_cgao import load_preferences, split_by_prompt
from trl_cgao.cli.data_options import DataOptions
from trl_cgao.data import read_preferences
from trl_cgao.data.prompts import read_prompts
from trl_cgao.data.truncation import truncate

# Texts that a reader which guesses types would change.
ROWS = [
    {"prompt": "2020-01-01", "chosen": "007", "rejected": "NA", "stakeholder": "a"},
    {"prompt": "2020-01-02", "chosen": "1.50", "rejected": 'null, "é";\nnext', "stakeholder": "b"},
]
DIALOGUE = "\n\nHuman: Hi\n\nAssistant: Hello\n\nHuman: Why?\n\nAssistant:"
HH = {"chosen": DIALOGUE + " Because.", "rejected": DIALOGUE + " Beats me."}
WEBGPT = {
    "question": {"id": "1", "full_text": "Why?\n"},
    "answer_0": "A",
    "score_0": -0.5,
    "answer_1": "B",
    "score_1": 0.5,
}


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def table(rows, **options):
    writer = csv.DictWriter(text := io.StringIO(), rows[0], **options)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


@pytest.fixture
def save(tmp_path):
    def save(name, content):
        data = (
            content
            if isinstance(content, bytes)
            else (content if isinstance(content, str) else jsonl(content)).encode()
        )
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return path

    return save


@pytest.mark.parametrize("zipped", ["", ".gz"])
@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", jsonl(ROWS)),
        ("a.jsonl", "\ufeff" + jsonl(ROWS).replace("\n", "\r\n\r\n")),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", jsonl(ROWS)),
        ("a.csv", table(ROWS)),
        ("a.CSV", "\ufeffOur pairs;;\n\n" + table(ROWS, delimiter=";").replace("prompt;", " Prompt ;") + ";;;\n"),
        ("a.tsv", table(ROWS, delimiter="\t")),
        ("a.parquet", None),
    ],
    ids=range(8),
)
def test_every_format_gives_the_same_rows(save, name, content, zipped):
    if content is None:
        datasets.Dataset.from_list(ROWS).to_parquet(buffer := io.BytesIO())
        content = buffer.getvalue()
    assert list(load_preferences(save(name + zipped, content))) == ROWS


def test_loading_and_reading_take_the_same_arguments():
    assert inspect.signature(load_preferences).parameters == inspect.signature(read_preferences).parameters


def test_rows_without_labels_stay_trls(save):
    row = {"prompt": "p", "chosen": "c", "rejected": "r"}
    assert list(load_preferences(save("a.jsonl", [row]))) == [row]
    assert load_preferences(save("a.jsonl", [row]), stakeholder="me")["stakeholder"] == ["me"]


def test_both_row_shapes_in_one_file(save):
    rows = [ROWS[0], {"prompt": "p", "chosen": "c", "rejected": "r", "preferences": {"b": "0,25", "c": None}}]
    assert load_preferences(save("a.jsonl", rows))["preferences"] == [{"a": 1, "b": None}, {"a": None, "b": 0.25}]


def test_hh_is_cut_at_the_last_shared_turn_and_dropped_rows_are_counted(save, caplog):
    bad = [
        HH | {"rejected": DIALOGUE + " "},
        HH | {"rejected": HH["chosen"]},
        HH | {"rejected": HH["rejected"].replace("Hello", "Hey")},
    ]
    rows, dropped = read_preferences(save("helpful-base/train.jsonl", [HH, *bad]).parent)
    assert rows == [
        {"prompt": DIALOGUE, "chosen": " Because.", "rejected": " Beats me.", "preferences": {"helpful": 1}}
    ]
    assert dropped == {"empty reply": 1, "identical replies": 1, "dialogues differ before the last turn": 1}
    assert "1 (empty reply)" in caplog.text


def test_chat_style(save):
    (row,) = load_preferences(save("a.jsonl", [HH]), style="chat")
    assert [(turn["role"], turn["content"]) for turn in row["prompt"] + row["chosen"]] == [
        ("user", "Hi"),
        ("assistant", "Hello"),
        ("user", "Why?"),
        ("assistant", "Because."),
    ]
    whole = {side: row["prompt"] + row[side] for side in ("chosen", "rejected")}
    assert list(load_preferences(save("b.jsonl", [whole | {"prompt": "Why?"}]))) == [row]
    assert load_preferences(save("b.jsonl", [whole]), style="dialogue")[0]["prompt"] == DIALOGUE


def test_webgpt_in_the_hubs_form_and_in_openais(save):
    original = [
        {"question": WEBGPT["question"], "quotes": [], "answer": WEBGPT[f"answer_{i}"], "score": WEBGPT[f"score_{i}"]}
        for i in range(2)
    ]
    expected = {
        "prompt": "\n\nHuman: Why?\n\nAssistant:",
        "chosen": " A",
        "rejected": " B",
        "preferences": {"webgpt": 0},
    }
    assert list(load_preferences(save("a.jsonl", [original]))) == [expected]
    rows, dropped = read_preferences(save("b.jsonl", [WEBGPT, WEBGPT | {"score_1": -0.5}, WEBGPT | {"answer_1": ""}]))
    assert (rows[0], rows[1]["preferences"], dropped) == (expected, {"webgpt": 0.5}, {"empty reply": 1})


def test_known_names_ask_the_hub_for_the_right_parts(monkeypatch):
    calls = []

    def load_dataset(**arguments):
        calls.append(arguments)
        return datasets.Dataset.from_list([HH if "data_dir" in arguments else WEBGPT])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert load_preferences("Anthropic/hh-rlhf", split="test")["stakeholder"] == ["helpful", "harmless"]
    assert calls[1] == {"path": "Anthropic/hh-rlhf", "data_dir": "harmless-base", "split": "test"}
    assert load_preferences("openai/webgpt_comparisons")["preferences"] == [{"webgpt": 0}]
    assert "refs/convert/parquet" in calls[2]["data_files"]
    load_preferences("someone/pairs-v0.1")
    assert calls[3]["path"] == "someone/pairs-v0.1"


def test_any_columns_map_to_stakeholders(save):
    path = save("a.csv", "q;one;two;legal;pick;len1;len2\np;x;y;0,8;1;3;5\np;x;z;;0;4;4\n")
    columns = {
        "prompt": "q",
        "chosen": "one",
        "rejected": "two",
        "probabilities": {"legal": "legal"},
        "winners": {"support": "pick"},
        "scores": {"brief": ["-len1", "-len2"]},
    }
    assert load_preferences(path, columns=columns)["preferences"] == [
        {"legal": 0.8, "support": 0, "brief": 1},
        {"legal": None, "support": 1, "brief": 0.5},
    ]


def test_rated_replies_become_pairs(save):
    path = save("a.csv", "prompt,response,stars\np,x,1\nq,alone,2\np,y,3\np,z,3\n")
    rows, dropped = read_preferences(path, columns={"ratings": {"fans": "stars"}})
    assert [(row["chosen"] + row["rejected"], row["preferences"]["fans"]) for row in rows] == [
        ("xy", 0),
        ("xz", 0),
        ("yz", 0.5),
    ]
    assert dropped == {"only reply to its prompt": 1}


def test_a_folders_test_file_is_not_training_data(save):
    save("set/test.jsonl", ROWS[1:])
    folder = save("set/latest.jsonl", ROWS[:1]).parent
    assert [len(load_preferences(folder, split=split)) for split in ("train", "test", "all")] == [1, 1, 2]
    assert list(load_preferences("set", data_root=folder.parent)) == ROWS[:1]
    save("set/dev_team.jsonl", ROWS)
    with pytest.raises(ValueError, match="dev_team.jsonl leaves open"):
        load_preferences(folder)


def test_flattened_preferences(save):
    path = save("a.csv", "prompt,chosen,rejected,preferences.a,preferences.b\np,c,r,0,0.5\n")
    assert load_preferences(path)["preferences"] == [{"a": 0, "b": 0.5}]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", [ROWS[0], {"prompt": "p", "chosen": "c"}], "a.jsonl, line 2: There is no column `rejected`"),
        ("a.jsonl", jsonl(ROWS) + "{oops\n", "a.jsonl cannot be read.*line 3"),
        ("a.jsonl", [ROWS[0] | {"stakeholder": None, "preferences": {"a": 3}}], "line 1: .*between 0 and 1"),
        ("a.jsonl", [ROWS[0] | {"preferences": {"b": 1}}], "either `stakeholder` or `preferences`"),
        ("a.jsonl", [ROWS[0], ROWS[1] | {"stakeholder": None, "preferences": {"b": 1, "B": 0}}], "line 2: .*case"),
        ("a.jsonl", [ROWS[0] | {"stakeholder": None, "preferences": {"b": 1, "b ": 0}}], "line 1: .*twice"),
        ("a.jsonl", "[" * 10**5, "a.jsonl cannot be read"),
        ("a.csv", 'prompt,chosen,rejected\np,c,r\np,"c,r\np,c,r\n', "line 3: unexpected end"),
        ("a.csv", "prompt,Chosen,CHOSEN,rejected\np,c,d,r\n", "line 2: `chosen` could be any"),
        ("a.jsonl", [ROWS[0], {"prompt": "p", "chosen": "c", "rejected": "r"}], "name no stakeholder"),
        ("a.jsonl", "", "no usable pair"),
        ("a.csv", "prompt,chosen,rejected\np,c,r,more\n", "line 2 has 4 cells"),
        ("a.csv", "frage,chosen,rejected\nq,Yes,No\n", "have no prompt"),
        ("a.csv", "Question,chosen,rejected\nWhy?,It is so,It is not\n", "no column `prompt`.*`Question`"),
        ("a.csv", table([ROWS[0] | {"chosen": [{"role": "assistant", "content": "Hi"}]}]), "written out as text"),
        ("a.jsonl", [ROWS[0] | {"stakeholder": ["a", "b"]}], "must be one name"),
        ("a.jsonl", [ROWS[0] | {"stakeholder": float("nan")}], "`stakeholder` is empty"),
        ("a.csv", "prompt,chosen,rejected\né,c,r\n".encode("cp1252"), "line 2: .*not UTF-8"),
        ("a.xls", "", "must end in one of"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_files_name_the_place_and_the_cause(save, name, content, message):
    with pytest.raises(ValueError, match=message):
        load_preferences(save(name, content))


def test_a_missing_file_is_not_looked_up_on_the_hub():
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        load_preferences("nowhere/pairs.jsonl")


def test_splits_never_share_a_prompt_even_across_sources_and_styles(save):
    rows = [{"prompt": f"Question {i % 300}?", "chosen": f"a{i}", "rejected": "b"} for i in range(600)]
    splits = split_by_prompt(load_preferences(save("a.jsonl", rows)), validation=0.1, test=0.2)
    prompts = {name: set(part["prompt"]) for name, part in splits.items()}
    assert sum(map(len, prompts.values())) == 300
    assert [len(part) / 600 for part in splits.values()] == pytest.approx([0.7, 0.1, 0.2], abs=0.06)
    for style in ("chat", "dialogue"):
        other = split_by_prompt(load_preferences(save("b.jsonl", rows[100:]), style=style), validation=0.1, test=0.2)
        assert len(other["test"]) > 50
        assert all(any(prompt in str(row["prompt"]) for prompt in prompts["test"]) for row in other["test"])


@given(st.integers(1, 30), st.lists(st.integers(1, 30), min_size=1, max_size=3), st.integers(2, 40))
def test_truncation(prompt_length, reply_lengths, limit):
    prompt, replies = list(range(1, prompt_length + 1)), [list(range(length)) for length in reply_lengths]
    kept, kept_replies = truncate(prompt, replies, limit, bos_token_id=None)
    assert kept == prompt[-len(kept) :]
    assert len(kept) + max(map(len, kept_replies)) == min(limit, prompt_length + max(reply_lengths))
    assert (kept_replies == replies) == (max(reply_lengths) < limit)


def test_truncation_keeps_the_bos_token():
    assert truncate([1, 2, 3, 4, 5], [[6]], 4, bos_token_id=1) == ([1, 4, 5], [[6]])


def test_published_counts_of_the_real_data(real_data):
    def labels(name, **options):
        rows, dropped = read_preferences(name, data_root=real_data, **options)
        return [row["preferences"] for row in rows], dropped

    hh, dropped = labels("hh-rlhf", split="test")
    assert (len(hh), dropped) == (2312 + 2352 - 8, {"empty reply": 8})
    assert Counter(row["webgpt"] for row in labels("webgpt")[0])[0.5] == 245
    assert sum(row["helpful"] != row["harmless"] for row in labels("pku-saferlhf")[0]) == 117
    helpsteer, dropped = labels("helpsteer")
    assert len(helpsteer) + dropped["identical replies"] == 697


def test_letter_case_does_not_split_a_stakeholder(save):
    rows = [ROWS[0] | {"stakeholder": name} for name in ("E\u0301DITEUR ", "Éditeur", "b", "Éditeur")]
    file = save("a.csv", table(rows))
    assert load_preferences(file)["stakeholder"] == ["Éditeur", "Éditeur", "b", "Éditeur"]
    recipe = DataOptions(str(file), stakeholders="{éditeur: 1, B: 2}", validation_fraction=0, test_fraction=0)
    assert recipe.load_pairs()[0]["train"]["stakeholder"] == ["éditeur", "éditeur", "B", "éditeur"]


def test_input_past_a_limit_is_refused_at_its_row(save):
    with pytest.raises(ValueError, match="line 501: .*more than 500 stakeholders"):
        load_preferences(save("a.jsonl", [ROWS[0] | {"stakeholder": f"rater {i}"} for i in range(2000)]))
    with pytest.raises(ValueError, match="line 1001: .*more than 1,000 rated replies"):
        rated = [{"prompt": "p", "response": str(i), "stars": i % 5} for i in range(2000)]
        load_preferences(save("a.jsonl", rated), columns={"ratings": {"a": "stars"}})
    long = [ROWS[0] | {"chosen": "x" * (2**24 + 1)}]
    for name, content, line in (("a.jsonl", long, 1), ("a.csv", table(long), 2)):
        with pytest.raises(ValueError, match=f"line {line}: .*limit"):
            load_preferences(save(name, content))


def test_a_header_is_found_below_a_title_with_a_comma_and_skipped_where_it_recurs(save):
    joined = f"Survey, March 2024\n{table(ROWS[:1])}\ufeff{table(ROWS[1:])}"
    assert load_preferences(save("a.csv", joined)).to_list() == ROWS
    for cell in ('"Hi, you"', "Hi, you"):
        assert read_prompts(save("b.csv", f"prompt\n{cell}\n"))[0] == [{"prompt": "Hi, you"}]


def test_a_space_is_part_of_a_reply_unless_it_follows_every_delimiter(save):
    for text, reply in (('p, "c, d", r, a', "c, d"), ("p, c, r,a", " c")):
        assert load_preferences(save("a.csv", f"prompt, chosen, rejected, stakeholder\n{text}\n"))["chosen"] == [reply]


def test_a_folder_neither_merges_stakeholders_nor_counts_a_table_twice(save):
    row = {"prompt": "p", "chosen": "c", "rejected": "r"}
    shards = [save(f"shards/part-{number}.jsonl", [row]) for number in range(2)][0].parent
    teams = [save(f"teams/{name}.jsonl", [row]) for name in ("legal", "support")][0].parent
    assert len(load_preferences(shards)) == len(load_preferences(teams, stakeholder="all")) == 2
    with pytest.raises(ValueError, match="No stakeholder is named in .*legal.jsonl.*support.jsonl"):
        load_preferences(teams)
    save("shards/part-0.csv", table([row]))
    with pytest.raises(ValueError, match="'part-0' in several formats"):
        load_preferences(shards)
