from datasets import Dataset
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

from audience_reg import AudienceTrainer, AudienceTrainingArguments

name = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForSequenceClassification.from_pretrained(name, id2label={0: "fake", 1: "real"})

rows = [  # the usual text and label, and what the people who shared it say about themselves
    {"text": "Moon to be sold at auction", "labels": 0, "audience_texts": ["Question everything", "UFO spotter"]},
    {"text": "Council passes its budget", "labels": 1, "audience_texts": ["Local reporter"]},
]
train = Dataset.from_list(rows * 16).map(lambda row: tokenizer(row["text"], truncation=True))

trainer = AudienceTrainer(
    model=model,
    args=AudienceTrainingArguments("out", prediction_weight=0.8, article_user_weight=0.1, user_user_weight=0.1),
    train_dataset=train,
    processing_class=tokenizer,
)
trainer.train()
trainer.save_model("classifier")  # the plain classifier; it reads articles only

print(pipeline("text-classification", "classifier")("The moon is for sale"))
