"""The ways to train, and the settings of one run."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from difflib import get_close_matches
from typing import TYPE_CHECKING, Any

from audience_reg.errors import InputError

if TYPE_CHECKING:
    from audience_reg.models.recipes import Recipe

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
# The trainer's arguments that a field of `Run` sets.
SET_BY_RUN = {
    "user_source": "setup",
    "control": "control",
    "selection": "selection",
    "post_selection": "post_selection",
}
VARIANTS = ("selection", "post_selection", "graph_method", "relation")  # the fields that matter to some setups only
GRAPH_METHODS = ("prone", "deepwalk", "graphsage", "cluster_gcn")
RELATIONS = ("auto", "followers", "friends", "co-share")


@dataclass(frozen=True)
class Setup:
    """One way to train."""

    name: str
    summary: str
    cosine: str | None = None  # what stands for a user in the cosine losses: a kind of text, "graph" or "auto"
    teacher: str | None = None  # what the teacher sees: "audience" or "text"
    fit: str = "neural.fit_neural"  # a function in `study.fit`, named so that the command line starts without torch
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
    def learns_unlabelled(self) -> bool:
        return bool(self.cosine or self.teacher)

    @property
    def uses_graph(self) -> bool:
        return "graph" in (self.cosine, *self.reads)

    @property
    def rival(self) -> str | None:
        return "self-training" if self.teacher == "audience" else None


_COSINE = {**USER_TEXTS, "graph": "users' graph vectors"}
SETUPS = {
    setup.name: setup
    for setup in [
        Setup("auto", "whatever the corpus has: the teacher and the cosine losses", cosine="auto", teacher="audience"),
        Setup("base", "labels alone"),
        *(Setup(name, f"the cosine losses on {users}", cosine=name) for name, users in _COSINE.items()),
        Setup("teacher", "unlabelled articles, as judged by a teacher that sees text and audience", teacher="audience"),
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
        Setup("trainer", "labels alone, by the plain `Trainer` of transformers", saves=False),
        Setup("svm", "an RBF SVM on the TF-IDF of the article and its comments", fit="baselines.svm", saves=False),
        Setup(
            "replies", "the text model, reading the comments in place of the article", reads=("comment",), saves=False
        ),
        Setup("random", "a guess", fit="baselines.guess", reads=(), saves=False),
    ]
}


def require_choice(kind: str, name: object, choices: Collection[str]) -> None:
    if name not in choices:
        guess = "".join(f" Did you mean {match!r}?" for match in get_close_matches(str(name), choices, n=1))
        raise InputError(f"There is no {kind} {name!r}.{guess} Choose from {', '.join(choices)}.")


def require_seed(seed: int) -> None:
    if seed < 0:
        raise InputError(f"The seed is {seed}. It must be 0 or more.")


def get_setup(name: str) -> Setup:
    require_choice("setup", name, SETUPS)
    return SETUPS[name]


@dataclass(frozen=True)
class Run:
    """All that decides one trained model, apart from the corpus and its split. The fields are options of `train`.

    Attributes:
        setup: The way to train, such as "auto", "base" or "teacher".
        model: "ngrams", "cnn", "han", a Hub id or a folder. Or a function without arguments that returns a new model
            and its tokenizer, such as a LoRA model.
        control: "shuffled" or "recomposed" breaks the link between articles and audiences.
        seed: Seeds the model, the order of training and the choice of labels to keep.
        label_fraction: The share of the training and validation labels to keep.
        selection: Whether an audience that is cut short keeps its "earliest" users or its "latest".
        post_selection: Whether a user's "newest" posts are read, or the "oldest".
        graph_method: How users' graph vectors are made.
        relation: Which graph they are made from.
        preset: "paper" takes the papers' settings in place of ours.
        word_vectors: For the CNN and HAN: a GloVe or word2vec text file, or a Hub repository.
        max_length: Tokens read of each article.
        user_encoder: A Hub id or folder to encode users' text with.
        training: Fields of `AudienceTrainingArguments`, and `patience`. They override the model's recipe.
        text_encoder: A pretrained model, by Hub id or folder, as one more of the teacher's views.
        labels: How many labels to keep, in place of `label_fraction`.
        class_descriptions: For the teacher, a sentence on each class: a dict by name, or a table of `label` and
            `description`. It may name a class that has no label yet.

    Example:
        >>> run = Run("teacher", "cnn", labels=64, training={"num_train_epochs": 5})
    """

    setup: str = "auto"
    model: Any = ""  # ngrams; cnn under the papers' preset, and with word vectors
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
    labels: int | None = None
    class_descriptions: Any = None

    def __post_init__(self) -> None:
        require_seed(self.seed)
        if not self.model:
            object.__setattr__(self, "model", "cnn" if self.preset == "paper" or self.word_vectors else "ngrams")
        if callable(self.model) and not isinstance(self.model, str):
            from audience_reg.study.own_model import OwnModel  # these imports would slow down `--help`

            object.__setattr__(self, "model", OwnModel.of(self.model))
        if self.class_descriptions is not None:
            from audience_reg.study.descriptions import read_descriptions

            object.__setattr__(self, "class_descriptions", read_descriptions(self.class_descriptions))

    @property
    def traits(self) -> Setup:
        """What its setup learns from and reads."""
        return get_setup(self.setup)

    @property
    def recipe(self) -> "Recipe":
        """How its model is best trained."""
        from audience_reg.models.recipes import recipe_named

        return self.model.facts.recipe if callable(self.model) else recipe_named(self.model)

    @property
    def base_model(self) -> str:
        """Its model's name. For a function, that of the weights which it loads, or ""."""
        return self.model.facts.start if callable(self.model) else self.model

    @property
    def resume(self) -> str | bool | None:
        """The checkpoint to go on from, or true for the newest."""
        return self.training.get("resume_from_checkpoint")

    @property
    def idle(self) -> set[str]:
        """The fields and the training arguments that cannot affect this run."""
        setup = self.traits
        cuts_audiences = (self.training.get("audience_size") or 0) > 0
        is_read = {
            ("model", "word_vectors", "max_length", "training"): not setup.own_model,
            ("preset",): setup.uses_graph or not setup.own_model,
            ("control",): setup.uses_audience,
            ("graph_method", "relation"): setup.uses_graph,
            COSINE_FIELDS: setup.cosine,
            ("selection",): setup.cosine in USER_TEXTS or (setup.cosine and cuts_audiences),
            ("post_selection",): "posts" in (setup.cosine or ""),
            ("user_encoder",): setup.cosine in (*USER_TEXTS, "auto"),
            ("teacher_weight", "text_encoder"): setup.teacher,
            ("class_descriptions",): setup.teacher or "graph" in setup.reads,
        }
        return {name for names in is_read if not is_read[names] for name in names}

    def essential(self) -> "Run":
        """This run with the defaults in every field that cannot affect it, so that equal runs compare equal."""
        idle = self.idle
        training = {name: value for name, value in self.training.items() if name not in idle}
        defaults = {name: value for name, value in vars(Run()).items() if name in idle}
        return replace(replace(self, training=training), **defaults)

    def ignored_options(self) -> list[str]:
        """The options that this run sets, and that its setup does not read."""
        essential = self.essential()
        ignored = [name for name, value in vars(self).items() if name != "training" and value != vars(essential)[name]]
        if "model" in ignored and self.model == Run(preset=self.preset, word_vectors=self.word_vectors).model:
            ignored.remove("model")  # it was not given
        for name, value in self.training.items():
            is_switched_off = name.endswith("_weight") and not value  # as the setup has it anyway
            if name not in essential.training and name != "disable_tqdm" and not is_switched_off:
                ignored.append(name)
        return ignored


def refuse_idle_options(runs: Sequence[Run]) -> None:
    """Refuse an option that none of these runs would read."""
    setups = list(dict.fromkeys(run.setup for run in runs))
    for run in runs:
        for name in run.ignored_options():
            readers = [setup for setup in SETUPS if name not in replace(run, setup=setup).ignored_options()]
            if not set(readers) & set(setups):
                raise InputError(
                    f"{name} would change nothing in {', '.join(setups)}. Leave it out, or choose a setup that reads "
                    f"it: {', '.join(readers)}."
                )
