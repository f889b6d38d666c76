import json
from pathlib import Path

import tiny
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from audience_reg.data import synthetic_corpus

NOTEBOOK = Path(__file__).parents[1] / "examples" / "swap.ipynb"


def test_the_notebook_runs_twice_and_its_swap_beats_the_stock_trainer(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = ["[UNK]", "[PAD]", *sorted(set(" ".join(synthetic_corpus().texts()).replace(".", "").split()))]
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="[UNK]"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]").save_pretrained("tiny")
    tiny.classifier(vocab_size=len(words)).base_model.save_pretrained("tiny")

    cells = json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"]
    sources = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    swap = next(source for source in sources if "shares=log" in source)
    names = {"__name__": "notebook"}
    for source in [*sources, swap]:  # people run a cell again
        source = source.replace("sentence-transformers/all-MiniLM-L6-v2", "tiny").replace("1e-4", "1e-2")
        exec(compile(source.replace("STEPS = 100", "STEPS = 40"), NOTEBOOK.name, "exec"), names)

    assert names["trainer"].teacher is not None
    assert names["after"] > names["before"] + 0.1
    assert names["answer"][0]["label"] in ("fake", "real")
