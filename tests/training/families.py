"""A tiny model of each family, without dropout, and a trainer for it on rows with a planted audience."""

import tiny
import torch
from datasets import Dataset

from audience_reg import AudienceTrainer
from audience_reg.models import PooledTransformerConfig, PooledTransformerForSequenceClassification, build_classifier

ROWS, LOG = tiny.planted()
TEXTS = tiny.tokenizer().batch_decode([row["input_ids"] for row in ROWS], skip_special_tokens=True)
WORD_MODEL = {"embedding_size": 8, "word_dropout": 0.0, "classifier_dropout": 0.0}
OURS = {
    "ngrams": {},
    "cnn": {**WORD_MODEL, "feature_maps": 4},
    "han": {**WORD_MODEL, "gru_size": 4, "max_sentences": 3, "max_words": 5},
}
FAMILIES = (*OURS, "pooled", "bert")


def family(name):
    torch.manual_seed(0)
    if name in OURS:
        return build_classifier(name, TEXTS, ["fake", "real"], **OURS[name])
    if name == "bert":
        return tiny.classifier(), tiny.tokenizer()
    config = PooledTransformerConfig(text_config=tiny.classifier().config)
    return PooledTransformerForSequenceClassification(config), tiny.tokenizer()


def family_trainer(name, folder, **settings):
    model, tokenizer = family(name)
    rows = [{**row, **tokenizer(text), "text": text} for row, text in zip(ROWS, TEXTS, strict=True)]
    data = Dataset.from_list(rows).select_columns(["id", "text", "input_ids", "labels"])
    args = tiny.arguments(folder, **{"max_steps": 3, "learning_rate": 0.05, **settings})
    return AudienceTrainer(model, args, train_dataset=data, processing_class=tokenizer, shares=LOG, quiet=True)
