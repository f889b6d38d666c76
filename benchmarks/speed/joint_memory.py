"""Peak memory of a step at the paper's worst case: 8 articles, each with users of 512 tokens."""

import multiprocessing
import resource
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib.common import parser, record


def peak(name, users, tokens, checkpointing):
    """One step in this process; its peak resident memory in MB."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, PrinterCallback

    from audience_reg import AudienceTrainer, AudienceTrainingArguments

    tokenizer = AutoTokenizer.from_pretrained(name)
    text = "news " * tokens
    audiences = [[f"{row} {user} {text}" for user in range(users)] for row in range(8)]
    rows = [
        {**tokenizer(text, truncation=True), "labels": n % 2, "audience_texts": texts}
        for n, texts in enumerate(audiences)
    ]
    settings = {"max_steps": 1, "save_strategy": "no", "use_cpu": True, "disable_tqdm": True}
    args = AudienceTrainingArguments(
        tempfile.gettempdir(), activation_checkpointing=checkpointing, freeze_user_encoder=False, **settings
    )
    model = AutoModelForSequenceClassification.from_pretrained(name)
    trainer = AudienceTrainer(model, args, train_dataset=rows, processing_class=tokenizer)
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main():
    from _lib.invented import tiny_bert

    quick = parser(__doc__).parse_args().quick
    name, tokens = (tiny_bert(), 16) if quick else ("sentence-transformers/all-MiniLM-L6-v2", 512)
    cases = [(10, True)] if quick else [(1, False), (1, True), (10, True)]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        peaks = [pool.apply(peak, (name, users, tokens, checkpointing)) for users, checkpointing in cases]
    rows = [
        {
            "Users per article": users,
            "Checkpointing": "on" if on else "off",
            "Peak MB": round(mb),
            "× the first": f"{mb / peaks[0]:.2f}",
        }
        for (users, on), mb in zip(cases, peaks, strict=True)
    ]
    record("joint_memory", rows, quick)


if __name__ == "__main__":
    main()
