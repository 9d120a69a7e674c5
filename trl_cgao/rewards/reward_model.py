"""A sequence classifier as a reward."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from peft import PeftModel
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from ..data.rows import Row, Text
from ..forward import Packing, enable_packing, group_equal, keep_4bit_layout, load_tokenizer, packing_obstacle
from .batching import by_token_budget, padded
from .classifier_input import ClassifierInput
from .heads import Heads, head_layers
from .loading import load_classifier


@dataclass(frozen=True)
class Classifier:
    """Picks one output of a sequence classifier as a stakeholder's `reward`.

    If the classifier's labels exclude each other, the reward is the log-odds of `label`. Otherwise it is the output
    itself.

    Args:
        model: The classifier: a hub name, a folder, a model, a PEFT model or a `RewardModel`.
        label: The name or index of the output. By default, it is the only output, or the one that has the stakeholder's
            name.
        tokenizer: The classifier's tokenizer. By default, the one saved with the model is used.
        style: How the model is given a prompt and a reply: `plain`, `dialogue`, `chat` or `pair`. See `RewardModel`.

    Example:

    ```python
    from trl_cgao import Classifier, Stakeholder

    sentiment = Classifier("distilbert/distilbert-base-uncased-finetuned-sst-2-english", label="POSITIVE")
    upbeat = Stakeholder("upbeat", reward=sentiment)
    ```
    """

    model: str | os.PathLike | PreTrainedModel | PeftModel | RewardModel
    label: str | int | None = None
    tokenizer: PreTrainedTokenizerBase | None = None
    style: str | None = None


class RewardModel:
    """Scores replies with a model from `CGAORewardTrainer`, or with any other sequence classifier.

    Args:
        model: A hub name, a folder, a model or a PEFT model.
        tokenizer: The model's tokenizer. By default, the one saved with the model is used.
        style: How the model is given a prompt and a reply: joined as they are (`plain`), as a transcript like those of
            HH-RLHF (`dialogue`), through its chat template (`chat`), or as an encoder's two segments (`pair`). By
            default, it gets them as it did in training, as far as its files show that.
        **loading: Arguments for `from_pretrained`, such as `dtype` or `revision`.

    Attributes:
        labels: The name of each column that `score` returns. For a model from `CGAORewardTrainer`, these are the
            stakeholders.

    Example:

    ```python
    from trl_cgao import RewardModel

    model = RewardModel("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    print(model.labels)  # ['NEGATIVE', 'POSITIVE']
    ```
    """

    def __init__(
        self,
        model: str | os.PathLike | PreTrainedModel | PeftModel,
        tokenizer: PreTrainedTokenizerBase | None = None,
        style: str | None = None,
        **loading: Any,
    ) -> None:
        if isinstance(model, str | os.PathLike):
            name = os.fspath(model)
            model = load_classifier(name, **loading)
        else:
            name = model.config.name_or_path
        self.model, config = model.eval(), model.config
        self.heads = Heads(**config.cgao_heads) if hasattr(config, "cgao_heads") else None
        self.labels: list[str] = [config.id2label[index] for index in range(config.num_labels)]
        self.input = ClassifierInput(model, tokenizer or load_tokenizer(name, **loading), self.heads, style)
        self.tokenizer = self.input.tokenizer
        # An adapter does not save the config, and the pad token decides which token is read.
        text_config, trained_with = config.get_text_config(), (self.heads or self.tokenizer).pad_token_id
        candidates = (trained_with, text_config.pad_token_id, self.tokenizer.eos_token_id)
        text_config.pad_token_id = next(token for token in candidates if token is not None)
        keep_4bit_layout(model)
        for layer in head_layers(model):
            layer.register_forward_pre_hook(_cast_to_layer_dtype)
        self._packs = packing_obstacle(model) is None
        if self._packs:
            enable_packing(model)

    @torch.no_grad()
    def score(
        self,
        prompts: Sequence[Text],
        replies: Sequence[Text],
        ended: Sequence[bool] | None = None,
        rows: Sequence[Row] | None = None,
    ) -> Tensor:
        """Score each reply with each of the model's outputs. A text that is too long for the model loses its start.

        Args:
            prompts: The prompts, each a text or a list of messages.
            replies: One reply for each prompt, each a text or a list of messages.
            ended: For each reply, whether it ended by itself and was not cut off. A model from `CGAORewardTrainer` is
                shown an EOS token only after those that ended. By default, all did.
            rows: For each prompt, a mapping with its `tools` and `chat_template_kwargs`, for the chat template.

        Returns:
            A tensor on the CPU, of shape (replies, labels). A model from `CGAORewardTrainer` gives standardised
            rewards. A classifier whose labels exclude each other gives each label's log-odds, and any other gives its
            logits.

        Example:

        ```python
        from trl_cgao import RewardModel

        model = RewardModel("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
        scores = model.score(["The film was", "The film was"], [" wonderful.", " dull."])
        print(scores[:, model.labels.index("POSITIVE")] > 0)  # tensor([ True, False])
        ```
        """
        ended, rows = [True] * len(prompts) if ended is None else ended, rows or [{}] * len(prompts)
        inputs = [self.input.encode(*parts) for parts in zip(rows, prompts, replies, ended, strict=True)]
        logits = torch.empty(len(inputs), len(self.labels))
        for batch in by_token_budget([one["input_ids"] for one in inputs], self.model.device):
            logits[batch] = self._logits([inputs[row] for row in batch], [str(prompts[row]) for row in batch])
        if self.heads:
            return (logits - torch.tensor(self.heads.means)) / torch.tensor(self.heads.scales)
        if len(self.labels) == 1 or self.model.config.problem_type in ("multi_label_classification", "regression"):
            return logits
        others = logits[:, None].masked_fill(torch.eye(len(self.labels), dtype=torch.bool), -torch.inf)
        return logits - others.logsumexp(dim=2)

    def _logits(self, inputs: list[dict[str, list[int]]], prompts: list[str]) -> Tensor:
        padding, device = self.model.config.get_text_config().pad_token_id, self.model.device
        ids, mask = padded([one["input_ids"] for one in inputs], padding, device)
        if not self._packs:
            more = {
                name: padded([one[name] for one in inputs], 0, device)[0] for name in inputs[0] if name != "input_ids"
            }
            return self.model(input_ids=ids, attention_mask=mask, **more).logits.float().cpu()
        if not self.heads:
            # transformers reads the last token that is not the pad token, and the model was trained so.
            mask = (ids != padding).flip(1).cumsum(dim=1).flip(1) > 0
            mask[:, 0] = True
        return self.model(packing=Packing.from_padded(ids, mask, group_equal(prompts))).logits.float().cpu()


def _cast_to_layer_dtype(layer: nn.Linear, inputs: tuple[Tensor, ...]) -> Tensor:
    """Cast an output layer's input to its own type, since it may be in float32 on a backbone that is not."""
    return inputs[0].to(layer.weight.dtype) if layer.weight.is_floating_point() else inputs[0]
