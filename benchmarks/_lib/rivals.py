"""What people use for few labels without audiences: MiniLM, frozen or tuned by SetFit (Tunstall et al. 2022)."""

import tempfile

import numpy as np
import torch
from sklearn.linear_model import LogisticRegression
from transformers import AutoModel, AutoTokenizer

from _lib.common import cpu_autocast

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ITERATIONS = 10
TOKENS = 128
BATCH_SIZE = 64


@torch.inference_mode()
def encode(texts, name):
    """(n, D) unit vectors: the mean of each text's last states, as sentence-transformers takes it."""
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModel.from_pretrained(name)
    vectors = torch.empty(len(texts), model.config.hidden_size)
    by_length = torch.tensor([len(text) for text in texts]).argsort()
    for rows in by_length.split(BATCH_SIZE):
        some = [texts[row] for row in rows]
        batch = tokenizer(some, padding=True, truncation=True, max_length=TOKENS, return_tensors="pt")
        with cpu_autocast():
            states = model(**batch).last_hidden_state
        vectors[rows] = (states.float() * batch["attention_mask"][..., None]).sum(dim=1)
    return torch.nn.functional.normalize(vectors).numpy()


def linear_probe(vectors, labels, test_vectors, classes):
    """The test vectors' probabilities (n, classes), by a logistic regression that weighs all classes alike."""
    model = LogisticRegression(class_weight="balanced").fit(vectors, labels)
    probabilities = np.zeros((len(test_vectors), classes))
    probabilities[:, model.classes_] = model.predict_proba(test_vectors)
    return probabilities


def setfit(texts, labels, test_texts, seed, encoder=MINILM, tokens=TOKENS):
    """The test texts' probabilities (2, n, C): by SetFit's own head, and by one that weighs all classes alike."""
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments

    model = SetFitModel.from_pretrained(encoder, device="cpu")
    model.model_body.max_seq_length = tokens
    transformer = model.model_body[0]
    transformer.forward = cpu_autocast()(transformer.forward)  # SetFit has no option for it
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "report_to": "none", "show_progress_bar": False}
        args = TrainingArguments(output_dir=folder, num_iterations=ITERATIONS, seed=seed, **quiet)
        Trainer(model, args, Dataset.from_dict({"text": texts, "label": labels})).train()
    balanced = LogisticRegression(class_weight="balanced").fit(model.encode(texts), labels)
    vectors = model.encode(test_texts)
    return np.stack([head.predict_proba(vectors) for head in (model.model_head, balanced)])
