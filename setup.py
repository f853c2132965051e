"""Reads the requirements, extras and scripts from settings.ini."""

import sys
from configparser import ConfigParser
from pathlib import Path

from setuptools import setup

settings = ConfigParser()
settings.read(Path(__file__).with_name("settings.ini"), encoding="utf-8")

setup(
    install_requires=settings["package"]["requirements"].split(),
    extras_require={name: packages.split() for name, packages in settings["extras"].items()},
    entry_points={"console_scripts": settings["package"]["console_scripts"].split()},
    # Contributors get `nbdev_test`, which nbdev 3 spells `nbdev-test`. Users have no nbdev.
    scripts=["scripts/nbdev_test"] if "editable_wheel" in sys.argv else [],
)
