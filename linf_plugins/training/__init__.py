"""Training. Every setting follows one path, from the user to the training step:

    flags, preset, saved run, defaults ──► settings.resolve ──► preparation.prepare ──► Trainer.fit ──► evaluation

`resolve` merges and validates the settings, and `prepare` fills in those that depend on the data and the model.
Nothing changes them after that. `train.train` runs the whole path.
"""

from .methods import certified, pyramid  # noqa: F401, since importing a method registers it
