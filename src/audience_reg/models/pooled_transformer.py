"""Any transformer, max-pooled over its tokens, under one linear layer: the audience paper's DistilBERT."""

import os
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, PreTrainedConfig, PreTrainedModel
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.utils import can_return_tuple

from .classifier import ClassifierConfig, Encoder, PooledClassifier

# Arguments of from_backbone that say how to fetch and load it, and are no part of the config.
LOADING = ("token", "revision", "cache_dir", "local_files_only", "subfolder", "attn_implementation", "dtype")


class PooledTransformerConfig(ClassifierConfig):
    """The settings of `PooledTransformerForSequenceClassification`.

    Attributes:
        text_config: The backbone's config.

    Example:
        >>> config = PooledTransformerConfig(text_config={"model_type": "distilbert", "n_layers": 2}, num_labels=3)
    """

    model_type = "audience_reg_pooled_transformer"
    sub_configs: ClassVar[dict[str, type]] = {"text_config": AutoConfig}

    text_config: dict[str, Any] | PreTrainedConfig | None = None

    def __post_init__(self, **kwargs: Any) -> None:
        if not isinstance(self.text_config, PreTrainedConfig):
            self.text_config = AutoConfig.for_model(**(self.text_config or {"model_type": "distilbert"}))
        super().__post_init__(**kwargs)

    @property
    def hidden_size(self) -> int:
        return self.get_text_config().hidden_size


class PooledTransformerModel(Encoder):
    config_class = PooledTransformerConfig
    supports_gradient_checkpointing = _supports_sdpa = _supports_flash_attn = True

    def __init__(self, config: PooledTransformerConfig, backbone: PreTrainedModel | None = None) -> None:
        super().__init__(config)
        self.backbone = AutoModel.from_config(config.text_config) if backbone is None else backbone
        if getattr(self.backbone, "pooler", None) is not None:
            self.backbone.pooler.requires_grad_(False)  # never read, and DDP waits for every trainable weight
        self.post_init()

    def get_input_embeddings(self) -> nn.Module:
        return self.backbone.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Module) -> None:
        self.backbone.set_input_embeddings(value)

    @can_return_tuple
    def forward(
        self, input_ids: Tensor | None = None, attention_mask: Tensor | None = None, **kwargs: Any
    ) -> BaseModelOutputWithPooling:
        reader = self.backbone.get_encoder() if self.backbone.config.is_encoder_decoder else self.backbone
        options = {key: value for key, value in kwargs.items() if value is not None}
        output = reader(input_ids=input_ids, attention_mask=attention_mask, return_dict=True, **options)
        states = output.last_hidden_state
        mask = torch.ones_like(states[..., 0]) if attention_mask is None else attention_mask
        mask = mask.to(states.device, torch.bool)[..., None]  # a `device_map` may have moved the states on
        return BaseModelOutputWithPooling(
            last_hidden_state=states,
            pooler_output=states.masked_fill(~mask, torch.finfo(states.dtype).min).amax(1) * mask.any(1),
            hidden_states=output.hidden_states,
            attentions=output.attentions,
        )


class PooledTransformerForSequenceClassification(PooledClassifier):
    """Any transformer with the maximum over its tokens as the article vector, as in the audience paper.

    Example:
        >>> model = PooledTransformerForSequenceClassification.from_backbone("distilbert/distilbert-base-uncased")
    """

    config_class = PooledTransformerConfig
    encoder_class = PooledTransformerModel
    supports_gradient_checkpointing = _supports_sdpa = _supports_flash_attn = True

    @classmethod
    def from_backbone(
        cls, backbone: str | os.PathLike[str], **config: Any
    ) -> "PooledTransformerForSequenceClassification":
        """Put a new head on the pretrained model at a Hub id or in a folder. Use that model's tokenizer."""
        loading = {"dtype": torch.float32} | {key: config.pop(key) for key in LOADING if key in config}
        pretrained = AutoModel.from_pretrained(backbone, **loading)
        if isinstance(pretrained, PooledTransformerModel):
            pretrained = pretrained.backbone
        attention = {"text_config": pretrained.config._attn_implementation}
        settings = PooledTransformerConfig(text_config=pretrained.config, attn_implementation=attention, **config)
        model = cls(settings, PooledTransformerModel(settings, pretrained))
        model.classifier.to(pretrained.dtype)
        return model.eval()
