"""The n-gram model in compiled loops, which need neither torch nor transformers: from texts to ids, terms and logits.

`models/ngrams.py` is the same model in torch, for `Trainer`, `pipeline` and the export. A test holds the two equal.
"""
