import json
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import f1_score
from study.invented_runs import corpus_for, pretend_to_train

from audience_reg.data import Corpus, make_splits, synthetic_corpus
from audience_reg.errors import InputError
from audience_reg.study import fit
from audience_reg.study.compare import compare, run_comparison
from audience_reg.study.compare.jobs import MARKER, Job, RunStore, time_left
from audience_reg.study.results import model_names
from audience_reg.study.scoring.test_set import Interval
from audience_reg.study.setups import Run
from audience_reg.study.verdicts import growth, verdict

QUICK = {"training": {"num_train_epochs": 1, "disable_tqdm": True}, "report": False}


@pytest.fixture(scope="module")
def corpus():
    return synthetic_corpus(400)


def with_articles(corpus, **columns):
    articles = corpus.table("articles").to_pydict() | columns
    return Corpus.from_tables(articles=articles, shares=corpus.table("shares"), users=corpus.table("users"))


@pytest.mark.parametrize(("signal", "expected"), [(0.9, "helps"), (0.0, "inconclusive")])
def test_the_verdict_is_helps_only_where_an_effect_of_audiences_is_planted(tmp_path, signal, expected):
    planted = synthetic_corpus(300, audience_signal=signal, text_signal=0)
    # After a few steps base gives one answer throughout, and any guess beats that in macro-F1.
    compare(planted, ["unes"], output_dir=tmp_path, seeds=2, test_size=0.4, training={"max_steps": 80}, report=False)
    verdicts = json.loads((tmp_path / "verdicts.json").read_text())
    assert verdicts == {"tfidf": "inconclusive", "unes": expected}


def test_killed_half_way_and_started_again_gives_the_same_results(tmp_path):
    synthetic_corpus(80).save(tmp_path / "corpus")
    options = {"data": str(tmp_path / "corpus"), "setups": ["description"], "seeds": 2, **QUICK}
    script = f"from audience_reg import compare; compare(output_dir={str(tmp_path / 'killed')!r}, **{options!r})"
    with subprocess.Popen([sys.executable, "-c", script], stderr=subprocess.PIPE, text=True) as process:
        assert any("Run 4 of 8" in line for line in process.stderr)
        process.kill()
    done = {file: file.stat().st_mtime_ns for file in (tmp_path / "killed/runs").glob("*.npz")}
    assert 3 <= len(done) < 8
    compare(output_dir=tmp_path / "killed", **options)
    compare(output_dir=tmp_path / "whole", **options)
    assert (tmp_path / "killed/results.csv").read_bytes() == (tmp_path / "whole/results.csv").read_bytes()
    assert done == {file: file.stat().st_mtime_ns for file in done}


def test_each_verdict_follows_from_base_and_the_shuffled_control(corpus, tmp_path, monkeypatch):
    levels = {("teacher", "none"): 0.95, ("posts", "none"): 0.95, ("posts", "shuffled"): 0.95}
    levels |= {("comment", "none"): 0.3, ("tfidf", "none"): 0.95}
    pretend_to_train(monkeypatch, lambda run: levels.get((run.setup, run.control), 0.65))
    setups = ["teacher", "posts", "comment", "description"]
    result = compare(corpus, setups, output_dir=tmp_path, test_size=0.5, labels=90, controls="recomposed", **QUICK)
    assert result.verdicts == {
        "teacher": "helps",
        "posts": "helps-without-audience",
        "comment": "hurts",
        "description": "inconclusive",
        "tfidf": "helps-without-audience",
        "self-training": "inconclusive",
    }
    teacher = result.differences.query("setup == 'teacher'").set_index("against")
    assert list(teacher.index) == ["base", "shuffled", "recomposed", "self-training"]
    assert teacher.level["base"] == pytest.approx(1 - 0.05 / 6)
    assert teacher.low["base"] < result.difference("teacher").low
    assert len(result.tests.query("setup == 'teacher' and against == 'base' and source == 'all'")) == 5
    assert "comment: hurts" in str(result)
    assert "labelled articles, in place of 400, would probably settle it" in str(result)


