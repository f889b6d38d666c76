"""UNES, which classifies an article by the users who shared it."""

from audience_reg.graph.unes.classifier import UNESClassifier
