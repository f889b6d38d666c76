"""What people use for few labels without audiences: MiniLM, frozen or tuned by SetFit (Tunstall et al. 2022)."""

import tempfile

import numpy as np
from sklearn.linear_model import LogisticRegression

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ITERATIONS = 10
TOKENS = 64  # that SetFit reads in training, and half of what it reads afterwards


def linear_probe(vectors, labels, test_vectors, classes):
    """The test vectors' probabilities (n, classes), by a logistic regression that weighs all classes alike."""
    model = LogisticRegression(class_weight="balanced").fit(vectors, labels)
    probabilities = np.zeros((len(test_vectors), classes))
    probabilities[:, model.classes_] = model.predict_proba(test_vectors)
    return probabilities


def setfit(texts, labels, test_texts, classes, seed, encoder=MINILM):
    """The test texts' probabilities (n, classes). The head weighs all classes alike, as ours leans to rare ones."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    model = SetFitModel.from_pretrained(encoder)
    model.model_body.max_seq_length = TOKENS
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "report_to": "none", "show_progress_bar": False}
        args = TrainingArguments(output_dir=folder, num_iterations=ITERATIONS, seed=seed, **quiet)
        Trainer(model, args, Dataset.from_dict({"text": texts, "label": labels})).train()
    model.model_body.max_seq_length = 2 * TOKENS
    return linear_probe(model.encode(texts), labels, model.encode(test_texts), classes)
