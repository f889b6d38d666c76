"""What the classifiers share: a linear layer over an encoder's pooled vector.

This file and the modelling files are saved with a model and run where only torch and transformers are
installed, so they import each other relatively and need nothing else.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers import initialization as init
from transformers.modeling_outputs import SequenceClassifierOutput
from transformers.utils import can_return_tuple

try:
    from audience_reg.errors import InputError
    from audience_reg.storage import check_version
except ImportError:  # the copy beside saved weights is as new as they are
    InputError, check_version = ValueError, lambda *_: None  # type: ignore[assignment, misc]

FORMAT_VERSION = 1
RESERVED_TOKENS = 3  # the word tokenizer's first ids: padding, an unknown word and the end of a sentence


if dataclasses.is_dataclass(PreTrainedConfig):
    DataclassConfig: Any = PreTrainedConfig
else:

    class DataclassConfig(PreTrainedConfig):  # type: ignore[no-redef]
        """Gives transformers 5.2 and 5.3 the later way to declare a config: annotated fields and `__post_init__`."""

        def __init_subclass__(cls) -> None:
            dataclasses.dataclass(cls, init=False, repr=False, eq=False)

        def __init__(self, **kwargs: Any) -> None:
            for field in dataclasses.fields(self):
                default = field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
                setattr(self, field.name, kwargs.pop(field.name, default))
            self.__post_init__(**kwargs)

        def __post_init__(self, **kwargs: Any) -> None:
            super().__init__(**kwargs)


class ClassifierConfig(DataclassConfig):
    format_version: int = FORMAT_VERSION
    classifier_dropout: float = 0.0

    def __post_init__(self, **kwargs: Any) -> None:
        check_version("This model", self.format_version, FORMAT_VERSION)
        super().__post_init__(**kwargs)


class WordConfig(ClassifierConfig):
    """The settings of a model that reads the word tokenizer's ids."""

    vocab_size: int = 20_000
    embedding_size: int = 300
    embedding_std: float = 0.1
    word_dropout: float = 0.0
    pad_token_id: int = 0
    unk_token_id: int = 1


class Encoder(PreTrainedModel):
    """Its `pooler_output` is the vector that the classifier reads."""

    base_model_prefix = "model"
    pools_text = True
    _input_embed_layer = "embeddings"


class WordEncoder(Encoder):
    """An encoder over word embeddings."""

    def __init__(self, config: WordConfig) -> None:
        super().__init__(config)
        self.embeddings = nn.Embedding(config.vocab_size, config.embedding_size, config.pad_token_id)

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Embedding):
            init.normal_(module.weight, std=self.config.embedding_std)
        elif isinstance(module, nn.Conv1d | nn.GRU | nn.Linear):
            module.reset_parameters()  # transformers guards torch.nn.init here, so loaded weights stay

    def read(
        self, input_ids: Tensor | None, attention_mask: Tensor | None, inputs_embeds: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The ids after word dropout, and a bool mask of those that are no padding. Bare vectors count as <unk>."""
        if input_ids is None:
            if inputs_embeds is None:
                raise InputError("The model got no text. Pass `input_ids` or `inputs_embeds`.")
            input_ids = torch.full_like(inputs_embeds[..., 0], self.config.unk_token_id, dtype=torch.long)
        mask = input_ids != self.config.pad_token_id if attention_mask is None else attention_mask.bool()
        if self.training and self.config.word_dropout:
            dropped = torch.rand(input_ids.shape, device=input_ids.device) < self.config.word_dropout
            input_ids = input_ids.masked_fill(dropped, self.config.unk_token_id)
        return input_ids, mask

    def evidence(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """(B,): 1 for a text that has any word of the vocabulary, and otherwise 0."""
        _, mask = self.read(input_ids, attention_mask)
        return (mask & (input_ids >= RESERVED_TOKENS)).any(1)

    def token_vectors(self, input_ids: Tensor, inputs_embeds: Tensor | None) -> Tensor | None:
        """One vector per token (B, T, E), or None if the model is free to look up only the words that it needs.

        A hook on the embeddings, such as that of Captum's layer methods, expects them in the shape of the batch.
        """
        if inputs_embeds is None and self.embeddings._forward_hooks:
            return self.embeddings(input_ids)
        return inputs_embeds


class PooledClassifier(PreTrainedModel):
    """Dropout and one linear layer over the `pooler_output` of `encoder_class`.

    Of a text with no known word, that layer can only give its bias, which is a matter of chance. So calibration stores
    the logits of the classes' shares as `config.uninformed_logits`, and such a text gets those. They are the prior,
    towards which any text's logits are shrunk as far as the encoder's `evidence` is under 1.
    """

    base_model_prefix = "model"
    accepts_loss_kwargs = False  # the loss is a batch mean, which Trainer must scale for accumulation itself
    encoder_class: type[PreTrainedModel]
    output_class = SequenceClassifierOutput

    def __init__(self, config: ClassifierConfig, encoder: PreTrainedModel | None = None) -> None:
        super().__init__(config)
        self.num_labels = config.num_labels
        self.model = self.encoder_class(config) if encoder is None else encoder
        self.dropout = nn.Dropout(config.classifier_dropout)
        self.classifier = nn.Linear(config.hidden_size, config.num_labels)
        self.loss_type = "ForSequenceClassification"
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        token_type_ids: Tensor | None = None,
        labels: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        **kwargs: Any,
    ) -> SequenceClassifierOutput:
        encoded = self.model(
            input_ids,
            attention_mask,
            token_type_ids=token_type_ids,
            inputs_embeds=inputs_embeds,
            return_dict=True,
            **kwargs,
        )
        logits = self.classifier(self.dropout(encoded.pooler_output))
        if self.has_prior and input_ids is not None and not self.training:
            weight = self.model.evidence(input_ids, attention_mask)[:, None].to(logits.dtype)
            logits = weight * logits + (1 - weight) * logits.new_tensor(self.config.uninformed_logits)
        loss = None if labels is None else self.loss_function(labels, logits, self.config)
        extras = {key: value for key, value in encoded.items() if key not in ("pooler_output", "last_hidden_state")}
        return self.output_class(loss=loss, logits=logits, **extras)

    @property
    def has_prior(self) -> bool:
        prior = getattr(self.config, "uninformed_logits", None) or ()
        return len(prior) == self.num_labels and hasattr(self.model, "evidence")


def is_recording() -> bool:
    """Whether the call is being turned into a graph, whose shapes must not depend on the values of its input."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()
