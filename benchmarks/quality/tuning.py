"""What is MiniLM worth to a later task with 64 labels, once it has been tuned on who shared what, without any label?

The later classifier is a logistic regression on the mean of the encoder's last states, or SetFit, which needs
`pip install setfit`. Each encoder is tuned once.
"""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.numpy import load_file
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize
from transformers import AutoModel, set_seed

from audience_reg.models.recipes import TUNING_ARGUMENTS

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib.common import HERE, parser, record, scratch
from _lib.held_out import table
from _lib.pretrained import Draw, score
from _lib.rivals import setfit

CORPORA = ["gossipcop", "reddit-college"]
STEPS = 100
DRAWS = 6  # of labels


def encoder_folder(draw, control, quick):
    """Tune the encoder, unless that has been done. Its last checkpoint holds the fitted projection."""
    folder = (scratch() if quick else HERE / "runs" / "tuning") / f"{draw.corpus_name}-{control}"
    if not (folder / "config.json").exists():
        set_seed(draw.seed)
        model = AutoModel.from_pretrained(draw.model_name)
        rows = draw.rows(draw.split.train, with_labels=False)
        settings = {**TUNING_ARGUMENTS, "max_steps": 2 if quick else STEPS, "warmup_steps": 0.06, "control": control}
        trainer = draw.audience_trainer(rows, draw.corpus.shares, model, **settings)
        trainer.args.output_dir = str(folder)
        trainer.args.save_strategy = "steps"
        trainer.args.save_only_model = True
        trainer.train()
        trainer.save_model()
    return folder


@torch.no_grad()
def mean_states(draw, encoder, chosen):
    model = AutoModel.from_pretrained(encoder).eval()
    rows = draw.rows(chosen, with_labels=False).select_columns(["input_ids", "attention_mask"])
    parts = []
    for block in rows.iter(32):
        batch = draw.tokenizer.pad(block, return_tensors="pt")
        states = model(**batch).last_hidden_state
        mask = batch["attention_mask"][..., None]
        parts.append((states * mask).sum(1) / mask.sum(1))
    return torch.cat(parts).numpy()


def logistic_answers(draw, encoder, transform=np.asarray):
    """By a logistic regression with even class weights, on vectors of length 1."""
    train, test = (normalize(transform(mean_states(draw, encoder, rows))) for rows in (draw.labelled, draw.split.test))
    classifier = LogisticRegression(C=10, class_weight="balanced", max_iter=1000)
    return classifier.fit(train, draw.labels[draw.labelled]).predict(test)


def setfit_answers(draw, encoder):
    given, tested = (draw.corpus.text_column(rows).to_pylist() for rows in (draw.labelled, draw.split.test))
    labels = draw.labels[draw.labelled]
    return setfit(given, labels, tested, len(draw.corpus.label_names), draw.seed, str(encoder)).argmax(1)


def scores(draws, quick, with_setfit):
    untouched = draws[0].model_name
    tuned, shuffled = (encoder_folder(draws[0], control, quick) for control in ("none", "shuffled"))
    [file] = tuned.glob("checkpoint-*/audience_targets.safetensors")
    stored = load_file(file)

    def project(vectors):
        return vectors @ stored["projection_matrix"] + stored["projection_offset"]

    projected = partial(logistic_answers, encoder=untouched, transform=project)
    arms = {
        "Tuned": (draws, partial(logistic_answers, encoder=tuned)),
        "Untouched": (draws, partial(logistic_answers, encoder=untouched)),
        "Untouched, with the fitted projection": (draws, projected),
        "Tuned on shuffled audiences": (draws, partial(logistic_answers, encoder=shuffled)),
    }
    if with_setfit:
        arms["SetFit"] = (draws[:1], partial(setfit_answers, encoder=untouched))
        arms["SetFit on the tuned"] = (draws[:1], partial(setfit_answers, encoder=tuned))
    return {heading: score(some, heading, answer) for heading, (some, answer) in arms.items()}


def main():
    options = parser(__doc__)
    options.add_argument("--setfit", action="store_true", help="also run SetFit, on one draw")
    args = options.parse_args()
    found = [scores(Draw.several(name, DRAWS, args.quick), args.quick, args.setfit) for name in CORPORA]
    columns = {heading: np.array([row[heading] for row in found]) for heading in found[0]}
    gains = {
        "Gain over untouched": columns["Tuned"] - columns["Untouched"],
        "Gain over shuffled": columns["Tuned"] - columns["Tuned on shuffled audiences"],
    }
    record("tuning", table(CORPORA, columns, gains), args.quick)


if __name__ == "__main__":
    main()
