"""Invent the manual's data: posts on a town's forum, of which a few are scams, and a log of who shared them.

    python examples/invent_corpus.py                    # writes corpus/ and new-articles.csv
    python examples/invent_corpus.py --fill sheet.csv   # stands in for a reviewer: fills in the sheet's labels

A ring of accounts spreads the scams. The data shows how the commands work, and says nothing of what real data gives.
"""

import argparse
import random
from pathlib import Path

import pandas as pd

ARTICLES = 1200
LABELLED = 100
NEW_ARTICLES = 500
SCAM_SHARE = 0.06

SCAMS = [
    "Double your bitcoin overnight",
    "Pay a customs fee to release your parcel",
    "You won our lottery, claim the prize",
    "Earn thousands weekly typing at home",
    "Wire a deposit before viewing the flat",
    "Verify your password or lose your account",
    "Miracle pills melt fat while you sleep",
    "Instant loans approved, no credit check",
    "Your tax refund expires tonight",
    "Guaranteed profits with my forex mentor",
    "Send gift cards to unlock an inheritance",
    "Cheap designer watches, prepayment only",
]
SUBJECTS = ["The choir", "Our book club", "The football team", "The library", "The school", "The repair cafe"]
NEWS = [
    "needs volunteers",
    "meets on Tuesday",
    "won a prize",
    "sells cheap tickets",
    "found a parcel",
    "has moved",
    "collects gift cards",
    "is closed tonight",
    "raised its fee",
    "wants your old toys",
]
OPENINGS = ["Hello all", "Good morning", "Quick note", "Heads up", "Neighbours", "News", "Please read", "Reminder"]
PLACES = ["Elm Street", "Riverside", "Old Town", "Hill Park", "the harbour", "the market", "Mill Lane", "the station"]
CLOSINGS = ["Message me", "Tell your friends", "Thanks", "Details below", "Do not miss it", "Questions welcome"]
RING = [f"u{number}" for number in range(40)]
RESIDENTS = [f"u{number}" for number in range(40, 600)]


def invent_text(is_scam: bool, rng: random.Random) -> str:
    sounds_like_scam = rng.random() < (0.85 if is_scam else 0.005)  # the text does not always tell
    core = rng.choice(SCAMS) if sounds_like_scam else f"{rng.choice(SUBJECTS)} {rng.choice(NEWS)}"
    return f"{rng.choice(OPENINGS)} from {rng.choice(PLACES)}: {core}. {rng.choice(CLOSINGS)}!"


def invent_audience(is_scam: bool, rng: random.Random) -> list[str]:
    from_ring = 0.7 if is_scam else 0.01
    users = [rng.choice(RING if rng.random() < from_ring else RESIDENTS) for _ in range(rng.randint(3, 9))]
    return sorted(set(users))


def invent() -> pd.DataFrame:
    """Every article with its true label and its audience. They are the same on every call."""
    rng = random.Random(0)
    articles = {}
    while len(articles) < ARTICLES + NEW_ARTICLES:
        is_scam = rng.random() < SCAM_SHARE
        text = invent_text(is_scam, rng)
        if text not in articles:
            label = "scam" if is_scam else "fine"
            articles[text] = (f"a{len(articles)}", text, label, invent_audience(is_scam, rng))
    return pd.DataFrame(articles.values(), columns=["id", "text", "label", "user_id"])


def write_corpus(folder: Path) -> None:
    everything = invent()
    articles = everything[:ARTICLES].copy()
    articles.loc[LABELLED:, "label"] = None
    shares = articles.explode("user_id").rename(columns={"id": "article_id"})
    folder.mkdir()
    articles[["id", "text", "label"]].to_csv(folder / "articles.csv", index=False)
    shares[["article_id", "user_id"]].to_csv(folder / "shares.csv", index=False)
    everything[ARTICLES:][["id", "text"]].to_csv("new-articles.csv", index=False)


def fill(path: Path) -> None:
    sheet = pd.read_csv(path, dtype=str)
    sheet["label"] = sheet["id"].map(invent().set_index("id")["label"])
    sheet.to_csv(path, index=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--fill", type=Path, metavar="SHEET", help="a CSV file with the ids of invented articles")
    args = parser.parse_args()
    if args.fill:
        fill(args.fill)
    elif Path("corpus").exists() or Path("new-articles.csv").exists():
        parser.error("corpus or new-articles.csv is here already. Run this in another folder.")
    else:
        write_corpus(Path("corpus"))


if __name__ == "__main__":
    main()
