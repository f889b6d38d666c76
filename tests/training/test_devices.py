"""What DataParallel, `torch.compile` and an accelerator ask of a step, shown on a CPU."""

import importlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch
from datasets import Dataset
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from training.families import FAMILIES, TEXTS, family, family_trainer
from transformers import Trainer, TrainingArguments

from audience_reg import InputError

ROWS, LOG = tiny.planted()


def make(folder, **settings):
    return tiny.trainer(folder, data=ROWS, extra={"shares": LOG}, **{"max_steps": 4, **settings})


@pytest.fixture
def replicate(monkeypatch):
    """torch's own, with copies on the CPU in place of those on other devices."""
    module = importlib.import_module("torch.nn.parallel.replicate")
    monkeypatch.setattr(module, "_get_device_index", lambda device, *_: device)

    def clones(tensors, devices, detach=False):
        return [[tensor.clone() for tensor in tensors] for _ in devices]

    monkeypatch.setattr(module, "_broadcast_coalesced_reshape", clones)
    return module.replicate


class RowParallel(nn.Module):
    """As DataParallel: every input is cut by rows, replicas run in threads, and their outputs are joined."""

    def __init__(self, module, replicate):
        super().__init__()
        self.module = module
        self.replicate = replicate

    def forward(self, **inputs):
        chunks = zip(*(value.chunk(3) for value in inputs.values()), strict=True)
        parts = [dict(zip(inputs, chunk, strict=True)) for chunk in chunks]
        replicas = self.replicate(self.module, range(len(parts)))
        with ThreadPoolExecutor(len(parts)) as pool:
            outputs = list(pool.map(lambda replica, part: replica(**part), replicas, parts))
        return type(outputs[0])((key, torch.cat([torch.atleast_1d(one[key]) for one in outputs])) for key in outputs[0])


@pytest.mark.parametrize("name", FAMILIES)
def test_replicas_give_the_saved_weights_of_one_device(name, tmp_path, monkeypatch, replicate):
    whole = family_trainer(name, tmp_path)
    cut = family_trainer(name, tmp_path)
    whole.train()
    cut.model_wrapped = RowParallel(cut.model, replicate)
    monkeypatch.setattr(TrainingArguments, "n_gpu", 3)
    monkeypatch.setattr(TrainingArguments, "train_batch_size", 8)
    monkeypatch.setattr(nn, "DataParallel", type("Unchanged", (nn.Module,), {"__new__": lambda _, model: model}))
    cut.train()
    cut.save_model()
    assert_close(load_file(tmp_path / "model.safetensors"), whole.model.state_dict(), rtol=1e-4, atol=1e-4)


def test_ngrams_needs_no_tensor_that_grows_with_the_square_of_the_length():
    model, _ = family("ngrams")

    def largest_tensor(length):
        terms = model.model.terms(torch.randint(3, 40, (2, length)))
        with Largest() as mode:
            model.model.by_position(terms)
        return mode.size

    assert largest_tensor(800) == 4 * largest_tensor(200)


def test_ngrams_in_bfloat16_is_close_to_float32():
    model, tokenizer = family("ngrams")
    nn.init.normal_(model.model.embeddings.weight)
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    exact = model(**batch).logits
    assert_close(model.bfloat16()(**batch).logits, exact.bfloat16(), rtol=0.02, atol=0.02)


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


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
