import pytest
import tiny

from audience_reg import AudienceTrainingArguments, InputError


def changed(**columns):
    return [{name: value for name, value in {**row, **columns}.items() if value != "drop"} for row in tiny.rows(8)]


USERS = {"id": ["1", "2"], "description": ["w1", " "]}
IDS = {"audience_texts": "drop"}


@pytest.mark.parametrize(
    ("columns", "extra", "message"),
    [
        ({"audience_texts": "drop"}, {}, "as `audience_ids` or `audience_texts`"),
        ({"audience_texts": []}, {}, "is empty in all 8"),
        ({"audience_texts": ["", "  ", None]}, {}, "every user's text is empty"),
        ({"audience_texts": "w1 w2"}, {}, "Give a list"),
        ({"audience_texts": [1, 2]}, {}, "must hold strings"),
        ({**IDS, "audience_ids": ["10", "x"]}, {"users": USERS}, "such as '10', match no user"),
        ({**IDS, "audience_ids": ["2"]}, {"users": USERS}, "every user's text is empty"),
        ({**IDS, "audience_ids": [1.0]}, {"users": USERS}, "lose.* digits"),
        ({}, {"users": USERS}, "Leave it out"),
        ({}, {"users": {"id": ["1"], "bio": ["w1"]}}, "needs the columns"),
        ({}, {"users": {"id": ["1", "1"], "text": ["w1", "w2"]}}, "'1' twice"),
        ({}, {"user_encoder": "/no/such/folder"}, "could not be loaded"),
        ({"labels": "drop"}, {}, "no `labels` column"),
        ({"labels": None}, {}, "No training row has a label"),
        ({"labels": "fake"}, {}, "class numbers"),
        ({"labels": 0.5}, {}, "no class number"),
        ({"labels": [1, -1]}, {}, "only partly labelled"),
        ({"labels": [1, 0, 1]}, {}, "needs 2 numbers"),
        ({"labels": 2}, {}, "2 classes"),
        ({"teacher_probs": [0.2, 0.3, 0.5]}, {}, "one probability for each"),
        ({"teacher_probs": [-2.0, 3.0]}, {}, "not logits"),
    ],
)
@pytest.mark.parametrize("freeze", [None, False])
def test_bad_data_gets_one_message_before_training(tmp_path, columns, extra, message, freeze):
    settings = {"save_strategy": "epoch", "article_user_weight": 1, "freeze_user_encoder": freeze}
    with pytest.raises(InputError, match=message):
        tiny.train(tmp_path, data=changed(**columns), extra=extra, **settings)
    assert not any(tmp_path.iterdir())


def test_a_stream_without_audiences_is_refused(tmp_path):
    stream = tiny.Dataset.from_list(changed(audience_texts=[])).to_iterable_dataset()
    with pytest.raises(InputError, match="No training row has an audience"):
        tiny.train(tmp_path, data=stream, max_steps=1)


def test_a_few_unknown_ids_are_counted(tmp_path, caplog):
    tiny.train(tmp_path, data=changed(**IDS, audience_ids=["1", "8", "9"]), extra={"users": USERS})
    assert "2 ids in the audiences match no user" in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"user_user_weight": -0.1}, "user_user_weight is -0.1"),
        ({"prediction_weight": float("nan")}, "prediction_weight is nan"),
        ({"audience_size": 0}, "1 or more"),
        ({"article_pooling": "sum"}, "max, mean"),
    ],
)
def test_bad_arguments_are_refused_when_they_are_made(tmp_path, settings, message):
    with pytest.raises(InputError, match=message):
        AudienceTrainingArguments(tmp_path, **settings)


def test_an_earlier_run_is_never_overwritten(tmp_path):
    tiny.train(tmp_path, save_strategy="epoch")
    saved = (tmp_path / "checkpoint-2" / "model.safetensors").read_bytes()
    tiny.train(tmp_path, save_strategy="steps", save_steps=1, max_steps=1, save_total_limit=1)
    assert (tmp_path / "earlier-run-1" / "checkpoint-2" / "model.safetensors").read_bytes() == saved
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-1"]


def test_a_checkpoint_without_a_user_encoder_is_not_resumed_with_a_fresh_one(tmp_path):
    tiny.train(tmp_path, save_strategy="epoch", article_user_weight=0, user_user_weight=0)
    with pytest.raises(InputError, match="holds no user encoder"):
        tiny.joint_trainer(tmp_path).train(True)


def test_a_subclass_cannot_drop_the_audience_losses_in_silence(tmp_path):
    class Weighted(tiny.AudienceTrainer):
        def compute_loss(self, model, inputs, **kwargs):
            return model(**inputs).loss

    parts = {"train_dataset": tiny.rows(), "processing_class": tiny.tokenizer()}
    with pytest.raises(InputError, match="compute_loss_func"):
        Weighted(tiny.classifier(), tiny.arguments(tmp_path), **parts).train()
