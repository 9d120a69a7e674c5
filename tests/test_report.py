import json
import subprocess
import sys
from html.parser import HTMLParser

import pytest
from datasets import Dataset
from tiny import dpo_trainer, labelled_pairs, online_trainer, share_of
from transformers import Trainer

from trl_cgao import Stakeholder
from trl_cgao.cli import main
from trl_cgao.report import Result, summary
from trl_cgao.report.tables import overall_metrics

HOSTILE = ["<script>alert(1)</script>", "$\\frac{a$ & `b`", "_</svg><img src=//x>安全"]


class Page(HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(file.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name.endswith(("src", "href"))]

    def handle_data(self, data):
        self.text += data


def test_training_ends_with_a_self_contained_page_on_which_names_and_replies_are_text(tiny_neo, tmp_path):
    stakeholders = [Stakeholder(name, reward=share_of("abcdefghijklmnop"[i:])) for i, name in enumerate(HOSTILE)]
    prompts = [f"<img src=x onerror=alert({i})>" for i in range(4)]
    online_trainer(
        "GRPO", tiny_neo, tmp_path, prompts=prompts, stakeholders=stakeholders, save_samples=True, save_strategy="epoch"
    ).train()
    page = Page(tmp_path / "cgao_report.html")
    assert not page.tags & {"script", "img", "link"}
    assert all(link.startswith(("#", "data:")) for link in page.links)
    assert all(name in page.text for name in [*HOSTILE, "<img src=x onerror=alert("])
    sections = [
        "Running gain",
        "Weights over time",
        "Who agrees",
        "the core",
        "Banzhaf",
        "and validation",
        "Sample replies",
    ]
    assert all(title in page.text for title in sections)


def test_prompts_do_not_follow_the_model_to_the_hub(tiny_neo, tmp_path, monkeypatch):
    trainer = online_trainer("GRPO", tiny_neo, tmp_path, [share_of("ab")], ["my secret"] * 4, save_samples=True)
    trainer.train()
    trainer.save_model()

    def leaking_files(*_):
        return [file.name for file in tmp_path.glob("cgao_*") if b"my secret" in file.read_bytes()]

    assert len(leaking_files()) == 2
    monkeypatch.setattr(Trainer, "push_to_hub", leaking_files)
    assert trainer.push_to_hub() == []


def measured(name, **gains):
    own = {k: {"gain": {"value": v, "low": v - 0.1, "high": v + 0.1}} for k, v in gains.items()}
    return Result(name, evaluation={"pairs": {"stakeholders": own, "entitlements": dict.fromkeys(gains, 1)}})


@pytest.mark.parametrize(
    ("gains", "verdict"),
    [
        ({"a": 0.2, "b": 0.3}, "Every stakeholder gained."),
        (
            {"a": 0.11, "b": 0},
            "No stakeholder's gain can be told from noise. "
            "Among several stakeholders, an interval that only just clears 0 can be chance.",
        ),
        ({"a": 0.05, "b": -0.05}, "No stakeholder's gain can be told from noise."),
        ({"a": 0.2, "b": -0.2, "c": 0, "d": 0.3}, "Worse off: b (-0.200). Better off: a and d. Too close to call: c."),
    ],
)
def test_the_verdict_claims_only_what_the_intervals_show(gains, verdict):
    assert summary([measured("run", **gains)]) == [verdict]


def test_a_gain_without_an_interval_is_shown_and_not_called_close():
    result = measured("run", many=0.5, few=-0.7)
    result.evaluation["pairs"]["stakeholders"]["few"]["gain"] = {"value": -0.7}
    assert summary([result]) == ["Better off: many. Too few held-out prompts to judge: few (-0.70)."]


def test_a_comparison_ranks_by_the_worst_off_and_only_like_with_like():
    fair, greedy = measured("fair", a=0.2, b=0.2), measured("greedy", a=0.9, b=0.1)
    assert summary([greedy, fair])[0].endswith(
        "best under fair: +0.200, against +0.100 under greedy. That may be noise."
    )
    assert summary([fair, measured("cruel", a=1, b=-1)])[0].endswith("do not overlap.")
    assert "not ranked" in summary([fair, measured("other", a=0.2, c=0.2)])[0]
    assert "not ranked" in summary([fair, Result("other", evaluation=fair.evaluation | {"basis": "another β"})])[0]


def test_alignment_scores_of_separate_evaluations_get_one_set_of_weights():
    own = {"a": {"satisfaction": {"value": 1.0}}, "b": {"satisfaction": {"value": 0.0}}}
    sections = [
        {"alignment_weights": {"a": w, "b": 1 - w}, "stakeholders": own, "overall": {"alignment_score": {"value": w}}}
        for w in (0.25, 0.9)
    ]
    assert [column["alignment_score"]["value"] for column in overall_metrics(sections)] == [0.25, 0.25]


def test_the_command_compares_runs_without_torch(tiny_neo, tmp_path):
    gains = []
    for weighting in ("cgao", "fixed"):
        trainer = dpo_trainer(tiny_neo, labelled_pairs(32), tmp_path / weighting, weighting=weighting)
        trainer.train()
        gains.append(trainer.evaluate(Dataset.from_list(labelled_pairs(16, seed=1)))["eval_cgao/gain/b"])
        trainer.save_model()
    code = "import sys; from trl_cgao.cli import main; main(['report', 'cgao', 'fixed']); print('torch' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert printed.startswith("The worst-off stakeholder does best under")
    assert printed.endswith("False\n")
    assert all(f"{gain:+.3f}".replace("-", "−") in Page(tmp_path / "cgao_report.html").text for gain in gains)


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "There is no cgao_run.json"), ("{", "not a record"), (json.dumps({"format_version": 99}), "Upgrade")],
)
def test_bad_records(tmp_path, capsys, content, message):
    if content:
        (tmp_path / "cgao_run.json").write_text(content)
    with pytest.raises(SystemExit):
        main(["report", str(tmp_path)])
    assert message in capsys.readouterr().err
