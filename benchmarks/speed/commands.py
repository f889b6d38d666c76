"""How long do people wait for each command? CPU seconds of a new process on one thread, imports included.

every    each command on a small and a large corpus
train    `train` and `compare` with their defaults and 64 labels, on 3,000 articles of gossipcop and on all
serving  from a cold start to the first answer of the default model: by `predict`, by `pipeline` and by its export
"""

import os
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))
from _lib.common import data, parser, record, scratch

from audience_reg import Corpus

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


def train():
    whole = Corpus.load(data("gossipcop"))
    articles = whole.table("articles").to_pandas().sample(3000, random_state=0).sort_index()
    shares = whole.table("shares").to_pandas()
    part = scratch() / "part"
    part.mkdir()
    articles.to_parquet(part / "articles.parquet", index=False)
    shares[shares["article_id"].isin(articles["id"])].to_parquet(part / "shares.parquet", index=False)
    seconds(CLI, "demo", "--output_dir", scratch() / "demo")  # compiles the loops
    imports = seconds("from transformers import Trainer")
    for size, corpus in {len(articles): part, len(whole.articles): data("gossipcop")}.items():
        row = {"Articles": f"{size:,}", "Importing `Trainer`": f"{imports:.1f}"}
        for command in ("train", "compare"):
            taken = seconds(CLI, command, corpus, "--labels", 64, "--output_dir", scratch() / f"{command}-{size}")
            row[f"`{command}`"] = f"{taken:.1f}"
        yield row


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


def every_command(name):
    """Each command's arguments, in an order in which it finds what it reads."""
    folder = scratch() / name
    corpus = folder / "corpus"
    few = ["--labels", 256]
    return {
        "--help": [],
        "convert": [data(name), "--output_dir", corpus],
        "inspect": [corpus],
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
            row[f"{name}, {size}"] = f"{seconds(CLI, command, *arguments):.1f}"
            print(row, file=sys.stderr, flush=True)
    return rows.values()


def main():
    parts = {"train": train, "every": every, "serving": serving}
    options = parser(__doc__)
    options.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(parts)}; default: all")
    args = options.parse_args()
    if args.quick:
        record("commands", [{"`--help`": seconds(CLI, "--help")}], quick=True)
        return
    for name in args.parts or parts:
        record(f"commands-{name}", list(parts[name]()), quick=False)


if __name__ == "__main__":
    main()
