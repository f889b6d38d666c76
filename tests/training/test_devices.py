"""What DataParallel, `torch.compile` and an accelerator ask of a step, shown on a CPU."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from datasets import Dataset
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import Trainer, TrainingArguments

from audience_reg import InputError

ROWS, LOG = tiny.planted()


def make(folder, **settings):
    return tiny.trainer(folder, data=ROWS, extra={"shares": LOG}, **{"max_steps": 4, **settings})


def replicate(module):
    replica = copy.copy(module)
    replica.__dict__["_modules"] = {name: child and replicate(child) for name, child in module._modules.items()}
    return replica


class RowParallel(nn.Module):
    """As DataParallel: every input is cut by rows, copies of the model run in threads, and outputs are joined."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, **inputs):
        parts = [
            dict(zip(inputs, part, strict=True)) for part in zip(*(x.chunk(3) for x in inputs.values()), strict=True)
        ]
        with ThreadPoolExecutor(len(parts)) as pool:
            outputs = list(pool.map(lambda part: replicate(self.module)(**part), parts))
        return type(outputs[0])((key, torch.cat([torch.atleast_1d(one[key]) for one in outputs])) for key in outputs[0])


def test_a_batch_can_be_cut_by_rows(tmp_path, monkeypatch):
    whole, cut = make(tmp_path), make(tmp_path)
    whole.train()
    cut.model_wrapped = RowParallel(cut.model)
    monkeypatch.setattr(TrainingArguments, "n_gpu", 3)
    monkeypatch.setattr(TrainingArguments, "train_batch_size", 8)
    monkeypatch.setattr(nn, "DataParallel", type("Unchanged", (nn.Module,), {"__new__": lambda _, model: model}))
    cut.train()
    assert_close(tiny.weights(cut), tiny.weights(whole))


def test_a_jointly_trained_encoder_refuses_data_parallel_and_names_the_way_out(tmp_path, monkeypatch):
    monkeypatch.setattr(TrainingArguments, "n_gpu", 2)
    with pytest.raises(InputError, match=r"DataParallel.*freeze_user_encoder.*accelerate launch"):
        tiny.train_jointly(tmp_path)


def test_a_compiled_model_gives_the_same_weights_and_is_not_compiled_at_every_step(tmp_path):
    graphs, plain, compiled = [], make(tmp_path, max_steps=6), make(tmp_path, max_steps=6)
    compiled.model_wrapped = torch.compile(compiled.model, backend=lambda graph, _: graphs.append(graph) or graph)
    step, counts = compiled.training_step, []
    compiled.training_step = lambda *args: counts.append(len(graphs)) or step(*args)
    plain.train()
    compiled.train()
    assert_close(tiny.weights(compiled), tiny.weights(plain))
    assert 0 < counts[1] == counts[-1]


class Reads(TorchDispatchMode):
    """Counts the operations that make the host wait for an accelerator."""

    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += any(name in str(function) for name in ("_local_scalar", "nonzero", "masked_select", "unique"))
        return function(*args, **(kwargs or {}))


def test_a_step_reads_no_more_values_back_than_the_stock_trainers(tmp_path):
    def reads(trainer):
        trainer.train()
        batches = iter([next(iter(trainer.get_train_dataloader()))])
        with Reads() as mode:
            (batch,), counts = trainer.get_batch_samples(batches, 1, torch.device("cpu"))
            trainer.training_step(trainer.model_wrapped, batch, counts)
        return mode.count

    args = tiny.arguments(tmp_path, TrainingArguments)
    stock = Trainer(tiny.classifier(), args, None, Dataset.from_list(tiny.rows()), processing_class=tiny.tokenizer())
    assert reads(make(tmp_path)) <= reads(stock) >= reads(tiny.joint_trainer(tmp_path))
