"""One way from a row to tokens, in the trainers, the reward models, the commands and `evaluate`."""

import json
from pathlib import Path

import pytest
import torch
import transformers
import trl
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from tiny import build, last_rollout, online_trainer, share_of, tiny_model, tiny_tokenizer
from tokenizers import processors

from trl_cgao import Principle, RewardModel, Stakeholder, evaluate
from trl_cgao.cli import main
from trl_cgao.data.tokens import NO_ROOM, RowTokenizer, Unusable
from trl_cgao.evaluation.policy import Policy
from trl_cgao.rewards.principle import Judge

SYSTEM = {"role": "system", "content": "Answer in French."}
TOOL = {"type": "function", "function": {"name": "tide", "parameters": {"properties": {"port": {"type": "string"}}}}}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def chat_tokenizer(template="qwen2_5"):
    tokenizer = tiny_tokenizer()
    special = ["<|im_start|>", "<|im_end|>"]
    tokenizer.add_special_tokens({"bos_token": "<s>", "additional_special_tokens": special})
    bos = [("<s>", tokenizer.bos_token_id)]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=bos)
    tokenizer.chat_template = (Path(trl.__file__).parent / "chat_templates" / f"{template}.jinja").read_text()
    return tokenizer


@pytest.fixture(scope="module")
def instruct(tmp_path_factory):
    folder = tmp_path_factory.mktemp("instruct")
    tiny_model("llama", vocab_size=260, max_position_embeddings=2048).save_pretrained(folder)
    chat_tokenizer("qwen3").save_pretrained(folder)
    return str(folder)


@pytest.fixture
def sampled_prompts(monkeypatch):
    """The prompts to which `evaluate` samples replies, as text."""
    prompts, sample = [], Policy.sample

    def watch(policy, ids, *arguments):
        prompts.extend(policy.tokenizer.batch_decode(ids))
        return sample(policy, ids, *arguments)

    monkeypatch.setattr(Policy, "sample", watch)
    return prompts


TEXTS = [
    ("<s>user: Hi\nbot:", " a", " b"),
    ("Merges acr", "oss it", "id"),
    ("Space ", "so", "ended<eos>"),
    ("安全?", "", " 42\n"),
]
ROWS = {
    "texts": [dict(zip(("prompt", "chosen", "rejected"), row, strict=True)) for row in TEXTS],
    "chats": [
        {"prompt": [SYSTEM, user("Tide?")], "chosen": [assistant("Oui")], "rejected": [assistant("Yes")]} | more
        for more in (
            {"tools": json.dumps([TOOL]), "chat_template_kwargs": {"enable_thinking": False}},
            {"tools": "[]", "chat_template_kwargs": {"enable_thinking": True}},
        )
    ],
}


