"""Named, complete experiments: small JSON files to run, copy and change."""

from fewshot.recipes._lake import lake_runs
from fewshot.recipes._recipe import Recipe, Task, load, names
from fewshot.recipes._run import Result, run

__all__ = ["Recipe", "Result", "Task", "lake_runs", "load", "names", "run"]