@pytest.mark.parametrize(("with_all_labels", "expected"), [(0.7, "helps"), (0.1, "hurts")])
def test_a_setup_has_one_verdict_over_several_conditions(corpus, tmp_path, monkeypatch, with_all_labels, expected):
    levels = {0.1: 0.98, 1.0: with_all_labels}
    pretend_to_train(
        monkeypatch, lambda r: levels[r.label_fraction] if (r.setup, r.control) == ("posts", "none") else 0.7
    )
    options = {"label_fraction": [0.1, 1], "selection": ["earliest", "latest"], "test_size": 0.5}
    result = compare(corpus, "posts", output_dir=tmp_path, **options, **QUICK)
    assert result.verdicts["posts"] == expected
    assert result.level() == pytest.approx(1 - 0.05 / 6)
    between = result.difference("posts", {"selection": "earliest"}, selection="latest", label_fraction=0.1)
    assert between.low < 0 < between.high
    with pytest.raises(InputError, match="several values of label_fraction and selection"):
        result.interval("posts")


def test_results_hold_every_run_and_source_and_intervals_pool_the_folds(corpus, tmp_path, monkeypatch):
    trained = pretend_to_train(monkeypatch)
    sources = ["=1+1", "all", None, "plain"] * 100
    mixed = with_articles(corpus, source=sources)
    result = compare(mixed, "description", output_dir=tmp_path, seeds=2, split="kfold", folds=3, **QUICK)
    table = pd.read_csv(tmp_path / "results.csv")
    assert list(table.columns[:7]) == ["setup", "control", "seed", "fold", "source", "metric", "value"]
    assert set(table.source) == {"all", "all (source)", "plain", "'=1+1"}
    assert len(table.query("source == 'all' and metric == 'f1_fake'")) == len(trained) == 4 * 2 * 3
    assert not table.isna().any().any()
    assert len({run.seed for run in trained}) == 2 * 3

    rows = result.rows["kfold"]
    plain = np.array(sources)[rows] == "plain"
    guesses = result.probabilities(result.find("base")).argmax(axis=2)
    expected = np.mean([f1_score(mixed.labels()[rows][plain], one[plain], average="macro") for one in guesses])
    assert result.interval("base", source="plain").estimate == pytest.approx(expected)


def test_groups_are_the_units_only_where_the_split_holds_them_out(corpus, tmp_path, monkeypatch):
    pretend_to_train(monkeypatch)
    grouped = with_articles(corpus, group=[f"event {row % 4}" for row in range(400)])
    splits = ["stratified", *make_splits(grouped, "group")]
    result = compare(grouped, [], output_dir=tmp_path, split=splits, **QUICK)
    assert result.difference("tfidf", split="group")[1:] == (-1, 1)
    assert result.difference("tfidf", split="stratified").high < 0.5


def test_runs_are_reused_until_their_data_or_settings_change(corpus, tmp_path, monkeypatch):
    trained = pretend_to_train(monkeypatch)
    monkeypatch.setattr(fit, "check", lambda *_: None)
    model = tmp_path / "model"
    model.mkdir()
    (model / "model.safetensors").write_bytes(b"one")

    def newly_trained(data=corpus, setups=(), **changes):
        trained.clear()
        compare(data, setups, output_dir=tmp_path / "out", **{"seeds": 1, "model": str(model), **QUICK, **changes})
        return sorted(run.setup for run in trained)

    assert newly_trained() == ["base", "tfidf"]
    assert newly_trained() == []
    assert newly_trained(seeds=2) == ["base", "tfidf"]
    assert newly_trained(setups=["posts"], selection="latest") == ["posts", "posts"]
    assert newly_trained(training={"num_train_epochs": 2}) == ["base"]
    assert newly_trained(split_seed=1) == ["base", "tfidf"]
    texts = corpus.table("articles")["text"].to_pylist()
    assert newly_trained(with_articles(corpus, text=["changed", *texts[1:]])) == ["base", "tfidf"]
    assert newly_trained(model=str(shutil.copytree(model, tmp_path / "moved"))) == []
    (model / "model.safetensors").write_bytes(b"two")
    assert newly_trained() == ["base"]
    for file in (tmp_path / "out/runs").glob("*.npz"):
        file.write_bytes(file.read_bytes()[:200])
    assert newly_trained() == ["base", "tfidf"]


