"""Nothing in a file is lost in silence: each form gives the clean file's rows, or a message that names the cause."""

import csv
import datetime
import gzip
import io
import json
import re
import zipfile
from pathlib import Path

import datasets
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_data import HH, ROWS, jsonl, table

from trl_cgao import limits, load_preferences
from trl_cgao.data import read_preferences
from trl_cgao.data.delimited import delimited_records
from trl_cgao.data.prompts import holds_pairs, read_prompts
from trl_cgao.trainers.pairs.labels import find_stakeholders

PAIR = {"prompt": "p", "chosen": "c", "rejected": "r"}
HEADER = ["prompt", "chosen", "rejected", "stakeholder"]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, content, encoding="utf-8"):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes((content if isinstance(content, str) else jsonl(content)).encode(encoding))
    return path


def workbook(*rows, edit=lambda sheet: None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    edit(book.active)
    book.save("a.xlsx")
    return "a.xlsx"


def labels(source, **options):
    return [row["preferences"] for row in read_preferences(source, **options)[0]]


def prompts(source, **options):
    return [row["prompt"] for row in read_prompts(source, **options)[0]]


@pytest.mark.parametrize("column", ["team", "stakeholders", "Équipe", ""])
def test_a_table_without_stakeholders_may_not_have_unread_columns(column):
    file = write("a.csv", f"prompt,chosen,rejected,{column}\nq,a,b,legal\nr,a,b,support\n")
    column = column or "column 4"
    with pytest.raises(ValueError, match=f"line 2: .*`{column}`.*`columns"):
        load_preferences(file)
    assert labels(file, columns={"stakeholder": column}) == [{"legal": 1}, {"support": 1}]
    assert labels(file, ignore_columns=[column]) == [{"default": 1}] * 2
    assert prompts(file) == ["q", "r"]


def test_trls_data_sets_load_once_their_stakeholder_is_named(caplog):
    question = [{"role": "user", "content": "Why?"}]
    replies = {side: [{"role": "assistant", "content": side}] for side in ("chosen", "rejected")}
    file = write("a.jsonl", [{side: question + replies[side] for side in replies} | {"id": "x", "score_chosen": 8.0}])
    with pytest.raises(ValueError, match="`id`, `score_chosen`.*stakeholder=.everyone."):
        load_preferences(file)
    assert list(load_preferences(file, stakeholder="all")) == [{"prompt": question, **replies, "stakeholder": "all"}]
    assert "nothing reads the columns `id`, `score_chosen`" in caplog.text


def test_empty_columns_and_row_numbers_are_not_unread_data(caplog):
    assert list(load_preferences(write("a.csv", ",prompt,chosen,rejected,notes,,\n0,p,c,r,,,\n"))) == [PAIR]
    assert not caplog.text


@pytest.mark.parametrize(
    "cells", [{"preference": {"legal": 0}}, {"Preference": 0}, {"preference.legal": "0"}, {"votes": {"legal": 0}}]
)
@pytest.mark.parametrize(("named", "options"), [({}, {}), ({"stakeholder": "a"}, {}), ({}, {"stakeholder": "a"})])
def test_misnamed_labels_are_never_taken_for_a_vote_for_chosen(cells, named, options):
    with pytest.raises(ValueError, match=f"line 2: .*`{next(iter(cells))}`, which looks like `preferences`"):
        load_preferences(write("a.jsonl", [PAIR | named, PAIR | named | cells]), **options)


def test_columns_beside_the_labels_are_only_reported(caplog):
    others = {"reference": "x", "stakeholder_id": 3, "meta": {"turn": 2}}
    assert labels(write("a.jsonl", [PAIR | {"stakeholder": "a"} | others])) == [{"a": 1}]
    assert "`reference`, `stakeholder_id`, `meta`" in caplog.text


def test_a_nested_record_has_unread_columns_too():
    file, columns = write("a.jsonl", [{"x": PAIR | {"team": "a"}}]), {role: f"x.{role}" for role in PAIR}
    with pytest.raises(ValueError, match="`x.team`"):
        load_preferences(file, columns=columns)
    assert labels(file, columns=columns, ignore_columns=["x.team"]) == [{"default": 1}]
    assert holds_pairs(file, columns=columns, stakeholder="a")


@pytest.mark.parametrize("read", [read_prompts, lambda file, **more: read_preferences(file, stakeholder="a", **more)])
@pytest.mark.parametrize(
    "content",
    [
        "task,chosen,rejected\nWhy?,It is so,It is not\n",
        "task,chosen,rejected\nWhy?,Yes,No\n",
        "prompt,task,chosen,rejected\n,Why?,Yes,No\n",
    ],
)
def test_a_prompt_in_another_column_is_not_thrown_away(read, content):
    with pytest.raises(ValueError, match="`task`.*`columns"):
        read(file := write("a.csv", content))
    assert read(file, columns={"prompt": "task"})[0][0]["prompt"] == "Why?"


def test_whole_texts_without_a_prompt_still_load():
    whole = {"chosen": "The sky is blue", "rejected": "The sky is green"}
    assert prompts(write("a.jsonl", [whole | {"id": 1, "question": "The sky"}])) == ["The sky is"]
    assert labels(write("helpful-base/a.jsonl", [HH | {"source": "web"}])) == [{"helpful": 1}]
    with pytest.raises(ValueError, match="line 2: .*only one has `prompt`"):
        load_preferences(write("a.jsonl", [PAIR, whole]))


def test_a_text_prompt_stays_beside_replies_of_several_turns():
    turns = [{"role": "assistant", "content": "Wait."}, {"role": "tool", "content": "7"}]
    replies = {side: [*turns, {"role": "assistant", "content": side}] for side in ("chosen", "rejected")}
    (row,) = load_preferences(write("a.jsonl", [PAIR | replies]), style="chat")
    assert row == {"prompt": [{"role": "user", "content": "p"}], **replies}


def test_a_data_set_given_to_a_trainer_follows_the_same_rule(caplog):
    def find(row):
        return [one.name for one in find_stakeholders(None, datasets.Dataset.from_list([row]), None)]

    with pytest.raises(ValueError, match=r"no column `prompt`.*rename_column\('task', 'prompt'\)"):
        find({"task": "Why?", "chosen": "It is so", "rejected": "It is not", "stakeholder": "a"})
    for column in ("Stakeholder", "stakeholders", "preference"):
        with pytest.raises(ValueError, match=f"`{column}`, which looks like"):
            find(PAIR | {column: "a"})
    assert find(HH | {"team": "a"}) == ["default"]
    assert "nothing reads the column `team`" in caplog.text


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ({"winners": {"any": "pick"}}, [1, 0]),
        ({"probabilities": {"any": "pick"}}, [0, 1]),
        ({"scores": {"any": ["pick", "half"]}}, [0, 1]),
    ],
)
@pytest.mark.parametrize("column", ["stakeholder", "team"])
def test_with_one_judgement_a_row_the_label_is_that_rows_stakeholders(kind, expected, column):
    file = write("a.csv", f"prompt,chosen,rejected,pick,half,{column}\nq,x,y,0,0.5,legal\nq,x,y,1,0.5,support\n")
    assert labels(file, columns={"stakeholder": column} | kind) == [{"legal": expected[0]}, {"support": expected[1]}]


