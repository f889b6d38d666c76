"""Goes once the report has moved."""

from audience_reg.losses import COLLAPSED as COLLAPSED
