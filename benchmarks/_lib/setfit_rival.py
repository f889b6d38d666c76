"""SetFit (Tunstall et al. 2022) with MiniLM, for few_labels.py. It needs `pip install setfit`."""

import tempfile

import numpy as np

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
ITERATIONS, TOKENS = 10, 128


def setfit(texts, labels, test_texts, seed):
    """The test texts' probabilities (2, n, C): by SetFit's own head, and by one that weighs all classes alike."""
    import torch
    from datasets import Dataset
    from setfit import SetFitModel, Trainer, TrainingArguments
    from sklearn.linear_model import LogisticRegression

    model = SetFitModel.from_pretrained(MINILM, device="cpu")
    model.model_body.max_seq_length = TOKENS
    encoder = model.model_body[0]
    encoder.forward = torch.autocast("cpu", torch.bfloat16)(encoder.forward)  # SetFit has no option for it
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "report_to": "none", "show_progress_bar": False}
        args = TrainingArguments(output_dir=folder, num_iterations=ITERATIONS, seed=seed, **quiet)
        Trainer(model, args, Dataset.from_dict({"text": texts, "label": labels})).train()
    balanced = LogisticRegression(class_weight="balanced").fit(model.encode(texts), labels)
    vectors = model.encode(test_texts)
    return np.stack([head.predict_proba(vectors) for head in (model.model_head, balanced)])
