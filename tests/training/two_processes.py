"""Cases that `test_processes.py` runs in one process, and launches here in two."""

import os
import sys
from pathlib import Path
from unittest.mock import patch

import numpy as np
import tiny
import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState
from datasets import Dataset
from training.families import FAMILIES, family_trainer
from transformers import AutoModelForSequenceClassification

from audience_reg.cli import main
from audience_reg.training.head.output_map import OutputMap
from audience_reg.training.teacher import ensemble, parts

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


def started_from_a_probe(folder, seed):
    """The weights of a DistilBERT whose new layers are drawn from this seed, after a step that moves nothing."""
    tiny.classifier("distilbert", initializer_range=0.5).base_model.save_pretrained(folder)
    PartialState(cpu=True).wait_for_everyone()
    torch.manual_seed(seed)
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    data, log = tiny.planted()
    return tiny.weights(tiny.train(folder / "out", model, data, {"shares": log}, max_steps=1, learning_rate=0.0))


def resumed(folder):
    def make():
        settings = {"per_device_train_batch_size": 2, "num_train_epochs": 3, "save_strategy": "steps", "save_steps": 6}
        return tiny.joint_trainer(folder, tiny.classifier(dropout=True), tiny.rows(unlabelled=True), **settings)

    unbroken, again = make(), make()
    unbroken.train()
    unbroken.accelerator.wait_for_everyone()
    again.train(str(folder / "checkpoint-6"))
    return tiny.weights(unbroken), tiny.weights(again)


def train_and_save(name, folder, **settings):
    """The head is changed after a forward pass, as calibration changes it."""
    trainer = family_trainer(name, folder, **settings)
    trainer.train()
    with torch.no_grad():
        trainer.model(input_ids=torch.tensor([[2, 5, 6]]))
    OutputMap(1.5, np.array([0.25, -0.5])).write_into(trainer.model)
    trainer.save_model()
    return trainer


def allow_fsdp_on_a_cpu():
    """accelerate ignores `fsdp` without a GPU. All that it does after this choice runs on a CPU."""
    choose = AcceleratorState.__init__

    def choose_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        choose(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin
            PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = choose_fsdp


def count_ensembles(folder):
    with patch.object(ensemble, "Ensemble", wraps=ensemble.Ensemble) as fits:
        tiny.train(folder, **swap())
    return fits.call_count


def label_in_parts(folder, name):
    with patch.object(parts, "PART_ARTICLES", 40):
        main(["label", str(folder / "corpus"), "--labels", "20", "--output", str(folder / name)])


def count_parts_judged(folder):
    with patch.object(parts, "judge_whole", wraps=parts.judge_whole) as judge:
        label_in_parts(folder, "labelled.jsonl")
    return judge.call_count


def predict_in_blocks(folder, name):
    with patch("audience_reg.study.predict.BLOCK", 70):
        main(["predict", str(folder / "replicated" / "ngrams"), str(folder / "corpus"), "--output", str(folder / name)])


def train_command(folder, name, *options):
    split = ["--split", "stratified", "--test_size", "0.2", "--validation_size", "0.3"]
    short = ["--setup", "base", "--max_steps", "4", "--eval_strategy", "no", "--save_strategy", "no"]
    main(["train", str(folder / "corpus"), *split, *short, "--output_dir", str(folder / name), *options])


def lose_a_process(folder):
    """The second ends in the middle of its part. Its status is 0, so that the launcher lets the first find out."""
    if torch.distributed.get_rank() == 1:
        parts.judge_whole = lambda *args, **kwargs: os._exit(0)
    try:
        label_in_parts(folder, "lost.jsonl")
    except SystemExit as stopped:
        (folder / "message.txt").write_text(str(stopped))
    os._exit(0)


if __name__ == "__main__":
    out = Path(sys.argv[1])
    results = {"resume": resumed(out / "resume"), "teachers": count_ensembles(out)}
    results["probe"] = started_from_a_probe(out / "probe", seed=torch.distributed.get_rank())
    for name in CASES:
        results[name] = [
            run(name, out, per_device_train_batch_size=4 // steps, gradient_accumulation_steps=steps)
            for steps in (1, 2)
        ]
    for name in FAMILIES:
        train_and_save(name, out / "replicated" / name, per_device_train_batch_size=4)
    results["parts"] = count_parts_judged(out)
    predict_in_blocks(out, "predicted.jsonl")
    train_command(out, "command")
    if CAN_SHARD:
        allow_fsdp_on_a_cpu()
        in_shards = {"fsdp": "full_shard", "fsdp_config": {"version": 2, "state_dict_type": "SHARDED_STATE_DICT"}}
        for name in FAMILIES:
            sharded = train_and_save(name, out / "sharded" / name, per_device_train_batch_size=4, **in_shards)
            assert isinstance(sharded.model, torch.distributed.fsdp.FSDPModule)
        train_command(out, "sharded-command", "--fsdp", "full_shard", "--fsdp_config", '{"version": 2}')
    torch.save(results, out / f"rank-{torch.distributed.get_rank()}.pt")
    lose_a_process(out)
