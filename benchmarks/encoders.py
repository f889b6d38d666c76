"""The transformer that the benchmarks train: MiniLM, or a tiny random BERT for quick runs."""

from transformers import AutoModelForSequenceClassification, AutoTokenizer, BertConfig, BertTokenizer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def classifier(quick, texts=()):
    if not quick:
        return AutoModelForSequenceClassification.from_pretrained(MINILM), AutoTokenizer.from_pretrained(MINILM)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *sorted({w for text in texts for w in text.lower().split()})]
    tokenizer = BertTokenizer({word: index for index, word in enumerate(words)}, model_max_length=512)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    return AutoModelForSequenceClassification.from_config(BertConfig(vocab_size=len(words), **sizes)), tokenizer
