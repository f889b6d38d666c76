"""Tune a pretrained encoder on who shared what, without any label.

    python examples/tune_encoder.py --train_file corpus/articles.csv --shares_file corpus/shares.csv --output_dir out

Articles that the same people shared get similar vectors. The result is a plain encoder with no user data, so the share
log can be deleted afterwards. Load it with `AutoModel` or sentence-transformers, or give it to classify.py as
`--model_name_or_path` once you have labels. Every field of `TrainingArguments` is an option.
"""

from dataclasses import dataclass, field

import pandas as pd
from datasets import Dataset
from transformers import AutoModel, AutoTokenizer, HfArgumentParser, TrainingArguments, set_seed

from audience_reg import AudienceTrainer


@dataclass
class ScriptArguments:
    train_file: str = field(metadata={"help": "A CSV file with id and text. Leave out what you will test on."})
    shares_file: str = field(metadata={"help": "A CSV file with article_id and user_id."})
    model_name_or_path: str = "sentence-transformers/all-MiniLM-L6-v2"
    max_seq_length: int = 128


def main() -> None:
    parser = HfArgumentParser((ScriptArguments, TrainingArguments))
    parser.set_defaults(learning_rate=1e-4, per_device_train_batch_size=32, save_strategy="no")
    args, training_args = parser.parse_args_into_dataclasses()
    set_seed(training_args.seed)

    tokenizer = AutoTokenizer.from_pretrained(args.model_name_or_path)
    model = AutoModel.from_pretrained(args.model_name_or_path)

    articles = pd.read_csv(args.train_file, usecols=["id", "text"], dtype=str, keep_default_na=False)
    train_dataset = Dataset.from_pandas(articles).map(
        lambda batch: tokenizer(batch["text"], truncation=True, max_length=args.max_seq_length), batched=True
    )

    trainer = AudienceTrainer(
        model=model,
        args=training_args,
        train_dataset=train_dataset,
        processing_class=tokenizer,
        shares=args.shares_file,
    )
    trainer.train(resume_from_checkpoint=training_args.resume_from_checkpoint)
    trainer.save_model()


if __name__ == "__main__":
    main()
