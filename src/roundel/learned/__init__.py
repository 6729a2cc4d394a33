"""Learned rounding: choosing each weight's code so that a block's output changes least."""
