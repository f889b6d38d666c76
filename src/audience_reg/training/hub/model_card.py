"""The card of a text classifier: its data, setup, weights, metrics and limits."""

import math
import re
from numbers import Real
from pathlib import Path, PureWindowsPath
from typing import Any
from urllib.parse import urlsplit

import jinja2
from huggingface_hub import EvalResult, ModelCard, ModelCardData
from transformers import Trainer

TEMPLATE = Path(__file__).with_name("model_card.md.jinja")
PER_CLASS = ("precision", "recall", "f1")
TIMING = ("_runtime", "_per_second", "_time")


def is_hub_id(name: object) -> bool:
    """Whether this reads as a repository's id, and not as a path on this machine."""
    return isinstance(name, str) and bool(re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)) and not Path(name).exists()


def public_name(source: object) -> str:
    """A Hub id as it is; of a path or URL only the last part, since the rest may name people or hold a key."""
    text = str(source)
    if is_hub_id(source):
        return text
    return PureWindowsPath(urlsplit(text).path if "://" in text else text).name  # it splits at both kinds of slash


def _as_text(value: object) -> str:
    """Labels and names come from the user's files, and must not be read as Markdown or HTML."""
    return re.sub(r"[\\`*\[\]<>|&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(str(value).split()))


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def last_evaluation(trainer: Trainer) -> dict[str, Any]:
    """The latest evaluation of the weights that the trainer holds now."""
    best_loaded = False
    for entry in reversed(trainer.state.log_history):
        if "train_runtime" in entry:
            best_loaded = trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint is not None
            continue
        is_evaluation = any(key.endswith("_runtime") for key in entry)
        if is_evaluation and (not best_loaded or entry["step"] == trainer.state.best_global_step):
            return entry
    return {}


def metric_tables(metrics: dict[str, float], labels: list[str]) -> tuple[dict[str, float], dict[str, dict]]:
    """Split flat metrics into overall ones and, for each prefix such as "test", rows of one class each."""
    overall = dict(metrics)
    per_class: dict[str, dict] = {}
    for prefix in dict.fromkeys(key.partition("_")[0] for key in metrics):
        for label in labels:
            row = [overall.pop(f"{prefix}_{name}_{label}", None) for name in PER_CLASS]
            if any(value is not None for value in row):
                per_class.setdefault(prefix, {})[label] = row
    return overall, per_class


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
    facts, args = trainer.card_facts, trainer.args
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    config = model.config
    repository = trainer.hub_model_id or args.hub_model_id or Path(args.output_dir).absolute().name
    name = model_name or repository.rpartition("/")[2]
    data = ", ".join(public_name(source) for source in _listed(dataset or facts.get("data") or dataset_tags))
    base = finetuned_from or facts.get("base_model") or config.get_text_config().name_or_path
    base = None if base in ("cnn", "han") else base  # these name an architecture, not a model to start from
    metrics = {
        key: float(value)
        for key, value in (facts.get("metrics") or last_evaluation(trainer)).items()
        if isinstance(value, Real) and math.isfinite(value) and key not in ("epoch", "step")
        if not key.endswith(TIMING)
    }
    labels = [str(label) for _, label in sorted(config.id2label.items())]
    overall, per_class = metric_tables(metrics, labels)
    weights = {key: value for key, value in vars(args).items() if key.endswith("_weight")}
    if not any("teacher_loss" in entry for entry in trainer.state.log_history):
        weights.pop("teacher_weight", None)
    is_adapter = hasattr(model, "peft_config")
    tags = ["audience-reg", *_listed(tags), *_listed(getattr(model, "model_tags", None)), *_listed(tasks)]
    subset = next(iter(_listed(dataset_args)), None)
    results = [
        EvalResult("text-classification", data, data, key, round(value, 4), dataset_config=subset)
        for key, value in overall.items()
    ]
    metadata = ModelCardData(
        language=language,
        license=license,
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-classification",
        tags=list(dict.fromkeys(tags)),
        base_model=base if is_hub_id(base) else None,
        datasets=_listed(dataset_tags) or None,
        model_name=name,
        eval_results=results if data and results else None,
    )
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"text": _as_text, "figure": _figure}
    text = environment.from_string(TEMPLATE.read_text(encoding="utf-8")).render(
        metadata=metadata.to_yaml(),
        name=name,
        repository=repository,
        labels=labels,
        architecture=type(model.get_base_model() if hasattr(model, "get_base_model") else model).__name__,
        is_adapter=is_adapter,
        has_code=config.is_remote_code(),
        data=data,
        base=public_name(base) if base else None,
        facts=facts,
        args=args,
        state=trainer.state,
        weights=weights,
        overall=overall,
        per_class=per_class,
    )
    return ModelCard(text)
