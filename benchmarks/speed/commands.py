"""How long do people wait for each command? CPU seconds of a new process on one thread, imports included.

help     every `--help`, against `import torch`
train    the default `train` on gossipcop with 64 labels, folds included
serving  from a cold start to the first answer of the default model: by `predict`, by `pipeline` and by its export
every    each command on a small and a large corpus
"""

import os
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib.common import data, parser, record, scratch

from audience_reg import Corpus
from audience_reg.cli.options import COMMANDS

CLI = "from audience_reg.cli import main; main()"
PIPELINE = """
import sys
import audience_reg
from transformers import pipeline

print(pipeline("text-classification", sys.argv[1])("Aliens have bought the moon"))
"""
SERVER = """
import sys
import numpy as np
from onnxruntime import InferenceSession
from tokenizers import Tokenizer

encoding = Tokenizer.from_file(f"{sys.argv[1]}/tokenizer.json").encode("Aliens have bought the moon")
inputs = {"input_ids": np.array([encoding.ids]), "attention_mask": np.array([encoding.attention_mask])}
print(InferenceSession(f"{sys.argv[1]}/model.onnx").run(None, inputs)[0])
"""


def seconds(code, *arguments):
    """The CPU time of a Python process."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    command = [sys.executable, "-c", code, *map(str, arguments)]
    process = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(command)}")
    return usage.ru_utime + usage.ru_stime


def helps(quick=False):
    torch = seconds("import torch")
    for command in ["train"] if quick else ["", *COMMANDS]:
        taken = seconds(CLI, *command.split(), "--help")
        name = " ".join([*command.split(), "--help"])
        yield {"Command": f"`{name}`", "CPU seconds": f"{taken:.2f}", "Share of `import torch`": f"{taken / torch:.2f}"}


def train():
    corpus = data("gossipcop")
    seconds(CLI, "train", data("twitter15"), "--labels", 64, "--output_dir", scratch() / "first")  # compiles the loops
    seconds("import sys, audience_reg; audience_reg.Corpus.load(sys.argv[1])", corpus)  # caches it
    taken = seconds(CLI, "train", corpus, "--labels", 64, "--output_dir", scratch() / "default")
    imports = seconds("from transformers import Trainer")
    yield {"Corpus": "gossipcop", "CPU seconds": f"{taken:.1f}", "Of these, importing `Trainer`": f"{imports:.1f}"}


def serving():
    """The model has gossipcop's vocabulary. Its speed does not depend on what it has learned, so it is not trained."""
    from audience_reg import predict
    from audience_reg.models import build_classifier

    model = scratch() / "untrained"
    for part in build_classifier("ngrams", Corpus.load(data("gossipcop")).text_column(), ["fake", "real"]):
        part.save_pretrained(model)
    list(predict(model, ["Compiles the loops"]))
    served = scratch() / "served"
    seconds(CLI, "export", model, "--output_dir", served)
    article = scratch() / "article.csv"
    article.write_text("id,text\n1,Aliens have bought the moon\n")
    ways = {
        "`pipeline`": seconds(PIPELINE, model),
        "`predict`": seconds(CLI, "predict", model, article),
        "The export, with onnxruntime and tokenizers": seconds(SERVER, served),
    }
    for way, taken in ways.items():
        yield {"First answer by": way, "CPU seconds": f"{taken:.2f}"}


def some_user(name):
    return Corpus.load(data(name)).sharers[0][0].as_py()


def half_labelled(name):
    """A folder with this corpus's articles and shares, in which `sample` finds articles to draw."""
    corpus = Corpus.load(data(name))
    folder = scratch() / f"{name}-half-labelled"
    folder.mkdir()
    articles = corpus.table("articles").to_pandas()[["id", "title", "text", "label"]]
    articles.loc[::2, "label"] = None
    articles.to_parquet(folder / "articles.parquet")
    corpus.table("shares").to_pandas().to_parquet(folder / "shares.parquet")
    return folder


def every_command(name):
    """Each command's arguments, in an order in which it finds what it reads."""
    folder = scratch() / name
    corpus = folder / "corpus"
    few = ["--labels", 256]
    return {
        "convert": [data(name), "--output_dir", corpus],
        "inspect": [corpus],
        "sample": [half_labelled(name), "--size", 50, "--output", folder / "sheet.csv"],
        "label": [corpus, *few],
        "embed": [corpus, "--output_dir", folder / "encoder"],
        "train": [corpus, "--split", "stratified", "--validation_size", 0.1, "--output_dir", folder / "model"],
        "predict": [folder / "model", corpus],
        "erase": [corpus, "--users", some_user(name), "--dry_run"],
    }


def every():
    corpora = {"buzzfeed-follows": "182 articles", "congress-bills": "18,994 articles"}
    rows = {}
    for name, size in corpora.items():
        for command, arguments in every_command(name).items():
            row = rows.setdefault(command, {"Command": f"`{command}`"})
            row[f"{name}, {size} (CPU s)"] = f"{seconds(CLI, command, *arguments):.1f}"
            print(row, file=sys.stderr, flush=True)
    return rows.values()


def main():
    parts = {"help": helps, "train": train, "serving": serving, "every": every}
    options = parser(__doc__)
    options.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)}; default: all")
    args = options.parse_args()
    if args.quick:
        record("commands-help", list(helps(quick=True)), quick=True)
        return
    for name in args.parts or parts:
        record(f"commands-{name}", list(parts[name]()), quick=False)


if __name__ == "__main__":
    main()