def test_two_workers_share_the_runs_of_one_folder(corpus, tmp_path, monkeypatch):
    both_at_work, workers = threading.Barrier(2, timeout=60), set()

    def accuracy(run):
        if threading.get_ident() not in workers:
            workers.add(threading.get_ident())
            both_at_work.wait()
        return 0.7

    trained = pretend_to_train(monkeypatch, accuracy)
    runs = [Run("tfidf", seed=seed) for seed in range(6)]
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: run_comparison(corpus, runs, output_dir=tmp_path), range(2))
    assert sorted(run.seed for run in trained) == list(range(6))
    assert first.results.equals(second.results)
    assert first.verdicts == {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"setups": ["descripton"]}, "Did you mean"),
        ({"setups": ["posts"]}, "needs audiences"),
        ({"seeds": 0}, "seeds is empty or below 1"),
        ({"label_fraction": [0.1, 10]}, "For 10%, give 0.1"),
        ({"controls": ["shufled"]}, "no control 'shufled'"),
        ({"num_train_epochs": 2}, "go in training="),
        ({"training": {"push_to_hub": True}}, "keeps no model"),
        ({"map_articles": ["a1", "nothing"]}, "no shared article with the id 'nothing'"),
    ],
)
def test_a_fault_in_any_run_is_raised_before_the_first_is_trained(corpus, tmp_path, monkeypatch, options, message):
    trained = pretend_to_train(monkeypatch)
    with pytest.raises(InputError, match=message):
        compare(with_articles(corpus), output_dir=tmp_path / "out", **{"setups": ["description"], **options})
    assert not trained
    assert not (tmp_path / "out").exists()


