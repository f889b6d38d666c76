"""The card of a text classifier: its data, setup, weights, metrics and limits."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import product
from numbers import Real
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from huggingface_hub import EvalResult, ModelCard, ModelCardData
from scipy import special
from transformers import Trainer

from audience_reg.data.decision import decision_shift
from audience_reg.errors import InputError
from audience_reg.models.adapters import is_adapter
from audience_reg.models.pooling import class_names, without_adapter
from audience_reg.models.recipes import is_built_anew
from audience_reg.training.hub.files import is_hub_id, public_name

TAG = "audience-reg"
NO_SCORE = re.compile(r"epoch|step|.*_(runtime|per_second|time)")  # what else `Trainer` logs with an evaluation


def _as_text(value: object) -> str:
    """Labels and names come from the user's files, and must not be read as Markdown, HTML, a formula or a link."""
    text = "".join(c if c.isprintable() else repr(c)[1:-1] for c in " ".join(str(value).split()))
    text = re.sub(r"[\\`*\[\]<>|&~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=]", r"\\\g<0>", text)
    return re.sub(r"^(\d+)([.)] )", r"\1\\\2", text)


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _span(low: float | None, high: float | None, show: Callable[[Any], str] = _figure) -> str:
    """An interval in words. An end that is None is open."""
    if low is None:
        return "unbounded" if high is None else f"up to {show(high)}"
    return f"{show(low)} or more" if high is None else f"{show(low)} to {show(high)}"


def _share(estimate: Sequence[float | None]) -> str:
    """A share and the two ends of its interval, in percent."""
    value, low, high = estimate
    return "" if value is None else f"{value:.0%} ({_span(low, high, '{:.0%}'.format)})"


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _as_hub_id(name: str) -> str:
    """The nearest name that the Hub accepts as a data set's id."""
    return name if is_hub_id(name) else re.sub(r"[^\w.]+", "-", name, flags=re.ASCII).strip(".-") or "corpus"


def _evaluations(trainer: Trainer, start: int) -> list[dict[str, Any]]:
    entries = trainer.state.log_history[start:]
    return [entry for entry in entries if any(key.endswith("_runtime") for key in entry.keys() - {"train_runtime"})]


def evaluate_for_card(trainer: Trainer) -> None:
    """The card describes the finished model. If only earlier weights were evaluated, evaluate again."""
    is_outdated = _evaluations(trainer, 0) and not _evaluations(trainer, trainer.outdated_logs)
    if is_outdated and trainer.eval_dataset is not None and "metrics" not in trainer.card_facts:
        trainer.evaluate()


def _results(
    facts: dict[str, Any], labels: Sequence[str], data: str, data_config: Any = None
) -> tuple[str, list[EvalResult] | None]:
    """The text of the card's section on results, and the same figures for its metadata."""
    metrics = {
        key: float(value)
        for key, value in facts["metrics"].items()
        if isinstance(value, Real) and math.isfinite(value) and not NO_SCORE.fullmatch(key)
    }
    spans = {key: _span(*ends) for key, ends in (facts.get("intervals") or {}).items() if ends}
    scores = {key: _figure(value) + (f" ({spans[key]})" if key in spans else "") for key, value in metrics.items()}
    # The scores of single classes move to a table for each prefix such as "test", with a row a class.
    per_class: dict[str, dict] = defaultdict(dict)
    for prefix, label in product(dict.fromkeys(key.partition("_")[0] for key in scores), labels):
        row = [scores.pop(f"{prefix}_{name}_{label}", "") for name in ("precision", "recall", "f1")]
        if any(row):
            per_class[prefix][label] = row
    results = [
        EvalResult(
            task_type="text-classification",
            dataset_type=_as_hub_id(data),
            dataset_name=data,
            dataset_config=next(iter(_listed(data_config)), None),
            metric_type=key,
            metric_value=round(metrics[key], 4),
            metric_name=f"{key} (95% interval: {spans[key]})" if key in spans else None,
        )
        for key in scores
        if data
    ]
    text = TEMPLATES.get_template("results.md.jinja").render(
        facts=facts, spans=spans, overall=scores, per_class=per_class
    )
    return text, results or None