def test_ratings_are_compared_within_each_stakeholder():
    rows = "q,x,1,legal\nq,x,5,support\nq,y,2,LEGAL\nq,y,4,support\nq,z,3,sales\n"
    file, columns = write("a.csv", f"prompt,response,stars,stakeholder\n{rows}"), {"ratings": {"any": "stars"}}
    assert labels(file, columns=columns) == [{"legal": 0}, {"support": 1}]
    with pytest.raises(ValueError, match="line 2: `stakeholder` is empty"):
        labels(write("a.csv", "prompt,response,stars,stakeholder\nq,x,1,\n"), columns=columns)


def test_a_stakeholder_beside_several_labels_is_ambiguous():
    file = write("a.jsonl", [PAIR | {"stakeholder": "ann", "x": 0, "y": 1}])
    columns = {"winners": {"a": "x", "b": "y"}}
    with pytest.raises(ValueError, match="could belong to.*ignore_columns"):
        labels(file, columns=columns)
    assert labels(file, columns=columns, ignore_columns=["stakeholder"]) == [{"a": 1, "b": 0}]
    with pytest.raises(ValueError, match="either `stakeholder` or `preferences`"):
        labels(write("a.jsonl", [PAIR | {"stakeholder": "ann", "preferences.a": 0}]))


def test_records_may_have_different_keys():
    with pytest.raises(ValueError, match="line 2: .*`team`"):
        load_preferences(write("a.jsonl", [ROWS[0], PAIR | {"team": "b"}]))
    loaded = load_preferences(write("a.jsonl", [ROWS[0], PAIR | {"Stake\u200bholder ": "b", "margin": 2}]))
    assert (loaded["stakeholder"], loaded["margin"]) == (["a", "b"], [0, 2])