@pytest.mark.parametrize("method", ["DPO", "Reward"])
@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.parametrize("name", [None, "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_pairs_get_trls_tokens(instruct, tmp_path, method, kind, name):
    def tokens(stock):
        tokenizer = {"processing_class": transformers.AutoTokenizer.from_pretrained(name or instruct)}
        table = build(method, instruct, ROWS[kind], tmp_path, stock=stock, trainer_options=tokenizer).train_dataset
        return {column: table[column][:] for column in table.column_names if column.endswith("_ids")}

    assert tokens(stock=False) == tokens(stock=True)


def test_a_reward_model_and_a_judge_get_one_bos(instruct):
    tokenizer = chat_tokenizer()
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(instruct, num_labels=1, pad_token_id=0)
    expected = classifier(**tokenizer("Hi there", return_tensors="pt")).logits.detach().expand(2, 1)
    torch.testing.assert_close(RewardModel(classifier, tokenizer).score(["Hi", "<s>Hi"], [" there"] * 2), expected)
    tokenizer.chat_template = "{{ bos_token }}" + tokenizer.chat_template
    assert Judge(instruct, tokenizer)._encode("Be kind.", "Hi", "there").count(tokenizer.bos_token_id) == 1


@pytest.mark.parametrize("generation_kwargs", [None, {"suppress_tokens": [5]}], ids=["our sampler", "generate"])
@pytest.mark.parametrize("as_text", [False, True])
@pytest.mark.slow
def test_training_and_evaluate_stop_at_the_end_of_a_turn(instruct, tmp_path, as_text, generation_kwargs):
    end, replies = chat_tokenizer().convert_tokens_to_ids("<|im_end|>"), []

    def watch(completion_ids, **_):
        replies.extend(completion_ids)
        return share_of("abc")(completion_ids)

    prompts = [f"q{i}" if as_text else [user(f"q{i}")] for i in range(12)]
    options = {"style": "chat", "length": 128, "max_steps": 1, "generation_kwargs": generation_kwargs}
    trainer = online_trainer(
        "GRPO", instruct, tmp_path, [watch], prompts[:4], per_device_train_batch_size=16, **options
    )
    trainer.train()
    trainer.save_model()
    in_training, replies[:] = list(replies), []
    evaluate(tmp_path, Dataset.from_dict({"prompt": prompts[4:]}), [Stakeholder("s", reward=watch)], max_new_tokens=128)
    for own in (in_training, replies):
        assert any(ids[-1] == end for ids in own)
        assert not any(end in ids[:-1] for ids in own)


def test_training_and_evaluate_give_the_template_the_same_options(instruct, tmp_path, sampled_prompts):
    rows = [{"prompt": [user(f"q{i}")], "tools": json.dumps([TOOL])} for i in range(3)]
    options = {"chat_template_kwargs": {"enable_thinking": False}, "max_completion_length": 2, "num_generations": 4}
    trainer = build("GRPO", instruct, rows[:2], tmp_path, trainer_options={"reward_funcs": share_of("a")}, **options)
    trainer.train()
    trainer.save_model()
    evaluate(tmp_path, Dataset.from_list(rows), max_new_tokens=2)

    def templated(row):
        settings = {"tools": [TOOL], "enable_thinking": False, "add_generation_prompt": True, "tokenize": False}
        return chat_tokenizer("qwen3").apply_chat_template(row["prompt"], **settings)

    assert set(trainer.processing_class.batch_decode(last_rollout(trainer)["prompt_ids"])) == set(
        map(templated, rows[:2])
    )
    assert set(sampled_prompts) == {templated(rows[2])}


def test_a_chat_loses_its_oldest_turns_and_then_the_start_of_the_last(instruct, tmp_path):
    history = [SYSTEM, user("first " * 20), assistant("ok"), user("second"), assistant("fine"), user("third")]
    prompts = [
        history[:1] + history[-1:],
        history,
        [SYSTEM, user("x" * 500 + "end")],
        [SYSTEM | {"content": "y" * 200}, user("q")],
    ]
    rows = [{"prompt": prompt, "chosen": [assistant("Oui")], "rejected": [assistant("Yes")]} for prompt in prompts]
    tokenizer = chat_tokenizer()
    trainer = build("DPO", instruct, rows, tmp_path, max_length=100, trainer_options={"processing_class": tokenizer})
    kept = [history[:1] + history[-1:], history[:1] + history[3:], [SYSTEM, user("x" * 46 + "end")]]
    assert [row["prompt_ids"] + row["chosen_ids"] for row in trainer.train_dataset] == [
        tokenizer.apply_chat_template([*prompt, assistant("Oui")])["input_ids"] for prompt in kept
    ]
    assert len(trainer.train_dataset[2]["prompt_ids"] + trainer.train_dataset[2]["chosen_ids"]) == 100
    assert (trainer.record()["cut_rows"], trainer.dropped_rows) == ({"train": 2}, {"train": {NO_ROOM: 1}})

    online = online_trainer("GRPO", instruct, tmp_path, [share_of("a")], prompts, max_prompt_length=95, max_steps=3)
    online.train()
    assert (online.cut_rows, online.dropped_rows) == ({"train": 2}, {"train": {NO_ROOM: 1}})
    assert all(SYSTEM["content"] in text for text in tokenizer.batch_decode(last_rollout(online)["prompt_ids"]))


@given(st.lists(st.integers(1, 60), min_size=1, max_size=5), st.integers(1, 150), st.integers(30, 150))
def test_a_cut_chat_fits_and_keeps_its_template_whole(turns, reply_length, limit):
    tokenizer = tiny_tokenizer()
    prompt = [SYSTEM, *(turn for size in turns for turn in (user("u" * size), assistant("a")))][:-1]
    row = {"prompt": prompt, "chosen": [assistant("r" * reply_length)]}
    (tokens,) = RowTokenizer(tokenizer).encode_rows([row], ["chosen"], limit)
    # The template and the system message take 41 tokens, and the user and the reply need one each.
    assert (tokens == Unusable(NO_ROOM)) == (limit < 43)
    if limit >= 43:
        text = tokenizer.decode(tokens.prompt)
        assert text.startswith("system:Answer in French.<eos>user:u")
        assert text.endswith("u<eos>assistant:")
        assert len(tokens.prompt) + len(tokens.replies[0]) <= limit
        assert (tokens.replies[0][-1] == tokenizer.eos_token_id) or 42 + reply_length >= limit


@pytest.mark.parametrize("as_chat", [False, True])
def test_a_huge_text_is_cut_before_it_is_tokenised(instruct, monkeypatch, as_chat):
    tokenizer, sizes = chat_tokenizer(), []
    encode, template = RowTokenizer._encode, RowTokenizer.encode_chat
    monkeypatch.setattr(RowTokenizer, "_encode", lambda *a: sizes.extend(map(len, a[1])) or encode(*a))
    monkeypatch.setattr(RowTokenizer, "encode_chat", lambda *a, **k: sizes.append(len(str(a[1]))) or template(*a, **k))

    def results(size):
        prompt, reply = "word " * size + "end", "start" + " word" * size
        row = (
            {"prompt": [SYSTEM, user(prompt)], "chosen": [assistant(reply)]}
            if as_chat
            else {"prompt": prompt, "chosen": reply}
        )
        return (
            RowTokenizer(tokenizer).encode_rows([row], ["chosen"], 128),
            reward.score([row["prompt"]], [row["chosen"]]).item(),
            judge.score("Be kind.", [row["prompt"]], [row["chosen"]]).isfinite().item(),
        )

    tokenizer.model_max_length = 400
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(instruct, num_labels=1)
    reward, judge = RewardModel(classifier, tokenizer), Judge(instruct, tokenizer)
    assert results(1_000_000) == results(200)
    assert max(sizes) < 30_000


@pytest.fixture
def command(instruct, tmp_path):
    lines = [f"q{i},yes,no,{'ab'[i % 2]}" for i in range(40)]
    (tmp_path / "pairs.csv").write_text("\n".join(["prompt,chosen,rejected,stakeholder", *lines]))
    options = {"model_name_or_path": instruct, "data": tmp_path / "pairs.csv", "output_dir": tmp_path / "out"}
    return [*(f"--{name}={value}" for name, value in options.items()), "--max_steps=1", "--use_peft", "--bf16=false"]


@pytest.mark.parametrize("name", ["sft", "dpo", "reward"])
@pytest.mark.parametrize(
    ("flags", "start"),
    [([], "<|im_start|>user\nq"), (["--style=plain"], "<s>q"), (["--style=dialogue"], "<s>\n\nHuman: q")],
    ids=["default", "plain", "dialogue"],
)
def test_the_commands_use_the_chat_template_and_later_steps_follow(
    command, tmp_path, monkeypatch, sampled_prompts, name, flags, start
):
    texts, train = [], transformers.Trainer.train

    def watch(trainer, *arguments):
        row = trainer.train_dataset[0]
        texts.append(
            trainer.processing_class.decode(next(row[k] for k in ("input_ids", "prompt_ids", "chosen_ids") if k in row))
        )
        return train(trainer, *arguments)

    monkeypatch.setattr(transformers.Trainer, "train", watch)
    main([name, *command, *flags])
    if name == "reward":
        model = RewardModel(tmp_path / "out")
        texts.append(model.tokenizer.decode(model.input.encode({}, "q", "yes", True)["input_ids"]))
    else:
        evaluate(tmp_path / "out", Dataset.from_dict({"prompt": ["q new"]}), max_new_tokens=2)
    assert len(texts + sampled_prompts) > 1
    assert all(text.startswith(start) for text in texts + sampled_prompts)


def test_a_reward_function_gets_text_for_text_whatever_the_model_is_given(command, tmp_path):
    (tmp_path / "rewards.py").write_text(
        "def words(prompts, completions, **_):\n"
        "    return [len((prompt + reply).split()) for prompt, reply in zip(prompts, completions)]\n"
    )
    rewards = json.dumps({"brief": {"function": f"{tmp_path / 'rewards.py'}:words"}})
    main(["grpo", *command, f"--stakeholders={rewards}", "--max_completion_length=4"])
    assert json.loads((tmp_path / "out/cgao_row_format.json").read_text())["style"] == "chat"


def test_text_that_has_been_through_the_template_does_not_go_through_it_again():
    tokenizer = chat_tokenizer()
    text = tokenizer.apply_chat_template([user("Hi")], tokenize=False, add_generation_prompt=True)
    (tokens,) = RowTokenizer(tokenizer, "chat").encode_rows([{"prompt": text}], [], None)
    assert tokenizer.decode(tokens.prompt) == f"<s>{text}"


@pytest.mark.parametrize(
    "prompt", ["Hi?", "\n\nHuman: Hi?\n\nAssistant:", [user("Hi?")]], ids=["plain", "dialogue", "chat"]
)
@pytest.mark.slow
def test_published_reward_models_get_the_input_that_they_were_trained_on(instruct, tmp_path, prompt):
    reply = " Yes." if isinstance(prompt, str) else [assistant("Yes.")]
    chat_model = transformers.AutoModelForSequenceClassification.from_pretrained(instruct, num_labels=1, pad_token_id=0)
    chat_model.save_pretrained(tmp_path)
    (tokenizer := chat_tokenizer()).save_pretrained(tmp_path)
    inputs = tokenizer.apply_chat_template([user("Hi?"), assistant("Yes.")], return_tensors="pt")
    torch.testing.assert_close(RewardModel(tmp_path).score([prompt], [reply]), chat_model(**inputs).logits.detach())

    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    inputs = transformers.AutoTokenizer.from_pretrained(name)("Hi?", "Yes.", return_tensors="pt")
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(name)(**inputs).logits.detach()
    torch.testing.assert_close(RewardModel(name).score([prompt], [reply]), expected)
    assert RewardModel(name, style="dialogue").score([prompt], [reply]) != expected


def test_a_judge_reads_tool_calls(instruct, tmp_path):
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "tide", "arguments": {}}}]}
    judge = Judge(Principle("Be kind.", instruct).judge)
    text = judge.tokenizer.decode(
        judge._encode("Be kind.", [user("Tide?"), call, {"role": "tool", "content": "High"}], [call])
    )
    assert text.count('"tide"') == 2
    assert "Tool: High" in text
    assert text.endswith("</think>\n\n")


