"""Give a saved n-gram model, CNN or HAN the words of new training articles. It keeps what it has learned."""

import copy
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from audience_reg.models import ngrams_tokenizer
from audience_reg.models import tokenizer as word_level
from audience_reg.models.build import build_classifier
from audience_reg.models.ngrams import NgramsConfig, pair_keys
from audience_reg.models.recipes import recipe_for
from audience_reg.models.token_columns import Texts

MOST_TOKENS = 200_000  # a model that is trained further week after week forgets its rarest old words beyond this


class Vocabulary(NamedTuple):
    """The tokens of two models together, and each model's ids among them. A token that was dropped has -1."""

    tokens: list[str]
    of_saved: np.ndarray
    of_fresh: np.ndarray


def with_new_words(
    saved: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, texts: Texts
) -> tuple[PreTrainedModel, PreTrainedTokenizerFast]:
    """A model and a tokenizer that also know the frequent words of `texts`, which must be training articles."""
    limit = tokenizer.model_max_length
    fresh, fresh_tokenizer = build_classifier(recipe_for(saved).name, texts, ["one", "two"], max_length=limit)
    vocabulary = _join(tokenizer, fresh_tokenizer)
    if isinstance(saved.config, NgramsConfig):
        reserved = len(ngrams_tokenizer.RESERVED)
        return _extend_ngrams(saved, fresh, vocabulary), ngrams_tokenizer.ngram_tokenizer(
            vocabulary.tokens[reserved:], limit
        )
    return _extend_word_model(saved, vocabulary), word_level.word_tokenizer(vocabulary.tokens, limit)


def _join(saved: PreTrainedTokenizerFast, fresh: PreTrainedTokenizerFast) -> Vocabulary:
    """An old vocabulary may hold what is masked today, such as a phone number. That is dropped."""
    saved_tokens = saved.convert_ids_to_tokens(range(len(saved)))
    fresh_tokens = fresh.convert_ids_to_tokens(range(len(fresh)))
    normalize = fresh.backend_tokenizer.normalizer.normalize_str
    kept = [token for token in saved_tokens[: MOST_TOKENS - len(fresh_tokens)] if normalize(token) == token]
    ids = {token: number for number, token in enumerate(dict.fromkeys([*fresh_tokens, *kept]))}
    of_saved = np.array([ids.get(token, -1) for token in saved_tokens])
    return Vocabulary(list(ids), of_saved, np.arange(len(fresh_tokens)))


@torch.no_grad()
def _extend_word_model(saved: PreTrainedModel, vocabulary: Vocabulary) -> PreTrainedModel:
    old = saved.get_input_embeddings().weight
    table = torch.randn(len(vocabulary.tokens), old.shape[1]) * saved.config.embedding_std
    is_kept = vocabulary.of_saved >= 0
    table[vocabulary.of_saved[is_kept]] = old[: len(is_kept)][is_kept]
    saved.set_input_embeddings(torch.nn.Embedding.from_pretrained(table, False, saved.config.pad_token_id))
    saved.config.vocab_size = len(table)
    return saved


@torch.no_grad()
def _extend_ngrams(saved: PreTrainedModel, fresh: PreTrainedModel, vocabulary: Vocabulary) -> PreTrainedModel:
    """The features are the tokens, the pairs, the fresh model's runs of characters, and the saved model's.

    A token or pair that both have is the saved model's, with its vector, its weight and its runs.
    """
    sources = [(fresh.model, vocabulary.of_fresh), (saved.model, vocabulary.of_saved)]
    renumbered = [_renumbered_pairs(source.keys.numpy(), ids) for source, ids in sources]
    keys = np.unique(np.concatenate(renumbered))  # the first is -1, which stands for no pair

    config = copy.deepcopy(saved.config)
    config.vocab_size = len(vocabulary.tokens)
    config.num_pairs = len(keys)
    config.num_runs = fresh.config.num_runs + saved.config.num_runs
    config.runs_per_token = max(fresh.config.runs_per_token, saved.config.runs_per_token)
    extended = type(saved)(config)
    extended.classifier = saved.classifier
    model = extended.model

    first_run = config.vocab_size + config.num_pairs
    for (source, token_ids), own_keys in zip(sources, renumbered, strict=True):
        pair_ids = np.where(own_keys >= 0, config.vocab_size + np.searchsorted(keys, own_keys), -1)
        run_ids = first_run + np.arange(source.config.num_runs)
        first_run += source.config.num_runs
        places = torch.from_numpy(np.concatenate([token_ids, pair_ids, run_ids]))
        is_kept = places >= 0
        terms = len(source.lengths)
        model.weights[places[is_kept]] = source.weights[is_kept]
        model.lengths[places[:terms][is_kept[:terms]]] = source.lengths[is_kept[:terms]]
        runs = places[source.runs.long()].where(source.runs > 0, 0).int()
        tokens = torch.from_numpy(token_ids)
        model.runs[tokens[tokens >= 0]] = torch.nn.functional.pad(runs, (0, config.runs_per_token - runs.shape[1]))[
            tokens >= 0
        ]
        if source is saved.model:
            model.embeddings.weight[places[is_kept]] = source.embeddings.weight[is_kept]

    model.keys.copy_(torch.from_numpy(keys))
    for own_keys in renumbered:  # where two pairs fall in one slot, the later and so the saved one keeps it
        known = own_keys[own_keys >= 0][::-1]
        model.slots.numpy()[known % config.pair_slots] = np.searchsorted(keys, known)
    return extended


def _renumbered_pairs(keys: np.ndarray, token_ids: np.ndarray) -> np.ndarray:
    """The pairs' keys under new token ids. A pair that has lost a token gets -1."""
    first, second = np.divmod(keys.clip(min=0), pair_keys(1, 0))
    first = token_ids[first]
    second = token_ids[second]
    return np.where((keys >= 0) & (first >= 0) & (second >= 0), pair_keys(first, second), -1)
