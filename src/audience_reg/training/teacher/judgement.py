"""One fit of the ensemble, on articles that are all in memory together."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from scipy.sparse import csr_matrix

from audience_reg.data.audience_data import USER_IDS, USER_VECTORS
from audience_reg.parallel import single_threaded_blas
from audience_reg.training.teacher import views
from audience_reg.training.teacher.ensemble import TEXT, TEXT_VECTORS, Ensemble
from audience_reg.training.teacher.evidence import is_informative
from audience_reg.training.teacher.inputs import Articles
from audience_reg.training.teacher.learners import Folds
from audience_reg.training.teacher.text_views import text_view


@dataclass
class Judgement:
    """What the teacher found. After a test of the audiences alone, it has no logits and no weights.

    Attributes:
        informative_views: The views of the audience that beat chance.
        audience_graph: Links articles that the same users shared.
        view_weights: Each view's share of the decision.
        logits: (n, C). A labelled article's come from learners that did not see its label, but weights that did.
        labelled_rows: The labelled articles, in the order of `labelled_logits`.
        labelled_logits: Gives their logits by weights that did not see their labels either, which takes more fits.
    """

    informative_views: list[str]
    audience_graph: csr_matrix | None = None
    view_weights: dict[str, float] = field(default_factory=dict)
    logits: np.ndarray | None = None
    labelled_rows: np.ndarray | None = None
    labelled_logits: Callable[[], np.ndarray] | None = None

    def cross_fitted_logits(self) -> np.ndarray:
        """`logits`, none of which has seen the article's own label in any way."""
        assert self.logits is not None
        if self.labelled_logits is not None:
            self.logits[self.labelled_rows] = self.labelled_logits()
            self.labelled_logits = None
        return self.logits


def judge_whole(articles: Articles, seed: int, *, only_test: bool = False) -> Judgement:
    """Test each view of the audience, and fit the ensemble on the text and on the views that pass."""
    with single_threaded_blas(len(articles)):
        likelihood = articles.likelihood()
        known = likelihood.known
        audience_views = views.audience_views(articles.audiences)
        graph = audience_views[USER_IDS].graph if USER_IDS in audience_views else None
        if only_test and (known.all() or not audience_views):  # the test then needs no guesses from the text
            return Judgement(_informative(audience_views, likelihood.values, known, seed), graph)

        folds = Folds(likelihood, articles.copies, random_stream(seed, "folds"))
        pretrained = None if articles.text_vectors is None else views.dense_view(articles.text_vectors)
        ensemble = Ensemble(folds, text_view(articles.texts), pretrained)
        beliefs = np.where(known[:, None], likelihood.values, likelihood.expect(ensemble.logits))
        informative = _informative(audience_views, beliefs, known, seed)
        if only_test:
            return Judgement(informative, graph)

        ensemble.add_audience({name: audience_views[name] for name in informative})
        text_views = [TEXT] if pretrained is None else [TEXT, TEXT_VECTORS]
        weights = ensemble.view_weights([*text_views, *audience_views])
        return Judgement(informative, graph, weights, ensemble.logits, folds.known, ensemble.labelled_logits)


def random_stream(seed: int, purpose: str) -> np.random.Generator:
    """A stream for each purpose, so that adding a view changes nothing about the others."""
    return np.random.default_rng([seed, zlib.crc32(str(purpose).encode())])


def _informative(audience_views: dict[str, views.View], beliefs: np.ndarray, known: np.ndarray, seed: int) -> list[str]:
    names = []
    for name, view in audience_views.items():
        needs_labels = name == USER_VECTORS  # a follow graph's communities are often topics, and no more
        if is_informative(view, beliefs, known, random_stream(seed, name), confirm=needs_labels):
            names.append(name)
    return names
