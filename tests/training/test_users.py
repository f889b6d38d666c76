import copy
import itertools

import numpy as np
import pyarrow as pa
import pytest
import tiny
import torch
from datasets import Dataset
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse
from scipy.linalg import subspace_angles
from sklearn.manifold import spectral_embedding
from sklearn.preprocessing import normalize
from torch.testing import assert_close

from audience_reg import AudienceCollator, InputError, losses
from audience_reg.data import parse_audiences
from audience_reg.models import build_classifier
from audience_reg.models.pooling import pool
from audience_reg.training.rows import MixedSampler
from audience_reg.training.targets import user_vectors
from audience_reg.training.targets.encoders import MAX_GROUP_TOKENS, TextEncoder, length_groups
from audience_reg.training.targets.users import UserTable

TOKENIZER = tiny.tokenizer()
TEXTS = st.one_of(st.sampled_from(["", " \n", None]), st.lists(st.sampled_from(tiny.WORDS), min_size=1).map(" ".join))


@given(st.lists(st.lists(TEXTS, max_size=6), min_size=1, max_size=5))
def test_a_batch_holds_the_first_users_with_text_and_each_of_them_once(audiences):
    collator = AudienceCollator(TOKENIZER, audience_size=3, call_cost=2)
    batch = collator([{"input_ids": [2, 3], "text": "w1", "audience_texts": texts} for texts in audiences])["audience"]
    encoded = [TOKENIZER.decode(ids, skip_special_tokens=True) for g in batch["groups"] for ids in g["input_ids"]]
    found = [[encoded[i] for i in index[mask]] for index, mask in zip(batch["index"], batch["mask"], strict=True)]
    assert found == [[text for text in texts if text and text.strip()][:3] for texts in audiences]
    assert len(encoded) == len(set(encoded))


@given(st.lists(st.integers(1, 40), min_size=1, max_size=8), st.integers(0, 30))
def test_length_groups_cost_no_more_than_any_other_cut(lengths, call_cost):
    ordered = np.sort(lengths)
    cuts = (cut for n in range(len(lengths)) for cut in itertools.combinations(range(1, len(lengths)), n))
    best = min(sum(len(part) * part.max() + call_cost for part in np.split(ordered, cut)) for cut in cuts)
    groups = length_groups(np.array(lengths), call_cost)
    assert sorted(np.concatenate(groups)) == list(range(len(lengths)))
    assert sum(len(group) * max(lengths[i] for i in group) + call_cost for group in groups) == best


def test_the_papers_worst_case_is_cut_into_calls_of_bounded_size():
    assert max(len(group) for group in length_groups(np.full(80, 512), 64)) * 512 <= MAX_GROUP_TOKENS


def test_ids_are_matched_exactly():
    table = UserTable({"id": ["007", "7", "NA", "é", "12345"], "text": ["w1"] * 5})
    assert table.find(pa.array(["7", "007", "é", "123456", "1234", "", "NA"])).tolist() == [1, 0, 3, -1, -1, -1, 2]


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_users_vector_does_not_depend_on_padding_or_grouping(family):
    encoder = TextEncoder(tiny.classifier(family).base_model, "mean").eval()
    data = tiny.rows(8)
    vectors = []
    for call_cost in (0, 10_000):
        audience = AudienceCollator(TOKENIZER, call_cost=call_cost)(data)["audience"]
        vectors.append(encoder(audience["groups"])[audience["index"]][audience["mask"]])
    assert_close(*vectors)


@pytest.mark.parametrize(("pooling", "expected"), [("max", 4), ("mean", 3), ("first", 2), ("last", 3)])
def test_pooling_ignores_padding_on_either_side(pooling, expected):
    states = torch.tensor([[2.0, 4, 3, 9], [9, 2, 4, 3], [9, 9, 9, 9]]).unsqueeze(-1)
    mask = torch.tensor([[1, 1, 1, 0], [0, 1, 1, 1], [0, 0, 0, 0]])
    assert pool(torch.nn.Identity(), (states,), mask, pooling).flatten().tolist() == [expected, expected, 0]


@given(st.integers(1, 30), st.integers(1, 300), st.integers(0, 5))
def test_every_batch_has_its_share_of_labels_and_every_row_is_seen(labelled, unlabelled, epoch):
    flags = np.arange(labelled + unlabelled) < labelled
    order = np.array(list(MixedSampler(flags, 0.25, 0, lambda: epoch)))
    assert set(order) == set(range(len(flags))) and (~flags[order]).sum() == unlabelled
    assert all(flags[order[start : start + 8]].sum() >= 2 for start in range(len(order) - 7))


