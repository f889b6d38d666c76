"""The ways to train, and the settings of one run."""

from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import Any

from audience_reg.errors import InputError

USER_TEXTS = {
    "description": "users' descriptions",
    "posts": "users' posts",
    "description+posts": "users' descriptions and posts",
    "comment": "what each user wrote when sharing",
}
COSINE_FIELDS = (
    "article_user_weight",
    "user_user_weight",
    "audience_size",
    "user_pooling",
    "freeze_user_encoder",
    "max_user_length",
)


@dataclass(frozen=True)
class Setup:
    """One way to train."""

    name: str
    summary: str
    cosine: str | None = None  # what stands for a user in the cosine losses: a kind of text, "graph" or "auto"
    teacher: str | None = None  # what the teacher sees: "audience" or "text"
    fit: str = "text.fit_text"  # a function in `study.fit`, named so that the command line starts without torch
    reads: tuple[str, ...] = ("text",)  # at prediction: "text", "comment" or "graph"
    saves: bool = True  # otherwise it is only a baseline for `compare`

    @property
    def own_model(self) -> bool:
        """Whether it goes without `Run.model`."""
        return self.fit != Setup.fit

    @property
    def reads_audience(self) -> bool:
        return bool(set(self.reads) - {"text"})

    @property
    def user_text(self) -> str | None:
        """The kind of text that its users must have."""
        return next((kind for kind in (self.cosine, *self.reads) if kind in USER_TEXTS), None)

    @property
    def uses_audience(self) -> bool:
        return bool(self.cosine) or self.teacher == "audience" or self.reads_audience

    @property
    def uses_graph(self) -> bool:
        return "graph" in (self.cosine, *self.reads)

    @property
    def rival(self) -> str | None:
        return "self-training" if self.teacher == "audience" else None

    @property
    def varies(self) -> frozenset[str]:
        """The fields of `Run` that matter to some setups only, and do to this one."""
        names = {"graph_method", "relation"} if self.uses_graph else set()
        if self.cosine in USER_TEXTS:
            names.add("selection")
        if "posts" in (self.cosine or ""):
            names.add("post_selection")
        return frozenset(names)


_COSINE = {**USER_TEXTS, "graph": "users' graph vectors"}
_TEACHER = "unlabelled articles, as judged by a teacher that sees text and audience"
SETUPS = {
    setup.name: setup
    for setup in [
        Setup("auto", "whatever the corpus has: the teacher and the cosine losses", cosine="auto", teacher="audience"),
        Setup("base", "labels alone"),
        *(Setup(name, f"the cosine losses on {users}", cosine=name) for name, users in _COSINE.items()),
        Setup("teacher", _TEACHER, teacher="audience"),
        *(
            Setup(f"teacher+{name}", f"the teacher, and the cosine losses on {users}", cosine=name, teacher="audience")
            for name, users in _COSINE.items()
        ),
        Setup("self-training", "unlabelled articles, as judged by a teacher that sees only text", teacher="text"),
        Setup("tfidf", "a linear classifier on the article's TF-IDF", fit="baselines.tfidf"),
        Setup("unes", "the users who shared the article", fit="graphs.fit_unes", reads=("graph",)),
        Setup(
            "unes+text",
            "those users and the text, or the text alone if there are none",
            fit="graphs.fit_unes",
            reads=("graph", "text"),
        ),
        Setup("svm", "an RBF SVM on the TF-IDF of the article and its comments", fit="baselines.svm", saves=False),
        Setup(
            "replies", "the text model, reading the comments in place of the article", reads=("comment",), saves=False
        ),
        Setup("random", "a guess", fit="baselines.guess", reads=(), saves=False),
    ]
}


def get_setup(name: str) -> Setup:
    if name not in SETUPS:
        guess = "".join(f" Did you mean {match!r}?" for match in get_close_matches(name, SETUPS, n=1))
        raise InputError(f"There is no setup {name!r}.{guess} The setups are {', '.join(SETUPS)}.")
    return SETUPS[name]


@dataclass(frozen=True)
class Run:
    """All that decides one trained model, apart from the corpus and its split.

    `training` holds fields of `AudienceTrainingArguments`, and `patience`; it overrides the model's defaults.
    """

    setup: str = "auto"
    model: str = ""  # ngrams; cnn under the papers' preset, and with word vectors
    control: str = "none"
    seed: int = 42
    label_fraction: float = 1.0
    selection: str = "earliest"
    post_selection: str = "newest"
    graph_method: str = "prone"
    relation: str = "auto"
    preset: str | None = None
    word_vectors: str | None = None
    max_length: int | None = None
    user_encoder: str | None = None
    training: dict[str, Any] = field(default_factory=dict)
    text_encoder: str | None = None
    labels: int | None = None  # how many to keep, in place of `label_fraction`

    def __post_init__(self) -> None:
        if not self.model:
            object.__setattr__(self, "model", "cnn" if self.preset == "paper" or self.word_vectors else "ngrams")

    def essential(self) -> "Run":
        """This run with the defaults in every field that cannot affect it, so that equal runs compare equal."""
        setup, default = get_setup(self.setup), Run()
        idle = {"selection", "post_selection", "graph_method", "relation"} - setup.varies
        if setup.own_model:
            idle |= {"model", "word_vectors", "max_length", "training"}
        if setup.own_model and not setup.uses_graph:
            idle.add("preset")
        if setup.cosine not in (*USER_TEXTS, "auto"):
            idle.add("user_encoder")
        if not setup.teacher:
            idle.add("text_encoder")
        if not setup.uses_audience:
            idle.add("control")
        training = {name: value for name, value in self.training.items() if setup.cosine or name not in COSINE_FIELDS}
        return replace(replace(self, training=training), **{name: getattr(default, name) for name in idle})
