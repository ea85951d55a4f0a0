"""Judges an SLO and tunes engine knobs on live traffic. Start at `controller.decide`."""
