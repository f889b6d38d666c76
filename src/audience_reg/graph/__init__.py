"""Users' vectors from a follow or co-share graph, and the UNES classifier that reads them."""

from audience_reg.graph.encoder import UserGraphEncoder
from audience_reg.graph.follow_graph import RELATIONS, FollowGraph
from audience_reg.graph.settings import METHODS
from audience_reg.graph.unes import UNESClassifier
