"""Tiny random models and invented rows, for tests that need no network."""

import random

import pandas as pd
import torch
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForSequenceClassification, PreTrainedTokenizerFast

from audience_reg import AudienceTrainer, AudienceTrainingArguments

CHECKPOINTING = (
    f"{'activation' if hasattr(AudienceTrainingArguments, 'activation_checkpointing') else 'gradient'}_checkpointing"
)
WORDS = [f"w{number}" for number in range(40)]
ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
DECODER = {**ENCODER, "num_key_value_heads": 2, "head_dim": 8}
FAMILIES = {
    "bert": ENCODER,
    "distilbert": {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 16},
    "roberta": ENCODER,
    "xlm-roberta": ENCODER,
    "deberta-v2": {**ENCODER, "pooler_hidden_size": 16},
    "electra": {**ENCODER, "embedding_size": 8},
    "albert": {**ENCODER, "embedding_size": 8},
    "modernbert": {**ENCODER, "num_hidden_layers": 2, "cls_token_id": 2, "sep_token_id": 3},
    "mpnet": ENCODER,
    "longformer": {**ENCODER, "attention_window": 4},
    "xlnet": {"d_model": 16, "n_layer": 1, "n_head": 2, "d_inner": 16, "d_head": 8},
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2},
    "llama": DECODER,
    "qwen2": DECODER,
    "bart": {
        "d_model": 16,
        **{f"{side}_{name}": 2 for side in ("encoder", "decoder") for name in ("layers", "attention_heads", "ffn_dim")},
    },
    "t5": {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 1},
}


def tokenizer():
    vocabulary = {token: index for index, token in enumerate(["[UNK]", "[PAD]", "[CLS]", "[SEP]", *WORDS])}
    backend = Tokenizer(models.WordPiece(vocabulary, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", None, [("[CLS]", 2), ("[SEP]", 3)])
    special = {"unk_token": "[UNK]", "pad_token": "[PAD]", "bos_token": "[CLS]", "eos_token": "[SEP]"}
    return PreTrainedTokenizerFast(tokenizer_object=backend, model_max_length=64, **special)


def classifier(family="bert", classes=2, dropout=False, seed=0, **settings):
    ids = {"vocab_size": 44, "pad_token_id": 1, "bos_token_id": 2, "eos_token_id": 3, "num_labels": classes}
    config = AutoConfig.for_model(family, **{**FAMILIES[family], **ids, **settings})
    if not dropout:
        for name, value in config.to_dict().items():
            if "drop" in name and isinstance(value, float):
                setattr(config, name, 0.0)
    torch.manual_seed(seed)
    return AutoModelForSequenceClassification.from_config(config)


def sentence(rng, longest=12):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, longest)))


def rows(count=16, classes=2, sizes=(0, 1, 5, 2, 12, 0, 0, 3), unlabelled=False):
    """Audiences of very uneven size, drawn from a small pool so that users repeat."""
    rng, encode = random.Random(0), tokenizer()
    pool = [sentence(rng, 30) for _ in range(25)]
    return [
        {
            **encode(sentence(rng)),
            "labels": None if unlabelled and index % 8 > 1 else index % classes,
            "audience_texts": rng.sample(pool, sizes[index % len(sizes)]),
        }
        for index in range(count)
    ]


def by_id(data):
    """The same rows with `audience_ids`, and their table of users."""
    texts = sorted({text for row in data for text in row["audience_texts"]})
    ids = {text: str(2**62 + index) for index, text in enumerate(texts)}
    converted = [{**row, "audience_ids": [ids[text] for text in row["audience_texts"]]} for row in data]
    users = Dataset.from_dict({"id": list(ids.values()), "description": texts})
    return Dataset.from_list(converted).remove_columns("audience_texts"), users


def arguments(folder, kind=AudienceTrainingArguments, **settings):
    """Plain SGD, since Adam would hide a wrong scale of the loss."""
    defaults = {"optim": "sgd", "learning_rate": 0.3, "max_grad_norm": 0, "num_train_epochs": 1, "save_strategy": "no"}
    quiet = {"use_cpu": True, "disable_tqdm": True, "dataloader_pin_memory": False}
    return kind(str(folder), **{**defaults, **quiet, **settings})


def planted(count=96, labelled=24, signal=True, seed=0):
    """Rows whose text hints at their class, and a share log in which each class has users of its own."""
    rng, encode, data, log = random.Random(seed), tokenizer(), [], []
    for index in range(count):
        kind = index % 2
        text = " ".join(
            rng.choice(WORDS[20 * kind : 20 * kind + 20] if rng.random() < 0.4 else WORDS) for _ in range(9)
        )
        data.append({"id": f"a{index}", **encode(text), "labels": kind if index < labelled else None})
        users = rng.sample(range(30 * kind, 30 * kind + 30) if signal else range(60), 2 + index % 5)
        log += [{"article_id": f"a{index}", "user_id": f"u{user}"} for user in users]
    return data, pd.DataFrame(log)


def joint_trainer(*args, **settings):
    """With the audience paper's jointly trained user encoder."""
    return trainer(*args, **{"freeze_user_encoder": False, **settings})


def train_jointly(*args, **settings):
    return train(*args, **{"freeze_user_encoder": False, **settings})


def trainer(folder, model=None, data=None, extra=None, **settings):
    extra = dict(extra or {})
    if "model_init" not in extra:
        extra["model"] = classifier() if model is None else model
    data = rows() if data is None else data
    data = Dataset.from_list(data) if isinstance(data, list) else data
    return AudienceTrainer(
        args=arguments(folder, **settings), train_dataset=data, processing_class=tokenizer(), **extra
    )


def weights(trained):
    """Copies of the classifier's and the user encoder's weights."""
    parts = {"classifier.": trained.model, "users.": trained.user_encoder}
    state = (part.state_dict(prefix=prefix) for prefix, part in parts.items() if part is not None)
    return {name: tensor.clone() for part in state for name, tensor in part.items()}


def train(*args, **kwargs):
    made = trainer(*args, **kwargs)
    made.train()
    return made
