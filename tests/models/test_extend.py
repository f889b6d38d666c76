import pytest
import torch
from torch.testing import assert_close

from audience_reg import Corpus, Run, predict, train
from audience_reg.models import build_classifier
from audience_reg.models.extend import with_new_words
from audience_reg.models.tokenizer import ngram_tokenizer, word_tokenizer

OLD = ["the council opened the bridge today.", "aliens built the bridge, share this now!"]
NEW = ["zebras juggle bridge quickly", "wombats sing the song", "zebras juggle aliens"]


@pytest.mark.parametrize("name", ["ngrams", "cnn", "han"])
def test_a_model_learns_new_words_and_keeps_its_logits_on_old_ones(name, tmp_path):
    torch.manual_seed(0)
    saved, tokenizer = build_classifier(name, OLD, ["a", "b"], **{"num_pairs": 2} if name == "ngrams" else {})
    torch.nn.init.normal_(saved.get_input_embeddings().weight[1:])
    before = saved.eval()(**tokenizer(OLD, padding=True, return_tensors="pt")).logits
    model, tokenizer = with_new_words(saved, tokenizer, NEW)
    model.save_pretrained(tmp_path)
    model = type(model).from_pretrained(tmp_path)
    assert {"zebras", "council"} < set(tokenizer.get_vocab())
    assert_close(model(**tokenizer(OLD, padding=True, return_tensors="pt")).logits, before)


def test_train_on_a_saved_model_learns_new_classes_from_new_words(tmp_path):
    def corpus(words):
        texts = [f"{word} story {number}" for number in range(15) for word in words]
        return Corpus.from_tables({"id": list(range(len(texts))), "text": texts, "label": list(words) * 15})

    train(corpus(["moon", "tax"]), Run("base"), tmp_path / "before", test_size=0.2, folds=2)
    words = ["жук", "σοφία", "שלום"]
    train(corpus(words), Run("base", str(tmp_path / "before")), tmp_path / "after", test_size=0.2, folds=2)
    assert [line["label"] for line in predict(tmp_path / "after", words)] == words


@pytest.mark.parametrize("name", ["ngrams", "cnn"])
def test_a_word_that_is_masked_today_leaves_the_vocabulary_and_the_others_stay(name):
    saved, tokenizer = build_classifier(name, OLD, ["a", "b"])
    torch.nn.init.normal_(saved.get_input_embeddings().weight[1:])
    before = saved.eval()(**tokenizer(OLD[:1], return_tensors="pt")).logits
    words = [word.replace("aliens", "4155550199") for word in tokenizer.convert_ids_to_tokens(range(len(tokenizer)))]
    older = (ngram_tokenizer if name == "ngrams" else word_tokenizer)(words, tokenizer.model_max_length)
    model, tokenizer = with_new_words(saved, older, ["xxx"])
    assert "4155550199" not in tokenizer.get_vocab()
    assert_close(model.eval()(**tokenizer(OLD[:1], return_tensors="pt")).logits, before)
    assert_close(model(**tokenizer(OLD, padding=True, return_tensors="pt")).logits[:1], before)
