"""Resumable experiments that consist of many runs: the label curve, ablations, closed-loop driving, and the demo."""
