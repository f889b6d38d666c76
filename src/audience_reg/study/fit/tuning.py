"""`train` on a corpus without labels: tune a pretrained encoder on who shared what, and save it."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, set_seed

from audience_reg.data import Corpus, Split
from audience_reg.data.schema import PARTS
from audience_reg.errors import InputError
from audience_reg.models import IdCollator
from audience_reg.models.loading import loading, quiet_library
from audience_reg.models.recipes import TUNING_ARGUMENTS, recipe_named
from audience_reg.study.fit.checkpoints import RunCheckpoints
from audience_reg.study.fit.classifiers import check_model, tokenizer_for
from audience_reg.study.fit.neural import audience_options, save_trained, token_dataset, train_from, trim_log
from audience_reg.study.fit.settings import training_arguments
from audience_reg.study.fit.texts import Texts
from audience_reg.study.scoring.assessment import Scores
from audience_reg.study.setups import Run, get_setup
from audience_reg.training.trainer import AudienceTrainer


def tune_encoder(corpus: Corpus, run: Run, folder: Path) -> Scores:
    """Save a plain encoder in `folder`. There is nothing to score it on, so the result has only a `summary`."""
    _check(corpus, run)
    split = _training_articles(corpus)
    no_labels = np.full(len(corpus.articles), -1)
    checkpoints = RunCheckpoints(corpus, split, run, folder)
    resume = checkpoints.start(run.training.get("resume_from_checkpoint"))
    args, _ = training_arguments(
        split, replace(run, training=TUNING_ARGUMENTS | run.training), no_labels, folder, scratch=False
    )

    set_seed(args.seed)
    with loading(run.model), quiet_library():
        model = AutoModel.from_pretrained(run.model, dtype=torch.float32, trust_remote_code=False)
    tokenizer = tokenizer_for(model, run)
    texts = Texts(corpus.text_column(), split.train)
    ids = {"id": corpus.table("articles")["id"].take(split.train)}
    trainer = AudienceTrainer(
        model=model,
        args=args,
        train_dataset=token_dataset(tokenizer, texts, no_labels[split.train], ids),
        processing_class=tokenizer,
        data_collator=IdCollator(tokenizer),
        callbacks=[checkpoints],
        **audience_options(corpus, split, run, args, resume),
    )
    trainer.card_facts.update(data=corpus.name, setup=run.setup, base_model=run.model)
    trim_log(trainer, run, is_scratch=False)
    with quiet_library():
        train_from(trainer, checkpoints, resume)
    save_trained(trainer, checkpoints)

    scores = Scores()
    scores.summary = (
        f"The encoder was tuned on who shared {len(split.train):,} articles, and holds no user data. Without labels it "
        f"has no score. Once you have some, train with `--model {folder}`, and compare with `--model {run.model}`."
    )
    return scores


def _check(corpus: Corpus, run: Run) -> None:
    lack = f'{corpus.name} has no labels. Give some articles a "label"'
    if not len(corpus.shares):
        raise InputError(f"{lack}, with two classes or more.")
    if not recipe_named(run.model).is_pretrained or not get_setup(run.setup).cosine:
        raise InputError(
            f"{lack}, or tune a pretrained encoder on who shared what: leave out --setup, and add "
            "--model sentence-transformers/all-MiniLM-L6-v2."
        )
    if run.preset or run.labels is not None or run.label_fraction != 1:
        raise InputError(f"{lack}, or leave out --preset, --labels and --label_fraction, which are for labels.")
    check_model(run)


def _training_articles(corpus: Corpus) -> Split:
    """All but those that a `split` column holds out, which may serve to test a later classifier."""
    parts = corpus.table("articles")["split"].to_pandas()
    is_held_out = parts.isin(PARTS["validation"] + PARTS["test"]).to_numpy()
    nothing = np.empty(0, np.int64)
    return Split(np.flatnonzero(~is_held_out), nothing, nothing, "all")
