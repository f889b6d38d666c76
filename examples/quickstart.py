import pandas as pd
from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, TrainingArguments, pipeline

from audience_reg import AudienceTrainer

# Invented data. Only the first 12 articles have a label, and the log says who shared each one.
texts = [text for n in range(16) for text in (f"Aliens secretly run district {n}", f"District {n} passes its budget")]
articles = Dataset.from_dict({"id": range(32), "text": texts, "labels": [0, 1] * 6 + [None] * 20})
log = pd.DataFrame({"article_id": range(32), "user_id": ["ufo_fan", "reporter"] * 16})

name = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForSequenceClassification.from_pretrained(name, id2label={0: "fake", 1: "real"})
train = articles.map(lambda row: tokenizer(row["text"], truncation=True))

args = TrainingArguments("out", save_strategy="no")
trainer = AudienceTrainer(model=model, args=args, train_dataset=train, processing_class=tokenizer, shares=log)
trainer.train()
trainer.save_model("classifier")  # the plain classifier; it reads articles only

print(pipeline("text-classification", "classifier")("Aliens have bought the moon"))