def test_a_folder_of_other_files_and_a_launcher_are_refused(corpus, tmp_path, monkeypatch):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(InputError, match="holds no comparison"):
        compare(corpus, [], output_dir=tmp_path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(InputError, match="once for each GPU"):
        compare(corpus, [], output_dir=tmp_path / "out")


def test_a_store_of_version_1_opens_and_a_newer_one_is_refused(tmp_path):
    stored = RunStore(Path(__file__).parent / "comparison-v1").load("0" * 32)
    assert stored.probabilities.tolist() == [[0.25, 0.75], [0.5, 0.5]]
    assert stored.history == [{"epoch": 1.0, "loss": 0.5}]
    (tmp_path / MARKER).write_text('{"format_version": 2}')
    with pytest.raises(InputError, match="Upgrade audience-reg"):
        RunStore(tmp_path)


def test_no_effect_is_said_only_when_a_useful_gain_is_ruled_out():
    assert verdict(Interval(0.01, -0.02, 0.04), None) == "no-effect"
    assert verdict(Interval(0.10, -0.01, 0.21), None) == verdict(Interval(0, -0.06, 0.06), None) == "inconclusive"


def test_the_labels_that_would_settle_a_question_are_those_of_a_power_analysis():
    spread, gain, count = 0.8, 0.1, 150
    margin = stats.norm.ppf(0.975) * spread / count**0.5
    expected = ((stats.norm.ppf(0.975) + stats.norm.ppf(0.8)) * spread / gain) ** 2
    assert count * growth(Interval(gain, gain - margin, gain + margin)) == pytest.approx(expected, rel=0.06)


def test_a_teacher_with_nothing_to_judge_is_not_trained_and_is_told_so(corpus, tmp_path, monkeypatch):
    trained = pretend_to_train(monkeypatch)
    result = compare(corpus, "teacher", output_dir=tmp_path, seeds=1, **QUICK)
    assert sorted(run.setup for run in trained) == ["base", "tfidf"]
    assert result.verdicts["teacher"] == "no-effect"
    assert "nothing to judge" in result.findings[0].explanation and "settle" not in result.findings[0].explanation


def test_the_default_needs_no_option_and_no_shares_and_lets_every_kept_label_train(corpus, tmp_path, monkeypatch):
    pretend_to_train(monkeypatch)
    invented, counts = fit.fit, set()

    def counting(corpus, split, run, common):
        counts.add(int((fit.run_labels(corpus, split, run)[split.train] >= 0).sum()))
        return invented(corpus, split, run)

    monkeypatch.setattr(fit, "fit", counting)
    result = compare(corpus.table("articles").to_pandas(), output_dir=tmp_path, labels=[16, 64], seeds=1, report=False)
    assert counts == set(pd.read_csv(tmp_path / "results.csv")["labels"]) == {16, 64}
    assert set(result.results["control"]) == {"none"} and "no shares" in result.findings[0].explanation


def test_few_labels_are_all_tested_unless_the_caller_chooses(tmp_path, monkeypatch):
    pretend_to_train(monkeypatch)
    few = corpus_for("single_label")
    assert len(compare(few, [], output_dir=tmp_path, report=False).rows["kfold"]) == 60
    assert list(compare(few, [], output_dir=tmp_path, seeds=1, report=False).rows) == ["stratified"]


def test_two_models_in_folders_of_one_name_stay_apart(corpus, tmp_path, monkeypatch):
    first, second = (str(tmp_path / folder / "final") for folder in "ab")
    pretend_to_train(monkeypatch, lambda run: float(run.model == second))
    monkeypatch.setattr(fit, "check", lambda *_: None)
    result = run_comparison(corpus, [Run("base", first), Run("base", second)], output_dir=tmp_path / "out")
    assert result.difference("base", {"model": first}, model=second).estimate == 1


def test_a_used_folder_takes_a_grown_corpus_and_no_other_and_names_no_path(corpus, tmp_path, monkeypatch):
    pretend_to_train(monkeypatch)
    monkeypatch.setattr(fit, "check", lambda *_: None)
    options = {"output_dir": tmp_path / "out", "seeds": 1, "model": str(tmp_path / "bert"), **QUICK}
    compare(Corpus.from_tables(corpus.table("articles")[:100]), [], **options)
    compare(corpus, [], **options)
    before = (tmp_path / "out" / "results.csv").read_text()
    with pytest.raises(InputError, match="another corpus"):
        compare(synthetic_corpus(400, seed=1), [], **options)
    assert (tmp_path / "out" / "results.csv").read_text() == before and tmp_path.name not in before


@pytest.mark.parametrize(("task", "metric"), [("multi_label", "macro-F1"), ("regression", "R²")])
def test_each_task_gets_verdicts_and_a_report(tmp_path, monkeypatch, task, metric):
    pretend_to_train(monkeypatch, lambda run: 0.9 if (run.setup, run.control) == ("auto", "none") else -1000)
    result = compare(corpus_for(task, 200, 150), output_dir=tmp_path, test_size=0.6)
    assert result.verdicts["auto"] == "helps"
    assert f"points of {metric}" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_time_left_goes_by_the_finished_runs_of_each_kind():
    jobs = {
        f"{setup}{seed}": Job(Run(setup, seed=seed), None, "", None) for setup in ("base", "posts") for seed in range(3)
    }
    finished = {"base0": SimpleNamespace(seconds=60)}
    assert time_left(jobs, finished) == " At least 05:00 left."
    assert time_left(jobs, finished | {"posts0": SimpleNamespace(seconds=300)}) == " About 12:00 left."


@pytest.mark.parametrize("spelling", [".", "./", "inner/.."])
def test_a_model_goes_by_its_folders_name_however_that_is_spelled(tmp_path, monkeypatch, spelling):
    (tmp_path / "mine/inner").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "mine")
    assert model_names([Run(model=spelling)]) == {spelling: "mine"}
