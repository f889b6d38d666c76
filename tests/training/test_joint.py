"""The audience paper's jointly trained user encoder, and what every way of training shares."""

import copy
import itertools

import pytest
import tiny
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from tokenizers import Tokenizer
from torch.nn.functional import cosine_similarity, cross_entropy
from torch.testing import assert_close
from transformers import DataCollatorWithPadding, EarlyStoppingCallback, Trainer, TrainingArguments, pipeline

from audience_reg import AudienceCollator, AudienceTrainer


def lora(dropout=False):
    config = LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query", "value"], init_lora_weights=False)
    return get_peft_model(tiny.classifier(dropout=dropout), config)


def moved(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize("smoothing", [0.0, 0.2])
@pytest.mark.parametrize("family", ["bert", "roberta", "gpt2"])
def test_one_update_equals_equation_10_written_as_loops(tmp_path, family, smoothing):
    data, tokenizer, model = tiny.rows(8, classes=3), tiny.tokenizer(), tiny.classifier(family, classes=3)
    data[1]["labels"] = None
    data[2]["teacher_probs"], data[1]["teacher_probs"] = [0.2, 0.3, 0.5], [0.9, 0.1, 0.0]
    data = [{"teacher_probs": None, **row} for row in data]
    classifier, users = copy.deepcopy(model), copy.deepcopy(model.base_model)
    loss = 0
    for row in data:
        ids = torch.tensor([row["input_ids"]])
        logits, article = classifier(ids).logits, classifier.base_model(ids)[0][0].amax(0)
        audience = [users(**tokenizer(text, return_tensors="pt"))[0][0].amax(0) for text in row["audience_texts"][:10]]
        pairs = list(itertools.permutations(audience, 2))
        if row["labels"] is not None:
            loss += 0.5 * cross_entropy(logits, torch.tensor([row["labels"]]), label_smoothing=smoothing) / 7
        if row["teacher_probs"]:
            loss += 0.7 * cross_entropy(logits, torch.tensor([row["teacher_probs"]])) / 2
        loss += sum(0.3 * (1 - cosine_similarity(article, user, dim=0)) / len(audience) / 8 for user in audience)
        loss += sum(0.2 * (1 - cosine_similarity(*pair, dim=0)) / len(pairs) / 8 for pair in pairs)
    loss.backward()
    torch.optim.SGD([*classifier.parameters(), *users.parameters()], lr=0.3).step()

    weights = {"prediction_weight": 0.5, "article_user_weight": 0.3, "user_user_weight": 0.2, "teacher_weight": 0.7}
    trained = tiny.train_jointly(tmp_path, model, data, label_smoothing_factor=smoothing, **weights)
    assert_close(trained.model.state_dict(), classifier.state_dict())
    assert_close(trained.user_encoder.state_dict(), users.state_dict())
    assert trained.state.log_history[-1]["train_loss"] == pytest.approx(loss.item(), rel=1e-5)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_family_trains_with_users_and_saves_the_stock_keys(tmp_path, family):
    stock = tiny.classifier(family, classes=3)
    stock.save_pretrained(tmp_path / "stock")
    trained = tiny.train_jointly(tmp_path / "run", copy.deepcopy(stock), tiny.rows(8, classes=3), prediction_weight=0)
    start = stock.base_model.state_dict()
    assert moved(start, trained.model.base_model.state_dict()) and moved(start, trained.user_encoder.state_dict())
    assert all(tensor.isfinite().all() for tensor in tiny.weights(trained).values())
    assert trained.predict(Dataset.from_list(tiny.rows(5))).predictions.shape == (5, 3)
    trained.save_model(tmp_path / "saved")
    keys = [set(load_file(tmp_path / name / "model.safetensors")) for name in ("saved", "stock")]
    assert keys[0] == keys[1]
    assert not (tmp_path / "saved" / "audience").exists()


@pytest.mark.parametrize("unlabelled", [False, True])
@pytest.mark.parametrize("settings", [{}, {"max_grad_norm": 0.05}, {"label_smoothing_factor": 0.1}])
def test_accumulation_gives_the_same_weights_as_one_large_batch(tmp_path, settings, unlabelled):
    data = tiny.rows(21, unlabelled=unlabelled)
    whole = tiny.train_jointly(tmp_path, data=data, **settings)
    parts = tiny.train_jointly(
        tmp_path, data=data, per_device_train_batch_size=2, gradient_accumulation_steps=4, **settings
    )
    assert_close(tiny.weights(parts), tiny.weights(whole))


def test_without_audience_weights_it_equals_the_stock_trainer(tmp_path):
    data = Dataset.from_list(tiny.rows())
    args = tiny.arguments(tmp_path, TrainingArguments)
    stock = Trainer(tiny.classifier(dropout=True), args, train_dataset=data, processing_class=tiny.tokenizer())
    stock.train()
    weights = {"prediction_weight": 1, "article_user_weight": 0, "user_user_weight": 0}
    ours = tiny.train_jointly(tmp_path, tiny.classifier(dropout=True), data, **weights)
    assert ours.user_encoder is None
    assert_close(ours.model.state_dict(), stock.model.state_dict())
    assert ours.evaluate(data)["eval_loss"] == pytest.approx(stock.evaluate(data)["eval_loss"])


def test_clipping_covers_the_user_encoder(tmp_path):
    start = tiny.classifier()
    trained = tiny.train_jointly(tmp_path, data=tiny.rows(8), max_grad_norm=0.01, learning_rate=1.0)
    before = [*start.parameters(), *start.base_model.parameters()]
    after = [*trained.model.parameters(), *trained.user_encoder.parameters()]
    step = torch.cat([(new - old).flatten() for old, new in zip(before, after, strict=True)])
    assert step.norm().item() == pytest.approx(0.01, rel=1e-2)


def stream(data):
    return Dataset.from_list(data).to_iterable_dataset()


@pytest.mark.parametrize(
    "form", ["ids", "stream", "stream of ids", "workers", "list", "torch", "collator", "transform"]
)
def test_every_form_of_the_data_gives_the_same_weights(tmp_path, form):
    settings = {"train_sampling_strategy": "sequential", "max_steps": 2}
    data, extra = tiny.rows(), {}
    expected = tiny.weights(tiny.train_jointly(tmp_path, data=data, **settings))
    if form in ("ids", "stream of ids", "workers"):
        data, extra["users"] = tiny.by_id(data)
    if "stream" in form:
        data = stream(list(data))
    elif form == "list":
        data = tuple(data)
    elif form == "torch":
        data = Dataset.from_list(data).with_format("torch")
    elif form == "transform":
        data = Dataset.from_list(data).with_transform(lambda batch: batch)
    elif form == "collator":
        extra["data_collator"] = DataCollatorWithPadding(tiny.tokenizer(), pad_to_multiple_of=32)
    trained = tiny.train_jointly(
        tmp_path, data=data, extra=extra, dataloader_num_workers=int(form == "workers"), **settings
    )
    assert_close(tiny.weights(trained), expected)


def test_a_given_audience_collator_keeps_its_settings(tmp_path):
    data, users = tiny.by_id(tiny.rows())
    collator = AudienceCollator(tiny.tokenizer(), users, audience_size=2)
    given = tiny.train_jointly(tmp_path, data=data, extra={"data_collator": collator})
    assert_close(tiny.weights(given), tiny.weights(tiny.train_jointly(tmp_path, audience_size=2)))


def test_missing_arguments_train_in_a_folder_of_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        AudienceTrainer(tiny.classifier(), train_dataset=tiny.rows(8), processing_class=tiny.tokenizer()).train()
    assert len(list(tmp_path.rglob("checkpoint-3"))) == 2


def test_a_checkpoint_resumes_jointly_from_a_script_that_does_not_ask_for_it(tmp_path):
    settings = {"max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    unbroken, resumed = tiny.train_jointly(tmp_path / "a", **settings), tiny.trainer(tmp_path / "b", **settings)
    resumed.train(str(tmp_path / "a" / "checkpoint-2"))
    assert_close(tiny.weights(resumed), tiny.weights(unbroken), rtol=0, atol=0)


def test_a_share_log_and_a_half_precision_encoder_train_jointly(tmp_path):
    data, users = tiny.by_id(tiny.rows())
    log = data.to_pandas()["audience_ids"].explode().dropna().rename("user_id").rename_axis("article_id").reset_index()
    tiny.classifier(seed=1).bert.half().save_pretrained(tmp_path / "encoder")
    tiny.tokenizer().save_pretrained(tmp_path / "encoder")
    extra = {"users": users, "user_encoder": str(tmp_path / "encoder")}
    listed = tiny.train_jointly(tmp_path, data=data, extra=extra)
    rows = data.remove_columns("audience_ids").add_column("id", list(range(16)))
    assert_close(
        tiny.weights(tiny.train_jointly(tmp_path, data=rows, extra={**extra, "shares": log})), tiny.weights(listed)
    )
    assert listed.user_encoder.dtype == torch.float32


def test_activation_checkpointing_changes_nothing_and_keeps_less(tmp_path):
    def run(checkpointing):
        sizes = []
        model = tiny.classifier(dropout=True, intermediate_size=128)
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            return tiny.weights(tiny.train_jointly(tmp_path, model, **{tiny.CHECKPOINTING: checkpointing})), sum(sizes)

    (plain, plain_size), (checkpointed, size) = run(False), run(True)
    assert_close(checkpointed, plain)
    assert size < plain_size / 3


def test_bf16_reaches_both_encoders_and_evaluation(tmp_path):
    model, seen = tiny.classifier(), []
    model.bert.encoder.layer[0].output.dense.register_forward_hook(
        lambda module, _, out: seen.append((module, out.dtype))
    )
    trained = tiny.train_jointly(tmp_path, model, bf16=True)
    assert len({module for module, dtype in seen if dtype == torch.bfloat16}) == 2
    seen.clear()
    trained.evaluate(Dataset.from_list(tiny.rows(4)))
    assert {dtype for _, dtype in seen} == {torch.bfloat16}


def test_lora_trains_adapters_on_both_sides_and_shares_the_rest(tmp_path):
    model = lora()
    start = copy.deepcopy(model.get_base_model().bert.state_dict())
    trained = tiny.train_jointly(tmp_path, model, **{tiny.CHECKPOINTING: True})
    backbone = model.get_base_model().bert
    for side in (backbone, trained.user_encoder):
        assert moved(start, side.state_dict()) == {name for name in start if "lora" in name}
    assert trained.user_encoder.get_input_embeddings().weight is backbone.get_input_embeddings().weight
    assert moved(backbone.state_dict(), trained.user_encoder.state_dict())


@pytest.mark.parametrize("kind", ["full", "lora", "unlabelled", "projection"])
def test_a_resumed_run_equals_an_unbroken_one(tmp_path, kind):
    def make(folder):
        return tiny.joint_trainer(
            folder,
            lora(dropout=True) if kind == "lora" else tiny.classifier(dropout=True),
            tiny.rows(unlabelled=kind == "unlabelled"),
            {"user_encoder": tiny.classifier(hidden_size=8, seed=1).bert} if kind == "projection" else {},
            optim="adamw_torch",
            learning_rate=0.01,
            per_device_train_batch_size=4,
            num_train_epochs=3,
            save_strategy="steps",
            save_steps=6,
        )

    unbroken, resumed = make(tmp_path / "unbroken"), make(tmp_path / "resumed")
    unbroken.train()
    resumed.train(str(tmp_path / "unbroken" / "checkpoint-6"))
    assert_close(tiny.weights(resumed), tiny.weights(unbroken), rtol=0, atol=0)


def test_early_stopping_returns_to_the_best_weights_of_both_encoders(tmp_path):
    scores = iter([0.1, 0.9, 0.2, 0.3, 1.0])
    extra = {
        "eval_dataset": Dataset.from_list(tiny.rows(4)),
        "compute_metrics": lambda _: {"score": next(scores)},
        "callbacks": [EarlyStoppingCallback(2)],
    }
    best = {"load_best_model_at_end": True, "metric_for_best_model": "score", "lr_scheduler_type": "constant"}
    trained = tiny.train_jointly(
        tmp_path, extra=extra, num_train_epochs=9, eval_strategy="epoch", save_strategy="epoch", **best
    )
    assert trained.state.epoch == 4
    two_epochs = tiny.train_jointly(tmp_path / "two", num_train_epochs=2, lr_scheduler_type="constant")
    assert_close(tiny.weights(trained), tiny.weights(two_epochs))


def test_a_search_varies_the_weights_and_starts_every_trial_afresh(tmp_path):
    weights, results = [0.0, 0.5, 0.25, 0.5], []
    extra = {
        "model_init": lambda: tiny.classifier(),
        "eval_dataset": Dataset.from_list(tiny.rows(4)),
        "user_encoder": tiny.classifier(seed=1).bert,
    }
    searching = tiny.joint_trainer(tmp_path, extra=extra, save_strategy="epoch", article_user_weight=1)

    def space(trial):
        weight = weights[trial.number]
        names = ("article_user_weight", "user_user_weight")
        return {"prediction_weight": 1 - weight, **{name: trial.suggest_float(name, weight, weight) for name in names}}

    def objective(metrics):
        results.append(metrics["eval_loss"])
        return results[-1]

    searching.hyperparameter_search(space, objective, n_trials=4, backend="optuna")
    assert results[1] == results[3] and len(set(results)) == 3
    assert [len(list(tmp_path.glob(f"run-{n}/checkpoint-*/audience"))) for n in range(4)] == [0, 1, 1, 1]


def test_a_second_train_goes_on_with_the_same_user_encoder(tmp_path):
    trained = tiny.train_jointly(tmp_path, save_strategy="epoch")
    encoder, before = trained.user_encoder, tiny.weights(trained)
    trained.train()
    assert trained.user_encoder is encoder
    assert any(name.startswith("users.") for name in moved(before, tiny.weights(trained)))


def test_a_ready_made_optimizer_trains_the_user_encoder(tmp_path):
    model = tiny.classifier()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)
    given = tiny.train_jointly(tmp_path, model, extra={"optimizers": (optimizer, scheduler)})
    assert_close(tiny.weights(given), tiny.weights(tiny.train_jointly(tmp_path, lr_scheduler_type="constant")))


def test_compute_loss_func_is_scaled_as_in_trainer(tmp_path):
    def loss(output, labels, num_items_in_batch):
        return cross_entropy(output.logits, labels, reduction="sum") / num_items_in_batch

    settings = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4}
    own = tiny.train_jointly(tmp_path, extra={"compute_loss_func": loss}, **settings)
    assert_close(tiny.weights(own), tiny.weights(tiny.train_jointly(tmp_path)))


