"""Cases that `test_processes.py` runs in one process, and launches here in two."""

import sys
from pathlib import Path

import tiny
import torch
from datasets import Dataset
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from audience_reg import AudienceTeacher

CAN_SHARD = torch.__version__ >= "2.7"
IN_ORDER = {"train_sampling_strategy": "sequential"}
ONLY_ONE_RANK = (3, 1, 2, 5, 0, 0, 0, 0)


def swap():
    data, log = tiny.planted()
    return {"data": data, "extra": {"shares": log}, "freeze_user_encoder": None, "max_steps": 4}


CASES = {
    "uneven": lambda: {"num_train_epochs": 2, "max_grad_norm": 0.1},
    "a rank without users": lambda: {
        "data": tiny.rows(sizes=ONLY_ONE_RANK),
        tiny.CHECKPOINTING: True,
        **IN_ORDER,
    },
    "a step without users": lambda: {"data": tiny.rows(sizes=(2,) * 8 + (0,) * 8), **IN_ORDER},
    "unlabelled": lambda: {
        "data": [
            {**row, "teacher_probs": [0.3, 0.7] if index % 3 else None}
            for index, row in enumerate(tiny.rows(unlabelled=True))
        ],
        "num_train_epochs": 2,
    },
    "a rank without labels": lambda: {"data": tiny.rows(unlabelled=True), **IN_ORDER},
    "frozen": lambda: {"freeze_user_encoder": True, "article_user_weight": 1},
    "the swap": lambda: {**swap(), "max_grad_norm": 0.1},
    "stream": lambda: {"data": Dataset.from_list(tiny.rows()).to_iterable_dataset(num_shards=3), "max_steps": 3},
    "no audience": lambda: {"article_user_weight": 0, "user_user_weight": 0},
}


def run(case, folder, **settings):
    trained = tiny.train_jointly(folder, logging_steps=1, **CASES[case](), **settings)
    logs = {name: value for name, value in trained.state.log_history[0].items() if "loss" in name}
    logs["eval_loss"] = trained.evaluate(Dataset.from_list(tiny.rows()))["eval_loss"]
    logs["has a teacher"] = trained.teacher is not None
    return {"weights": tiny.weights(trained), "logs": logs, "processes": trained.accelerator.num_processes}


def resumed(folder):
    def make():
        settings = {"per_device_train_batch_size": 2, "num_train_epochs": 3, "save_strategy": "steps", "save_steps": 6}
        return tiny.joint_trainer(folder, tiny.classifier(dropout=True), tiny.rows(unlabelled=True), **settings)

    unbroken, again = make(), make()
    unbroken.train()
    unbroken.accelerator.wait_for_everyone()
    again.train(str(folder / "checkpoint-6"))
    return tiny.weights(unbroken), tiny.weights(again)


class Prepared(torch.nn.Module):
    """accelerate shards models on GPUs only. `Trainer` takes this wrapper as a sign that the model is ready."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, **inputs):
        return self.module(**inputs)


def sharded(folder, **settings):
    trainer = tiny.trainer(folder, per_device_train_batch_size=2, gradient_accumulation_steps=2, **settings)
    mesh = init_device_mesh("cpu", (2,))
    for module in (*trainer.model.bert.encoder.layer, trainer.model):
        fully_shard(module, mesh=mesh)
    trainer.model_wrapped = Prepared(trainer.model)
    trainer.train()
    return {f"classifier.{name}": weight.full_tensor() for name, weight in trainer.model.state_dict().items()}


if __name__ == "__main__":
    out = Path(sys.argv[1])
    results = {"resume": resumed(out / "resume")}
    if CAN_SHARD:
        results["sharded"] = sharded(out, **swap())
        results["sharded, no audience"] = sharded(out, article_user_weight=0)
    fits, fit = [], AudienceTeacher.fit
    AudienceTeacher.fit = lambda *args, **kwargs: fits.append(1) or fit(*args, **kwargs)
    tiny.train(out, **swap())
    results["teachers"] = len(fits)
    for name in CASES:
        results[name] = [
            run(name, out, per_device_train_batch_size=4 // steps, gradient_accumulation_steps=steps)
            for steps in (1, 2)
        ]
    torch.save(results, out / f"rank-{torch.distributed.get_rank()}.pt")
