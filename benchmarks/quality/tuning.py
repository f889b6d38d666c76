"""What is MiniLM worth to a later task with 64 labels, once it has been tuned on who shared what, without any label?

The later classifier is a logistic regression on the mean of the encoder's last states, or SetFit, which needs
`pip install setfit`. Each encoder is tuned once. Finished runs are kept under benchmarks/runs/.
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
from _lib.common import HERE, cpu_autocast, parser, record, scratch
from _lib.pretrained import Draw, gain, run_all
from _lib.rivals import setfit

CORPORA = ["gossipcop", "reddit-college"]
STEPS = 100
DRAWS = 6  # of labels
SETFIT_DRAWS = 1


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
        with cpu_autocast():
            states = model(**batch).last_hidden_state.float()
        mask = batch["attention_mask"][..., None]
        parts.append((states * mask).sum(1) / mask.sum(1))
    return torch.cat(parts).numpy()


def logistic_answers(draws, encoder, transform=None):
    """(draws, tested): the answers of a logistic regression with even class weights, on vectors of length 1."""
    needed = np.unique(np.concatenate([part for draw in draws for part in (draw.labelled, draw.split.test)]))
    vectors = mean_states(draws[0], encoder, needed)
    vectors = normalize(transform(vectors) if transform else vectors)
    answers = []
    for draw in draws:
        train, test = (vectors[np.searchsorted(needed, rows)] for rows in (draw.labelled, draw.split.test))
        classifier = LogisticRegression(C=10, class_weight="balanced", max_iter=1000)
        answers.append(classifier.fit(train, draw.labels[draw.labelled]).predict(test))
    return np.stack(answers)


def untouched(draws, quick):
    return logistic_answers(draws, draws[0].model_name)


def tuned(draws, quick, control="none"):
    return logistic_answers(draws, encoder_folder(draws[0], control, quick))


def projected(draws, quick):
    [file] = encoder_folder(draws[0], "none", quick).glob("checkpoint-*/audience_targets.safetensors")
    stored = load_file(file)
    return logistic_answers(
        draws, draws[0].model_name, lambda x: x @ stored["projection_matrix"] + stored["projection_offset"]
    )


def with_setfit(draws, quick, is_tuned):
    encoder = str(encoder_folder(draws[0], "none", quick)) if is_tuned else draws[0].model_name
    answers = []
    for draw in draws[:SETFIT_DRAWS]:
        given, tested = (draw.corpus.text_column(rows).to_pylist() for rows in (draw.labelled, draw.split.test))
        _, with_even_weights = setfit(given, draw.labels[draw.labelled].tolist(), tested, draw.seed, encoder, tokens=64)
        answers.append(with_even_weights.argmax(1))
    return np.stack(answers)


ARMS = {
    "tuned": ("Tuned", tuned),
    "untouched": ("Untouched", untouched),
    "projected": ("Untouched, with the fitted projection", projected),
    "shuffled": ("Tuned on shuffled audiences", partial(tuned, control="shuffled")),
}
SETFIT_ARMS = {
    "setfit": ("SetFit", partial(with_setfit, is_tuned=False)),
    "setfit-tuned": ("SetFit on the tuned", partial(with_setfit, is_tuned=True)),
}


def main():
    options = parser(__doc__)
    options.add_argument("--setfit", action="store_true", help="also run SetFit, on one draw")
    args = options.parse_args()
    quick = args.quick
    if quick:
        draws = {"invented": [Draw.quick()]}
    else:
        draws = {name: [Draw(name, number) for number in range(DRAWS)] for name in CORPORA}
    arms = ARMS | SETFIT_ARMS if args.setfit else ARMS
    jobs = {f"{name}-{arm}": partial(job, draws[name], quick) for arm, (_, job) in arms.items() for name in draws}
    found = run_all(jobs, "tuning", quick)

    table = []
    for name, own in draws.items():
        row = {"Corpus": name}
        for arm, (heading, _) in arms.items():
            scores = [draw.score(answers) for draw, answers in zip(own, found[f"{name}-{arm}"], strict=False)]
            row[heading] = f"{np.mean(scores):.1f}"
        for arm in ("untouched", "shuffled"):
            row[f"Gain over {arm}"] = gain(own, found[f"{name}-tuned"], found[f"{name}-{arm}"])
        table.append(row)
    record("tuning", table, quick)


if __name__ == "__main__":
    main()
