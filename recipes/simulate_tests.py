"""The unseen simulated worlds that the results page scores: python recipes/simulate_tests.py DIRECTORY"""

import sys
from pathlib import Path

from hyperframes_jax.sim.simulate import simulate

WORLDS = (
    (range(2000, 2006), {}),
    ((2006, 2007), {"weather": "dusk"}),
    ((2008, 2009), {"weather": "rain"}),
    ((2010, 2011), {"weather": "fog"}),
    ((2012, 2013), {"behaviour": "standing"}),
    (range(2014, 2017), {"traffic": "junction"}),
    ((2017,), {"traffic": "junction", "behaviour": "standing"}),
)

if __name__ == "__main__":
    for seeds, conditions in WORLDS:
        for seed in seeds:
            simulate(Path(sys.argv[1], f"car{seed}"), "car", seed, 4, **conditions)
