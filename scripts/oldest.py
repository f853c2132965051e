"""Prints pins for an environment like Kaggle's and Colab's: every requirement at its lower bound."""

from configparser import ConfigParser
from pathlib import Path

ALSO_THERE = ["fastcore<2", "torchao==0.10.0"]
FIRST_WHEELS = {"pandas>=2.2": "pandas>=2.2.3"}  # for Python 3.13

settings = ConfigParser()
settings.read(Path(__file__).parent.parent / "settings.ini", encoding="utf-8")
extras = [settings["extras"][name] for name in ("wandb", "tensorboard")]
for requirement in [*settings["package"]["requirements"].split(), *extras, *ALSO_THERE]:
    print(FIRST_WHEELS.get(requirement, requirement).replace(">=", "=="))