@pytest.mark.parametrize(("classes", "label"), [(1, -0.5), (3, [1.0, 0.0, 1.0])])
def test_regression_and_several_labels_use_the_models_own_loss(tmp_path, classes, label):
    data, model = [{**row, "labels": label} for row in tiny.rows(8)], tiny.classifier(classes=classes)
    batch = AudienceCollator(tiny.tokenizer())(data)
    del batch["audience"]
    expected = model(**batch).loss.item()
    assert tiny.joint_trainer(tmp_path, model, data).train().metrics["prediction_loss"] == pytest.approx(expected)


@pytest.mark.parametrize("remove", [True, False])
def test_evaluation_and_the_saved_classifier_take_no_users(tmp_path, remove):
    data, users = tiny.by_id(tiny.rows())
    trained = tiny.train_jointly(tmp_path, data=data, extra={"users": users}, remove_unused_columns=remove)
    plain = trained.predict(data.remove_columns("audience_ids"))
    for with_users in (data, list(data)):
        assert trained.predict(with_users).metrics["test_loss"] == plain.metrics["test_loss"]
    trained.save_model(tmp_path / "saved")
    text = tiny.tokenizer().decode(data[0]["input_ids"], skip_special_tokens=True)
    score = pipeline("text-classification", str(tmp_path / "saved"))(text)[0]["score"]
    assert score == pytest.approx(torch.tensor(plain.predictions[0]).softmax(0).max().item(), abs=1e-6)


