"""The n-gram model and the audience paper's three. Importing this package registers them with the Auto classes."""

from transformers import AutoConfig, AutoModel, AutoModelForSequenceClassification

from audience_reg.models.build import CLASSIFIERS, build_classifier
from audience_reg.models.cnn import CNNConfig, CNNForSequenceClassification, CNNModel
from audience_reg.models.han import HANConfig, HANForSequenceClassification, HANModel
from audience_reg.models.ngrams import NgramsConfig, NgramsForSequenceClassification, NgramsModel
from audience_reg.models.ngrams_sparse import explain
from audience_reg.models.pooled_transformer import (
    PooledTransformerConfig,
    PooledTransformerForSequenceClassification,
    PooledTransformerModel,
)
from audience_reg.models.recipes import DEFAULTS, ngrams_arguments
from audience_reg.models.token_columns import IdCollator, token_column
from audience_reg.models.tokenizer import clip_words

for _model in (*CLASSIFIERS.values(), PooledTransformerForSequenceClassification):
    _config = _model.config_class
    AutoConfig.register(_config.model_type, _config)
    AutoModel.register(_config, _model.encoder_class)
    AutoModelForSequenceClassification.register(_config, _model)
    # These make save_pretrained copy the modelling files, for machines without this package.
    _config.register_for_auto_class()
    _model.register_for_auto_class("AutoModelForSequenceClassification")