def test_rows_that_the_template_cannot_write_are_dropped_and_counted(instruct, tmp_path):
    call = assistant("") | {"tool_calls": [{"type": "function", "function": {"name": "tide", "arguments": {}}}]}
    good = {"prompt": [user("Tide?")], "chosen": [assistant("High")], "rejected": [assistant("No")]}
    rows = [good, good | {"chosen": [call]}, good | {"prompt": [user("Hello"), user("Tide?")]}]

    def dropped(template):
        tokenizer = {"processing_class": chat_tokenizer(template)}
        data = Dataset.from_list(rows, on_mixed_types="use_json")
        return build("DPO", instruct, data, tmp_path, trainer_options=tokenizer).dropped_rows

    assert dropped("qwen2_5") == {}
    left_out, refused = dropped("gemma")["train"]
    assert left_out == "tool calls, which the chat template leaves out"
    assert refused.startswith("refused by the chat template: Conversation roles must alternate")


def test_a_text_in_parts_is_cut_like_any_other():
    tokenizer = chat_tokenizer()
    tokenizer.chat_template = "{% for m in messages %}[{% for p in m.content %}{{ p.text }}{% endfor %}]{% endfor %}"
    prompt = [user([{"type": "text", "text": "a" * 50}, {"type": "text", "text": "bcd"}])]
    (tokens,) = RowTokenizer(tokenizer).encode_rows([{"prompt": prompt}], [], 7)
    assert tokenizer.decode(tokens.prompt) == "[aabcd]"