@pytest.fixture
def encoded(monkeypatch, tmp_path):
    """How many users each call of a user encoder was given, with an empty cache."""
    monkeypatch.setenv("AUDIENCE_REG_CACHE", str(tmp_path / "cache"))
    counts, forward = [], TextEncoder.forward

    def counting(self, groups):
        counts.extend(len(group["input_ids"]) for group in groups)
        return forward(self, groups)

    monkeypatch.setattr(TextEncoder, "forward", counting)
    return counts


def test_frozen_users_are_encoded_once_for_all_epochs_and_runs(tmp_path, encoded):
    data, settings = (
        tiny.rows(),
        {"freeze_user_encoder": True, "article_user_weight": 1, "num_train_epochs": 2, "audience_size": None},
    )
    cold = tiny.train(tmp_path, data=data, **settings)
    assert sum(encoded) == len({text for row in data for text in row["audience_texts"]})
    encoded.clear()
    assert_close(tiny.weights(tiny.train(tmp_path, data=data, **settings)), tiny.weights(cold), rtol=0, atol=0)
    assert not encoded
    data[1]["audience_texts"] = ["w1 w1 w1 w1"]
    tiny.train(tmp_path, data=data, **settings)
    assert sum(encoded) == 1


@pytest.mark.parametrize(
    "change", [{"model": tiny.classifier(seed=1)}, {"user_pooling": "mean"}, {"max_user_length": 5}]
)
def test_the_cache_is_not_used_for_other_weights_or_settings(tmp_path, encoded, change):
    tiny.train(tmp_path, freeze_user_encoder=True, article_user_weight=1)
    users = sum(encoded)
    tiny.train(tmp_path, freeze_user_encoder=True, article_user_weight=1, **change)
    assert sum(encoded) == 2 * users


class Vectors:
    def encode(self, keys):
        return np.array([[-1.0] * 3 if "stranger" in key else np.sin(np.arange(3) + len(key)) for key in keys])


def test_users_that_a_graph_encoder_does_not_know_take_no_place(tmp_path):
    def run(ids):
        data = [{**row, "audience_ids": ids} for row in tiny.rows(8)]
        return tiny.train_jointly(tmp_path, data=data, extra={"users": Vectors()}, audience_size=2, logging_steps=1)

    known = run(["a", "bb"])
    assert_close(tiny.weights(run(["stranger", "a", "stranger 2", "a", "bb", "ccc"])), tiny.weights(known))
    expected = losses.user_user_loss(torch.tensor(Vectors().encode(["a", "bb"]))[None], torch.ones(1, 2).bool())
    assert known.state.log_history[0]["user_user_loss"] == pytest.approx(expected.item(), abs=1e-5)
    with pytest.raises(InputError, match="match no user that the graph encoder knows"):
        run(["stranger"])


def test_a_projection_learns_to_reach_a_sentence_encoders_space(tmp_path):
    data = [{**row, "audience_texts": ["w1"]} for row in tiny.rows(8)]
    trained = tiny.train_jointly(
        tmp_path, data=data, extra={"user_encoder": Vectors()}, num_train_epochs=20, logging_steps=1
    )
    history = [entry["article_user_loss"] for entry in trained.state.log_history[:-1]]
    assert history[-1] < history[0] / 2


@pytest.fixture
def read_ids(monkeypatch):
    """The token ids of each user whom a user encoder has read."""
    ids, forward = [], TextEncoder.forward

    def watching(self, groups):
        ids.extend(row.tolist() for group in groups for row in group["input_ids"])
        return forward(self, groups)

    monkeypatch.setattr(TextEncoder, "forward", watching)
    return ids


def test_an_encoder_from_a_folder_brings_its_own_tokenizer(tmp_path, read_ids):
    tiny.classifier("distilbert", dim=8).base_model.save_pretrained(tmp_path / "encoder")
    tokenizer = tiny.tokenizer()
    tokenizer.model_max_length = 4
    tokenizer.save_pretrained(tmp_path / "encoder")
    trained = tiny.train_jointly(tmp_path / "run", extra={"user_encoder": str(tmp_path / "encoder")})
    assert trained.user_encoder.config.dim == 8 and max(map(len, read_ids)) == 4


