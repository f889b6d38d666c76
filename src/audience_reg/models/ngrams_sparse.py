"""The n-gram model's features as sparse matrices: an article vector is `terms @ features @ embeddings`."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_matrix, diags

from audience_reg.models.ngrams import NgramsModel, pair_keys


def term_matrix(encoder: NgramsModel, input_ids: pa.Array | pa.ChunkedArray) -> csr_matrix:
    """(texts, terms): how much each token and pair counts in each text, from a list of token ids for each."""
    config = encoder.config
    slots, keys, lengths = (buffer.cpu().numpy() for buffer in (encoder.slots, encoder.keys, encoder.lengths.float()))
    ids = pc.list_flatten(input_ids).to_numpy().astype(np.int64)
    texts = pc.list_parent_indices(input_ids).to_numpy()
    texts = texts[ids != config.pad_token_id]
    ids = ids[ids != config.pad_token_id]
    places = np.arange(len(ids)) - np.searchsorted(texts, np.arange(len(input_ids)))[texts]
    ids *= (ids < config.vocab_size) & (places < config.max_tokens)

    wanted = pair_keys(np.roll(ids, 1) * (places > 0), ids)
    pairs = slots[wanted % config.pair_slots]
    terms = np.concatenate([ids, (pairs + config.vocab_size) * (keys[pairs] == wanted)])
    is_read = terms > 0
    entries = np.ones(is_read.sum(), np.float32), (np.tile(texts, 2)[is_read], terms[is_read])
    counts = csr_matrix(entries, (len(input_ids), len(lengths)))
    counts.data = 1 + np.log(counts.data)
    return diags(1 / np.sqrt(counts.power(2) @ lengths**2).clip(min=1e-6)) @ counts


def feature_matrix(encoder: NgramsModel) -> csr_matrix:
    """(terms, features): the weight of each feature in each term. A token also has its runs of characters."""
    weights = encoder.weights.float().cpu().numpy()
    runs = encoder.runs.cpu().numpy()
    own = np.arange(1, len(encoder.lengths))
    tokens, places = runs.nonzero()
    features = np.concatenate([own, runs[tokens, places]])
    return csr_matrix((weights[features], (np.concatenate([own, tokens]), features)), (len(own) + 1, len(weights)))