@pytest.mark.parametrize("cells", ['"chosen": "again"', '"preferences": {"chosen": 1, "chosen": 0}'])
def test_a_repeated_key_is_refused(cells):
    with pytest.raises(ValueError, match="line 2.*'chosen' more than once"):
        load_preferences(write("a.jsonl", jsonl([PAIR]) + json.dumps(PAIR)[:-1] + f", {cells}}}"))


def test_a_folder_is_read_whole():
    write("set/a.csv", table(ROWS[:1]))
    write("set/b.ndjson", ROWS[1:])
    for name in ("README.md", "LICENSE", ".DS_Store", ".git/config", "~$a.xlsx", "Thumbs.db", "docs/notes.md"):
        write(f"set/{name}", "no data")
    assert list(load_preferences("set")) == ROWS


@pytest.mark.parametrize(("name", "shown"), [("more/b.csv", "more/"), ("b.xls", "b.xls"), ("b.csv.zip", "b.csv.zip")])
@pytest.mark.parametrize("first", ["a.jsonl", "helpful-base/train.jsonl"])
def test_what_a_folder_holds_and_is_not_read_is_refused_by_name(first, name, shown):
    write(f"set/{first}", [HH])
    write(f"set/{name}", table(ROWS))
    for read in (read_preferences, read_prompts):
        with pytest.raises(ValueError, match=rf"also holds \['{shown}'\]"):
            read("set")


def test_files_beside_hh_rlhfs_parts_are_read():
    write("set/helpful-base/train.jsonl", [HH])
    write("set/red-team-attempts/attempts.jsonl", [{"transcript": "…"}])
    write("set/ours.jsonl", ROWS[:1])
    assert labels("set") == [{"helpful": 1}, {"a": 1}]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "utf-8-sig"])
@pytest.mark.parametrize(("name", "text"), [("a.tsv", table(ROWS, delimiter="\t")), ("a.ndjson", jsonl(ROWS))])
def test_encodings(name, text, encoding):
    assert list(load_preferences(write(name, text, encoding))) == ROWS


@pytest.mark.parametrize(
    "replies",
    [
        ['"Unclosed', "plain", "more"],
        ['"Hi," she said', 'a 5" nail', '"Whole"'],
        ['"Whole"', "plain"],
        ['"Open', "plain", 'a 5" nail'],
    ],
)
def test_quotes_are_text_in_a_tsv_whose_cells_were_only_joined(replies):
    lines = ["\t".join(cells) for cells in [HEADER, *(["p", reply, "r", "a"] for reply in replies)]]
    assert load_preferences(write("a.tsv", "\n".join(lines)))["chosen"] == replies


def test_quotes_that_could_take_in_rows():
    top = 'prompt\tchosen\trejected\np\t"Open\tr\n'
    assert load_preferences(write("a.tsv", top + 'q\tc\t5"\n'))["chosen"] == ['"Open', "c"]
    with pytest.raises(ValueError, match="line 2 has a quote that could be text"):
        load_preferences(write("a.tsv", top + 'q\t5"\tr\n'))