def test_logged_terms_add_up_and_a_collapse_is_reported(tmp_path, caplog):
    healthy = tiny.train_jointly(tmp_path, logging_steps=1).state.log_history[0]
    terms = 0.8 * healthy["prediction_loss"] + 0.1 * healthy["article_user_loss"] + 0.1 * healthy["user_user_loss"]
    assert healthy["loss"] == pytest.approx(terms, rel=1e-5)
    assert healthy["user_spread"] > 0.01 and "collapsed" not in caplog.text

    model = tiny.classifier()
    model.bert.encoder.layer[0].output.LayerNorm.bias.data.fill_(100)
    assert tiny.joint_trainer(tmp_path, model, per_device_train_batch_size=1).train().metrics["user_spread"] < 0.01
    assert "collapsed" in caplog.text


def test_unlabelled_rows_change_neither_eval_loss_nor_training_in_torch_format(tmp_path):
    data = Dataset.from_list(tiny.rows(unlabelled=True))
    trained = tiny.train_jointly(tmp_path, data=data, per_device_eval_batch_size=2)
    assert trained.evaluate(data)["eval_loss"] == trained.evaluate(data.select([0, 1, 8, 9]))["eval_loss"]
    assert_close(tiny.weights(tiny.train_jointly(tmp_path, data=data.with_format("torch"))), tiny.weights(trained))


def test_the_saved_tokenizer_keeps_nothing_of_the_users_limit(tmp_path):
    tiny.train_jointly(tmp_path, max_user_length=4, neftune_noise_alpha=5).save_model(tmp_path / "saved")
    assert len(Tokenizer.from_file(str(tmp_path / "saved" / "tokenizer.json")).encode("w1 " * 9)) == 11
