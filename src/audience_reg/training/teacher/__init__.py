"""The teacher, which judges unlabelled articles by their text and their audience."""

from audience_reg.training.teacher.classes import describe_classes, encode_descriptions
from audience_reg.training.teacher.corpus import teach
from audience_reg.training.teacher.fitting import AudienceTeacher
