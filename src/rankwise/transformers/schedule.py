"""Adapts the learning rate schedule to a total step count that has changed because the epochs differ in length."""

import warnings
from typing import Any

from torch.optim.lr_scheduler import LambdaLR


def fit_schedule(trainer: Any, scheduled_step_count: int) -> None:
    """Make the schedule end at `trainer.state.max_steps`. The scheduler was created for `scheduled_step_count` steps.

    The learning rate then depends only on that total and on the step, so a resume needs no additional state.
    """
    scheduler, step_count = trainer.lr_scheduler, trainer.state.max_steps
    if not trainer._created_lr_scheduler:
        if step_count > scheduled_step_count:
            warnings.warn(
                f"the epochs differ in length, so training may take {step_count} optimizer steps instead of "
                f"{scheduled_step_count}, and rankwise cannot extend a learning rate schedule that the Trainer has not "
                "created. Set max_steps, and create the schedule for that many steps.",
                stacklevel=2,
            )
    elif type(scheduler) is LambdaLR and trainer.state.global_step:  # The Trainer's other types have no total.
        trainer.lr_scheduler = None
        trainer.create_scheduler(num_training_steps=step_count)
        # Callbacks hold the original scheduler.
        scheduler.lr_lambdas, trainer.lr_scheduler = trainer.lr_scheduler.lr_lambdas, scheduler
        scheduler.last_epoch -= 1
        scheduler.step()  # Recomputes the learning rate of the current step.
