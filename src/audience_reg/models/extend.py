"""Give a saved n-gram model, CNN or HAN the words of new training articles. It keeps what it has learned."""

import copy

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from audience_reg.models.build import build_classifier
from audience_reg.models.ngrams import NgramsConfig, pair_keys
from audience_reg.models.recipes import recipe_for
from audience_reg.models.tokenizer import ngram_tokenizer, word_tokenizer
from audience_reg.ngrams.tokens import Texts

MOST_TOKENS = 200_000  # a model that is trained further week after week forgets its rarest old words beyond this


@torch.no_grad()
def with_new_words(
    saved: PreTrainedModel, tokenizer: PreTrainedTokenizerFast, texts: Texts
) -> tuple[PreTrainedModel, PreTrainedTokenizerFast]:
    """A model and a tokenizer that also know the frequent words of `texts`, which must be training articles."""
    limit = tokenizer.model_max_length
    fresh, fresh_tokenizer = build_classifier(recipe_for(saved).name, texts, ["one", "two"], max_length=limit)
    old, new = (one.convert_ids_to_tokens(range(len(one))) for one in (tokenizer, fresh_tokenizer))
    # An old vocabulary may hold what is masked today, such as a phone number. That is dropped, to the id 0.
    normalize = fresh_tokenizer.backend_tokenizer.normalizer.normalize_str
    kept = [token for token in old[: MOST_TOKENS - len(new)] if normalize(token) == token]
    is_ngrams = isinstance(saved.config, NgramsConfig)
    tokenizer = (ngram_tokenizer if is_ngrams else word_tokenizer)(new + kept, limit)
    vocabulary = tokenizer.get_vocab()
    ids = torch.tensor([vocabulary.get(token, 0) for token in old])
    if is_ngrams:
        return _extend_ngrams(saved, fresh, ids, len(vocabulary)), tokenizer

    table = torch.randn(len(vocabulary), saved.config.embedding_size) * saved.config.embedding_std
    table[ids] = saved.model.embeddings.weight[: len(ids)]
    table[0] = 0
    saved.model.embeddings = nn.Embedding.from_pretrained(table, freeze=False, padding_idx=0)
    saved.config.vocab_size = len(table)
    return saved, tokenizer


def _extend_ngrams(saved: PreTrainedModel, fresh: PreTrainedModel, ids: Tensor, vocab_size: int) -> PreTrainedModel:
    """The features are the tokens, the pairs, the fresh model's runs of characters, and the saved model's.

    The fresh model's tokens keep their ids, and the saved model's get `ids`. A token or pair that both have is the
    saved model's, with its vector, its weight and its runs.
    """
    factor = pair_keys(1, 0)
    old_keys = saved.model.keys.clamp(min=0)
    first = ids[old_keys // factor]
    second = ids[old_keys % factor]
    saved_keys = pair_keys(first, second).where(first * second > 0, -1)  # which stands for no pair
    keys = torch.cat([fresh.model.keys, saved_keys]).unique()

    config = copy.deepcopy(saved.config)
    config.vocab_size = vocab_size
    config.num_pairs = len(keys)
    config.num_runs += fresh.config.num_runs
    config.runs_per_token = max(config.runs_per_token, fresh.config.runs_per_token)
    extended = type(saved)(config)
    extended.classifier = saved.classifier
    model = extended.model
    model.keys = keys

    first_run = vocab_size + len(keys)
    sources = [(fresh.model, torch.arange(fresh.config.vocab_size), fresh.model.keys), (saved.model, ids, saved_keys)]
    for source, tokens, own_keys in sources:
        terms = torch.cat([tokens, vocab_size + torch.searchsorted(keys, own_keys)])
        features = torch.cat([terms, first_run + torch.arange(source.config.num_runs)])
        first_run += source.config.num_runs
        model.embeddings.weight[features] = source.embeddings.weight
        model.weights[features] = source.weights
        model.lengths[terms] = source.lengths
        model.runs[tokens] = F.pad(features[source.runs], (0, config.runs_per_token - source.runs.shape[1])).int()
        known = own_keys[own_keys >= 0].flip(0)  # where two pairs fall in one slot, the last that is written keeps it
        model.slots.numpy()[known.numpy() % config.pair_slots] = torch.searchsorted(keys, known)
    for table in (model.embeddings.weight, model.weights, model.runs):
        table[0] = 0
    return extended