@pytest.mark.parametrize("name", ["cnn", "han"])
def test_users_words_reach_the_user_encoder_and_its_checkpoints_only(tmp_path, name, read_ids):
    texts = ["The bridge is shut. Stay away.", "The bridge is open."] * 4
    model, tokenizer = build_classifier(name, texts, ["fake", "real"])
    words = model.get_input_embeddings().num_embeddings
    audiences = [["zebrafan here", "proud zebrafan"]] * 8
    data = Dataset.from_dict({**tokenizer(texts), "labels": [0, 1] * 4, "audience_texts": audiences})

    def make(folder, model):
        args = tiny.arguments(folder, num_train_epochs=2, save_strategy="epoch", freeze_user_encoder=False)
        return tiny.AudienceTrainer(model, args, train_dataset=data, processing_class=tokenizer)

    trained, resumed = make(tmp_path / "run", copy.deepcopy(model)), make(tmp_path / "resumed", model)
    trained.train()
    trained.save_model(tmp_path / "saved")
    assert read_ids and all(words in ids for ids in read_ids)
    assert trained.model.config.vocab_size == words == trained.user_encoder.config.vocab_size - 1
    assert not any(b"zebrafan" in file.read_bytes() for file in (tmp_path / "saved").iterdir())
    resumed.train(str(tmp_path / "run" / "checkpoint-1"))
    assert_close(tiny.weights(resumed), tiny.weights(trained))


def test_users_from_shares_span_the_leading_eigenvectors_of_the_graph():
    rng = np.random.default_rng(0)
    groups = np.arange(150) % 3
    graph = np.triu(rng.random((150, 150)) < np.where(groups[:, None] == groups, 0.3, 0.01), 1)
    users = user_vectors.from_shares(
        sparse.identity(150, np.float32, "csr"), sparse.csr_matrix(graph + graph.T, dtype=float)
    )
    exact = spectral_embedding((graph + graph.T).astype(float), n_components=2, random_state=0)
    assert np.cos(subspace_angles(users[:, :2], exact)).min() > 0.95


@given(st.lists(st.lists(st.integers(0, 9), max_size=5), min_size=2, max_size=8), st.integers(0, 9))
def test_the_logged_terms_of_fixed_users_are_those_of_the_losses(lists, seed):
    audiences = parse_audiences([*lists, [0, 1], [2, 3]])
    start = np.random.default_rng(seed).normal(size=(len(audiences.user_ids), 4)).astype(np.float32)
    members = [audiences.indices[first:last] for first, last in itertools.pairwise(audiences.indptr)]
    units = normalize(start)
    units = normalize(units - np.mean([units[users].mean(0) for users in members if len(users)], 0))
    pulled = user_vectors.pull_together(start, audiences, 0)
    inside = [np.mean([1 - a @ b for a, b in itertools.permutations(units[users], 2)] or [0]) for users in members]
    across = [1 - a @ b for one, other in itertools.combinations(members, 2) for a in units[one] for b in units[other]]
    assert pulled[1:] == pytest.approx((np.mean(inside), np.mean(across)), abs=1e-4)
    assert pulled.vectors.any(1).tolist() == [len(users) > 0 for users in members]


@pytest.mark.parametrize("seed", range(3))
def test_users_are_pulled_together_as_in_a_plain_loop(seed):
    rng = np.random.default_rng(seed)
    audiences = parse_audiences([rng.choice(12, size, replace=False) for size in rng.integers(1, 6, size=9)])
    members = [audiences.indices[first:last] for first, last in itertools.pairwise(audiences.indptr)]
    given = rng.normal(size=(len(audiences.user_ids), 4)).astype(np.float32)

    def means(users):
        return np.array([users[audience].mean(0) for audience in members])

    start = users = normalize(normalize(given) - means(normalize(given)).mean(0))
    for _ in range(user_vectors.ROUNDS):
        centred = means(users) - means(users).mean(0)
        pulls = [centred[[user in audience for audience in members]].mean(0) for user in range(len(users))]
        users = normalize(start + 0.7 * np.array(pulls))
    expected = normalize(means(users) - means(users).mean(0))
    np.testing.assert_allclose(user_vectors.pull_together(given, audiences, 0.7).vectors, expected, atol=1e-5)