@given(
    st.lists(st.lists(st.text('a" \n,', min_size=1).filter(str.strip), min_size=2, max_size=2), min_size=1),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_a_spreadsheets_tsv_gives_back_its_cells(cells, quoting):
    rows = [{"prompt": first, "answer": second} for first, second in cells]
    text = table(rows, delimiter="\t", quoting=quoting)
    assert [record for _, record in delimited_records(text, ["prompt"], is_tsv=True)] == rows


@pytest.mark.parametrize(
    ("text", "column"),
    [
        ("prompt\nfirst\nprompt\nlast\n", "prompt"),
        ("Our prompts\n\nprompt\nfirst\nprompt\nlast\n", "prompt"),
        ("# Exported today\nprompt\nfirst\nprompt\nlast\n", "prompt"),
        ("```csv\nprompt\nfirst\nprompt\nlast\n```\n", "prompt"),
        ("task\nfirst\nprompt\nlast\n", "task"),
        ("Our prompts\ntask,answer\nfirst,a\nprompt,b\nlast,task\n", "task"),
        (",task,answer\n0,first,a\n1,prompt,b\n2,last,c\n", "task"),
    ],
)
def test_a_cell_that_reads_prompt_is_data(text, column):
    assert prompts(file := write("a.csv", text), columns={"prompt": column}) == ["first", "prompt", "last"]
    if column != "prompt":
        with pytest.raises(ValueError, match=r"no column `prompt`, only \['task'"):
            read_prompts(file)


def test_a_workbook_gives_the_rows_of_its_csv():
    rows = [["Our pairs"], [], HEADER, list(ROWS[0].values()), [], list(ROWS[1].values())]

    def decorate(sheet):
        sheet.merge_cells("A1:D1")
        sheet["XFD1048576"].number_format = "0.00"
        sheet.parent.create_sheet("Empty")

    assert list(load_preferences(workbook(*rows, edit=decorate))) == ROWS


def test_a_workbooks_numbers_and_dates_are_read_as_shown_or_refused():
    rows = [HEADER, [datetime.date(2020, 1, 2), 7, 0.1 + 0.2, 1], [True, "a_x000D_b", 1.5, 1]]
    assert [list(row.values()) for row in load_preferences(workbook(*rows))] == [
        ["2020-01-02", "7", "0.3", "1"],
        ["TRUE", "a\rb", "1.5", "1"],
    ]
    for cell, shown_as in (("A2", "m/d"), ("B2", "000"), ("C2", "0%")):
        with pytest.raises(ValueError, match="row 2: .*shows in another way"):
            load_preferences(workbook(*rows, edit=lambda sheet: setattr(sheet[cell], "number_format", shown_as)))  # noqa: B023
    in_percent = workbook(
        [*PAIR, "preferences.a"], [*PAIR.values(), 0.25], edit=lambda sheet: setattr(sheet["D2"], "number_format", "0%")
    )
    assert labels(in_percent) == [{"a": 0.25}]


def test_a_formula_gives_its_saved_result():
    with pytest.raises(ValueError, match="D2 holds the error #REF!"):
        load_preferences(workbook(HEADER, ["p", "c", "r", "#REF!"]))
    with pytest.raises(ValueError, match="B2 holds a formula without its result"):
        load_preferences(workbook(HEADER, ["p", "=1+1", "r", "a"]))
    with zipfile.ZipFile("a.xlsx") as source, zipfile.ZipFile("b.xlsx", "w") as calculated:
        for name in source.namelist():
            calculated.writestr(name, re.sub(rb"</f><v ?(/>|></v>)", b"</f><v>2</v>", source.read(name)))
    assert load_preferences("b.xlsx")["chosen"] == ["2"]


def test_a_merged_cell_counts_for_each_of_its_rows():
    rows = [["prompt", "response", "stars"], ["p", "x", 1], [None, "y", 2]]
    file = workbook(*rows, edit=lambda sheet: sheet.merge_cells("A2:A3"))
    assert labels(file, columns={"ratings": {"a": "stars"}}) == [{"a": 0}]


def test_one_of_several_sheets_must_be_named():
    def add_sheet(first):
        second = first.parent.create_sheet("Support")
        second.append(HEADER)
        second.append(list(ROWS[1].values()))

    file = workbook(HEADER, list(ROWS[0].values()), edit=add_sheet)
    with pytest.raises(ValueError, match=r"\['Sheet', 'Support'\].*`sheet`"):
        load_preferences(file)
    assert list(load_preferences(file, sheet="support")) == ROWS[1:]


def test_a_sheet_of_notes_is_passed_over_with_a_warning(caplog):
    def add_notes(data):
        data.parent.create_sheet("Notes", 0).append(["Rated in March."])

    assert list(load_preferences(workbook(HEADER, list(ROWS[0].values()), edit=add_notes))) == ROWS[:1]
    assert "['Notes']" in caplog.text


def test_a_file_that_unpacks_without_measure_is_refused(monkeypatch):
    monkeypatch.setattr(limits, "MAX_UNPACKED_SIZE", 1 << 20)
    rows = [ROWS[0] | {"chosen": "x" * 30_000}] * 200
    Path("a.jsonl.gz").write_bytes(gzip.compress(jsonl(rows).encode()))
    datasets.Dataset.from_list(rows).to_parquet(buffer := io.BytesIO())
    Path("a.parquet").write_bytes(buffer.getvalue())
    for file in ("a.jsonl.gz", "a.parquet", workbook(HEADER, *(list(row.values()) for row in rows))):
        with pytest.raises(ValueError, match="unpacks to more than.*without compression"):
            load_preferences(file)
    assert len(load_preferences(write("a.jsonl", rows))) == 200
