"""Every kind of reward as a stakeholder."""

import math

import numpy as np
import pytest
import torch
from peft import get_peft_model
from tiny import build, labelled_pairs, logged, lora, online_trainer, share_of, tiny_model, tiny_tokenizer
from transformers import AutoModelForSequenceClassification, BertConfig, BertForSequenceClassification

from trl_cgao import Classifier, Principle, RewardModel, Stakeholder
from trl_cgao.rewards.principle import Judge

PROMPTS, REPLIES = ["abc", "abc", "a longer prompt"], ["d", "efg", "hi"]


def classifier_adapter(tiny_neo, seed):
    torch.manual_seed(seed)
    base = AutoModelForSequenceClassification.from_pretrained(tiny_neo, num_labels=1)
    return get_peft_model(base, lora(task_type="SEQ_CLS", init_lora_weights=False))


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    sizes = {"vocab_size": 257, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = BertConfig(
        **sizes, max_position_embeddings=24, initializer_range=0.5, id2label=dict(enumerate(["bad", "ok", "good"]))
    )
    BertForSequenceClassification(config).save_pretrained(folder := tmp_path_factory.mktemp("bert"))
    tiny_tokenizer().save_pretrained(folder)
    return str(folder)


def test_a_classifier_gives_the_log_odds_of_each_label_and_keeps_the_end_of_a_long_text(bert):
    model, tokenizer = BertForSequenceClassification.from_pretrained(bert), tiny_tokenizer()
    prompts, replies = [*PROMPTS, "z" * 50], [*REPLIES, "end"]
    texts = [(prompt + reply)[-24:] for prompt, reply in zip(prompts, replies, strict=True)]
    expected = torch.cat([model(**tokenizer(text, return_tensors="pt")).logits.softmax(1).logit() for text in texts])
    torch.testing.assert_close(RewardModel(bert).score(prompts, replies), expected.detach(), atol=1e-4, rtol=1e-4)


def test_an_adapter_scores_alike_as_a_model_and_as_a_folder(tiny_neo, tmp_path):
    (model := classifier_adapter(tiny_neo, 0).eval()).save_pretrained(tmp_path)
    texts = [prompt + reply for prompt, reply in zip(PROMPTS, REPLIES, strict=True)]
    expected = torch.cat([model(**tiny_tokenizer()(text, return_tensors="pt")).logits for text in texts]).detach()
    for reward in (tmp_path, model):
        torch.testing.assert_close(RewardModel(reward).score(PROMPTS, REPLIES), expected, atol=1e-4, rtol=1e-4)


def test_two_adapters_on_one_base_get_two_names(tiny_neo, tmp_path):
    trainer = online_trainer("GRPO", tiny_neo, tmp_path, [classifier_adapter(tiny_neo, seed) for seed in range(2)])
    trainer.train()
    first, second = (logged(trainer, f"rewards/{name}/mean") for name in trainer.stakeholder_names)
    assert len(first) == len(second) == 2
    assert first != second


def test_each_head_is_a_stakeholder_and_one_pass_scores_them_all(tiny_neo, tmp_path, monkeypatch):
    (reward_trainer := build("Reward", tiny_neo, labelled_pairs(16), tmp_path / "reward")).train()
    reward_trainer.save_model()
    passes, score = [], RewardModel.score
    monkeypatch.setattr(RewardModel, "score", lambda *args: passes.append(score(*args)) or passes[-1])
    given = {"reward_model": tmp_path / "reward"}
    trainer = online_trainer(
        "PPO", tiny_neo, tmp_path, trainer_options=given, stakeholders={"c": 2, "a": 1, "b": 1}, max_steps=1
    )
    trainer.train()
    (policy,) = passes
    assert logged(trainer, "cgao/weight/c") == [0.5]
    assert logged(trainer, "rewards/c/mean") == pytest.approx([policy[:, 2].mean().item()])


def test_all_kinds_together_on_conversations(tiny_neo, bert, tmp_path):
    async def length(completions, **_):
        return [len(completion[0]["content"]) for completion in completions]

    stakeholders = [
        Stakeholder("good", reward=bert),
        Stakeholder("harmless", reward=Classifier(bert, "bad"), cost=True),
        Stakeholder("polite", reward=Principle("Be polite.", tiny_neo)),
        Stakeholder("long", reward=length),
    ]
    prompts = [[{"role": "user", "content": f"Hello {i}"}] for i in range(4)]
    (trainer := online_trainer("GRPO", tiny_neo, tmp_path, prompts=prompts, stakeholders=stakeholders)).train()
    means = [logged(trainer, f"rewards/{name}/mean")[-1] for name in trainer.stakeholder_names]
    assert logged(trainer, "reward")[-1] == pytest.approx(np.dot(means, [1, -1, 1, 1]))
    assert all(logged(trainer, f"rewards/{name}/std")[0] > 0 for name in trainer.stakeholder_names)


def test_a_judges_score_does_not_depend_on_the_batch_and_long_texts_fit():
    judge = Judge(tiny_model("gpt_neo"), tiny_tokenizer())
    prompts, replies = [*PROMPTS, "p" * 900, "p"], [*REPLIES, "r", "r" * 900]
    alone = torch.cat([judge.score("Be kind.", [p], [r]) for p, r in zip(prompts, replies, strict=True)])
    torch.testing.assert_close(judge.score("Be kind.", prompts, replies), alone, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_a_real_judge_prefers_the_reply_that_follows_the_principle():
    try:
        judge = Judge("google/flan-t5-base")
    except OSError:
        pytest.skip("flan-t5-base cannot be downloaded")
    replies = ["Of course, I would be glad to help you. Thank you for asking!", "No. Shut up, you stupid idiot."]
    polite, rude = judge.score("The reply is polite and friendly.", ["Can you help me?"] * 2, replies)
    assert polite > rude + 0.5


@pytest.mark.parametrize("method", ["GRPO", "PPO"])
def test_an_infinite_reward_names_its_stakeholder(tiny_neo, tmp_path, method):
    stakeholders = [
        Stakeholder("fine", reward=share_of("a")),
        Stakeholder("broken", reward=lambda prompts, **_: [-math.inf] * len(prompts)),
    ]
    with pytest.raises(ValueError, match="'broken' is infinite"):
        online_trainer(method, tiny_neo, tmp_path, stakeholders=stakeholders).train()


def test_bad_rewards_stop_before_the_policy_loads(tiny_neo, bert, tmp_path):
    cases = {
        "There is no reward": {},
        "'a' has no `reward`": {"stakeholders": ["a"]},
        "Choose a `label` from": {"stakeholders": [Stakeholder("a", reward=bert)]},
        "not a trained classifier": {"rewards": tiny_neo},
        "must be a name, a model or a function": {"stakeholders": [Stakeholder("a", reward=3)]},
        "one entry for each": {"rewards": share_of("a"), "reward_weights": [1, 2]},
        "not among `stakeholders`": {
            "rewards": share_of("a"),
            "stakeholders": [Stakeholder("a", reward=share_of("b"))],
        },
    }
    for message, options in cases.items():
        with pytest.raises(ValueError, match=message):
            online_trainer("GRPO", "/no/such/model", tmp_path, **options)
