import torch
from stable_baselines3.common.callbacks import BaseCallback


class Hooks(BaseCallback):
    """Calls the given functions with the callback itself. A step hook stops training by returning False."""

    def __init__(self, start=None, step=None, end=None):
        super().__init__()
        self.start, self.step, self.end = (hook or (lambda _: None) for hook in (start, step, end))

    def _on_rollout_start(self):
        self.start(self)

    def _on_step(self):
        return self.step(self) is not False

    def _on_rollout_end(self):
        self.end(self)


def weights(model, actor_only=False):
    state = model.get_parameters()["policy"]
    return torch.cat([v.flatten().double() for key, v in state.items() if not (actor_only and "value" in key)])


def learn_and_log(model, steps, **hooks):
    """The record of each iteration."""
    log = []
    model.learn(steps, [Hooks(start=lambda _: log.append(model.last_update)), Hooks(**hooks)])
    return [*log[1:], model.last_update]
