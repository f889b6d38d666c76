"""The tutorial's data, and a tiny model that stands in for MiniLM, for the tests of the manual and the examples."""

import runpy
from pathlib import Path

import pandas as pd
import tiny
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

ROOT = Path(__file__).parents[1]
MINILM = "sentence-transformers/all-MiniLM-L6-v2"


def example(name):
    """The names that an example script defines."""
    return runpy.run_path(str(ROOT / "examples" / f"{name}.py"))


def write_tutorial_data():
    """Write corpus/, new-articles.csv and minilm/ into the working folder."""
    example("invent_corpus")["write_corpus"](Path("corpus"))
    backend = Tokenizer(models.WordLevel(unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    backend.post_processor = processors.TemplateProcessing("[CLS] $A", None, [("[CLS]", 2)])
    texts = pd.read_csv("corpus/articles.csv")["text"]
    backend.train_from_iterator(texts, trainers.WordLevelTrainer(special_tokens=["[UNK]", "[PAD]", "[CLS]"]))
    PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]", model_max_length=64).save_pretrained("minilm")
    tiny.classifier(vocab_size=backend.get_vocab_size(), hidden_size=64).base_model.save_pretrained("minilm")
