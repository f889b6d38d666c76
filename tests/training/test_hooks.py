"""One's own loss and user module, batches grouped by length, and users' text in any script."""

import copy

import numpy as np
import pytest
import tiny
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from torch.testing import assert_close

from audience_reg import InputError, losses
from audience_reg.data import parse_audiences, read_shares
from audience_reg.training.targets import user_vectors

ROWS, LOG = tiny.planted()
BIOS = {"id": [f"u{n}" for n in range(60)], "text": [f"w{n // 30} w{2 + n % 7}" for n in range(60)]}


def train(folder, rows=ROWS, extra=None, **settings):
    return tiny.train(folder, None, rows, {"shares": LOG, **(extra or {})}, **{"max_steps": 2, **settings})


@pytest.mark.parametrize("freeze", [None, False])
def test_ones_own_loss_takes_the_place_of_the_article_user_loss(tmp_path, freeze):
    def doubled(articles, users, mask):
        return 2 * losses.article_user_loss(articles, users, mask)

    own = train(
        tmp_path, extra={"users": BIOS, "audience_loss": doubled}, article_user_weight=1, freeze_user_encoder=freeze
    )
    ours = train(tmp_path, extra={"users": BIOS}, article_user_weight=2, freeze_user_encoder=freeze)
    assert_close(tiny.weights(own), tiny.weights(ours))


def test_a_loss_that_is_already_a_mean_is_refused(tmp_path):
    with pytest.raises(InputError, match="one loss for each"):
        train(tmp_path, extra={"audience_loss": lambda *parts: losses.article_user_loss(*parts).mean()})


class Called(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(3)
        self.table = torch.nn.Embedding(60, 5)

    def forward(self, user_ids):
        return self.table(torch.tensor([int(user[1:]) for user in user_ids]))


class AlsoForInference(Called):
    def encode(self, user_ids):
        return self(user_ids).detach().numpy()


class Detached(Called):
    def forward(self, user_ids):
        return super().forward(user_ids).detach()


@pytest.mark.parametrize("kind", [Called, AlsoForInference])
def test_a_user_module_is_trained_and_resumed_if_it_is_not_frozen(tmp_path, kind):
    module, start = kind(), kind().table.weight
    train(tmp_path, extra={"users": module}, article_user_weight=1)
    assert torch.equal(module.table.weight, start)

    settings = {"freeze_user_encoder": False, "max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    unbroken = train(tmp_path / "unbroken", extra={"users": module}, **settings)
    assert unbroken.user_encoder is module and not torch.equal(module.table.weight, start)
    resumed = tiny.trainer(tmp_path / "resumed", None, ROWS, {"shares": LOG, "users": kind()}, **settings)
    resumed.train(str(tmp_path / "unbroken" / "checkpoint-2"))
    assert_close(tiny.weights(resumed), tiny.weights(unbroken), rtol=0, atol=0)


def test_a_user_module_that_no_gradient_reaches_is_refused(tmp_path):
    with pytest.raises(InputError, match="no gradient reaches"):
        train(tmp_path, extra={"users": Detached()}, freeze_user_encoder=False)


def test_the_advice_on_a_log_with_other_column_names_works(tmp_path):
    theirs = LOG.rename(columns={"article_id": "story", "user_id": "reader"})
    with pytest.raises(InputError, match=r'read_shares\(log, columns=\{"article_id"'):
        train(tmp_path, extra={"shares": theirs})
    advised = read_shares(theirs, columns={"article_id": "story", "user_id": "reader"})
    assert_close(tiny.weights(train(tmp_path, extra={"shares": advised})), tiny.weights(train(tmp_path)))


def test_grouping_by_length_saves_padding_and_keeps_labels_in_every_batch(tmp_path):
    rows = copy.deepcopy(ROWS)
    for number, row in enumerate(rows):
        row["input_ids"] = row["input_ids"] * (5 if number % 3 == 0 else 1)
        row["attention_mask"] = [1] * len(row["input_ids"])

    def batches(strategy):
        trainer = tiny.trainer(tmp_path, None, rows, {"shares": LOG}, train_sampling_strategy=strategy)
        return list(trainer.get_train_dataloader())

    grouped, mixed = batches("group_by_length"), batches("random")
    assert all((batch["labels"] >= 0).any() for batch in grouped)
    assert sum(batch["attention_mask"].sum() for batch in grouped) == sum(one["attention_mask"].sum() for one in mixed)
    assert sum(batch["input_ids"].numel() for batch in grouped) < 0.6 * sum(one["input_ids"].numel() for one in mixed)


@pytest.mark.parametrize("space", [" ", ""])
def test_a_faint_signal_in_many_users_text_reaches_the_audience_vectors(space):
    rng = np.random.default_rng(0)
    words = np.array([chr(0x4E00 + first) + chr(0x4E00 + second) for first, second in rng.integers(200, size=(600, 2))])
    classes = np.arange(200) % 2

    def description(kind):
        chosen = np.where(rng.random(8) < 0.03, rng.integers(10, size=8) + 10 * kind, rng.integers(600, size=8))
        return space.join(words[chosen])

    writers = parse_audiences([[description(kind) for _ in range(80)] for kind in classes], texts=True)

    def accuracy(users):
        chosen = writers.first(users).compact()
        vectors = user_vectors.merge([user_vectors.pull_together(user_vectors.from_words(chosen), chosen, 1.0)]).vectors
        return cross_val_score(LogisticRegression(), vectors, classes).mean()

    assert accuracy(100) > 0.9 > 0.8 > accuracy(10)
