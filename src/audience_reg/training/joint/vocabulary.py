"""Give a word model's user encoder the words that only users wrote. The classifier never gets them."""

import json
from collections import Counter
from collections.abc import Iterable

from tokenizers import Tokenizer
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerFast

MAX_USER_WORDS = 50_000


def unknown_words(tokenizer: PreTrainedTokenizerFast, texts: Iterable[str]) -> list[str]:
    """Words that the tokenizer lacks and that at least two texts have, most common first."""
    backend = tokenizer.backend_tokenizer
    known = tokenizer.get_vocab()
    counts: Counter[str] = Counter()
    for text in texts:
        if backend.normalizer:
            text = backend.normalizer.normalize_str(text)
        words = {word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)} if backend.pre_tokenizer else {text}
        counts.update(word for word in words if word not in known)
    repeated = [word for word, count in counts.items() if count > 1]
    repeated.sort(key=lambda word: (-counts[word], word))
    return repeated[:MAX_USER_WORDS]


def add_words(
    backbone: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, words: list[str]
) -> PreTrainedTokenizerFast:
    """Give the backbone a fresh vector for each word, and return a new tokenizer that knows them."""
    first = max(backbone.get_input_embeddings().num_embeddings, len(tokenizer))
    scale = backbone.get_input_embeddings().weight.std().item()
    weight = backbone.resize_token_embeddings(first + len(words), mean_resizing=False).weight
    nn.init.normal_(weight.data[first:], std=scale)
    spec = json.loads(tokenizer.backend_tokenizer.to_str())
    spec["model"]["vocab"] |= tokenizer.get_vocab() | {word: first + offset for offset, word in enumerate(words)}
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(json.dumps(spec)),
        model_max_length=tokenizer.model_max_length,
        split_special_tokens=tokenizer.split_special_tokens,
        **tokenizer.special_tokens_map,
    )