def _around_results(card: Any) -> tuple[str, str, str]:
    """A card's text up to and with the heading of our results, those results, and the rest."""
    heading = "\n## Results\n" if TAG in _listed(card.data.tags) else "\n## Results by audience-reg\n"
    before, _, rest = card.text.partition(heading)
    section, next_heading, after = rest.partition("\n## ")
    return f"{before}{heading}\n", section.strip(), next_heading + after


def card_with_results(folder: Path, facts: dict[str, Any], labels: Sequence[str], data: str) -> str:
    """The card of a saved classifier, with these results in place of ours so far. Another author's results stay."""
    path = folder / "README.md"
    name = folder.resolve().name
    try:
        card: Any = ModelCard(path.read_text(encoding="utf-8") if path.exists() else f"---\ntags: [{TAG}]\n---\n")
    except ValueError as error:
        raise InputError(f"{path} cannot be read as a model card, so nothing was saved: {error}") from error
    section, results = _results(facts, labels, public_name(data))
    if TAG in _listed(card.data.tags):
        card.data.model_name = card.data.model_name or name
        card.data.eval_results = results

    card.text = card.text or f"\n# {_as_text(name)}\n"
    before, _, after = _around_results(card)
    card.text = f"{before}{section.rstrip()}\n{after}"
    return str(card)


def model_card(
    trainer: Trainer,
    language: str | None = None,
    license: str | None = None,
    tags: str | list[str] | None = None,
    model_name: str | None = None,
    finetuned_from: str | None = None,
    tasks: str | list[str] | None = None,
    dataset_tags: str | list[str] | None = None,
    dataset: str | list[str] | None = None,
    dataset_args: str | list[str] | None = None,
) -> ModelCard:
    """The card for the trainer's model as it is now. Arguments are those of `Trainer.create_model_card`."""
    facts = trainer.card_facts
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    config = model.config
    repository = trainer.hub_model_id or trainer.args.hub_model_id or Path(trainer.args.output_dir).absolute().name
    data = ", ".join(map(public_name, _listed(dataset or facts.get("data") or dataset_tags)))
    base = finetuned_from or facts.get("base_model") or config.get_text_config().name_or_path
    base = "" if is_built_anew(base) else base  # our families' names are no repository
    labels = class_names(model)

    current = [one for one in _evaluations(trainer, trainer.outdated_logs) if one["step"] == trainer.state.global_step]
    section, results = _results({"metrics": current[-1] if current else {}} | facts, labels, data, dataset_args)
    scored = trainer.seen.scored_folder
    if scored and "metrics" not in facts and (scored / "README.md").is_file():  # as `score --save` left it
        stored = ModelCard.load(scored / "README.md")
        section, results = f"{_around_results(stored)[1]}\n\n", stored.data.eval_results
    tags = [TAG, *_listed(tags), *_listed(getattr(model, "model_tags", None)), *_listed(tasks)]
    metadata = ModelCardData(
        language=language,
        license=license,
        library_name="peft" if is_adapter(model) else "transformers",
        pipeline_tag="feature-extraction" if trainer.is_label_free else "text-classification",
        tags=tags,
        base_model=base if is_hub_id(base) else None,
        datasets=[_as_hub_id(public_name(tag)) for tag in _listed(dataset_tags)] or None,
        model_name=model_name or repository.rpartition("/")[2],
        eval_results=results,
    )

    shift = decision_shift(config)
    task = config.problem_type or ("regression" if len(labels) == 1 else "single_label_classification")
    # Each label's threshold, where an article may have several. Otherwise, the factor on its probability.
    decision = special.expit(-shift) if task == "multi_label_classification" else np.exp(shift - shift.min())
    text = TEMPLATES.get_template("encoder_card.md.jinja" if trainer.is_label_free else "model_card.md.jinja").render(
        trainer=trainer,
        facts=facts,
        config=config,
        metadata=metadata,
        repository=repository,
        labels=labels,
        architecture=type(without_adapter(model)).__name__,
        has_code=not type(config).__module__.startswith("transformers."),
        task=task,
        data=data,
        base=public_name(base),
        decision=zip(labels, decision, strict=True) if shift.any() else None,
        results=section,
    )
    return ModelCard(text)


TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__, ""), trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True
)
TEMPLATES.filters |= {"text": _as_text, "figure": _figure, "share": _share, "python": repr}
