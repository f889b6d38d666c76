import pytest
import torch
from datasets import Dataset
from training.families import LOG, ROWS, TEXTS, family
from transformers import TrainingArguments

from audience_reg import AudienceTrainer, Run
from audience_reg.models import ngrams_arguments
from audience_reg.study.fit.settings import Counts, run_settings

COUNTS = Counts(labelled=64, unlabelled=4256, validation=0)


@pytest.mark.parametrize("model", ["ngrams", "cnn", "han"])
@pytest.mark.parametrize("way", ["processes", "DataParallel", "accumulation"])
def test_train_makes_the_same_updates_on_eight_devices(model, way, monkeypatch):
    alone = run_settings(Run(model=model), COUNTS)
    training = {"gradient_accumulation_steps": 8} if way == "accumulation" else {"use_cpu": False}
    if way == "processes":
        monkeypatch.setenv("WORLD_SIZE", "8")
    if way == "DataParallel":
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    divided = run_settings(Run(model=model, training=training), COUNTS)
    assert 8 * divided["per_device_train_batch_size"] == alone["per_device_train_batch_size"]
    assert divided["num_train_epochs"] == alone["num_train_epochs"]
    given = Run(model=model, training=training | {"per_device_train_batch_size": 10})
    assert run_settings(given, COUNTS)["per_device_train_batch_size"] == 10


def test_ngrams_arguments_make_the_same_updates_with_accumulation(tmp_path):
    def trained(**settings):
        model, tokenizer = family("ngrams")
        rows = Dataset.from_list([{**row, **tokenizer(text)} for row, text in zip(ROWS, TEXTS, strict=True)])
        rows = rows.select_columns(["id", "input_ids", "labels"])
        quiet = {"use_cpu": True, "save_strategy": "no", "disable_tqdm": True}
        args = TrainingArguments(str(tmp_path), **ngrams_arguments(len(rows)) | settings, **quiet)
        trainer = AudienceTrainer(model, args, train_dataset=rows, processing_class=tokenizer, shares=LOG, quiet=True)
        trainer.train()
        return trainer

    alone = trained()
    torch.testing.assert_close(
        trained(gradient_accumulation_steps=4).model.state_dict(), alone.model.state_dict(), atol=1e-3, rtol=1e-2
    )
    assert trained(gradient_accumulation_steps=2, per_device_train_batch_size=48).args.train_batch_size == 48
