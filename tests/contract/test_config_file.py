"""An option in the file of `--config` means what it means on the command line."""

from audience_reg.cli import main


def test_a_tilde_is_the_home_folder_and_column_names_stay_text(tmp_path, monkeypatch):
    home = tmp_path / "home"
    home.mkdir()
    monkeypatch.chdir(tmp_path)
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(home))
    rows = [f"story {word} number {n},{word}\n" for n in range(15) for word in ("true", "fake")]
    (home / "articles.csv").write_text("007,no\n" + "".join(rows))
    options = "data: ~/articles.csv\noutput_dir: ~/m\nsetup: tfidf\ncolumns:\n  text: 007\n  label: no\n"
    (tmp_path / "run.yaml").write_text(options)
    main(["train", "--config", "run.yaml"])
    assert (home / "m" / "test_results.json").is_file()
    assert not (tmp_path / "~").exists()
