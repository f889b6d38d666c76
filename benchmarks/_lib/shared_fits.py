"""Let `train` and `compare` share the fits of their folds, which are the same but for the seed."""

import tempfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import numpy as np

from audience_reg.storage.memo import content_hash
from audience_reg.study.compare.plan import SEED_STEP
from audience_reg.study.fit import api
from audience_reg.study.fit.outcome import Outcome
from audience_reg.study.setups import get_setup


@contextmanager
def shared_fits(folder=None):
    """Keep the test scores of every fit that saves no model, in `folder` if one is given."""
    learn = api._learn

    def remembered(corpus, split, run, labels, model_folder):
        if model_folder is not None:
            return learn(corpus, split, run, labels, model_folder)
        shares = corpus.fingerprint if get_setup(run.setup).uses_audience else None
        fit = (split.train, split.test, labels[split.train], run.setup, run.control, run.seed % SEED_STEP)
        file = folder / f"{content_hash(corpus.text_keys, shares, fit)[:32]}.npy"
        if not file.exists():
            np.save(file, learn(corpus, split, run, labels, None).probabilities)
        return Outcome(np.load(file))

    with tempfile.TemporaryDirectory() as scratch, mock.patch.object(api, "_learn", remembered):
        folder = Path(folder or scratch)
        folder.mkdir(parents=True, exist_ok=True)
        yield
