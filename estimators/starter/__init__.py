"""Looks at a data set and writes a first config for it: `estimators init`.

`sampling` reads the data, `task` and `fields` decide what the label and each field hold, and
`evidence` finds leaks and useful crosses. `columns` and `recipe` make the parts of the config.
For a log of events, `recommending` does all of that.
"""

from estimators.starter.recommending import recommending_config
from estimators.starter.starting import starter_config

__all__ = ["recommending_config", "starter_config"]
