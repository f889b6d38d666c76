"""Fine-tune a text classifier on a few labels, many unlabelled articles and a log of who shared them.

    python examples/classify.py --train_file corpus/articles.csv --shares_file corpus/shares.csv --output_dir out

It follows transformers' own classification example. The three lines that differ are marked "The swap". Every field of
`TrainingArguments` is an option, and `accelerate launch` runs it on several GPUs.
"""

from dataclasses import dataclass, field

import evaluate
import pandas as pd
from datasets import Dataset
from sklearn.metrics import f1_score
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    EvalPrediction,
    HfArgumentParser,
    TrainingArguments,
    set_seed,
)

from audience_reg import AudienceTrainer  # The swap: in place of transformers.Trainer


@dataclass
class ScriptArguments:
    train_file: str = field(metadata={"help": "A CSV file with id, text and label. Most labels may be empty."})
    shares_file: str = field(metadata={"help": "A CSV file with article_id and user_id."})
    validation_file: str | None = field(default=None, metadata={"help": "A CSV file with id, text and label."})
    model_name_or_path: str = "sentence-transformers/all-MiniLM-L6-v2"
    max_seq_length: int = 128
    metric_name: str | None = field(default=None, metadata={"help": "A metric of `evaluate`. Default: macro-F1."})


def read_articles(path: str) -> pd.DataFrame:
    """Ids stay text, so that long ones keep their digits. Only an empty label is missing."""
    return pd.read_csv(path, dtype=str, keep_default_na=False, na_values={"label": [""]})


def main() -> None:
    args, training_args = HfArgumentParser((ScriptArguments, TrainingArguments)).parse_args_into_dataclasses()
    set_seed(training_args.seed)

    articles = read_articles(args.train_file)
    id2label = dict(enumerate(sorted(articles["label"].dropna().unique())))
    label2id = {label: number for number, label in id2label.items()}
    tokenizer = AutoTokenizer.from_pretrained(args.model_name_or_path)
    model = AutoModelForSequenceClassification.from_pretrained(
        args.model_name_or_path, id2label=id2label, label2id=label2id
    )

    def to_dataset(table: pd.DataFrame) -> Dataset:
        labels = [None if pd.isna(label) else label2id[label] for label in table["label"]]
        rows = Dataset.from_dict({"id": table["id"], "text": table["text"], "labels": labels})
        return rows.map(
            lambda batch: tokenizer(batch["text"], truncation=True, max_length=args.max_seq_length), batched=True
        )

    train_dataset = to_dataset(articles)  # The swap: the unlabelled articles stay in
    eval_dataset = None
    if args.validation_file:
        eval_dataset = to_dataset(read_articles(args.validation_file).dropna(subset="label"))
    metric = evaluate.load(args.metric_name) if args.metric_name else None

    def compute_metrics(prediction: EvalPrediction) -> dict[str, float]:
        classes = prediction.predictions.argmax(axis=1)
        if metric is not None:
            return metric.compute(predictions=classes, references=prediction.label_ids)
        return {"macro_f1": f1_score(prediction.label_ids, classes, average="macro")}

    trainer = AudienceTrainer(
        model=model,
        args=training_args,
        train_dataset=train_dataset,
        eval_dataset=eval_dataset,
        processing_class=tokenizer,
        compute_metrics=compute_metrics,
        shares=args.shares_file,  # The swap: who shared what
    )
    result = trainer.train(resume_from_checkpoint=training_args.resume_from_checkpoint)
    trainer.save_model()
    trainer.save_metrics("train", result.metrics)

    if eval_dataset is not None:
        metrics = trainer.evaluate()
        trainer.log_metrics("eval", metrics)
        trainer.save_metrics("eval", metrics)


if __name__ == "__main__":
    main()
