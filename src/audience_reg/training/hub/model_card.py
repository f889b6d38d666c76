"""The card of a text classifier: its data, setup, weights, metrics and limits."""

import math
import re
from collections.abc import Callable, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from huggingface_hub import EvalResult, ModelCard, ModelCardData
from scipy import special
from transformers import PreTrainedConfig, Trainer

from audience_reg.data.labels import MULTI_LABEL, PROBLEM_TYPES
from audience_reg.models.decision import decision_shift
from audience_reg.models.pooling import without_adapter
from audience_reg.models.recipes import is_built_anew
from audience_reg.training.arguments import WEIGHTS
from audience_reg.training.hub.names import as_hub_id, is_hub_id, public_name

TEMPLATE = Path(__file__).with_name("model_card.md.jinja")
ENCODER_TEMPLATE = TEMPLATE.with_name("encoder_card.md.jinja")
PER_CLASS = ("precision", "recall", "f1")
TIMING = ("_runtime", "_per_second", "_time")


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


def is_adapter(model: Any) -> bool:
    """Whether saving gives an adapter. `peft_config` cannot tell, since older peft leaves it on a merged model."""
    return hasattr(model, "get_base_model") or any(hasattr(part, "adapter_layer_names") for part in model.modules())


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


def metric_tables(metrics: dict[str, str], labels: list[str]) -> tuple[dict[str, str], dict[str, dict]]:
    """Split flat metrics into overall ones and, for each prefix such as "test", rows of one class each."""
    overall = dict(metrics)
    per_class: dict[str, dict] = {}
    for prefix in dict.fromkeys(key.partition("_")[0] for key in metrics):
        for label in labels:
            row = [overall.pop(f"{prefix}_{name}_{label}", "") for name in PER_CLASS]
            if any(row):
                per_class.setdefault(prefix, {})[label] = row
    return overall, per_class


def loss_weights(trainer: Trainer) -> dict[str, str]:
    """The weights in use. Before training, only those that the arguments give are known."""
    given = {name: getattr(trainer.args, name, None) for name in WEIGHTS}
    weights = getattr(trainer, "loss_weights", None) or given
    return {name: _figure(weight) for name, weight in weights.items() if weight is not None}


def lean_by_label(config: PreTrainedConfig) -> dict[str, str]:
    """Each label's threshold, where an article may have several. Otherwise, the factor on its probability."""
    shift = decision_shift(config)
    if not shift.any():
        return {}
    is_multi_label = config.problem_type == PROBLEM_TYPES[MULTI_LABEL]
    values = special.expit(-shift) if is_multi_label else np.exp(shift - shift.min())
    return {str(config.id2label[number]): _figure(value) for number, value in enumerate(values)}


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
    args = trainer.args
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
    config = model.config
    repository = trainer.hub_model_id or args.hub_model_id or Path(args.output_dir).absolute().name
    name = model_name or repository.rpartition("/")[2]
    data = ", ".join(public_name(source) for source in _listed(dataset or facts.get("data") or dataset_tags))
    base = finetuned_from or facts.get("base_model") or config.get_text_config().name_or_path
    base = None if is_built_anew(base) else base  # our families' names are no repository
    metrics = {
        key: float(value)
        for key, value in (facts["metrics"] if "metrics" in facts else last_evaluation(trainer)).items()
        if isinstance(value, Real) and math.isfinite(value) and key not in ("epoch", "step")
        if not key.endswith(TIMING)
    }
    labels = [str(label) for _, label in sorted(config.id2label.items())]
    spans = {key: _span(*ends) for key, ends in (facts.get("intervals") or {}).items() if ends}
    scores = {key: _figure(value) + (f" ({spans[key]})" if key in spans else "") for key, value in metrics.items()}
    overall, per_class = metric_tables(scores, labels)
    adapter = is_adapter(model)
    is_encoder = getattr(trainer, "is_label_free", False)
    template = ENCODER_TEMPLATE if is_encoder else TEMPLATE
    tags = ["audience-reg", *_listed(tags), *_listed(getattr(model, "model_tags", None)), *_listed(tasks)]
    subset = next(iter(_listed(dataset_args)), None)
    results = [
        EvalResult(
            task_type="text-classification",
            dataset_type=as_hub_id(data),
            dataset_name=data,
            dataset_config=subset,
            metric_type=key,
            metric_value=round(metrics[key], 4),
            metric_name=f"{key} (95% interval: {spans[key]})" if key in spans else None,
        )
        for key in overall
    ]
    metadata = ModelCardData(
        language=language,
        license=license,
        library_name="peft" if adapter else "transformers",
        pipeline_tag="feature-extraction" if is_encoder else "text-classification",
        tags=list(dict.fromkeys(tags)),
        base_model=base if is_hub_id(base) else None,
        datasets=[as_hub_id(public_name(tag)) for tag in _listed(dataset_tags)] or None,
        model_name=name,
        eval_results=results if data and results else None,
    )
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True, keep_trailing_newline=True)
    environment.filters |= {"text": _as_text, "figure": _figure, "share": _share, "python": repr}
    text = environment.from_string(template.read_text(encoding="utf-8")).render(
        metadata=metadata.to_yaml(),
        name=name,
        repository=repository,
        labels=labels,
        architecture=type(without_adapter(model)).__name__,
        is_adapter=adapter,
        has_code=not type(config).__module__.startswith("transformers."),
        task=config.problem_type or ("regression" if len(labels) == 1 else "single_label_classification"),
        data=data,
        base=public_name(base) if base else None,
        facts=facts,
        args=args,
        state=trainer.state,
        audiences=getattr(trainer, "audience_summary", None) or [],
        weights=loss_weights(trainer),
        lean=lean_by_label(config),
        has_intervals=bool(spans),
        overall=overall,
        per_class=per_class,
    )
    return ModelCard(text)
