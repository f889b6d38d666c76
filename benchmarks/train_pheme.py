"""`audience-reg train` on PHEME with users' descriptions, as a user would run it. Finished runs are not repeated."""

import json

from common import HERE, data, parser, record
from invented import tiny_bert
from studies import scratch

from audience_reg import cli
from audience_reg.data import synthetic_corpus

MODELS = {"cnn": "", "han": "", "sentence-transformers/all-MiniLM-L6-v2": "--num_train_epochs 3"}


def main():
    quick = parser(__doc__).parse_args().quick
    if quick:
        synthetic_corpus(60).save(scratch() / "corpus")
    corpus = scratch() / "corpus" if quick else data("pheme-rnr.tar.xz")
    rows = []
    for model, options in {tiny_bert(): "--max_steps 2"}.items() if quick else MODELS.items():
        folder = (scratch() if quick else HERE / "runs") / f"train-{model.split('/')[-1]}"
        if not (folder / "test_results.json").exists():
            resume = ["--resume_from_checkpoint"] * any(folder.glob("checkpoint-*"))
            command = ["train", corpus, "--model", model, "--setup", "description", "--output_dir", folder]
            cli.main([*map(str, command), *options.split(), *resume])
        scores = json.loads((folder / "test_results.json").read_text(encoding="utf-8"))
        history = json.loads((folder / "trainer_state.json").read_text(encoding="utf-8"))["log_history"]
        spread = [entry["user_spread"] for entry in history if "user_spread" in entry]
        rows.append(
            {
                "Options": f"`{f'--model {model} {options}'.strip()}`",
                "Test macro-F1": f"{scores['test_macro_f1']:.3f}",
                "`user_spread`, first log": f"{spread[0]:.3f}",
                "Last log": f"{spread[-1]:.4f}",
            }
        )
    record("train-pheme", rows, quick)


if __name__ == "__main__":
    main()
