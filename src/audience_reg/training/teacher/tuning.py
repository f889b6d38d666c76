"""The teacher's tuned numbers, each with its meaning. They were chosen on development folds of the public corpora."""

from typing import NamedTuple

# Views

NEIGHBOURS = 20  # links of each article in a graph of texts or vectors
SIMILARITY_POWER = 3  # such a link weighs its similarity to this power, so that near articles count for far more
SHARE_NEIGHBOURS = 50  # links of each article in the graph of who shared what
AUDIENCE_SIZE_POWER = -0.35  # a large audience meets many others by chance
USER_ACTIVITY_POWER = -0.5  # a user who shares much says less about each pair of articles
TEXT_COMPONENTS = 96  # dimensions of the SVD view of the words
SHARE_COMPONENTS = 32  # and of that of the shares


class Reading(NamedTuple):
    """How much of its users' text is read for one article."""

    users: int
    characters: int  # of each user


USUAL_READING = Reading(users=100, characters=1000)
LARGE_CORPUS_READING = Reading(users=10, characters=200)

# Base learners

REACH = 0.9  # the share of a label's weight that label propagation passes on at each link
VOTING_ROUNDS = 2  # in which neighbours then vote on each article
RETRAINING_ROUNDS = 4
RETRAINING_GAIN = 1.5  # the weight of the retrained ridge, beside 1 for the scores that it started from
ARTICLES_PER_PENALTY = 200  # when retraining, the ridge penalty grows by 1 for so many
LONE_LINK_DAMPING = 0.1  # this share of the mean degree is added to every degree, so a lone weak link stays weak
JOINT_PROPAGATION_GAIN = 3  # where text and audience are retrained together: the weight of propagation in the start,
AUDIENCE_LINK_GAIN = 3  # and that of the audience's own links in the vote

# Priors on the learners' weights in the stack. Each is one way that a corpus can be.

TEXT_PRIOR = (0.2, 0.3, 0.5)  # only the text tells: its ridge, its propagation, its retraining
AUDIENCE_PRIOR = (0.15, 0.3, 0.55)  # one view of the audience tells: the text, that view's ridge, its retraining
ONE_GRAPH_PRIOR = (0.2, 0.8)  # one of several audience graphs tells: the text, propagation on both together
JOINT_PRIORS = ((0.8, 0.2), (0.2, 0.8))  # text and audience tell together: propagation, retraining
WEIGHT_SPREAD = 0.15  # prior standard deviation of a learner's weight: 30 labels barely move it, 500 decide it

# From scores to pseudo-labels

SHARPNESS = 2.0  # logits are multiplied by this: a student learns a little more from firmer targets
FIRMNESS = 2.0  # from standardised scores to the logits of a vote
REGRESSION_VOTE = 0.7  # from standardised scores to a vote on a number
SHIFT_ERRORS = 3.0  # standard errors by which the unlabelled articles must differ from the labelled ones
SHARE_SPREAD = 0.3  # prior standard deviation of a class's share, once they do

# Between the parts of a large corpus

LEANING_ROUNDS = 3  # in which each user's judgements are summed over the parts
LEANING_GAIN = 3.5  # the weight of the users' mean leaning, beside 1 for the logits of the article's own part
REGRESSION_LEANING_GAIN = 1.5  # the same for a number
IMAGINED_SHARES = 2  # of average articles, which keep a user with one other share from deciding
LEANING_DEVIATIONS = 6  # above chance, for leanings to count. Each link is counted from both ends, so this is about 4

# The permutation test of a view

PERMUTATIONS = 300
CONFIRMING_LOSSES = 60  # shuffles that may do as well, where the labels only have to confirm the text's guesses
CLEAR_AFTER = 20  # after so many shuffles,
CLEAR_DEVIATIONS = 25  # a result so far above them ends the test, since the rest cannot come near
SVD_LINK_GAIN = 4  # the weight of the SVD view's similarities among labelled articles, beside 1 for direct links
