"""Moved."""

from audience_reg.cli.options import COMMANDS as COMMANDS
